"""A reduction that several programs share: what each one stores, and how those are finished."""

from __future__ import annotations

import math
from collections.abc import Callable

from braze.ir import expr as ex
from braze.ir.expr import Dot, Expr, Reduce, is_op
from braze.ir.ops import MAX, SUM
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


def rescaled(stored: Callable[[Expr], Expr], total: Reduce) -> Expr:
    """A program's share, where `stored` gives the load of what it computes from its own terms.

    A softmax's terms need the row's maximum, so each program counts from its own `top`:

    sum(exp(x - r) * y)  =  sum(exp(x - top) * y) * exp(top - r)
    """
    power = total.factors[0] if isinstance(total, Dot) else total.arg
    if not (total.monoid is SUM and is_op(power, "quick_exp") and is_op(power.operands[0], "sub")):
        return stored(total)
    x, r = power.operands[0].operands
    if not any(isinstance(node, Reduce) for node in walk([r])):
        return stored(total)
    top = Reduce(MAX, total.over, x)
    own = Rewriter(known={r: shifted(top)})(total)
    return stored(own) * ex.apply("quick_exp", stored(top) - r)
