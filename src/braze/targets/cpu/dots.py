"""Spells a matrix product as C: the loops that fill a block of totals.

They go over the terms in steps, over the block's columns by panels, and over its rows a few at a
time. In vectors each step is summed apart and then added, which keeps a long float32 sum accurate.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from braze import sizes
from braze.ir.expr import Load, lookups_in
from braze.ir.kernel import step_along
from braze.ir.tile import Span
from braze.targets.cpu.feeds import Feeds
from braze.targets.cpu.panels import Panels
from braze.targets.cpu.rows import Rows
from braze.targets.cpu.schedule import is_ranged
from braze.targets.cpu.streams import Streams
from braze.targets.cpu.vectors import Vectors
from braze.targets.cpu.words import TILE_SIDE, is_offset
from braze.tile.text import Text


def total(vectors: Vectors) -> str:
    """The vector of totals at the current point."""
    _, m, n, _ = vectors.schedule.kernel.roles
    return f"totals[{m} - {m}_start][(u64)({n} - {n}_start) / LANES]"


def multiply(vectors: Vectors, text: Text) -> None:
    """If the number of rows is a symbol, each call takes the loops that suit it."""
    schedule, (rows, columns, _) = vectors.schedule, vectors.schedule.mnk
    # One spare vector keeps the rows out of each other's cache sets.
    pitch = sizes.hint(columns.block) // columns.tile + 1
    vectors.declare_floats("totals", rows.block, pitch)
    if schedule.stream is None:
        _Dots(vectors, text, pitch).multiply()
    elif schedule.panel is None:
        Streams(vectors, text).multiply(total(vectors))
    else:
        is_few = f"{vectors.size(rows.axis.extent)} <= {schedule.stream.most_rows}"
        with text.block(f"if ({is_few}) {{", "}"):
            Streams(vectors, text).multiply(total(vectors))
        with text.block("else {", "}"):
            _Dots(vectors, text, pitch).multiply()


class _Dots:
    def __init__(self, vectors: Vectors, text: Text, pitch: int) -> None:
        schedule, self._feeds = vectors.schedule, Feeds(vectors, text)
        assert schedule.panel is not None and isinstance(self._feeds.left, Load)
        self._v, self._text, self._panel, self._pitch = vectors, text, schedule.panel, pitch
        self._rows, self._columns, terms = schedule.mnk
        self._m, self._n, self._k = self._rows.axis, self._columns.axis, terms.axis
        self._a, self._words, self._left = self._feeds.left, self._panel.words, Rows(vectors, text)
        self._lanes = self._columns.tile
        self._width = self._panel.vectors * self._lanes

    def multiply(self) -> None:
        text, k, depth, terms = self._text, self._k, self._panel.depth, self._words.terms
        steps = f"i64 {k} = {k}_start; {k} < {k}_end || {k} == {k}_start; {k} += {depth}"
        if self._words.has_tiles:
            text.line("configure_tiles();")
        with text.block(f"for ({steps}) {{", "}"):
            text.line(f"const i64 depth = least({k}_end - {k}, {depth});")
            text.line(f"const i64 words = (depth + {terms - 1}) / {terms};")
            text.line(f"const int below = {k} + depth < {k}_end;")
            (self._in_tiles if self._words.has_tiles else self._in_vectors)()
        if self._words.has_tiles:
            text.line("release_tiles();")

    def _in_vectors(self) -> None:
        text, k, (row, places) = self._text, self._k, self._left.for_vectors()
        with self._each_panel() as panel:
            excess = "0"
            if is_offset(self._words, self._a):
                text.line(f"f32v {(excess := 'excess')}[MOST_VECTORS];")
                text.line(f"find_excess(excess, {panel}, {self._panel.vectors}, words);")
            with self._each_tile():
                text.line("const float *a[MOST_ROWS];")
                with text.block(f"UNROLLED (int r = 0; r < {self._panel.rows}; r++)"):
                    text.line(f"a[r] = {row};")
                self._calls(f"{k} > {k}_start, {excess}, a, {places}, {panel}")

    def _in_tiles(self) -> None:
        text, m, k, vectors = self._text, self._m, self._k, self._panel.vectors
        words = "SIGNED_QUADS" if self._a.value.dtype is torch.int8 else self._words.name
        rows = self._left.for_tiles()
        self._v.declare_floats("last_words", TILE_SIDE * vectors)
        with self._each_panel() as panel:
            text.line(f"copy_last_words(last_words, {panel}, {vectors}, words);")
            with self._each_tile():
                shape = f"{m}_end - {m} > SIDE, columns > SIDE, &{total(self._v)}, {self._pitch}"
                operands = f"{k} > {k}_start, {rows}, {panel}, last_words, {vectors}, words"
                text.line(f"multiply_tiles({words}, {shape}, {operands}, &next);")

    @contextmanager
    def _each_panel(self) -> Iterator[str]:
        text, n, width = self._text, self._n, self._width
        with text.block(f"for (i64 {n} = {n}_start; {n} < {n}_end; {n} += {width}) {{", "}"):
            text.line(f"const i64 columns = least({n}_end - {n}, {width});")
            yield Panels(self._v, text).fill()

    @contextmanager
    def _each_tile(self) -> Iterator[None]:
        m, rows = self._m, self._panel.rows
        with self._text.block(f"for (i64 {m} = {m}_start; {m} < {m}_end; {m} += {rows}) {{", "}"):
            self._left.stage()
            if self._v.schedule.prefetches:
                self._prefetch_results()
            yield

    def _prefetch_results(self) -> None:
        """During the last terms: what the epilogue will touch, since it has little to compute."""
        m, n, rows = self._m, self._n, self._panel.rows
        place = {m: f"{m} + r", n: f"{n} + column"}
        for value, at in dict.fromkeys(self._v.schedule.kernel.accesses):
            if step_along(at, n) == 1 and step_along(at, m) not in (0, None) and not lookups_in(at):
                self._text.line(
                    f"if (!below) EACH_LINE({rows}, {self._width}, {value}) "
                    f"PREFETCH({value} + ({self._feeds.size(at, place)}));"
                )

    def _calls(self, operands: str) -> None:
        """One inner loop for each shape of tile. The last rows repeat to fill theirs."""
        m, rows, vectors = self._m, self._panel.rows, self._panel.vectors
        heights, widths = (
            _sides(self._rows, rows, 2),
            _sides(self._columns, self._width, self._lanes),
        )
        if is_ranged(self._v.schedule.kernel, m):
            heights = list(range(2, rows + 1, 2))
        if not isinstance(self._n.extent, int):
            widths = [self._width]
        shapes = [(height, width) for width in widths for height in heights]
        for number, (height, width) in enumerate(shapes):
            fits = [f"{m}_end - {m} <= {height}"] * (height != heights[-1])
            fits += [f"columns <= {width}"] * (width != widths[-1])
            guard = "else " * bool(number) + (f"if ({' && '.join(fits)}) " if fits else "")
            tile = f"{height}, {width // self._lanes}, &{total(self._v)}, {self._pitch}"
            arguments = f"{self._words.name}, {tile}, {operands}, {vectors}, words, &next"
            self._text.line(f"{guard}multiply({arguments});")


def _sides(span: Span, whole: int, unit: int) -> list[int]:
    """The lengths that a tile can have along `span`, rounded up to multiples of `unit`."""
    extent = span.axis.extent
    if not isinstance(extent, int):
        return list(range(unit, whole + 1, unit))
    last = -(-(extent % whole or whole) // unit) * unit
    return sorted({last, whole if extent > whole else last})
