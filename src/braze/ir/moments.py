"""Sums of squared distances, which can be found before the point that they count from is known.

For any `r` that is constant along a row of `n` terms with the mean `mean`:

    sum((x - r)^2)  =  sum((x - mean)^2) + n * (mean - r)^2
"""

from __future__ import annotations

from braze.ir.expr import Const, Expr, Reduce, is_op
from braze.ir.kernel import Kernel
from braze.ir.ops import SUM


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


def moved(squares: Expr, count: Expr, mean: Expr, r: Expr) -> Expr:
    """The squared distances from `r`, given those from the mean."""
    return squares + count * (mean - r) * (mean - r)


def undivided(kernel: Kernel) -> set[Expr]:
    """The nodes that are used other than for a mean. Such a sum of whole numbers must be exact."""
    users = (node for node in kernel.nodes if not _divides(node))
    return {x for node in users for x in node.operands} | {store.body for store in kernel.stores}


def _divides(node: Expr) -> bool:
    """A division by a power of two has become a product."""
    if is_op(node, "mul") and isinstance(factor := node.operands[1], Const):
        return 0 < factor.number < 1
    return is_op(node, "div")
