"""`cdist`, and its gradient, which stores no difference for a pair of points."""

from __future__ import annotations

import torch

from braze.ir import expr as ex
from braze.ir.expr import Expr, apply, where
from braze.ir.ops import SUM
from braze.lower.builder import Builder, Coords, Result, Rules, Unsupported, View

aten = torch.ops.aten
RULES = Rules()


def _require_usual(p: object, x: View, y: View) -> None:
    if p not in (1, 2) or min(x.ndim, y.ndim) < 2 or x.shape[-1] != y.shape[-1]:
        raise Unsupported("it is not a 1- or 2-norm of points of one width")


@RULES.lowers(aten._cdist_forward.default)
def cdist(b: Builder, x: View, y: View, p: float, mode: int | None) -> Result:
    _require_usual(p, x, y)

    def term(i: Coords, r: Coords) -> Expr:
        gap = x.at((*i[:-1], *r)) - y.at((*i[:-2], i[-1], *r))
        return apply("abs", gap) if p == 1 else gap * gap

    total = b.fold(SUM, b.like.shape, x.shape[-1:], term)
    return total if p == 1 else lambda i: apply("sqrt", total.at(i))


@RULES.lowers(aten._cdist_backward.default)
def cdist_backward(b: Builder, grad: View, x: View, y: View, p: float, distances: View) -> Result:
    _require_usual(p, x, y)

    def term(i: Coords, r: Coords) -> Expr:
        gap, pair = x.at(i) - y.at((*i[:-2], *r, i[-1])), (*i[:-1], *r)
        if p == 1:
            return grad.at(pair) * (ex.cast(gap > 0, gap.type) - ex.cast(gap < 0, gap.type))
        distance = distances.at(pair)
        return where(apply("eq", distance, 0), 0, gap * (grad.at(pair) / distance))

    return b.fold(SUM, b.like.shape, y.shape[-2:-1], term)
