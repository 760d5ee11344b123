"""Which tiles of attention's scores must be computed, and which of those need no mask."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch

from braze import sizes
from braze.ir import expr as ex
from braze.ir.expr import Expr, apply, where
from braze.ir.ops import MAX, MIN, SUM, Monoid
from braze.ir.template import Template
from braze.ir.types import I32
from braze.lower.builder import Builder, Coords, View, lazy
from braze.sizes import Axis, Size
from braze.targets.protocol import NO_GRANULE

PARTLY_SEEN, WHOLLY_SEEN = 1, 2
# A bias this far below its row's largest is meant to mask, as float16's `finfo.min` is.
MASKING_GAP = 60000
UNDERFLOW = 128  # a score this far below its row's largest has the weight 0 in float32
ROUNDING = 1.01  # allows for the rounding of scores and of their bound
LARGEST = torch.finfo(torch.float32).max


@dataclass(frozen=True)
class Run:
    """`count` tiles, each given by its position in the run. They come in blocks of `unit`."""

    count: Expr
    tile: Callable[[Size], Expr]
    is_unmasked: bool
    unit: int = 1
    is_inside: bool = False


class Sparsity(Protocol):
    @property
    def granule(self) -> int:
        """What the sides of a tile must divide."""

    @property
    def differs_by_head(self) -> bool: ...

    def runs(self, place: Coords, tile: Template, by_keys: bool) -> Sequence[Run]:
        """For the tile of rows that holds `place`: a batch, a head and a query, or else a key."""


@dataclass(frozen=True)
class Listed:
    """A `BlockMask`. For queries and then for keys, it counts and lists the blocks that are partly
    seen, and perhaps those that are wholly seen."""

    tables: Sequence[View | None]
    block: tuple[int, int]
    lengths: Sequence[Size]

    @property
    def granule(self) -> int:
        return min(side & -side for side in self.block)

    @property
    def differs_by_head(self) -> bool:
        return any(table is not None and table.shape[1] != 1 for table in self.tables)

    def runs(self, place: Coords, tile: Template, by_keys: bool) -> Sequence[Run]:
        height, width = self.block[by_keys], self.block[not by_keys]
        row = (*place[:2], sizes.floordiv(place[2], height))
        blocks, unit = sizes.ceildiv(self.lengths[not by_keys], width), width // tile.k

        def run(counts: View, numbers: View, is_unmasked: bool) -> Run:
            def number(step: Size) -> Expr:
                block = _clamped(numbers, (*row, sizes.floordiv(step, unit)), blocks - 1)
                return block * unit + ex.index(sizes.mod(step, unit), I32)

            return Run(_clamped(counts, row, blocks) * unit, number, is_unmasked, unit)

        tables = self.tables[4 * by_keys :][:4]
        pairs = zip(tables[::2], tables[1::2], (False, True), strict=True)
        return [run(counts, numbers, full) for counts, numbers, full in pairs if counts and numbers]


def _clamped(table: View, coords: Coords, most: Size) -> Expr:
    """The tables are data, and may be too short."""
    inside = [sizes.minimum(c, n - 1) for c, n in zip(coords, table.shape, strict=True)]
    number = apply("max", ex.cast(table.at(inside), I32), 0)
    return apply("min", number, ex.index(most, I32))


def block_kinds(
    b: Builder, tables: tuple[View | None, ...], block: tuple[Size, Size], scores: Coords
) -> View:
    """What the lists of a `BlockMask` say of each score, for a kernel that cannot follow them.

    That is 0 for a block that is not listed, or else `PARTLY_SEEN` or `WHOLLY_SEEN`.
    """
    shared = (all(x is None or x.shape[dim] == 1 for x in tables) for dim in (0, 1))
    outer = [1 if is_shared else n for is_shared, n in zip(shared, scores, strict=False)]
    rows, columns = map(sizes.ceildiv, scores[2:], block)

    def marked(kinds: View, counts: View, numbers: View, kind: int) -> View:
        def update(i: Coords) -> tuple[Coords, Expr, Expr]:
            column = ex.lookup(_clamped(numbers, i, columns - 1), columns)
            is_listed = ex.index(i[3], I32) < _clamped(counts, i[:3], columns)
            return (*i[:3], column), ex.const(kind, I32), is_listed

        return b.scatter(kinds, kinds.shape, update)

    kinds = b.compute((*outer, rows, columns), lambda i: ex.const(0, I32))
    for counts, numbers, kind in zip(
        tables[::2], tables[1::2], (PARTLY_SEEN, WHOLLY_SEEN), strict=True
    ):
        kinds = marked(kinds, counts, numbers, kind) if counts and numbers else kinds
    # With one for each key, a kernel along the keys loads them as vectors.
    wide = lazy(
        (*outer, rows, scores[3]), lambda i: kinds.at((*i[:3], sizes.floordiv(i[3], block[1])))
    )
    wide = b.laid_out(wide, range(4))
    return lazy(scores, lambda i: wide.at((*i[:2], sizes.floordiv(i[2], block[0]), i[3])))


@dataclass(frozen=True)
class Banded:
    """Found in each call from an additive `bias`, once for all the layers that share it.

    The tiles between the first that is seen and the last are visited. The bias is not read for
    the first stretch of whole tiles in which it is 0.

    A position is hidden if its bias is -inf, or `gap` below the largest in its row. A head whose
    scores may be far enough apart to `outweigh` that visits every tile.
    """

    b: Builder
    bias: View  # [batch or 1, 1, query, key]
    gap: float = math.inf
    outweighs: View | None = None  # [batch, head, 1, 1]
    granule = NO_GRANULE

    @staticmethod
    def beyond_any_score(b: Builder, bias: View, q: View, scale: float) -> Banded:
        """Reads no key to decide. Of the usual finite masks, only bfloat16's `finfo.min` hides."""
        return Banded.beyond(b, bias, abs(scale) * largest_product(q))

    @staticmethod
    def beyond(b: Builder, bias: View, reach: float) -> Banded:
        """For scores whose magnitude, without the bias, is at most `reach`."""
        gap = 2 * ROUNDING * reach + UNDERFLOW
        return Banded(b, bias, gap if gap < LARGEST else math.inf)

    @staticmethod
    def beyond_these_scores(b: Builder, bias: View, q: View, k: View, scale: float) -> Banded:
        """No product exceeds the longest query's norm times the longest key's.

        They are read only if the bias hides something that another score could outweigh.
        """
        sure = Banded.beyond_any_score(b, bias, q, scale).gap
        is_unsure = b.once(_hides_by_less, bias, sure).at((0, 0, 0, 0)) > 0

        def longest(x: View) -> View:
            def square(i: Coords) -> Expr:
                element = where(is_unsure, x.at(i, is_unsure), 0)
                return element * element

            squares = b.reduce(SUM, x.shape, [3], square)
            return b.reduce(MAX, squares.shape, [2], squares.at)

        queries, keys, group = longest(q), longest(k), sizes.floordiv(q.shape[1], k.shape[1])

        def outweighs(i: Coords) -> Expr:
            key = keys.at((i[0], sizes.floordiv(i[1], group), 0, 0))
            spread = apply("sqrt", queries.at(i) * key) * (2 * ROUNDING * abs(scale))
            return ex.cast(~(spread <= MASKING_GAP - UNDERFLOW), I32)  # which holds for NaN too

        return Banded(b, bias, MASKING_GAP, b.compute(queries.shape, outweighs))

    @property
    def differs_by_head(self) -> bool:
        return self.outweighs is not None

    def runs(self, place: Coords, tile: Template, by_keys: bool) -> Sequence[Run]:
        ends = self.b.once(_band, self.bias, self.gap, tile.m, tile.k, by_keys)
        row = (*place[:2], sizes.floordiv(place[2], tile.m), 0)
        first, first_plain, plain_end, end = (each.at(row) for each in ends)
        if self.outweighs is not None:
            sees_all = self.outweighs.at((*place[:2], 0, 0)) > 0
            count = ex.index(sizes.ceildiv(self.bias.shape[3 - by_keys], tile.k), I32)
            first, end = where(sees_all, 0, first), where(sees_all, count, end)
        return _band_runs(tile, first, first_plain, plain_end, end)


