"""Loss functions and their gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from braze import sizes
from braze.frontend import nodes
from braze.frontend.nodes import overload
from braze.ir import expr as ex
from braze.ir.expr import Expr, apply, where
from braze.ir.ops import SUM, Fault
from braze.ir.types import F32, I64
from braze.lower.activations import log_sigmoid, sigmoid
from braze.lower.builder import Builder, Coords, Formula, Result, Rules, Shape, View, checked
from braze.lower.elementwise import broadcast_shape, elementwise
from braze.lower.shapes import require_shape
from braze.sizes import Size

aten = torch.ops.aten
RULES = Rules()

NONE, MEAN = range(2)  # of ATen's reductions; the third is the sum

BAD_TARGET = Fault(IndexError, "Target is out of bounds.")
BAD_PROBABILITY = Fault(RuntimeError, "all elements of input and target should be between 0 and 1")


def _target_class(
    x: View, targets: View, weight: View | None, ignored: Size, i: Coords
) -> tuple[Size, Expr, Expr]:
    """For one sample: its class, that class's weight, and whether the sample counts."""
    target = ex.cast(targets.at(i), I64)
    counts = apply("ne", target, ex.index(ignored))
    chosen = checked(ex.where(counts, target, 0), x.shape[min(1, x.ndim - 1)], BAD_TARGET)
    return chosen, ex.const(1, x.type) if weight is None else weight.at([chosen]), counts


@RULES.lowers(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def nll_loss(
    b: Builder, x: View, targets: View, weight: View | None, reduction: int, ignored: Size
) -> Sequence[Result]:
    if x.ndim > 1:
        require_shape(b, targets.shape, (x.shape[0], *x.shape[2:]))
    if weight is not None:
        require_shape(b, [weight.numel], [x.shape[min(1, x.ndim - 1)]])

    def loss(i: Coords) -> Expr:
        chosen, scale, counts = _target_class(x, targets, weight, ignored, i)
        score = x.at((*i[:1], chosen, *i[1:]) if x.ndim > 1 else [chosen])
        return ex.where(counts, -score * scale, 0)

    def share(i: Coords) -> Expr:
        _, scale, counts = _target_class(x, targets, weight, ignored, i)
        return ex.where(counts, scale, 0)

    if reduction == NONE and x.ndim > 1:
        return loss, lambda i: ex.const(0, x.type)
    dims = range(targets.ndim)
    total, weights = (
        b.reduce(SUM, targets.shape, dims, term).reshaped([]) for term in (loss, share)
    )
    return (lambda i: total.at(i) / weights.at(i)) if reduction == MEAN else total, weights


@RULES.lowers(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def nll_loss_backward(
    b: Builder,
    grad: View,
    x: View,
    targets: View,
    weight: View | None,
    reduction: int,
    ignored: Size,
    weights: View,
) -> Formula:
    dim = min(1, x.ndim - 1)

    def gradient(i: Coords) -> Expr:
        sample = i[:dim] + i[dim + 1 :]
        chosen, scale, counts = _target_class(x, targets, weight, ignored, sample)
        flowing = grad.at(sample) / weights.at(()) if reduction == MEAN else grad.at(sample)
        return ex.where(ex.same(i[dim], chosen), ex.where(counts, -flowing * scale, 0), 0)

    return gradient


def _elementwise_loss(name: str, formula: Callable[..., Expr]) -> None:
    """Lowers a loss or its gradient from a formula that takes every argument but the reduction."""
    op = overload(name)
    slot = nodes.argument_types(op).index("int")
    each = elementwise(op, lambda *args: formula(*args[:slot], *args[slot + 1 :]))

    def rule(b: Builder, *args: Any, **kwargs: Any) -> Result:
        term, reduction = each(b, *args, **kwargs), nodes.positional(op, args, kwargs)[slot]
        shape = broadcast_shape([x for x in args if isinstance(x, View)])
        if reduction != NONE and not name.endswith("backward"):
            term = b.reduce(SUM, shape, range(len(shape)), term).reshaped([]).at
        return (lambda i: _per_element(term(i), shape)) if reduction == MEAN else term

    RULES[op] = rule


def _per_element(x: Expr, shape: Shape) -> Expr:
    return x / ex.index(sizes.product(shape), x.type)


def _smooth_l1(x: Expr, target: Expr, beta: float) -> Expr:
    gap = apply("abs", x - target)
    return where(gap < beta, 0.5 * gap * gap / beta, gap - 0.5 * beta)


def _smooth_l1_backward(grad: Expr, x: Expr, target: Expr, beta: float) -> Expr:
    gap = x - target
    return grad * where(gap <= -beta, -1, where(gap >= beta, 1, gap / beta))


def _huber(x: Expr, target: Expr, delta: float) -> Expr:
    gap = apply("abs", x - target)
    return where(gap < delta, 0.5 * gap * gap, delta * (gap - 0.5 * delta))


def _huber_backward(grad: Expr, x: Expr, target: Expr, delta: float) -> Expr:
    return grad * apply("min", apply("max", x - target, -delta), delta)


def _weighted(x: Expr, weight: Expr | None) -> Expr:
    return x if weight is None else x * weight


def _cross_entropy(p: Expr, target: Expr, weight: Expr | None) -> Expr:
    valid = (p >= 0) & (p <= 1) & (target >= 0) & (target <= 1)
    p = ex.check(p, ~valid, BAD_PROBABILITY)
    hit, miss = (apply("max", log, -100) for log in (apply("log", p), apply("log1p", -p)))
    return _weighted((target - 1) * miss - target * hit, weight)


def _cross_entropy_backward(grad: Expr, p: Expr, target: Expr, weight: Expr | None) -> Expr:
    floor = ex.cast(ex.const(1e-12, F32), p.type)  # eager's is a float32 in every dtype
    return _weighted(grad * (p - target) / apply("max", (1 - p) * p, floor), weight)


def _cross_entropy_of_logits(
    x: Expr, target: Expr, weight: Expr | None, positive: Expr | None
) -> Expr:
    emphasis = None if positive is None else (positive - 1) * target + 1
    return _weighted((1 - target) * x - _weighted(log_sigmoid(x), emphasis), weight)


_ELEMENTWISE: dict[str, Callable[..., Expr]] = {
    "mse_loss": lambda x, target: (x - target) * (x - target),
    "mse_loss_backward": lambda grad, x, target: 2 * (x - target) * grad,
    "smooth_l1_loss": _smooth_l1,
    "smooth_l1_loss_backward": _smooth_l1_backward,
    "huber_loss": _huber,
    "huber_loss_backward": _huber_backward,
    "soft_margin_loss": lambda x, target: apply("log1p", apply("exp", -x * target)),
    "soft_margin_loss_backward": lambda grad, x, target: -target * sigmoid(-x * target) * grad,
    "binary_cross_entropy": _cross_entropy,
    "binary_cross_entropy_backward": _cross_entropy_backward,
    "binary_cross_entropy_with_logits": _cross_entropy_of_logits,
}
for _name, _formula in _ELEMENTWISE.items():
    _elementwise_loss(_name, _formula)
