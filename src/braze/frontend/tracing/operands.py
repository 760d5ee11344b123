"""Gives the ops of the backward pass no more of the forward's tensors than they need.

Autograd passes a whole tensor where its shape, its signs or its low bits would do. Each such
operand is rebuilt from the smaller thing, which the partitioner then saves instead.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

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


def _low_bits_of(user: Node, indices: Node) -> Node:
    """Those that tell apart the pixels of one window. `user` becomes an op that takes them."""
    settings = map_arg(user.args[2:6], lambda node: node.meta["val"])
    rank = 3 if user.target is aten.max_pool3d_with_indices_backward.default else 2
    plane = user.meta["val"].shape[-rank:]
    kernel, _, _, dilation = _for_each_dim(rank, *settings)
    if not all(isinstance(n, int) for n in (*plane[1:], *kernel, *dilation)):
        return indices
    reach = sum((kernel[d] - 1) * dilation[d] * math.prod(plane[d + 1 :]) for d in range(rank))
    kinds = (kind for kind in (torch.uint8, torch.int16) if reach < 256**kind.itemsize)
    if (dtype := next(kinds, None)) is None:
        return indices
    low = _beside(indices, _converted(user, indices, dtype))
    user.meta[nodes.STANDS_FOR], user.target = user.target, MAX_POOL_BACKWARDS[rank]
    return low


def max_pool2d_backward(grad: Tensor, x: Tensor, *rest: Any) -> Any:
    """The ATen op, from only the low bits of its indices."""
    return _from_low_bits(aten.max_pool2d_with_indices_backward, 2, grad, x, *rest)


def max_pool3d_backward(grad: Tensor, x: Tensor, *rest: Any) -> Any:
    return _from_low_bits(aten.max_pool3d_with_indices_backward, 3, grad, x, *rest)


MAX_POOL_BACKWARDS: Mapping[int, Any] = {2: max_pool2d_backward, 3: max_pool3d_backward}


def _from_low_bits(op: Any, rank: int, grad: Tensor, x: Tensor, *rest: Any) -> Any:
    """Each window's index is that of its pixel with those bits."""
    (kernel, stride, padding, dilation), low = _for_each_dim(rank, *rest[:4]), rest[-1]
    indices = torch.full_like(low, -1, dtype=torch.int64)
    for tap in itertools.product(*map(range, kernel)):
        pixel, exists = indices.new_zeros(()), low.new_ones((), dtype=torch.bool)
        for dim in range(-rank, 0):
            starts = torch.arange(low.shape[dim], device=low.device) * stride[dim] - padding[dim]
            at = starts + tap[dim] * dilation[dim]
            pixel = pixel[..., None] * x.shape[dim] + at
            exists = exists[..., None] & (at >= 0) & (at < x.shape[dim])
        indices = torch.where(exists & (pixel.to(low.dtype) == low), pixel, indices)
    return op(grad.masked_fill(indices < 0, 0), x, *rest[:-1], indices.clamp(min=0))


def _for_each_dim(rank: int, kernel: Any, stride: Any, *others: Any) -> list[list[Any]]:
    """A pooling may give one number for all, and no stride if that equals the kernel."""
    settings = (kernel, stride or kernel, *others)
    listed = (list(x) if isinstance(x, Sequence) else [x] for x in settings)
    return [x * (rank // len(x)) for x in listed]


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
            ("max_pool{}d_with_indices", (2, 3), {7: _low_bits_of}),
            ("adaptive_max_pool{}d", (2, 3), {}),
            ("reflection_pad{}d", (1, 2, 3), {}),
            ("replication_pad{}d", (1, 2, 3), {}),
        )
        for rank in ranks
    },
}
