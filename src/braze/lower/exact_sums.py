"""A scatter's sum by atomics that gives the same bits in every run."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from braze import sizes
from braze.ir import expr as ex
from braze.ir.expr import Expr, apply
from braze.ir.ops import MAX, SUM, Monoid
from braze.ir.types import F64, I32
from braze.lower.builder import Builder, Coords, Shape, View
from braze.lower.segments import Update
from braze.sizes import Axis

SPREAD = 1 << 16  # addresses, which keep all slices of a GPU's L2 cache busy with atomics
CROWD = 64  # updates of one address, whose waiting takes less than a launch


def exact_sum(b: Builder, target: Shape, shape: Shape, update: Update) -> View:
    """Sums float32 updates with no rounding, hence with the same bits in any order.

    A first scatter finds the largest update of each element. Every update is then rounded to a
    grid that is fine beside that one, yet coarse enough for float64 to hold all partial sums.
    """

    def exponent(i: Coords) -> tuple[Shape, Expr, Expr]:
        place, x, mask = update(i)
        return place, apply("bits_i32", x) & 0x7F800000, mask

    # Only updates that agree on each axis that is a coordinate can meet in one element.
    place = update(axes := tuple(Axis(d, n) for d, n in enumerate(shape)))[0]
    meeting = [dim for dim, axis in enumerate(axes) if axis not in place]
    crowd = ex.index(sizes.product(shape[dim] for dim in meeting), F64)
    combined = functools.partial(_in_copies, b, target, shape, meeting)
    largest = combined(exponent, MAX, ex.const(0, I32))

    def on_grid(i: Coords) -> tuple[Shape, Expr, Expr]:
        place, x, mask = update(i)
        power = ex.cast(apply("bits_f32", apply("min", largest.at(place), 0x7F000000)), F64)
        pivot = power * crowd * 16
        return place, (ex.cast(x, F64) + pivot) - pivot, mask

    return combined(on_grid, SUM, ex.const(0, F64))


def _in_copies(
    b: Builder,
    target: Shape,
    shape: Shape,
    meeting: Sequence[int],
    update: Update,
    monoid: Monoid,
    start: Expr,
) -> View:
    """Atomics on one address wait for each other, so a small and crowded target gets copies.

    The updates take turns among those along the dimensions `meeting`.
    """
    elements, updates = (sizes.hint(sizes.product(each)) for each in (target, shape))
    most = min(SPREAD // max(elements, 1), updates // max(elements * CROWD, 1))
    if most < 4:
        return b.scatter(b.compute(target, lambda i: start), shape, update, monoid)
    copies = sizes.power_of_two(most // 2 + 1)

    def in_turn(i: Coords) -> tuple[Shape, Expr, Expr]:
        place, term, mask = update(i)
        number = sizes.flatten([i[dim] for dim in meeting], [shape[dim] for dim in meeting])
        return (sizes.mod(number, copies), *place), term, mask

    parts = b.scatter(b.compute((copies, *target), lambda i: start), shape, in_turn, monoid)
    return b.fold(monoid, target, [copies], lambda i, r: parts.at((*r, *i)))
