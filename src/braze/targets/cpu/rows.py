"""Spells the rows of A as C, for a step of terms: where they lie, or else their copies."""

from __future__ import annotations

from braze import sizes
from braze.ir.expr import Load
from braze.ir.kernel import step_along
from braze.sizes import Size
from braze.targets.cpu.feeds import Feeds, element_of, form_of
from braze.targets.cpu.vectors import Vectors
from braze.targets.cpu.words import FLOATS, TILE_SIDE, lies_as_words, run_along
from braze.tile.text import Text


class Rows:
    """In scope are the first term, and how many exist: `depth`, which are so many `words`."""

    def __init__(self, vectors: Vectors, text: Text) -> None:
        schedule, self._feeds = vectors.schedule, Feeds(vectors, text)
        assert schedule.panel is not None and isinstance(self._feeds.left, Load)
        self._v, self._text, self._panel = vectors, text, schedule.panel
        self._rows, columns, terms = schedule.mnk
        self._m, self._n, self._k = self._rows.axis, columns.axis, terms.axis
        self._a, self._words, self._lanes = self._feeds.left, self._panel.words, columns.tile
        self._step, self._across = (step_along(self._a.coords[0], x) for x in (self._k, self._m))
        self._is_in_place = self._words is FLOATS or lies_as_words(self._words, self._a, self._k)
        self._run = None if self._is_in_place else run_along(self._a.coords[0], self._k)

    def for_vectors(self) -> tuple[str, str]:
        """Where the row `r` of a tile starts, and how to find its terms."""
        if self._is_in_place:
            return self._in_place()
        row = f"(u64)(least({self._m} + r, {self._m}_end - 1) - {self._m}_start)"
        if self._is_along_terms:
            self._declare_staged()
            return f"(float *)staged[{row}]", "0, 1"
        self._stage_across()
        return f"(float *)staged[{row} / LANES] + {row} % LANES", "0, LANES"

    def for_tiles(self) -> str:
        """Where the first row of a tile starts, and the bytes from one row to the next."""
        self._declare_staged()
        staged = f"(const char *)staged[{self._m} - {self._m}_start]", "sizeof *staged"
        if self._is_whole is None or self._across is None:
            return ", ".join(staged)
        apart = self._v.size(self._across * self._a.value.dtype.itemsize)
        pairs = zip((f"(const char *)({self._feeds.address(self._a)})", apart), staged, strict=True)
        return ", ".join(f"{self._is_whole} ? {own} : {copy}" for own, copy in pairs)

    def stage(self) -> None:
        """For the first panel, the words of a tile's rows."""
        if self._is_in_place or not (self._is_along_terms or self._words.has_tiles):
            return
        text, m, n = self._text, self._m, self._n
        unless = f" && !{self._is_whole}" if self._is_whole else ""
        with text.block(f"if ({n} == {n}_start{unless}) {{", "}"):
            text.line(f"const i64 height = least({m}_end - {m}, {self._panel.rows});")
            if self._step == 1:
                self._stage_rows()
            elif self._is_along_terms:
                self._stage_runs()
            else:
                self._stage_turned()

    @property
    def _is_along_terms(self) -> bool:
        return self._run is not None or None in (self._step, self._across)

    @property
    def _is_whole(self) -> str | None:
        """The condition for AMX to load a tile from A itself, and read nothing beyond."""
        is_words = self._a.value.dtype.itemsize * self._words.terms == 4
        if not (self._words.has_tiles and is_words and self._step == 1) or self._across is None:
            return None
        rows = f"least({self._m}_end - {self._m}, {self._panel.rows})"
        return f"({rows} % {TILE_SIDE} == 0 && depth % {TILE_SIDE * self._words.terms} == 0)"

    def _in_place(self) -> tuple[str, str]:
        text, m, k, (offset,) = self._text, self._m, self._k, self._a.coords
        step, terms = self._step, self._words.terms
        is_turned = self._across == 1 and terms == 1
        if step is not None and is_turned and not sizes.proves_le(step, self._lanes):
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

    def _declare_staged(self) -> None:
        """The spare vector takes what a run writes beyond the step's end."""
        vectors = self._panel.depth // self._words.terms // self._lanes
        self._v.declare_floats("staged", self._rows.block, vectors + 1)

    def _stage_rows(self) -> None:
        """The next tile's arrive meanwhile."""
        text, m, k, feeds, terms = self._text, self._m, self._k, self._feeds, self._words.terms
        term = f"{k} + word * {terms}"
        with (
            text.block("for (i64 r = 0; r < height; r++)"),
            text.block("for (i64 word = 0; word < words; word += LANES) {", "}"),
        ):
            at = {m: f"{m} + r", k: term}
            read = feeds.along(self._a, self._words, at, f"depth - word * {terms}")
            text.line(f"staged[{m} + r - {m}_start][word / LANES] = {read};")
            text.line(f"PREFETCH({feeds.address(self._a, at | {m: f'{at[m]} + height'})});")

    def _stage_runs(self) -> None:
        """Of a convolution's patches. Each vector may overwrite the end of the one before it."""
        text, m, k, feeds, (offset,) = self._text, self._m, self._k, self._feeds, self._a.coords
        run, length = self._run or 1, self._words.terms * self._lanes
        start, own = sizes.substitute(offset, {k: 0}), f"staged[{m} + r - {m}_start]"
        text.line(f"const {form_of(self._a)}_t *patches[{self._panel.rows}];")
        with text.block("for (i64 r = 0; r < height; r++) {", "}"):
            text.line(f"patches[r] = {self._a.value} + ({feeds.size(start, {m: f'{m} + r'})});")
            text.line(f"if (depth % {length}) {own}[depth / {length}] = splat_f32(0);")
        with text.block("for (i64 term = 0, count; term < depth; term += count) {", "}"):
            rest = f"least({run} - (u64)({k} + term) % {run}, depth - term)"
            text.line(f"count = least({rest}, {length});")
            text.line(f"const i64 place = {feeds.size(offset - start, {k: f'{k} + term'})};")
            with text.block("for (i64 r = 0; r < height; r++)"):
                read = feeds.along_from(self._a, self._words, "patches[r] + place", "count")
                place = f"(char *){own} + term * {4 // self._words.terms}"
                text.line(f"store_f32((float *)({place}), {read});")

    def _stage_across(self) -> None:
        """With the lanes along the rows."""
        text, m, count = self._text, self._m, self._panel.depth // self._words.terms
        self._v.declare_floats("staged", sizes.ceildiv(self._rows.block, self._lanes), count + 1)
        with (
            text.block("for (i64 word = 0; word < words; word++)"),
            text.block(f"for (i64 {m} = {m}_start; {m} < {m}_end; {m} += LANES)"),
        ):
            text.line(
                f"staged[(u64)({m} - {m}_start) / LANES][word] = {self._across_rows(str(m))};"
            )

    def _stage_turned(self) -> None:
        text, m = self._text, self._m
        with (
            text.block("for (i64 r = 0; r < height; r += LANES)"),
            text.block("for (i64 start = 0; start < words; start += LANES) {", "}"),
        ):
            text.line("f32v square[LANES];")
            with text.block("for (i64 word = start; word < start + LANES; word++)"):
                text.line(f"square[word - start] = {self._across_rows(f'({m} + r)')};")
            corner = f"&staged[{m} + r - {m}_start][start / LANES]"
            text.line(f"turn({corner}, sizeof *staged / sizeof(f32v), square);")

    def _across_rows(self, first: str) -> str:
        """The word `word` of each row, from the `first` on."""
        m, k, terms = self._m, self._k, self._words.terms
        at, rest = {m: first, k: f"{k} + word * {terms}"}, f"depth - word * {terms}"
        return self._feeds.across(self._a, self._words, m, at, f"{m}_end - {first}", rest)
