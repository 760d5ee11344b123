"""Spells the filling of a panel as C: B for a step of terms, with the lanes along its columns."""

from __future__ import annotations

from braze import sizes
from braze.ir.expr import Load, axes_of
from braze.ir.kernel import step_along
from braze.ir.product import Packing
from braze.sizes import Size
from braze.targets.cpu.feeds import Feeds, element_of, form_of, matrices, moved
from braze.targets.cpu.sweeps import PACKINGS, Sweep
from braze.targets.cpu.vectors import Vectors
from braze.targets.cpu.words import FLOATS, HALVES, PAIRS
from braze.tile.text import Text


class Panels:
    """In scope are the first term and column, and how many exist: `depth` and `columns`."""

    def __init__(self, vectors: Vectors, text: Text) -> None:
        panel = vectors.schedule.panel
        assert panel is not None
        self._v, self._text, self._feeds, self._panel = vectors, text, Feeds(vectors, text), panel
        self._columns = vectors.schedule.mnk[1]
        _, self._m, self._n, self._k = vectors.schedule.kernel.roles
        self._width = panel.vectors * self._columns.tile

    def fill(self) -> str:
        """Gives the panel, which is B itself if that is laid out so. Plans the next's fetches."""
        b, panel, n, k = self._feeds.right, self._panel, self._n, self._k
        if panel.sweep is not None:
            self._v.declare_floats("panel", panel.depth, panel.vectors)
            self._compute(panel.sweep)
            return "(float *)panel"
        assert isinstance(b, Load)
        packed = Packing(self._width, panel.words.terms).offset(n, k)
        is_strided = None not in (step_along(b.coords[0], n), step_along(b.coords[0], k))
        ends_evenly = not is_strided or self._columns.steps_evenly(self._columns.tile)
        is_packed = ends_evenly and axes_of(b.coords[0] - packed).isdisjoint((n, k))
        if is_packed and b.value.dtype.itemsize * panel.words.terms == 4:
            self._plan_fetches(b, 0, 1, panel.depth * self._width)
            return f"(const float *)({self._feeds.address(b)})"
        self._v.declare_floats("panel", panel.depth // panel.words.terms, panel.vectors)
        (self._copy_floats if panel.words is FLOATS else self._copy_words)(b, is_packed)
        return "(float *)panel"

    def _copy_floats(self, b: Load, is_packed: bool) -> None:
        text, n, k, (offset,) = self._text, self._n, self._k, b.coords
        depth, vectors, width, form = (
            self._panel.depth,
            self._panel.vectors,
            self._width,
            form_of(b),
        )
        here, down, across = self._feeds.address(b), step_along(offset, k), step_along(offset, n)
        if (is_packed or across == 1) and down is not None:
            source = f"{here}, {self._v.size(down)}, depth, columns"
            text.line(f"copy_runs_{form}(*panel, {vectors}, {source});")
            self._plan_fetches(b, *((0, 1, depth * width) if is_packed else (down, depth, width)))
            return
        self._clear()
        if down == 1 and across is not None:
            source = f"{here}, ({self._v.size(across)}), depth, columns, 0"
            text.line(f"TRANSPOSE(f32, i32, load_{form}, panel, {source})")
            self._plan_fetches(b, across, width, depth)
            return
        element = element_of(b, self._feeds.address(b, {k: f"{k} + term", n: f"{n} + column"}))
        with (
            text.block("for (i64 term = 0; term < depth; term++)"),
            text.block("for (i64 column = 0; column < columns; column++)"),
        ):
            text.line(f"((float *)panel[term])[column] = {element};")
        text.line("upcoming next = {.per_run = 1};")

    def _clear(self) -> None:
        """A panel that B does not fill."""
        width, vectors = self._width, self._panel.vectors
        if not self._columns.steps_evenly(width):
            with self._text.block(f"for (i64 term = 0; term < depth && columns < {width}; term++)"):
                self._text.line(
                    f"UNROLLED (int v = 0; v < {vectors}; v++) panel[term][v] = splat_f32(0);"
                )

    def _copy_words(self, b: Load, is_packed: bool) -> None:
        text, n, k, feeds, panel = self._text, self._n, self._k, self._feeds, self._panel
        words, terms, vectors = panel.words, panel.words.terms, panel.vectors
        down, across = (step_along(b.coords[0], axis) for axis in (k, n))
        if is_packed:
            assert words is PAIRS
            text.line(f"const i8_t *const bytes = {feeds.address(b)};")
            with text.block(f"for (i64 v = 0; v < words * {vectors}; v++)"):
                text.line("((f32v *)panel)[v] = along_pairs_i8(bytes + v * 2 * LANES, 2 * LANES);")
            self._plan_fetches(b, 0, 1, panel.depth * self._width)
            return
        assert down is not None and across is not None
        term, rest = f"{k} + word * {terms}", f"depth - word * {terms}"
        if down != 1:
            at = {k: term, n: f"{n} + v * LANES"}
            with (
                text.block("for (i64 word = 0; word < words; word++)"),
                text.block(f"UNROLLED (int v = 0; v < {vectors}; v++)"),
            ):
                read = feeds.across(b, words, n, at, "columns - v * LANES", rest)
                text.line(f"panel[word][v] = {read};")
            self._plan_fetches(b, down, panel.depth, self._width)
            return
        at = {k: term, n: f"least({n} + v * LANES + lane, {n}_end - 1)"}
        with (
            text.block(f"for (int v = 0; v < {vectors}; v++)"),
            text.block("for (i64 word = 0; word < words; word += LANES) {", "}"),
        ):
            text.line("f32v square[LANES];")
            text.line(f"EACH_LANE square[lane] = {feeds.along(b, words, at, rest)};")
            text.line(f"turn(&panel[word][v], {vectors}, square);")
        self._plan_fetches(b, across, self._width, panel.depth)

    def _compute(self, sweep: Sweep) -> None:
        text, n, k, panel = self._text, self._n, self._k, self._panel
        text.line(f"const i64 first_term = {k}, first_column = {n};")
        if sweep.axis is k:
            self._compute_along_terms(sweep)
        else:
            self._clear()
            with text.block(f"for (i64 {k} = first_term; {k} < first_term + depth; {k}++) {{", "}"):
                for is_last in self._feeds.steps(sweep, str(n), f"{n} + columns"):
                    (vector,) = self._feeds.computed(self._feeds.right, sweep, is_last=is_last)
                    text.line(f"panel[{k} - first_term][{sweep.step} - {n} / LANES] = {vector};")
        if panel.words.name == HALVES.name:
            text.line(f"pair_rows(*panel, {panel.vectors}, depth);")
        if not (found := matrices(self._feeds.right, n, k)):
            text.line("upcoming next = {.per_run = 1};")
            return
        weights, extents = found[0], {n: self._width, k: panel.depth}
        along, other = (k, n) if sweep.axis is k else (n, k)
        packed = next((count for count in PACKINGS if moved(weights, other, count) != 0), 1)
        length = min(max(sizes.hint(moved(weights, along, extents[along])), 1), extents[along])
        runs = -(-extents[other] // packed)
        self._plan_fetches(weights, moved(weights, other, packed), runs, length)

    def _compute_along_terms(self, sweep: Sweep) -> None:
        """A step of as many columns as there are lanes is squares, and each is then turned."""
        text, n, k, vectors = self._text, self._n, self._k, self._panel.vectors
        self._v.declare_floats("squares", len(sweep.starts), sweep.lane.extent)
        with text.block(f"for (int v = 0; v < {vectors}; v++) {{", "}"):
            for is_last in self._feeds.steps(sweep, str(k), f"{k} + depth"):
                with text.block("for (int column = 0; column < LANES; column++) {", "}"):
                    text.line(
                        f"const i64 {n} = least(first_column + v * LANES + column, {n}_end - 1);"
                    )
                    found = self._feeds.computed(self._feeds.right, sweep, is_last=is_last)
                    for number, vector in enumerate(found):
                        text.line(f"squares[{number}][column] = {vector};")
                row = f"{sweep.step} * {sweep.length} - {k}"
                run = f"s / {sweep.apart} * {sweep.apart} * LANES + s % {sweep.apart}"
                with text.block(f"for (int s = 0; s < {len(found)}; s++)"):
                    text.line(
                        f"turn(&panel[{row} + {run}][v], {sweep.apart * vectors}, squares[s]);"
                    )

    def _plan_fetches(self, b: Load, pitch: Size, runs: int, length: int) -> None:
        """After a block's last panel comes the first of the next program."""
        text, (m, n, k), panel = self._text, (self._m, self._n, self._k), self._panel
        text.line(f"const int beside = {n} + {self._width} < {n}_end;")
        column = f"beside ? {n} + {self._width} : below ? {n}_start : {n}_end"
        term = f"beside ? {k} : below ? {k} + depth : {k}_start"
        start = self._feeds.address(b, {n: column, k: term})
        steps = f"({m}_end - {m}_start + {panel.rows - 1}) / {panel.rows} * words"
        size = b.value.dtype.itemsize
        shape = f"{self._v.size(pitch * size)}, {runs}, {length * size}, {steps}"
        text.line(f"upcoming next = upcoming_of({start}, {shape});")
