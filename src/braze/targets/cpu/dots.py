"""Spells a matrix product as C: the loops that fill a block of totals.

They go over the terms in steps, over the block's columns by panels, and over its rows a few at a
time. Each step is summed apart and then added, which keeps a long sum accurate.
"""

from __future__ import annotations

from braze import sizes
from braze.ir.expr import Load, lookups_in
from braze.ir.kernel import step_along
from braze.ir.tile import Span
from braze.sizes import Size
from braze.targets.cpu.feeds import Feeds, element_of, form_of
from braze.targets.cpu.panels import Panels
from braze.targets.cpu.streams import Streams
from braze.targets.cpu.vectors import Vectors
from braze.targets.cpu.words import FLOATS, is_offset, lies_as_words, run_along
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
        self._a, self._words = self._feeds.left, self._panel.words
        self._lanes = self._columns.tile
        self._width = self._panel.vectors * self._lanes
        self._run = run_along(self._a.coords[0], self._k) if self._words is not FLOATS else None
        self._is_in_place = self._words is FLOATS or lies_as_words(self._words, self._a, self._k)

    def multiply(self) -> None:
        text, (m, n, k), depth = self._text, (self._m, self._n, self._k), self._panel.depth
        steps = f"i64 {k} = {k}_start; {k} < {k}_end || {k} == {k}_start; {k} += {depth}"
        with text.block(f"for ({steps}) {{", "}"):
            terms = self._words.terms
            text.line(f"const i64 depth = least({k}_end - {k}, {depth});")
            text.line(f"const i64 words = (depth + {terms - 1}) / {terms};")
            text.line(f"const int below = {k} + depth < {k}_end;")
            row, places = self._left() if self._is_in_place else self._left_words()
            with text.block(
                f"for (i64 {n} = {n}_start; {n} < {n}_end; {n} += {self._width}) {{", "}"
            ):
                text.line(f"const i64 columns = least({n}_end - {n}, {self._width});")
                panel, excess = Panels(self._v, text).fill(), "0"
                if is_offset(self._words, self._a):
                    text.line(f"f32v {(excess := 'excess')}[MOST_VECTORS];")
                    text.line(f"find_excess(excess, {panel}, {self._panel.vectors}, words);")
                rows = self._panel.rows
                with text.block(f"for (i64 {m} = {m}_start; {m} < {m}_end; {m} += {rows}) {{", "}"):
                    self._stage_rows()
                    text.line("const float *a[MOST_ROWS];")
                    with text.block(f"UNROLLED (int r = 0; r < {rows}; r++)"):
                        text.line(f"a[r] = {row};")
                    self._prefetch_results()
                    self._calls(f"{k} > {k}_start, {excess}, a, {places}, {panel}")

    def _prefetch_results(self) -> None:
        """During the last terms: what the epilogue will touch, since it has little to compute."""
        m, n, rows = self._m, self._n, self._panel.rows
        place = {m: f"{m} + r", n: f"{n} + column"}
        for value, at in dict.fromkeys(self._v.schedule.kernel.accesses):
            if step_along(at, n) == 1 and step_along(at, m) not in (0, None) and not lookups_in(at):
                self._text.line(
                    f"if (!below) EACH_LINE({rows}, {self._width}) "
                    f"PREFETCH({value} + ({self._feeds.size(at, place)}));"
                )

    def _calls(self, operands: str) -> None:
        """One inner loop for each shape of tile. The last rows repeat to fill theirs."""
        m, rows, vectors = self._m, self._panel.rows, self._panel.vectors
        heights, widths = (
            _sides(self._rows, rows, 2),
            _sides(self._columns, self._width, self._lanes),
        )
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

    def _left(self) -> tuple[str, str]:
        """Where the row `r` starts, and how to find its terms."""
        text, m, k, (offset,) = self._text, self._m, self._k, self._a.coords
        step, across = step_along(offset, k), step_along(offset, m)
        terms = self._words.terms
        if (
            step is not None
            and across == 1
            and terms == 1
            and not sizes.proves_le(step, self._lanes)
        ):
            return self._grouped(step)
        if step is None:
            along = offset - sizes.substitute(offset, {k: 0})
            self._v.scratch.declare("i64", 8, "places", self._panel.depth)
            if terms == 1:
                with text.block("for (i64 term = 0; term < depth; term++)"):
                    text.line(f"places[term] = {self._feeds.size(along, {k: f'{k} + term'})};")
            else:
                place = self._feeds.size(along, {k: f"{k} + word * {terms}"})
                with text.block("for (i64 word = 0; word < words; word++)"):
                    text.line(f"places[word] = ({place}) / {terms};")
            offset -= along
        row = f"least({m} + r, {m}_end - 1)"
        if form_of(self._a) != "f32" and terms == 1:
            self._widen(f"{self._a.value} + ({self._v.size(offset)})", step)
            return f"(float *)widened[{row} - {m}_start]", "0, 1"
        start = f"{self._a.value} + ({self._feeds.size(offset, {m: row})})"
        start = start if terms == 1 else f"(const float *)({start})"
        return start, "places, 0" if step is None else f"0, {self._v.size(step)}"

    def _grouped(self, step: Size) -> tuple[str, str]:
        """Each term is in a cache line of its own, so gather the rows that fit one vector."""
        text, m, group = self._text, self._m, self._lanes // self._panel.rows * self._panel.rows
        count = sizes.floordiv(self._rows.block, group) + 1
        self._v.declare_floats("groups", count, self._panel.depth + 1)
        with text.block(f"for (i64 {m} = {m}_start; {m} < {m}_end; {m} += {group})"):
            source = f"{self._feeds.address(self._a)}, {self._v.size(step)}, depth, {m}_end - {m}"
            own = f"groups[({m} - {m}_start) / {group}]"
            text.line(f"copy_runs_{form_of(self._a)}({own}, 1, {source});")
        within = f"(u64)({m} - {m}_start)"
        return f"(float *)groups[{within} / {group}] + {within} % {group} + r", "0, LANES"

    def _widen(self, start: str, step: Size | None) -> None:
        """The rows are read once for each panel, so they are made float32 beforehand."""
        text, m, vectors = self._text, self._m, self._panel.depth // self._lanes
        row = f"widened[{m} - {m}_start]"
        self._v.declare_floats("widened", self._rows.block, vectors + 1)
        with text.block(f"for (i64 {m} = {m}_start; {m} < {m}_end; {m}++)"):
            if step == 1:
                text.line(f"copy_runs_{form_of(self._a)}({row}, {vectors}, {start}, 0, 1, depth);")
                return
            place = "places[term]" if step is None else f"term * ({self._v.size(step)})"
            with text.block("for (i64 term = 0; term < depth; term++)"):
                text.line(f"((float *){row})[term] = {element_of(self._a, f'{start} + {place}')};")

    def _stage_rows(self) -> None:
        """For the first panel, the words of a tile's rows. The next tile's arrive meanwhile."""
        text, (m, n, k), feeds, words = (
            self._text,
            (self._m, self._n, self._k),
            self._feeds,
            self._words,
        )
        if self._is_in_place or self._run is None:
            return
        if step_along(self._a.coords[0], k) is None:
            self._stage_runs()
            return
        rows, term = self._panel.rows, f"{k} + word * {words.terms}"
        with (
            text.block(
                f"for (i64 r = 0; r < least({m}_end - {m}, {rows}) && {n} == {n}_start; r++)"
            ),
            text.block("for (i64 word = 0; word < words; word += LANES) {", "}"),
        ):
            read = feeds.along(
                self._a, words, {m: f"{m} + r", k: term}, f"depth - word * {words.terms}"
            )
            text.line(f"staged[{m} + r - {m}_start][word / LANES] = {read};")
            text.line(f"PREFETCH({feeds.address(self._a, {m: f'{m} + r + {rows}', k: term})});")

    def _stage_runs(self) -> None:
        """Likewise for a convolution. Each vector may overwrite the end of the one before it."""
        text, m, n, k, words = self._text, self._m, self._n, self._k, self._words
        rest = f"least({self._run} - (u64)({k} + term) % {self._run}, depth - term)"
        terms = f"i64 term = 0, count; term < depth && {n} == {n}_start; term += count"
        with text.block(f"for ({terms}) {{", "}"):
            text.line(f"count = least({rest}, {words.terms} * LANES);")
            with text.block(f"for (i64 r = 0; r < least({m}_end - {m}, {self._panel.rows}); r++)"):
                read = self._feeds.along(self._a, words, {m: f"{m} + r", k: f"{k} + term"}, "count")
                place = f"(float *)staged[{m} + r - {m}_start] + term / {words.terms}"
                text.line(f"store_f32({place}, {read});")

    def _left_words(self) -> tuple[str, str]:
        """They are copied, with the lanes along the terms if those are contiguous."""
        text, m, k, feeds, words = self._text, self._m, self._k, self._feeds, self._words
        at, rest = {k: f"{k} + word * {words.terms}"}, f"depth - word * {words.terms}"
        count, row = (
            self._panel.depth // words.terms,
            f"(u64)(least({m} + r, {m}_end - 1) - {m}_start)",
        )
        if self._run is not None:
            self._v.declare_floats("staged", self._rows.block, count // self._lanes + 1)
            return f"(float *)staged[{row}]", "0, 1"
        self._v.declare_floats("staged", sizes.ceildiv(self._rows.block, self._lanes), count + 1)
        with (
            text.block("for (i64 word = 0; word < words; word++)"),
            text.block(f"for (i64 {m} = {m}_start; {m} < {m}_end; {m} += LANES)"),
        ):
            read = feeds.across(self._a, words, m, at, f"{m}_end - {m}", rest)
            text.line(f"staged[(u64)({m} - {m}_start) / LANES][word] = {read};")
        return f"(float *)staged[{row} / LANES] + {row} % LANES", "0, LANES"


def _sides(span: Span, whole: int, unit: int) -> list[int]:
    """The lengths that a tile can have along `span`, rounded up to multiples of `unit`."""
    extent = span.axis.extent
    if not isinstance(extent, int):
        return list(range(unit, whole + 1, unit))
    last = -(-(extent % whole or whole) // unit) * unit
    return sorted({last, whole if extent > whole else last})
