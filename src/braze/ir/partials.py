"""A reduction that several programs share: what each one stores, and how those are finished."""

from __future__ import annotations

import math
from collections.abc import Callable

from braze.ir import expr as ex
from braze.ir.expr import Const, Dot, Expr, Index, Reduce, is_op
from braze.ir.ops import MAX, MIN, SUM
from braze.ir.walk import Rewriter, walk
from braze.sizes import Axis


def from_partials(axis: Axis, part: Axis, term: Callable[[Reduce], Expr]) -> Rewriter:
    """Turns each reduction along `axis` into one along `part`, of what the programs found.

    `term` gives one program's share of a reduction. Mostly that is the load of its own total.
    """

    def finished(node: Expr) -> Expr:
        if not isinstance(node, Reduce) or axis not in node.over:
            return node
        return Reduce(node.monoid, (part,), term(node))

    return Rewriter(visit=finished)


def shifted(top: Expr) -> Expr:
    """What a softmax subtracts: the row's maximum, or 0 if the row is masked whole."""
    return ex.where(ex.apply("eq", top, -math.inf), 0, top)


def _finite(top: Expr) -> Expr:
    return ex.where(ex.apply("eq", ex.apply("abs", top), math.inf), 0, top)


def rescaled(
    stored: Callable[[Expr], Expr], total: Reduce, shift: Callable[[Expr], Expr] = shifted
) -> Expr:
    """A program's share, where `stored` gives the load of what it computes from its own terms.

    A softmax's terms need the row's maximum, so each program counts from its own `top`:

    sum(exp(x - r) * y)  =  sum(exp(x - top) * y) * exp(top - r)
    """
    power = total.factors[0] if isinstance(total, Dot) else total.arg
    name = next((name for name in ("exp", "quick_exp") if is_op(power, name)), None)
    if not (total.monoid is SUM and name and is_op(power.operands[0], "sub")):
        return stored(total)
    x, r = power.operands[0].operands
    is_total = r.axes.isdisjoint(total.over) and any(isinstance(y, Reduce) for y in walk([r]))
    if not is_total or _earlier(total, x):
        return stored(total)
    top = Reduce(MAX, total.over, x)
    own = Rewriter(known={r: shift(top)})(total)
    return stored(own) * ex.apply(name, stored(top) - r)


def share(stored: Callable[[Expr], Expr], total: Reduce) -> Expr | None:
    """As `rescaled`, and also for the position of an extreme: each program finds that of its own,
    which counts if that is the whole row's. None if a term needs another total in any other way."""
    if not (earlier := _earlier(total, total.arg)):
        return stored(total)
    extreme, x = earlier[0], earlier[0].arg
    if total.monoid is MIN and extreme.monoid in (MIN, MAX) and is_op(total.arg, "where"):
        test, position, nowhere = total.arg.operands
        is_it = ex.apply("or", ex.apply("eq", x, extreme), ex.apply("ne", x, x))
        if test is is_it and isinstance(position, Index) and isinstance(nowhere, Const):
            known = {x: stored(extreme), extreme: extreme, position: stored(total)}
            return Rewriter(known=known)(total.arg)
    is_rescaled = rescaled(lambda node: node, total) is not total
    return rescaled(stored, total, _finite) if is_rescaled else None


def _earlier(total: Reduce, root: Expr) -> list[Reduce]:
    """The reductions in `root` that run along the same axes."""
    return [x for x in walk([root]) if isinstance(x, Reduce) and x.over == total.over]
