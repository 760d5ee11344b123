"""Gives the ops of the backward pass no more of the forward's tensors than they need.

Autograd passes a whole tensor where its shape, its signs or narrower integers would do. Each such
operand is rebuilt from the smaller thing, which the partitioner then saves instead.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Graph, Node

from braze.frontend import nodes, storage

aten = torch.ops.aten

_PRODUCTS = (aten.addmm.default, aten.bmm.default, aten.convolution.default, aten.mm.default)


def shrink_operands(joint: Graph) -> None:
    for node in list(joint.nodes):
        if node.meta.get("partitioner_tag") != "is_backward":
            continue
        for position, replacement in _REPLACEMENTS.get(node.target, {}).items():
            operand = node.args[position]
            if isinstance(operand, Node) and operand.meta["val"].layout is torch.strided:
                node.update_arg(position, replacement(node, operand))


def _shape_of(user: Node, x: Node) -> Node:
    """A tensor like `x`, which no kernel stores since none reads it."""
    example = x.meta["val"]

    def numbers(query: Any, found: Any) -> list[Any]:
        return [
            n if isinstance(n, int) else _insert(user, query, (x, dim), n)
            for dim, n in enumerate(found)
        ]

    layout = (
        numbers(aten.sym_size.int, example.shape),
        numbers(aten.sym_stride.int, example.stride()),
    )
    stand_in, like = _like(x, example.dtype), {"dtype": example.dtype}
    return _insert(user, aten.new_empty_strided.default, (user.args[0], *layout), stand_in, like)


def _signs_of(user: Node, x: Node) -> Node:
    """One byte for each result of a ReLU, unless a product's gradient needs them whole."""
    if user.args[2] != 0 or _feeds_product(x):
        return x
    is_off = _beside(x, _insert(user, aten.le.Scalar, (x, 0), _like(x, torch.bool)))
    is_on = _insert(user, aten.logical_not.default, (is_off,), _like(x, torch.bool))
    return _converted(user, is_on, x.meta["val"].dtype)


def _feeds_product(x: Node) -> bool:
    views = (user for user in x.users if storage.viewed(user) is x)
    return any(user.target in _PRODUCTS for user in x.users) or any(map(_feeds_product, views))


def _narrowed_indices(user: Node, indices: Node) -> Node:
    """A pooling's indices are positions within one plane of its input."""
    rank = 3 if "3d" in nodes.op_name(user.target) else 2
    plane = user.meta["val"].shape[-rank:]
    if indices.op == "placeholder" or not all(isinstance(n, int) for n in plane):
        return indices
    kinds = (torch.uint8, torch.int16, torch.int32, torch.int64)
    dtype = next(kind for kind in kinds if math.prod(plane) <= torch.iinfo(kind).max)
    return _converted(user, _beside(indices, _converted(user, indices, dtype)), torch.int64)


def _unless_training(user: Node, running: Node) -> Node | None:
    """In training, the gradient of a batch norm ignores the running statistics."""
    return None if user.args[7] else running


def _beside(x: Node, smaller: Node) -> Node:
    """Moves it next to `x`, where the forward pass can store it from the kernel that finds `x`."""
    if x.op != "placeholder":
        x.append(smaller)
    return smaller


def _converted(user: Node, x: Node, dtype: torch.dtype) -> Node:
    return _insert(user, aten._to_copy.default, (x,), _like(x, dtype), {"dtype": dtype})


def _like(x: Node, dtype: torch.dtype) -> Any:
    example = x.meta["val"]
    return nodes.example(example, example.shape, example.stride(), dtype=dtype)


def _insert(user: Node, op: Any, args: Any, result: Any, kwargs: Mapping[str, Any] = {}) -> Node:
    node = nodes.insert(user, op, args, result, kwargs)
    node.meta[nodes.STANDS_FOR] = user.target
    return node


def _backward(name: str) -> Any:
    return getattr(aten, f"{name}_backward").default


_REPLACEMENTS: Mapping[Any, Mapping[int, Callable[[Node, Node], Node | None]]] = {
    _backward("threshold"): {1: _signs_of},
    _backward("native_batch_norm"): {3: _unless_training, 4: _unless_training},
    _backward("nll_loss"): {1: _shape_of},
    _backward("nll_loss2d"): {1: _shape_of},
    **{
        _backward(name.format(rank)): {1: _shape_of, **others}
        for name, ranks, others in (
            ("avg_pool{}d", (2, 3), {}),
            ("_adaptive_avg_pool{}d", (2, 3), {}),
            ("max_pool{}d_with_indices", (2, 3), {7: _narrowed_indices}),
            ("adaptive_max_pool{}d", (2, 3), {2: _narrowed_indices}),
            ("reflection_pad{}d", (1, 2, 3), {}),
            ("replication_pad{}d", (1, 2, 3), {}),
        )
        for rank in ranks
    },
}