@dataclass(frozen=True)
class Causal:
    """Each of `length` queries sees the keys up to its own."""

    length: Size
    granule = NO_GRANULE
    differs_by_head = False

    def runs(self, place: Coords, tile: Template, by_keys: bool) -> Sequence[Run]:
        start = sizes.floordiv(place[2], tile.m) * tile.m
        diagonal, past = sizes.floordiv(start, tile.k), sizes.ceildiv(start + tile.m, tile.k)
        whole, count = sizes.floordiv(self.length, tile.k), sizes.ceildiv(self.length, tile.k)
        later = (diagonal, sizes.minimum(past, whole), whole, count)
        ends = later if by_keys else (0, 0, diagonal, sizes.minimum(past, count))
        return _band_runs(tile, *(ex.index(end, I32) for end in ends))


@dataclass(frozen=True)
class Stretches:
    """For each query, and then for each key, the first that it meets and their end. Both rise."""

    sides: Sequence[tuple[View, View]]
    granule = NO_GRANULE
    differs_by_head = False

    def runs(self, place: Coords, tile: Template, by_keys: bool) -> Sequence[Run]:
        firsts, ends = self.sides[by_keys]
        top = sizes.floordiv(place[2], tile.m) * tile.m
        bottom = sizes.minimum(top + tile.m, firsts.shape[0]) - 1

        def tiles(x: View, row: Size, *, up: bool) -> Expr:
            return apply("quot", x.at((row,)) + (tile.k - 1) * up, tile.k)

        first, end = tiles(firsts, top, up=False), tiles(ends, bottom, up=True)
        plain = apply("max", tiles(firsts, bottom, up=True), first)
        plain_end = apply("min", tiles(ends, top, up=False), end)
        return _band_runs(tile, first, plain, apply("max", plain_end, plain), end)


