"""The formulas of a grouped product, whose groups end at positions that a tensor holds."""

from __future__ import annotations

from braze import sizes
from braze.ir import expr as ex
from braze.ir.expr import Expr, Reduce, Scan, Value, apply
from braze.ir.graph import Window
from braze.ir.kernel import Kernel, Ranges
from braze.ir.ops import SUM
from braze.ir.store import Store
from braze.ir.types import I32
from braze.sizes import Axis, Size


def ranges_of(ends: Window, axis: Axis, group: Axis) -> Ranges:
    """Whatever `ends` holds, they lie within `axis`. A group after the last has what is left."""
    (count,), (stride,), length = ends.shape, ends.strides, ex.index(axis.extent, I32)

    def end_of(number: Size) -> Expr:
        exists = ex.within(number, count)
        end = ex.load(ends.value, (ends.offset + number * stride,), exists)
        beyond = ex.where(ex.at_least(number, 0), length, 0)
        return ex.where(exists, apply("min", apply("max", end, 0), length), beyond)

    return Ranges(axis, group, end_of(group - 1), end_of(group))


def in_tiles(ranges: Ranges, ends: Window, tile: int, name: str) -> tuple[Kernel, Ranges, Size]:
    """A kernel that cuts the groups into tiles, the ranges of those, and the group of each.

    The tiles that are not needed come last, and are empty. The rows that no group has get tiles of
    the last one, since an epilogue may give them values.
    """
    axis, count = ranges.axis, ranges.part.extent
    slot = Axis(ranges.part.number, sizes.ceildiv(axis.extent, tile) + count)
    group = Axis(slot.number + 1, count + 1)
    _, _, start, end = ranges_of(ends, axis, group)
    tiles = apply("shr", apply("max", end - start, 0) + (tile - 1), tile.bit_length() - 1)
    left = Scan(SUM, (group,), tiles) - ex.index(slot, I32)  # of the group's, from this one on
    first = start + (tiles - left) * tile
    found = {
        "start": first,
        "end": apply("min", first + tile, end),
        "group": apply("min", ex.index(group, I32), ex.index(count - 1, I32)),
    }
    is_own = (left > 0) & (left <= tiles)
    stores = tuple(
        Store(
            Value(f"{name}.{key}", (slot.extent,), ends.value.dtype, ends.value.device),
            (slot,),
            (slot,),
            Reduce(SUM, (group,), ex.where(is_own, x, 0)),
        )
        for key, x in found.items()
    )
    start, end, number = (ex.load(store.out, (slot,)) for store in stores)
    return (
        Kernel((slot,), (group,), stores),
        Ranges(axis, slot, start, end),
        ex.lookup(number, count),
    )
