"""Splits an op that reduces both rows and classes into one along each row, and the rest."""

from __future__ import annotations

import operator
from collections.abc import Container
from typing import Any

import torch
from torch.fx import Node

from braze.frontend import nodes
from braze.frontend.corrections.earlier_results import is_whole_gradient
from braze.frontend.tracing.logits.ops import widened
from braze.frontend.tracing.logits.region import NLL, NLL_BACKWARD, TOTALS
from braze.frontend.tracing.logits.writer import Writer, dtype_of, product, shape_of

aten = torch.ops.aten

NONE, MEAN = range(2)  # of ATen's reductions; the third is the sum


def split_reductions(dims: dict[Node, int], late: Container[Node]) -> None:
    """For the users of the wide members in `dims`. Class weights also move out of `nll_loss`."""
    for x, dim in dims.items():
        for node in list(x.users):
            if node.target not in TOTALS | NLL | NLL_BACKWARD or is_whole_gradient(node):
                continue
            w = Writer(node, x, is_backward=node in late, saves=False)
            w.origin, given = node, nodes.named(node.target, node.args, node.kwargs)
            if node.target in TOTALS:
                _total(w, node, x, dim)
            elif given["self"] is x and _has_valid_weights(x, given["weight"]):
                (_loss if node.target in NLL else _gradient)(w, node, given)


def _has_valid_weights(x: Node, weight: Node | None) -> bool:
    """Tracing lets others pass, for which the op must still raise."""
    if weight is None:
        return True
    is_alike = dtype_of(weight) is dtype_of(x) and weight.meta["val"].device == x.meta["val"].device
    return is_alike and shape_of(weight) == shape_of(x)[1:2]


def _total(w: Writer, node: Node, x: Node, dim: int) -> None:
    if not dtype_of(node).is_floating_point or dtype_of(node) is not dtype_of(x):
        return
    rows = w(aten.sum.dim_IntList, x, [dim], dtype=widened(dtype_of(node)))
    total = w(aten.sum.default, rows)
    if node.target is aten.mean.default:
        total = w(aten.div.Tensor, total, product(shape_of(x)))
    _replace(node, w.cast(total, dtype_of(node)))


def _weights(w: Writer, given: dict[str, Any]) -> tuple[Node, Node]:
    """Of each row: whether it counts, and its class's weight. A bad target raises elsewhere."""
    target, dtype = w.cast(given["target"], torch.int64), widened(dtype_of(given["self"]))
    counts = w(aten.ne.Scalar, target, given["ignore_index"])
    if given["weight"] is None:
        return counts, w.cast(counts, dtype)
    classes = shape_of(given["self"])[1]
    chosen = w(aten.clamp.default, target, 0, classes - 1)
    weights = w(aten.index.Tensor, given["weight"], [chosen])
    return counts, w.masked(w.cast(weights, dtype), counts)


def _loss(w: Writer, node: Node, given: dict[str, Any]) -> None:
    x, reduction = given["self"], given["reduction"]
    plain = w(node.target, x, given["target"], None, NONE, given["ignore_index"])
    _, weights = _weights(w, given)
    loss = w(aten.mul.Tensor, w(operator.getitem, plain, 0), weights)
    if reduction == NONE:
        total = w.full((), 0, dtype_of(x))
    else:
        loss, total = (w(aten.sum.default, each) for each in (loss, weights))
    if reduction == MEAN:
        loss = w(aten.div.Tensor, loss, total)
    for item in list(node.users):
        _replace(item, w.cast(total if item.args[1] else loss, dtype_of(x)))
    node.graph.erase_node(node)


def _gradient(w: Writer, node: Node, given: dict[str, Any]) -> None:
    counts, weights = _weights(w, given)
    grad, total = w.cast(given["grad_output"], dtype_of(weights)), given["total_weight"]
    if given["reduction"] == MEAN:
        grad = w(aten.div.Tensor, grad, w.cast(total, dtype_of(weights)))
    rows = w.cast(w.masked(w(aten.mul.Tensor, grad, weights), counts), dtype_of(node))
    rest = given["target"], None, NONE, given["ignore_index"], w.full((), 0, dtype_of(node))
    _replace(node, w(node.target, rows, given["self"], *rest))


def _replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)
