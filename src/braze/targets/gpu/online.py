"""Saves a sweep over a long row: online softmax and Welford's variance, as identities.

For any `r` that is constant along the row, with `top` the maximum of `x` and `mean` its mean:

    sum(exp(x - r))      =  sum(exp(x - top)) * exp(top - r)
    sum((x - r)^2)       =  sum((x - mean)^2) + n * (mean - r)^2
    sum(x - r)           =  sum(x - mean) + n * (mean - r)
    sum(exp(x - r) * y)  =  sum(exp(x - top) * y) * exp(top - r)

The sums on the right are `OnlineSum`s, a `Drift` and an `OnlineDot`, which need no earlier sweep.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Container

from braze.ir import expr as ex
from braze.ir.expr import Apply, Dot, Expr, Reduce, Scores, is_op
from braze.ir.kernel import Kernel
from braze.ir.moments import deviation, is_mean, moved, undivided
from braze.ir.ops import MAX, SUM
from braze.ir.tile import Drift, OnlineDot, OnlineSum
from braze.ir.walk import walk


def with_fewer_sweeps(kernel: Kernel) -> Kernel:
    """The result is final: rewriting an `OnlineSum` again would lose it."""
    return kernel.rewritten({}, functools.partial(_online, kernel, undivided(kernel)))


def _online(kernel: Kernel, exact: Container[Expr], total: Expr) -> Expr:
    if isinstance(total, Dot):
        found = None if isinstance(total, Scores) else _blended(total, total.factors[0])
        return total if found is None else found
    if not (isinstance(total, Reduce) and total.monoid is SUM and total.type.is_float):
        return total
    if (pair := deviation(total)) is not None:
        return _about_the_mean(kernel, exact, total, *pair)
    if is_op(term := total.arg, "sub") and _has_variance(kernel, total, *term.operands):
        return _about_the_mean(kernel, exact, total, *term.operands)
    if kernel.across_rows and not kernel.scores:
        return total  # each tile's maximum would have to cross all warps
    if not (is_op(term, "exp", "quick_exp") and is_op(term.operands[0], "sub")):
        return total
    x, r = term.operands[0].operands
    online = OnlineSum(MAX, total.over, x)
    if not r.axes.isdisjoint(total.over) or online.leader not in walk([r]):
        return total
    is_finite = ex.apply("abs", online.leader) < math.inf  # else one term decides the sum
    return ex.where(is_finite, online, 1) * ex.apply("exp", online.leader - r)


def _has_variance(kernel: Kernel, total: Reduce, x: Expr, r: Expr) -> bool:
    squares = Reduce(SUM, total.over, (x - r) * (x - r))
    return squares in kernel.nodes and deviation(squares) is not None


def _about_the_mean(
    kernel: Kernel, exact: Container[Expr], total: Reduce, x: Expr, r: Expr
) -> Expr:
    """`total`, which is the sum of the distances `x - r` or of their squares."""
    online = OnlineSum(SUM, total.over, x)
    if not is_mean(r, online.leader):
        return total
    if online.leader in exact:
        # Welford's sum suits a mean, but is not exact for whole numbers. So it is another node.
        online = OnlineSum(SUM, total.over, x + 0.0)
    count = ex.index(kernel.terms, total.type)
    mean = online.leader / count
    if deviation(total) is not None:
        return ex.where(count > 0, moved(online, count, mean, r), 0)
    drift = ex.where(ex.apply("abs", mean) < math.inf, Drift(SUM, total.over, online.arg), 0)
    return ex.where(count > 0, drift + count * (mean - r), 0)


def _blended(dot: Dot, weight: Expr) -> Expr | None:
    """`dot` of `weight`, with what is constant along the row taken out of the sum."""
    varying = [k for k, x in enumerate(weight.operands) if not x.axes.isdisjoint(dot.over)]
    if not isinstance(weight, Apply) or len(varying) != 1:
        return None
    (position,), name, args = varying, weight.op.name, list(weight.args)
    inner = args[position]
    if name in ("exp", "quick_exp") and is_op(inner, "sub"):
        x, r = inner.operands
        online = OnlineDot(dot.over, x, dot.factors[1], dot.dtype, dot.is_fast)
        leads = r.axes.isdisjoint(dot.over) and online.total.leader in walk([r])
        return online * ex.apply("exp", online.total.leader - r) if leads else None
    zero = ex.const(0, weight.type)
    chooses = name == "where" and position > 0 and zero in args
    is_rounding = ex.rounded(inner, dot.dtype) is weight if inner.type.is_float else False
    if not (is_rounding or chooses or name == "mul" or (name, position) == ("div", 0)):
        return None
    if (found := _blended(dot, inner)) is None or is_rounding:
        return found
    args[position] = found
    return ex.apply(name, *args)
