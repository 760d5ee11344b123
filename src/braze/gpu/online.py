"""Saves a sweep over a long row: online softmax and Welford's variance, as two identities.

For any `r` that is constant along the row, with `top` the maximum of `x` and `mean` its mean:

    sum(exp(x - r))  =  sum(exp(x - top)) * exp(top - r)
    sum((x - r)^2)   =  sum((x - mean)^2) + n * (mean - r)^2

The sums on the right are `Spread`s, which need no earlier sweep.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Container

from braze import sizes
from braze.ir import expr as ex
from braze.ir.expr import Apply, Expr, Reduce
from braze.ir.kernel import Kernel
from braze.ir.ops import MAX, SUM
from braze.ir.tile import Spread
from braze.ir.walk import walk


def with_fewer_sweeps(kernel: Kernel) -> Kernel:
    """The result is final: rewriting a `Spread` again would lose it."""
    whole = {x for node in kernel.nodes if not _is(node, "div") for x in node.operands}
    whole.update(store.body for store in kernel.stores)
    return kernel.rewritten({}, functools.partial(_online, whole))


def _online(whole: Container[Expr], total: Expr) -> Expr:
    """`whole` has the nodes that are used other than to divide."""
    if not (isinstance(total, Reduce) and total.monoid is SUM and total.type.is_float):
        return total
    term = total.arg
    if _is(term, "exp", "quick_exp"):
        monoid = MAX
    elif _is(term, "mul") and term.operands[0] is term.operands[1]:
        monoid = SUM
    else:
        return total
    if not _is(difference := term.operands[0], "sub"):
        return total
    x, r = difference.operands
    spread = Spread(monoid, total.over, x)
    if not r.axes.isdisjoint(total.over) or spread.leader not in walk([r]):
        return total
    if monoid is SUM and spread.leader in whole:
        return total  # Welford's sum suits a mean, but is not exact for whole numbers
    finite = ex.apply("abs", spread.leader) < math.inf  # else one term decides the sum
    if monoid is MAX:
        return ex.where(finite, spread, 1) * ex.apply("exp", spread.leader - r)
    count = ex.index(sizes.product(axis.extent for axis in total.over), total.type)
    gap = spread.leader / count - r
    return ex.where(count > 0, ex.where(finite, spread, 0) + count * gap * gap, 0)


def _is(node: Expr, *names: str) -> bool:
    return isinstance(node, Apply) and node.op.name in names
