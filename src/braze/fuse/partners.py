"""An epilogue that reads a product's results in pairs, as a rotary embedding does.

The two of a pair differ in one bit of their column, so they lie in one tile.
"""

from __future__ import annotations

from collections.abc import Sequence

from braze import sizes
from braze.ir import expr as ex
from braze.ir.expr import Expr, Load
from braze.ir.ops import PARTNER_GAPS
from braze.ir.walk import Rewriter
from braze.sizes import Axis, Size


def in_pairs(
    loads: Sequence[Load], moved: Rewriter, own: Expr, n: Axis
) -> tuple[int, dict[Expr, Expr]]:
    """The gap, and each load as the point's `own` result or its partner's. Empty if one is neither.

    `moved` lays an expression over the product's axes.
    """
    assert isinstance(own, Load)
    shifts = {x: moved.size(x.coords[0]) - own.coords[0] for x in loads}
    masks = {x: moved(ex.TRUE if x.mask is None else x.mask) for x in loads}
    for gap in (gap for gap in PARTNER_GAPS if sizes.known_factor(n.extent) % (2 * gap) == 0):
        if all(_stays_in_pair(shifts[x], masks[x], n, gap) for x in loads):
            partner = ex.apply(f"partner_{gap}", own)
            return gap, {x: ex.where(ex.same(shifts[x], 0), own, partner) for x in loads}
    return 0, {}


def _stays_in_pair(shift: Size, mask: Expr, n: Axis, gap: int) -> bool:
    start = Axis(n.number, sizes.floordiv(n.extent, 2 * gap)) * 2 * gap
    first = start + Axis(-1, gap) * (gap > 1)
    for column, step in ((first, gap), (first + gap, -gap)):
        placed = Rewriter({n: column})
        if placed(mask) is not ex.FALSE and placed.size(shift) not in (0, step):
            return False
    return True
