"""Which tiles of attention's scores must be computed, and which of those need no mask."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from braze import sizes
from braze.ir import expr as ex
from braze.ir.expr import Expr, apply, where
from braze.ir.ops import MAX, MIN, Monoid
from braze.ir.template import Template
from braze.ir.types import I32
from braze.lower.attention_tiles import NO_GRANULE
from braze.lower.builder import Builder, Coords, View, lazy
from braze.sizes import Axis, Size

# A bias this far below its row's largest masks. torch passes cuDNN -65504 in place of False.
MASKING_GAP = 60000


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

        def clamped(table: View, coords: Coords, most: Size) -> Expr:
            """The tables are data, and may be too short."""
            inside = [sizes.minimum(c, n - 1) for c, n in zip(coords, table.shape, strict=True)]
            number = apply("max", ex.cast(table.at(inside), I32), 0)
            return apply("min", number, ex.index(most, I32))

        def run(counts: View, numbers: View, is_unmasked: bool) -> Run:
            def number(step: Size) -> Expr:
                block = clamped(numbers, (*row, sizes.floordiv(step, unit)), blocks - 1)
                return block * unit + ex.index(sizes.mod(step, unit), I32)

            return Run(clamped(counts, row, blocks) * unit, number, is_unmasked, unit)

        tables = self.tables[4 * by_keys :][:4]
        pairs = zip(tables[::2], tables[1::2], (False, True), strict=True)
        return [run(counts, numbers, full) for counts, numbers, full in pairs if counts and numbers]


@dataclass(frozen=True)
class Banded:
    """Found in each call from an additive `bias`, once for all the layers that share it.

    The tiles between the first that is seen and the last are visited. The bias is not read for
    the first stretch of whole tiles in which it is 0.
    """

    b: Builder
    bias: View  # of the scores' shape, and the same for each head
    granule = NO_GRANULE
    differs_by_head = False

    def runs(self, place: Coords, tile: Template, by_keys: bool) -> Sequence[Run]:
        batches = any(axis.number == 0 for axis in self.bias.element.axes)
        shape = (self.bias.shape[0] if batches else 1, 1, *self.bias.shape[2:])
        ends = self.b.once(_band, lazy(shape, self.bias.at), tile.m, tile.k, by_keys)
        row = (*place[:2], sizes.floordiv(place[2], tile.m), 0)
        first, first_plain, plain_end, end = (each.at(row) for each in ends)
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


def _band(b: Builder, bias: View, height: int, width: int, by_keys: bool) -> Sequence[View]:
    """For each row of tiles: its first seen one, its first stretch of zeros, and its end."""
    tops, lengths = b.once(_row_tops, bias), bias.shape[2:][:: -1 if by_keys else 1]
    shape = (*bias.shape[:2], *map(sizes.ceildiv, lengths, (height, width)))
    extents = [sizes.minimum(lengths[0], height), width]

    def anywhere(holds: Callable[[Expr, Expr], Expr]) -> View:
        """1 for the tiles that have such an element, by its bias and whether that masks."""

        def term(i: Coords, r: Coords) -> Expr:
            own = (i[2] * height + r[0], i[3] * width + r[1])
            exists = ex.within(own[0], lengths[0]) & ex.within(own[1], lengths[1])
            at = (*i[:2], *own[:: -1 if by_keys else 1])
            x = bias.at(at, exists)
            masks = (x - tops.at(at, exists) <= -MASKING_GAP) | apply("eq", x, -math.inf)
            return ex.cast(exists & holds(x, masks), I32)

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