def largest_product(q: View) -> float:
    """Of a query and a key, if it is finite."""
    largest = torch.finfo(q.dtype).max
    return min(sizes.bounds(q.shape[3])[1] * largest * largest, LARGEST)


def _band_runs(
    tile: Template, first: Expr, first_plain: Expr, plain_end: Expr, end: Expr
) -> list[Run]:
    """The tiles from `first` to `end`, within which a stretch of whole ones needs no mask."""
    if tile.in_order:
        return [Run(apply("max", end - first, 0), lambda step: first + ex.index(step, I32), False)]
    plain = plain_end - first_plain

    def around(step: Size) -> Expr:
        number = first + ex.index(step, I32)
        return number + where(number >= first_plain, plain, 0)

    return [
        Run(apply("max", end - first, 0) - plain, around, False),
        Run(plain, lambda step: first_plain + ex.index(step, I32), True, is_inside=True),
    ]


def _row_tops(b: Builder, bias: View) -> View:
    return b.reduce(MAX, bias.shape, [3], bias.at)


def _hides(b: Builder, bias: View, gap: float) -> Callable[[Coords, Expr], Expr]:
    """Whether a position is hidden. It is read only where the second argument holds."""
    tops = b.once(_row_tops, bias) if gap < math.inf else None

    def hides(i: Coords, exists: Expr) -> Expr:
        x = bias.at(i, exists)
        is_far = ex.FALSE if tops is None else x - tops.at(i, exists) <= -gap
        return is_far | apply("eq", x, -math.inf)

    return hides


