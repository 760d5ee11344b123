"""Recomputes the result of a norm or a softmax from its statistics, which are cheap to save.

The result is then a pointwise function of the op's input, which the backward pass reads anyway.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

from braze.frontend import nodes, storage

aten = torch.ops.aten

_NORMS: Mapping[Any, str] = {
    aten.native_layer_norm.default: "layer",
    aten.native_group_norm.default: "group",
    aten._native_batch_norm_legit_functional.default: "batch",
    aten._native_batch_norm_legit.no_stats: "batch",
}


def normalised(
    x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, bias: Tensor | None, kind: str
) -> Tensor:
    """The result of that `kind` of norm. A layer norm's is contiguous, and another lies as `x`."""
    if kind == "group":
        mean, rstd = (s.repeat_interleave(x.shape[1] // s.shape[1], 1) for s in (mean, rstd))
    spread = (..., *[None] * (0 if kind == "layer" else x.ndim - 2))
    y = (x - mean[spread]) * rstd[spread]
    y = y if weight is None else y * weight[spread]
    result = x.new_empty(x.shape) if kind == "layer" else torch.empty_like(x)
    return result.copy_(y if bias is None else y + bias[spread])


def pointwise_operands(node: Node) -> list[Node] | None:
    """If `node` is such a result, what it is computed from, apart from the statistics."""
    if node.target is aten._softmax.default:
        result, (x, dim, _) = node.meta["val"], node.args
        is_wide = result.dtype is torch.float32 and result.ndim > 0
        has_maximum = is_wide and statically_known_true(result.shape[dim] > 0)
        return node.all_input_nodes if has_maximum and _has_strides_of(node, x) else None
    if node.target is not operator.getitem or node.args[1] != 0:
        return None
    (norm,) = node.all_input_nodes
    if norm.target not in _NORMS or "recompute" in norm.meta:
        return None
    given, (_, mean, *_) = nodes.named(norm.target, norm.args, norm.kwargs), norm.meta["val"]
    # A CPU rounds the statistics of a 16-bit input, but computes the result from the exact ones.
    is_exact = given.get("training", True) and mean.dtype.itemsize >= 4
    if not (is_exact and (_NORMS[norm.target] == "layer" or _has_strides_of(node, given["input"]))):
        return None
    return [given[name] for name in ("input", "weight", "bias") if given[name] is not None]


def _has_strides_of(node: Node, x: Any) -> bool:
    result, example = node.meta["val"], x.meta["val"]
    return storage.same_layout(result, nodes.example(result, example.shape, example.stride()))


def separate(node: Node) -> tuple[list[Node], list[Node]]:
    """Replaces `node`, and returns the nodes of its statistics and those of the pointwise rest."""
    is_softmax = node.target is aten._softmax.default
    statistics, rest = _softmax(node) if is_softmax else _norm(node)
    for each in (*statistics, *rest):
        each.meta["partitioner_tag"] = node.meta.get("partitioner_tag")
    node.replace_all_uses_with(rest[-1])
    node.graph.erase_node(node)
    return statistics, rest


def _softmax(node: Node) -> tuple[list[Node], list[Node]]:
    def call(op: Any, *args: Any, **kwargs: Any) -> Node:
        with node.meta["val"].fake_mode:
            example = op(*map_arg(args, lambda operand: operand.meta["val"]), **kwargs)
        made = nodes.insert(node, op, args, example, kwargs)
        made.meta[nodes.STANDS_FOR] = node.target
        return made

    x, dim, widens = node.args
    wide = [call(aten._to_copy.default, x, dtype=torch.float32)] if widens else []
    x = wide[0] if wide else x
    top = call(aten.amax.default, x, [dim], True)
    shifted = call(aten.sub.Tensor, x, top)
    weights = call(aten.exp.default, shifted)
    share = call(aten.reciprocal.default, call(aten.sum.dim_IntList, weights, [dim], True))
    return [top, share], [*wide, shifted, weights, call(aten.mul.Tensor, weights, share)]


def _norm(node: Node) -> tuple[list[Node], list[Node]]:
    (norm,) = node.all_input_nodes
    given = nodes.named(norm.target, norm.args, norm.kwargs)
    mean, rstd = (_result(norm, position) for position in (1, 2))
    args = (given["input"], mean, rstd, given["weight"], given["bias"], _NORMS[norm.target])
    last = max(node, mean, rstd)
    rest = nodes.insert(last.next, normalised, args, node.meta["val"])
    rest.meta.update(nodes.source(norm), **{nodes.STANDS_FOR: norm.target})
    return [mean, rstd], [rest]


def _result(op: Node, position: int) -> Node:
    """The node that takes that result of `op`, which it is moved right behind."""
    found = (user for user in op.users if user.args[1] == position)
    example = op.meta["val"][position]
    result = next(found, None) or nodes.insert(op.next, operator.getitem, (op, position), example)
    op.append(result)
    return result


def restore_norms(forward: Graph) -> None:
    """The forward pass runs the norm anyway, whose own rule knows best how to give the result."""
    for node in forward.find_nodes(op="call_function", target=normalised):
        (norm,) = node.all_input_nodes[1].all_input_nodes
        norm.meta[nodes.RECOMPUTED] = True
        node.target, node.args = operator.getitem, (norm, 0)
