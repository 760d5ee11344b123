"""Spells Tile code as C. The names that it uses are those of `prelude/`.

A loop along the lanes is printed twice: unrolled over whole vectors, then masked for what is left.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from braze import sizes
from braze.ir.expr import Check, Const, Dot, Expr, Load
from braze.ir.store import Store
from braze.ir.tile import (
    Accumulate,
    Advance,
    Begin,
    Finish,
    Keep,
    Let,
    Loop,
    Multiply,
    Phase,
    Prefetch,
    Recall,
    Span,
    Statement,
    TileCode,
)
from braze.ir.types import LOADABLE
from braze.targets.cpu import dots
from braze.targets.cpu.compiler import ENTRY
from braze.targets.cpu.folds import Folds
from braze.targets.cpu.nodes import Nodes
from braze.targets.cpu.schedule import Chain, CpuSchedule, is_ranged, turned_loads
from braze.targets.cpu.scratch import Scratch
from braze.targets.cpu.vectors import FEWEST_LANES, Lanes, Vectors, applied
from braze.tile.text import Text

LINE_BYTES = 64
TURNED_AHEAD = 32  # columns of a transposed operand that are on their way from memory
_PARAMETERS = "const i64 *args, i64 first, i64 last"


def print_c(code: TileCode[CpuSchedule]) -> str:
    text = Text()
    return _Printer(code, text, Scratch(text)).run()


def lanes_of(code: TileCode[CpuSchedule]) -> int:
    schedules = code.schedule.chain.phases if code.schedule.chain else [code.schedule]
    return max([FEWEST_LANES, *(span.tile for schedule in schedules for span in schedule.spans)])


class _Printer:
    def __init__(self, code: TileCode[CpuSchedule], text: Text, scratch: Scratch) -> None:
        self._code = code
        self._text = text
        self._scratch = scratch
        self._spans = code.schedule.spans
        self._v = Vectors(code.schedule, self._text, scratch)
        self._nodes = Nodes(self._v)
        self._folds = Folds(self._v, self._text)
        self._turned = turned_loads(code.schedule.kernel, code.schedule.transposed)

    def run(self) -> str:
        code, text = self._code, self._text
        head = "static int member" if code.packed else f"int {ENTRY}"
        with text.block(f"{head}({_PARAMETERS}) {{  // {code.name}", "}"):
            for k, value in enumerate(code.buffers):
                element = f"{LOADABLE[value.dtype].name}_t"
                text.line(f"{element} *const {value} = ({element} *)args[{k}];")
            for k, symbol in enumerate((*code.symbols, *code.scalars), len(code.buffers)):
                text.line(f"const i64 {symbol} = args[{k}];")
            insert_before_programs = text.gap()
            with text.block("for (i64 program = first; program < last; program++) {", "}"):
                self._find_blocks()
                with self._in_range():
                    self._block()
            text.line("return 0;")
            if code.schedule.chain is not None:
                insert_before_programs(self._scores(code.schedule.chain))
            if self._scratch.heap_bytes != 0:
                insert_before_programs(f"HEAP({self._v.size(self._scratch.heap_bytes)});")
        if code.packed:
            with text.block(f"int {ENTRY}({_PARAMETERS}) {{", "}"):
                width = 1 + len(code.parameters)
                text.line(f"return run_packed(member, {width}, args, first, last);")
        return str(text)

    def _block(self) -> None:
        code, chain = self._code, self._code.schedule.chain
        if chain is not None:
            before = f"{self._code.schedule.mnk[0].axis}_start * ({self._v.size(chain.pitch)})"
            self._text.line(f"f32_t *const {chain.scores} = scratch - {before};")
            if chain.band is not None:
                self._text.line(f"i64_t {chain.band}[2];")
        for node in (*_kept(code.body), *code.schedule.kernel.mix_order):
            self._v.declare_row(node)
        lanes = self._enter_unlooped()
        for load in self._turned:
            self._turn(load)
        self._statements(code.body, lanes)

    def _scores(self, chain: Chain) -> str:
        """Rows may have any length, so their block comes last in the heap."""
        start = self._scratch.reserve(4 * self._code.schedule.mnk[0].block * chain.pitch)
        return f"f32_t *const scratch = (f32_t *)(heap + {start});"

    def _phase(self, phase: Phase) -> None:
        """Of its own axes, only the first can have several blocks."""
        assert isinstance(phase.schedule, CpuSchedule)
        text, own = self._text, list(phase.schedule.spans[len(self._spans) - 2 :])
        opening = "{"
        if in_blocks := [span for span in own[:1] if not span.is_whole]:
            axis, (start, end), step = own[0].axis, self._ends(own[0]), self._v.size(own[0].block)
            opening = (
                f"for (i64 {axis}_start = {start}; {axis}_start < {end}; {axis}_start += {step}) {{"
            )
        with text.block(opening, "}"):
            for span in own:
                axis, (start, end) = span.axis, self._ends(span)
                if span in in_blocks:
                    text.line(f"const i64 {axis}_end = least({axis}_start + {step}, {end});")
                else:
                    text.line(f"const i64 {axis}_start = {start}, {axis}_end = {end};")
            code = replace(self._code, schedule=phase.schedule, body=phase.body)
            _Printer(code, text, self._scratch)._block()

    def _ends(self, span: Span) -> tuple[str, str]:
        """Of what a phase covers. A band has at least one key, so that a masked row is seen."""
        chain, extent = self._code.schedule.chain, self._v.size(span.axis.extent)
        if chain is None or chain.band is None or span.axis is not self._spans[-1].axis:
            return "0", extent
        first, unit = f"greatest(least({chain.band}[0], {chain.band}[1] - 1), 0)", chain.unit
        end = f"least((greatest({chain.band}[1], 1) + {unit - 1}) / {unit} * {unit}, {extent})"
        return f"{first} / {unit} * {unit}", end

    def _find_blocks(self) -> None:
        blocks, split = self._code.schedule.blocks, self._code.schedule.kernel.split
        if split is not None:
            self._text.line(f"const i64 {split.part} = {self._v.size(blocks[split.axis])};")
        for span in self._spans:
            if is_ranged(self._code.schedule.kernel, span.axis):
                continue
            axis, end = span.axis, self._v.size(span.axis.extent)
            length = self._v.size(span.block)
            if span.share:
                length = f"least((last - program) * {span.share}, {length})"
            if not span.is_whole:
                end = f"least({axis}_start + {length}, {end})"
            start = self._v.size(blocks[axis] * (span.share or span.block))
            self._text.line(f"const i64 {axis}_start = {start}, {axis}_end = {end};")
        for span in (span for span in self._spans if span.share):
            self._text.line(f"program += ({span.axis}_end - {span.axis}_start - 1) / {span.share};")

    @contextmanager
    def _in_range(self) -> Iterator[None]:
        """Opens the loop over the blocks of a group's rows. Its terms are one block."""
        kernel, text = self._code.schedule.kernel, self._text
        if kernel.ranges is None:
            yield
            return
        axis, group = kernel.ranges.axis, kernel.ranges.part
        text.line("i64 begin, end;")
        with text.block("{", "}"):
            text.line(f"const i64 {group} = {group}_start;")
            begin, end = self._nodes.define([kernel.ranges.start, kernel.ranges.end])
            text.line(f"begin = {begin}[0], end = {end}[0];")
        if axis in kernel.folded:
            text.line(f"const i64 {axis}_start = begin, {axis}_end = end;")
            yield
            return
        step = self._v.size(self._code.schedule.mnk[0].block)
        loop = f"i64 {axis}_start = begin; {axis}_start < end; {axis}_start += {step}"
        with text.block(f"for ({loop}) {{", "}"):
            text.line(f"const i64 {axis}_end = least({axis}_start + {step}, end);")
            yield

    def _enter_unlooped(self) -> Lanes:
        lanes = Lanes()
        for span in self._spans:
            if not span.loops:
                self._text.line(f"const i64 {span.axis} = {span.axis}_start;")
                if span.tile > 1 and span.is_ragged:
                    lanes = self._enter_tail(span)
        return lanes

    def _enter_tail(self, span: Span) -> Lanes:
        self._text.line(f"const boolv live = first_lanes({span.axis}_end - {span.axis});")
        return Lanes(1, partial=True)

    def _turn(self, load: Load) -> None:
        """Transposes all that the program will load into a block of its own."""
        (offset,), (outer, inner), line = load.coords, self._spans[-2:], self._text.line
        form, block = LOADABLE[load.value.dtype].name, f"{self._text.name(load)}_block"
        # One spare vector keeps the rows out of each other's cache sets.
        height = sizes.ceildiv(outer.block, inner.tile) * inner.tile
        shape = height, sizes.floordiv(inner.block, inner.tile) + 1
        self._v.declare(f"{form}_r", load.type, block, *shape)
        i, j, step = outer.axis, inner.axis, sizes.coefficient(offset, inner.axis)
        stride, rest = f"({self._v.size(step)})", self._v.size(offset - i - j * step)
        corner = f"{load.value} + ({rest}) + {i}_start + {j}_start * {stride}"
        ahead = TURNED_AHEAD * self._code.schedule.prefetches
        extents = f"{i}_end - {i}_start, {j}_end - {j}_start, {ahead}"
        kinds = f"{form}, i{load.type.bits}, read_{form}"
        line(f"TRANSPOSE({kinds}, {block}, {corner}, {stride}, {extents})")

    def _statements(self, body: Sequence[Statement], lanes: Lanes) -> None:
        begun: set[Expr] = set()
        for statement in body:
            match statement:
                case Loop(span, inner):
                    self._loop(span, inner, lanes)
                case Let(node):
                    for k in self._v.copies(node.axes, lanes):
                        self._let(node, k, lanes)
                case Store():
                    for k in self._v.copies(statement.axes, lanes):
                        self._store(statement, k, lanes)
                case Begin(fold):
                    self._folds.begin(fold, lanes, again=fold in begun)
                    begun.add(fold)
                case Accumulate(fold):
                    self._folds.accumulate(fold, lanes)
                case Phase():
                    self._phase(statement)
                case Multiply():
                    dots.multiply(self._v, self._text)
                case Finish(Dot() as dot):
                    self._v.define(dot, 0, f"({dot.type.value}v){dots.total(self._v)}")
                case Finish(fold):
                    self._folds.finish(fold, lanes)
                case Advance(fold):
                    self._folds.advance(fold, lanes)
                case Prefetch(buffer, offset, soon) if not lanes.partial:
                    per_line = LINE_BYTES // (lanes_of(self._code) * buffer.dtype.itemsize)
                    fetch = "PREFETCH_SOON" if soon else "PREFETCH"
                    for k in range(0, lanes.copies, max(per_line, 1)):
                        self._text.line(f"{fetch}({buffer} + ({self._v.size(offset, k)}));")
                case Keep(node, None):
                    for k in self._v.copies(node.axes, lanes):
                        self._text.line(f"{self._v.in_row(node, k)} = {self._v.use(node, k)};")
                case Keep(node, Store() as place):
                    self._statements([replace(place, body=node)], lanes)
                case Recall(node, None):
                    for k in self._v.copies(node.axes, lanes):
                        self._v.define(node, k, self._v.in_row(node, k))
                case Recall(node, Store() as place):
                    kept = Load(place.out, place.coords, None)
                    for k in self._v.copies(node.axes, lanes):
                        self._v.define(node, k, self._nodes.spelled(kept, k, lanes))

    def _loop(self, span: Span, body: Sequence[Statement], lanes: Lanes) -> None:
        text, axis, end = self._text, span.axis, f"{span.axis}_end{self._early_end(span)}"
        if span.tile == 1:
            with text.block(f"for (i64 {axis} = {axis}_start; {axis} < {end}; {axis}++) {{", "}"):
                self._statements(body, lanes)
            return
        unroll = self._code.schedule.unroll
        step = f"{unroll} * LANES" if unroll > 1 else "LANES"
        with text.block("{", "}"):
            text.line(f"i64 {axis} = {axis}_start;")
            with text.block(f"for (; {axis} + {step} <= {end}; {axis} += {step}) {{", "}"):
                self._statements(body, Lanes(unroll))
            if not span.steps_evenly(span.tile * unroll):
                with text.block(f"for (; {axis} < {end}; {axis} += LANES) {{", "}"):
                    self._statements(body, self._enter_tail(span) if span.is_ragged else Lanes())

    def _early_end(self, span: Span) -> str:
        """A further condition of a ragged sum's loop, if all lanes have the same count."""
        fold = self._code.schedule.kernel.ragged
        if fold is None or span.axis not in fold.over or self._v.lane in fold.count.axes:
            return ""
        return f" && {span.axis} < {self._v.use(fold.count, 0)}[0]"

    def _let(self, node: Expr, k: int, lanes: Lanes) -> None:
        if isinstance(node, Check):
            self._check(node, k, lanes)
        elif isinstance(node, Load) and node in self._turned:
            form = LOADABLE[node.value.dtype].name
            i, j = (f"(u64)({span.axis} - {span.axis}_start)" for span in self._spans[-2:])
            block = f"{self._text.name(node)}_block"
            self._v.define(node, k, f"widen_{form}({block}[{i}][{j} / LANES + {k}])")
        elif not isinstance(node, Const):
            self._v.define(node, k, self._nodes.spelled(node, k, lanes))

    def _check(self, node: Check, k: int, lanes: Lanes) -> None:
        if node.fault in self._code.faults:
            fault = self._code.faults.index(node.fault) + 1
            self._text.line(
                f"if (any({self._v.mask(node.bad, node.axes, k, lanes)})) return {fault};"
            )
        self._v.define(node, k, self._v.use(node.arg, k))

    def _store(self, store: Store, k: int, lanes: Lanes) -> None:
        (offset,), form, text = store.coords, LOADABLE[store.out.dtype].name, self._text
        mask, value = self._v.mask(store.mask, store.axes, k, lanes), self._v.use(store.body, k)
        if self._v.step(offset) == 1:
            address = f"{store.out} + ({self._v.size(offset, k)})"
            guard, masked = ("", "") if mask is None else (f", {mask}", "_if")
            if store.combine is not None:
                old = f"load_{form}{masked}({address}{guard})"
                value = applied(store.combine.op, store.body.type, [old, value])
            text.line(f"store_{form}{masked}({address}, {value}{guard});")
            return
        # One lane at a time and in order, since two of them may hit the same element.
        place = f"{store.out}[{self._v.size(offset, k, 'lane')}]"
        if store.combine is not None:
            old = f"widen_{form}(SPLAT({form}, {place}))"
            value = applied(store.combine.op, store.body.type, [old, value])
        count = "LANES" if self._v.lane in store.axes else "1"
        with text.block(f"for (int lane = 0; lane < {count}; lane++)"):
            guard = "" if mask is None else f"if (({mask})[lane]) "
            text.line(f"{guard}{place} = narrow_{form}({value})[lane];")


def _kept(body: Sequence[Statement]) -> list[Expr]:
    found = [s.node for s in body if isinstance(s, Keep) and s.place is None]
    return found + [n for s in body if isinstance(s, Loop) for n in _kept(s.body)]