def _hides_by_less(b: Builder, bias: View, gap: float) -> View:
    """1 if some position is hidden by the `MASKING_GAP`, but not by `gap`."""
    likely, surely = _hides(b, bias, MASKING_GAP), _hides(b, bias, gap)
    rows = b.reduce(
        MAX, bias.shape, [3], lambda i: ex.cast(likely(i, ex.TRUE) & ~surely(i, ex.TRUE), I32)
    )
    return b.reduce(MAX, rows.shape, [0, 2], rows.at)


def made_infinite(b: Builder, bias: View) -> View:
    """A boolean mask that has a finite number for False, with -inf instead.

    A row that is all False stays as it is, since the library then attends to all of it.
    """
    tops = b.once(_row_tops, bias)
    return b.compute(
        bias.shape, lambda i: where(bias.at(i) < tops.at(i), -math.inf, bias.at(i)), bias.dtype
    )


def _band(
    b: Builder, bias: View, gap: float, height: int, width: int, by_keys: bool
) -> Sequence[View]:
    """For each row of tiles: its first seen one, its first stretch of zeros, and its end."""
    hides, lengths = _hides(b, bias, gap), bias.shape[2:][:: -1 if by_keys else 1]
    shape = (*bias.shape[:2], *map(sizes.ceildiv, lengths, (height, width)))
    extents = [sizes.minimum(lengths[0], height), width]

    def anywhere(holds: Callable[[Expr, Expr], Expr]) -> View:
        """1 for the tiles that have such an element, by its bias and whether that masks."""

        def term(i: Coords, r: Coords) -> Expr:
            own = (i[2] * height + r[0], i[3] * width + r[1])
            exists = ex.within(own[0], lengths[0]) & ex.within(own[1], lengths[1])
            at = (*i[:2], *own[:: -1 if by_keys else 1])
            return ex.cast(exists & holds(bias.at(at, exists), hides(at, exists)), I32)

        return b.fold(MAX, shape, extents, term)

    def position(monoid: Monoid, holds: Callable[[Coords], Expr]) -> View:
        """The first tile that `holds`, or the one after the last."""
        otherwise, after = (0, 1) if monoid is MAX else (shape[3], 0)

        def term(i: Coords) -> Expr:
            return where(holds(i), ex.index(i[3] + after, I32), ex.index(otherwise, I32))

        return b.reduce(monoid, shape, [3], term)

    seen = anywhere(lambda x, masks: ~masks)
    biased = anywhere(lambda x, masks: masks | apply("ne", x, 0))
    first, end = (position(monoid, lambda i: seen.at(i) > 0) for monoid in (MIN, MAX))

    def is_plain(i: Coords) -> Expr:
        return (biased.at(i) < 1) & ex.within(i[3], sizes.floordiv(lengths[1], width))

    plain = position(MIN, is_plain)
    after = position(MIN, lambda i: ~is_plain(i) & (ex.index(i[3], I32) >= plain.at(i)))
    return first, plain, after, end


def peeled(length: Size, tile: Template) -> list[Run]:
    """All tiles, if the last may be cut short: that one, and then those that need no masks."""
    whole, count = sizes.floordiv(length, tile.k), sizes.ceildiv(length, tile.k)
    if whole in (0, count):
        return []
    return [
        Run(ex.index(count - whole, I32), lambda step: ex.index(whole, I32), False),
        Run(ex.index(whole, I32), lambda step: ex.index(step, I32), False, is_inside=True),
    ]


def dealt(runs: Sequence[Run], part: Axis) -> list[Run]:
    """The share of one of several programs, which take the tiles in turn."""
    parts = sizes.hint(part.extent)

    def share(run: Run) -> Run:
        count = apply("quot", run.count + ex.index(parts - 1 - part, I32), parts)
        return replace(run, count=count, tile=lambda step: run.tile(step * parts + part))

    return list(map(share, runs))
