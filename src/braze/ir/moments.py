"""Sums of squared distances, which can be found before the point that they count from is known.

For any `r` and `m` that are constant along a row of `n` terms:

    sum((x - r)^2)  =  sum((x - m)^2) + (m - r) * (2 * sum(x - m) + n * (m - r))

If `m` is the row's mean, `sum(x - m)` is only what rounding leaves, the *drift*. It counts where
`r` is not `m`, and both are far from zero.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from braze.ir.expr import Const, Expr, Reduce, apply, is_op, where
from braze.ir.kernel import Kernel
from braze.ir.ops import SUM
from braze.ir.walk import walk


def deviation(total: Expr) -> tuple[Expr, Expr] | None:
    """`x` and `r`, if `total` is `sum((x - r)^2)`."""
    if not (isinstance(total, Reduce) and total.monoid is SUM and total.type.is_float):
        return None
    square = total.arg
    if not (is_op(square, "mul") and square.operands[0] is square.operands[1]):
        return None
    if not is_op(difference := square.operands[0], "sub"):
        return None
    x, r = difference.operands
    return (x, r) if r.axes.isdisjoint(total.over) else None


def is_mean(r: Expr, total: Expr) -> bool:
    """Whether `r` is plain arithmetic on `total`, and so is not finite unless that is."""
    means = {total}
    for node in walk([r]):
        if is_op(node, "add", "mul", "div", "to_f32", "to_f64", "round_f16", "round_bf16"):
            terms = node.operands[:1] if is_op(node, "div") else node.operands
            if not means.isdisjoint(terms):
                means.add(node)
    return r in means


def moved(squares: Expr, count: Expr, mean: Expr, r: Expr, drift: Expr | None = None) -> Expr:
    """The squared distances from `r`, given those from the mean."""
    gap, is_finite = mean - r, apply("abs", mean) < math.inf  # else one term decides the sum
    spread = count * gap if drift is None else count * gap + where(is_finite, drift, 0) * 2
    return where(is_finite, squares, 0) + gap * spread


def or_from_extremes(squares: Expr, mean: Expr, extremes: Iterable[Expr], r: Expr) -> Expr:
    """`squares`, unless the mean is not finite. Then the least and the greatest term decide.

    One of those is not finite, or so large that its squared distance is either zero or infinite.
    """
    low, high = (x - r for x in extremes)
    return where(apply("abs", mean) < math.inf, squares, low * low + high * high)


def undivided(kernel: Kernel) -> set[Expr]:
    """The nodes that are used other than for a mean. Such a sum of whole numbers must be exact."""
    users = (node for node in kernel.nodes if not _divides(node))
    return {x for node in users for x in node.operands} | {store.body for store in kernel.stores}


def _divides(node: Expr) -> bool:
    """A division by a power of two has become a product."""
    if is_op(node, "mul") and isinstance(factor := node.operands[1], Const):
        return 0 < factor.number < 1
    return is_op(node, "div")
