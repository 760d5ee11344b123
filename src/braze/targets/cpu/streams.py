"""Spells a product of few rows as C. B goes from memory to the multipliers, and is never copied.

The lanes run along the terms. A is copied first, into the order in which B's terms are unpacked.
Each vector of results is then the sums across the lanes of that many columns.
"""

from __future__ import annotations

from braze import sizes
from braze.ir.expr import Expr, Load
from braze.ir.kernel import step_along
from braze.targets.cpu.feeds import Feeds, matrices, moved
from braze.targets.cpu.vectors import Vectors
from braze.targets.cpu.words import FLOATS, is_offset
from braze.tile.text import Text

LINE_BYTES = 64
AHEAD_BYTES = 4096  # of B, that are on their way from memory
SHORT_SUM = 32  # additions to one accumulator, after which it is added to the others so far


class Streams:
    def __init__(self, vectors: Vectors, text: Text) -> None:
        stream = vectors.schedule.stream
        assert stream is not None
        self._v, self._text, self._feeds = vectors, text, Feeds(vectors, text)
        self._stream, self._sweep, self._words = stream, stream.sweep, stream.words
        _, self._m, self._n, self._k = vectors.schedule.kernel.roles
        self._count = len(self._sweep.starts) // self._words.terms  # of the vectors in a step
        left = self._feeds.left
        self._is_offset = isinstance(left, Load) and is_offset(self._words, left)

    def multiply(self, total: str) -> None:
        """Fills `total` at each point of the block."""
        text, m, n, stream = self._text, self._m, self._n, self._stream
        self._v.declare_floats("sums", stream.most_rows, self._sweep.lane.extent)
        self._stage()
        with text.block(f"for (i64 start = {n}_start; start < {n}_end; start += LANES) {{", "}"):
            text.line("for (int r = 0; r < height; r++) EACH_LANE sums[r][lane] = splat_f32(0);")
            with (
                text.block(f"for (int column = 0; column < LANES; column += {stream.columns})"),
                text.block(f"for (int row = 0; row < height; row += {stream.rows}) {{", "}"),
            ):
                self._sum_tile()
            with text.block(f"for (i64 {m} = {m}_start, {n} = start; {m} < {m}_end; {m}++)"):
                text.line(f"{total} = sum_each({self._words.name}, sums[{m} - {m}_start]);")

    def _stage(self) -> None:
        """The last row repeats, to fill the last tile."""
        text, m, sweep, stream = self._text, self._m, self._sweep, self._stream
        height = self._feeds.size(sizes.ceildiv(m.extent, stream.rows) * stream.rows)
        text.line(f"const int height = {height};")
        self._v.declare_floats("staged", sweep.step.extent, stream.most_rows, self._count)
        with text.block("for (int row = 0; row < height; row++) {", "}"):
            text.line(f"const i64 {m} = least({m}_start + row, {m}_end - 1);")
            for is_last in self._feeds.steps(sweep, "0", str(self._k.extent)):
                for v, vector in enumerate(self._vectors(self._feeds.left, is_last)):
                    text.line(f"staged[{sweep.step}][row][{v}] = {vector};")

    def _sum_tile(self) -> None:
        text, n, stream, step = self._text, self._n, self._stream, self._sweep.step
        chains, steps = min(stream.chains, self._count), sizes.hint(step.extent)
        text.line(f"f32v own[{stream.rows}][{stream.columns}][{chains}] = {{0}};")
        if self._is_offset:
            text.line(f"f32v excess[{stream.columns}] = {{0}};")
        for is_last in self._feeds.steps(self._sweep, "0", str(self._k.extent)):
            with text.block(f"UNROLLED (int c = 0; c < {stream.columns}; c++) {{", "}"):
                text.line(f"const i64 {n} = least(start + column + c, {n}_end - 1);")
                self._prefetch()
                for v, vector in enumerate(self._vectors(self._feeds.right, is_last)):
                    self._add_products(v, vector, f"own[r][c][{v % chains}]")
            short = max(SHORT_SUM * chains // self._count, 1)
            if self._feeds.left.type.is_float and steps > 2 * short and not is_last:
                with text.block(f"if ({step} % {short} == {short - 1})"):
                    self._hand_over(chains)
        self._hand_over(chains)

    def _add_products(self, v: int, vector: str, own: str) -> None:
        a = f"staged[{self._sweep.step}][row + r][{v}]"
        with self._text.block(f"UNROLLED (int r = 0; r < {self._stream.rows}; r++)"):
            self._text.line(f"{own} = add_products({self._words.name}, {own}, {a}, {vector});")
        if self._is_offset:
            self._text.line(f"excess[c] = add_excess(excess[c], {vector});")

    def _hand_over(self, chains: int) -> None:
        text, stream, words = self._text, self._stream, self._words.name
        tile = (
            f"(int r = 0; r < {stream.rows}; r++) UNROLLED (int c = 0; c < {stream.columns}; c++)"
        )
        with text.block(f"UNROLLED {tile} {{", "}"):
            found = "own[r][c][0]"
            for chain in range(1, chains):
                found = f"add_sums({words}, {found}, own[r][c][{chain}])"
            found = f"take_offset({found}, excess[c])" if self._is_offset else found
            place = "sums[row + r][column + c]"
            text.line(f"{place} = add_sums({words}, {place}, {found});")
            text.line(f"UNROLLED (int k = 0; k < {chains}; k++) own[r][c][k] = splat_f32(0);")

    def _vectors(self, factor: Expr, is_last: bool) -> list[str]:
        sweep, k = self._sweep, self._k
        if self._words is FLOATS:
            return self._feeds.computed(factor, sweep, is_last=is_last)
        assert isinstance(factor, Load) and isinstance(k.extent, int)
        terms, names = k.extent % sweep.length if is_last else sweep.length, []
        for start in range(0, terms, sweep.length // self._count):
            at = {k: f"{sweep.step} * {sweep.length} + {start}"}
            names.append(f"words_{start}")
            read = self._feeds.along(factor, self._words, at, str(terms - start))
            self._text.line(f"const f32v {names[-1]} = {read};")
        return names

    def _prefetch(self) -> None:
        """The same terms, some columns on. The processor's own fetching restarts at each page."""
        sweep, n, k, columns = self._sweep, self._n, self._k, self._stream.columns
        ahead = 0
        for load in matrices(self._feeds.right, n, k):
            (offset,), size = load.coords, load.value.dtype.itemsize
            if (pitch := step_along(offset, n)) is None:
                continue
            ahead = ahead or -(-AHEAD_BYTES // max(sizes.hint(pitch) * size * columns, 1)) * columns
            start = sizes.substitute(offset, {k: sweep.step * sweep.length}) + ahead * pitch
            run = min(max(sizes.hint(moved(load, k, sweep.length)), 1), sweep.length)
            for skip in range(0, run, LINE_BYTES // size):
                place = self._feeds.size(start + skip)
                self._text.line(f"PREFETCH_SOON({load.value} + ({place}));")
