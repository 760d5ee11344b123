"""Loss functions and their gradients."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from braze.ir import expr as ex
from braze.ir.expr import Expr, apply
from braze.ir.ops import SUM, Fault
from braze.ir.types import I64
from braze.lower.builder import Builder, Coords, Formula, Result, Rules, View, checked
from braze.sizes import Size

aten = torch.ops.aten
RULES = Rules()

NONE, MEAN, TOTAL = range(3)  # ATen's reductions

BAD_TARGET = Fault(IndexError, "Target is out of bounds.")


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
    def loss(i: Coords) -> Expr:
        chosen, scale, counts = _target_class(x, targets, weight, ignored, i)
        return ex.where(
            counts, -x.at((*i[:1], chosen, *i[1:]) if x.ndim > 1 else [chosen]) * scale, 0
        )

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
