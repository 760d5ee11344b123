"""A scatter's sum as a gather: the updates are sorted by their place, and each place adds its own.

The result is written once, with no atomic floats, and has the same bits in every run.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from braze import sizes
from braze.ir import expr as ex
from braze.ir.expr import INT32_LIMIT, Expr, Ragged, apply
from braze.ir.ops import SUM
from braze.ir.program import ALIGNMENT
from braze.ir.store import coordinates
from braze.ir.types import I32, I64
from braze.lower.builder import Builder, Coords, Shape, View
from braze.sizes import Axis, Size

Update: TypeAlias = Callable[[Coords], tuple[Shape, Expr, Expr]]
"""From a coordinate to the place, the element and the mask of one update."""

# On an H200 a sum by exact atomics takes 25 ps an element, and sorting takes 25 us or more.
FEWEST_ELEMENTS = 1 << 20
COMPARISONS_PER_ELEMENT = 8  # that sorting may make, and still be much the cheaper
SHORTEST_CHUNK = 128  # keys
LONG_CHUNK = 2048  # that of some 200,000 rows
SHORTEST_BLOCK = 16  # slices
MANY_SLICES = 1 << 14  # that a symbolic number is taken to reach


@dataclass(frozen=True)
class Slices:
    """The updates as `count` slices. The elements of one go to the same row of the target."""

    target: Shape
    shape: Shape
    update: Update
    within: dict[int, int]  # for each dimension along a slice: from the target's to the updates'

    @staticmethod
    def of(target: Shape, shape: Shape, update: Update) -> Slices:
        place, _, mask = update(i := coordinates(shape))
        deciding = mask.axes.union(*(ex.axes_of(at) for at in place if not isinstance(at, Axis)))
        within = {
            dim: i.index(at)
            for dim, at in enumerate(place)
            if isinstance(at, Axis) and at not in deciding and at.extent == target[dim]
            if place.count(at) == 1
        }
        return Slices(target, shape, update, within)

    @property
    def count(self) -> Size:
        return sizes.product(self._across)

    @property
    def rows(self) -> Size:
        return sizes.product(self._outside(self.target))

    @property
    def widths(self) -> list[Size]:
        return [self.target[dim] for dim in self.within]

    @property
    def chunk(self) -> Size:
        """Keys that are compared with each other. It balances that work with the histogram's.

        For any number of rows, a symbolic chunk leaves at most `SHORTEST_CHUNK` bins for each key.
        """
        if not isinstance(rows := self.rows, int):
            return SHORTEST_CHUNK * (2 + sizes.floordiv(rows, SHORTEST_CHUNK**2))
        balanced = max(2 * math.isqrt(rows), SHORTEST_CHUNK)
        return sizes.power_of_two(int(min(balanced, sizes.bounds(self.count)[1])))

    @property
    def is_worth_sorting(self) -> bool:
        """A symbolic number of slices or rows is taken to be large, whatever its hint."""
        width, chunk = sizes.hint(sizes.product(self.widths)), self.chunk
        elements = width * max(sizes.bounds(self.count)[1], sizes.bounds(self.rows)[1])
        comparisons = chunk if isinstance(chunk, int) else max(sizes.hint(chunk), LONG_CHUNK)
        return elements >= FEWEST_ELEMENTS and comparisons <= COMPARISONS_PER_ELEMENT * width

    def row_at(self, place: Shape) -> Size:
        return sizes.flatten(self._outside(place), self._outside(self.target))

    def at(self, number: Size, inner: Shape) -> tuple[Shape, Expr, Expr]:
        """The update at the coordinates `inner` of one slice."""
        own = dict(zip(self.within.values(), inner, strict=True))
        others = iter(sizes.unflatten(number, self._across))
        return self.update(tuple(own[d] if d in own else next(others) for d in self._dims))

    @property
    def _dims(self) -> range:
        return range(len(self.shape))

    @property
    def _across(self) -> list[Size]:
        return [self.shape[dim] for dim in self._dims if dim not in self.within.values()]

    def _outside(self, coords: Shape) -> list[Size]:
        return [at for dim, at in enumerate(coords) if dim not in self.within]


class _Sorted:
    """A stable counting sort of the slices by row. Those that are masked are left out.

    Each row has a bin for each chunk of slices. A slice comes after those of all earlier bins, and
    after those of its own bin that its chunk has before it.
    """

    def __init__(self, b: Builder, slices: Slices, length: Size) -> None:
        count, chunk = slices.count, slices.chunk
        self._count, self._chunks = count, sizes.ceildiv(count, chunk)
        bins = slices.rows * self._chunks
        padded = sizes.ceildiv(bins + 1, ALIGNMENT) * ALIGNMENT
        self.type = type = I32 if sizes.proves_le(padded + 8 * length, INT32_LIMIT - 1) else I64

        def row(i: Coords) -> Expr:
            place, _, mask = slices.at(i[0], [0] * len(slices.within))
            return ex.where(mask, ex.index(slices.row_at(place), type), -1)

        self.rows = rows = b.compute([count], row)

        def bin_of(i: Coords) -> Size:
            first = apply("max", rows.at(i), 0) * ex.index(self._chunks, type)
            return ex.lookup(first + ex.index(sizes.floordiv(i[0], chunk), type), bins)

        def counted(i: Coords) -> tuple[Shape, Expr, Expr]:
            return [bin_of(i) + 1], ex.const(1, type), rows.at(i) >= 0

        def precedes(i: Coords, r: Coords) -> Expr:
            other = sizes.floordiv(i[0], chunk) * chunk + r[0]
            is_alike = apply("eq", rows.at([other], ex.within(other, count)), rows.at(i))
            return ex.cast(is_alike & ex.at_least(i[0] - 1, other), type)

        def placed(i: Coords) -> tuple[Shape, Expr, Expr]:
            counts = rows.at(i) >= 0
            position = ex.where(counts, starts.at([bin_of(i)]) + ranks.at(i), 0)
            return [ex.lookup(position, length)], ex.index(i[0], type), counts

        def zeros(extent: Size) -> View:
            return b.compute([extent], lambda i: ex.const(0, type))

        histogram = b.scatter(zeros(padded), [count], counted, SUM)
        self._starts = starts = b.scan(SUM, [padded], 0, histogram.at)
        ranks = b.fold(SUM, [count], [chunk], precedes)
        self._order = b.scatter(zeros(length), [count], placed)

    def start(self, row: Size) -> Expr:
        """The position of the first slice of `row`, which is where the row before it ends."""
        return self._starts.at([row * self._chunks])

    def slice_at(self, position: Size) -> Size:
        return ex.lookup(self._order.at([position]), self._count)


def sorted_sum(b: Builder, base: View, slices: Slices) -> View:
    """`base` plus the updates.

    Nearly all slices may belong to one row, as those of a padding token do. So the sorted slices
    are cut into blocks, and a block that lies within one row is added up beforehand.
    """
    likely = max(sizes.hint(slices.count), int(min(sizes.bounds(slices.count)[1], MANY_SLICES)))
    block = max(sizes.power_of_two(math.isqrt(likely) // 2), SHORTEST_BLOCK)
    blocks = sizes.ceildiv(slices.count, block)
    order = _Sorted(b, slices, length := blocks * block)
    shift = block.bit_length() - 1

    def term(position: Size, inner: Shape) -> Expr:
        return ex.cast(slices.at(order.slice_at(position), inner)[1], base.type)

    def block_sum(i: Coords) -> Expr:
        step, ends = Axis(len(i), block), (i[0] * block, i[0] * block + block - 1)
        is_whole = apply("eq", *(order.rows.at([order.slice_at(end)]) for end in ends))
        count = ex.where(is_whole, ex.const(block, order.type), 0)
        return Ragged.sum(step, count, term(ends[0] + step, i[1:]))

    sums = b.compute([blocks, *slices.widths], block_sum).whole
    assert sums is not None

    def total(i: Coords) -> Expr:
        row, inner = slices.row_at(i), [i[dim] for dim in slices.within]
        start, end = order.start(row), order.start(row + 1)
        first = apply("shr", start + (block - 1), shift)
        whole = apply("max", apply("shr", end, shift) - first, 0)
        loose = end - start - whole * block
        step = Axis(len(i), blocks + 2 * block)
        taken = ex.index(step, order.type)
        is_loose, is_block = taken < loose, (taken >= loose) & (taken < loose + whole)
        position = start + taken + ex.where(start + taken < first * block, 0, whole * block)
        single = term(ex.lookup(ex.where(is_loose, position, 0), length), inner)
        number = ex.lookup(ex.where(is_block, first + taken - loose, 0), blocks)
        found = ex.where(is_loose, single, ex.load(sums, (number, *inner), is_block))
        added = base.at(i) + Ragged.sum(step, loose + whole, found)
        return ex.where(start < end, added, base.at(i))  # which keeps a -0.0

    return b.compute(base.shape, total, base.dtype)
