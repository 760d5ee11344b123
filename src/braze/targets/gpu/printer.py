"""Spells Tile code as Triton."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from braze import sizes
from braze.hardware import Gpu
from braze.ir.expr import (
    UNMASKED,
    Apply,
    Check,
    Const,
    Dot,
    Expr,
    Index,
    Load,
    Scalar,
    Scores,
    Test,
    Value,
    const,
    is_converted_byte,
    is_op,
)
from braze.ir.kernel import step_along, volume
from braze.ir.ops import MAX, MIN, SUM
from braze.ir.program import ALIGNMENT
from braze.ir.store import Store
from braze.ir.tile import (
    PROGRAM,
    Accumulate,
    Advance,
    Barrier,
    Begin,
    Feed,
    Finish,
    InPlane,
    Let,
    Loop,
    Multiply,
    Section,
    Span,
    SparseLoop,
    Statement,
    TileCode,
    bodies_of,
)
from braze.ir.types import BOOL, F32, LOADABLE
from braze.ir.walk import walk
from braze.sizes import Axis, Mod, Size
from braze.targets.gpu import dependent_launch as overlap
from braze.targets.gpu import division, instructions
from braze.targets.gpu.dots import DOT_IN_PARTS, LOAD_SHIFTED, Dots
from braze.targets.gpu.folds import PER_THREAD, Folds
from braze.targets.gpu.pairs import PICK_MEMBERS, picked
from braze.targets.gpu.power import POWER
from braze.targets.gpu.schedule import GpuSchedule
from braze.targets.gpu.tiles import TYPES, Tiles, applied, element, full
from braze.targets.protocol import Variant
from braze.tile.text import Text

HEADER = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice
"""

# A search with 32 probes a round, since each round waits for memory.
_FIND_ROW = """
@triton.jit
def find_row(table, rows, width, program):
    row, count = rows * 0, rows
    while count > 1:
        count = (count + 31) // 32
        probes = row + tl.arange(0, 32) * count
        starts = tl.load(table + probes * width, probes < rows, other=1 << 62)
        row += (tl.sum((starts <= program).to(tl.int32)) - 1) * count
    return table + row * width
"""

# The last bits of 1.5 * 2**23 count units. Converting a byte takes as long as 8 additions.
_BYTE_TO_FLOAT = "({} + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0"

_ATOMICS = {SUM: "tl.atomic_add", MAX: "tl.atomic_max", MIN: "tl.atomic_min"}


def print_triton(code: TileCode[GpuSchedule], variant: Variant, gpu: Gpu) -> str:
    return Printer(code, variant, gpu).run()


def _step(size: Size, axis: Axis) -> Size | None:
    """Along `axis`, or along the innermost one joined in it, if that is longer than a vector."""
    inner = (x for x in sizes.atoms_of(size) if isinstance(x, Mod) and x.left is axis)
    run = next((x for x in inner if sizes.hint(x.right) > PER_THREAD), None)
    return step_along(size, axis) if run is None else sizes.coefficient(size, run)


def _widened(node: Load, stored: str) -> str:
    if node.type is BOOL:
        return f"{stored} != 0"
    return stored + f".to({TYPES[node.type]})" * LOADABLE[node.value.dtype].is_narrow


def _narrowed(value: str, dtype: torch.dtype) -> str:
    form, stored = LOADABLE[dtype], element(dtype)
    if dtype is torch.float8_e5m2:  # it is rounded already, and converting would lose an infinity
        top = f"({value}.to(tl.float16).to(tl.uint16, bitcast=True) >> 8).to(tl.uint8)"
        return f"{top}.to({stored}, bitcast=True)"
    return value + f".to({stored})" * (form.is_narrow or form.type is BOOL)


class Printer:
    header = HEADER

    def __init__(self, code: TileCode[GpuSchedule], variant: Variant, gpu: Gpu) -> None:
        self._gpu = gpu
        self._code = code
        self._variant = variant
        self._text = Text()
        self._use = self._text.name
        self._follow(code.schedule)
        self._is_unmasked = False
        self._fenced = False
        self._reread: frozenset[Value] = frozenset()  # by any sweep so far
        self._loop: Loop | None = None

    def _follow(self, schedule: GpuSchedule, layout: str | None = None) -> None:
        self._schedule = schedule
        self._tiles = Tiles(schedule, self._variant, self._text, layout)
        self._folds = Folds(self._tiles, self._text, self._gpu.warp)
        self._dots = Dots(self._tiles, self._text, self._variant, self._statements, self._stored)

    def _kernel(self) -> None:
        code = self._code
        self._folds.define_combiners(code.schedule.kernel.nodes)
        parameters = "table, rows" if code.packed else ", ".join(map(str, code.parameters))
        with self._function(code.name, parameters):
            for alias in code.schedule.aliases:
                pointer = f"{alias.buffer}.to(tl.pointer_type({element(alias.words.dtype)}))"
                self._text.line(f"{alias.words} = tl.multiple_of({pointer}, {alias.alignment})")
            for line in overlap.opening(code, self._variant, self._gpu):
                self._text.line(line)
            self._dots.describe()
            with self._programs(), self._blocks():
                if (edge := code.schedule.edge) is None:
                    self._statements(code.body)
                else:
                    self._inside_or_at(next(x for x in code.schedule.spans if x.axis is edge))

    @contextmanager
    def _blocks(self) -> Iterator[None]:
        """Opens the scope of a program's blocks, which it skips if it has a range with no rows."""
        kernel, blocks = self._schedule.kernel, self._schedule.blocks
        skipping: AbstractContextManager[None] = nullcontext()
        if (ranges := kernel.ranges) is not None:
            number = blocks.get(ranges.part, blocks[ranges.axis])
            self._text.line(f"{ranges.part} = {self._tiles.size(number)} + 0 * {PROGRAM}")
            self._statements([Let(node) for node in walk(kernel.bounds)])
            if ranges.part not in blocks:
                skipping = self._text.block(
                    f"if {self._use(ranges.start)} < {self._use(ranges.end)}:"
                )
        with skipping:
            self._tiles.find_blocks()
            yield

    def _inside_or_at(self, edge: Span) -> None:
        with self._tiles.at_edge(edge):
            self._statements(self._code.body)
        self._tiles.inside, self._fenced, self._reread = edge, False, frozenset()
        with self._text.block("else:"):
            self._statements(self._code.body)

    def _function(self, name: str, parameters: str) -> AbstractContextManager[None]:
        self._text.line("")
        self._text.line("@triton.jit")
        return self._text.block(f"def {name}({parameters}):")

    def run(self) -> str:
        code, text = self._code, self._text
        self._kernel()
        helpers = {
            **instructions.definitions(
                self._gpu, code.schedule.multiplies, bool(code.schedule.halves)
            ),
            "prefetch(": overlap.PREFETCH,
            "find_row(": _FIND_ROW,
            "divide(": division.DIVIDE,
            "power(": POWER,
            "load_shifted(": LOAD_SHIFTED,
            "pick_members(": PICK_MEMBERS,
            "dot_in_parts(": DOT_IN_PARTS,
        }
        body = str(text).replace(f"def {code.name}(", "")
        body += POWER * ("power(" in body)  # which calls another
        return self.header + "".join(h for call, h in helpers.items() if call in body) + str(text)

    def _programs(self) -> AbstractContextManager[None]:
        """Opens the scope of one program. A resident one's loads run ahead into the next."""
        schedule, first = self._code.schedule, f"tl.program_id(0){self._tiles.widening}"
        takes_turns = schedule.grid != schedule.programs
        if self._code.packed or not takes_turns:
            self._text.line(f"{PROGRAM} = {first}")
            first = str(PROGRAM)
        if self._code.packed:
            self._unpack()
        if not takes_turns:
            return nullcontext()
        steps = ", ".join([first, *map(self._tiles.size, (schedule.programs, schedule.resident))])
        steps += ", flatten=True" * (schedule.stages > 1)
        return self._text.block(f"for {PROGRAM} in tl.range({steps}):")

    def _unpack(self) -> None:
        code, line, index = self._code, self._text.line, TYPES[self._tiles.index_type]
        line(f"row = find_row(table, rows, {1 + len(code.parameters)}, {PROGRAM})")
        line(f"{PROGRAM} -= tl.load(row).to({index})")
        for k, parameter in enumerate(code.parameters, 1):
            word = f"tl.load(row + {k})"
            if isinstance(parameter, Value):
                word += f".to(tl.pointer_type({element(parameter.dtype)}))"
                word = f"tl.multiple_of({word}, {ALIGNMENT})" if self._variant.aligned else word
            line(f"{parameter} = {word}" + f".to({index})" * (parameter in code.symbols))

    def _statements(self, body: Sequence[Statement]) -> None:
        # These all start before any waits for its tail.
        nodes = (statement.node for statement in body if isinstance(statement, Let))
        tailed = [node for node in nodes if isinstance(node, Load) and self._tiles.overruns(node)]
        for load in tailed:
            self._text.line(f"{self._use(load)}_stop = {self._tiles.last_vector(load)}")
            self._text.line(f"{self._use(load)} = {self._load(load, f'{self._use(load)}_stop')}")
        for load in tailed:
            self._load_tail(load)
        checks: list[Check] = []
        for statement in body:
            if isinstance(statement, Store) or bodies_of(statement):
                self._assert(checks)
            match statement:
                case Loop():
                    header, start = self._tiles.loop_header(statement)
                    self._loop, self._reread = statement, self._reread | statement.again
                    with self._text.block(header):
                        self._tiles.enter(statement.span, start)
                        self._statements(statement.body)
                    self._loop, self._fenced = None, False
                case SparseLoop():
                    self._sparse_loop(statement)
                case InPlane(spans, inside):
                    with self._tiles.in_plane(spans):
                        self._statements(inside)
                case Feed():
                    self._dots.feed(statement)
                case Let(Scores() as scores):
                    self._dots.score(scores)
                case Accumulate(Dot() as dot):
                    self._dots.accumulate(dot)
                case Barrier():
                    self._text.line("tl.debug_barrier()")
                case Section(axis, blocks, own):
                    block = self._tiles.size(self._schedule.blocks[axis])
                    test = f"({block} >= {blocks.start}) & ({block} < {blocks.stop})"
                    with self._text.block(f"if {test}:"):
                        self._statements(own)
                    self._fenced = False
                case Let(node) if node not in tailed:
                    self._text.line(f"{self._use(node)} = {self._value(node)}")
                    checks += [node] if isinstance(node, Check) else []
                case Store():
                    self._store(statement)
                case Begin(Dot() as dot):
                    self._dots.begin(dot)
                case Multiply():
                    self._dots.multiply(statement)
                case Finish(Dot() as dot):
                    self._dots.finish(dot, body[: body.index(statement)])
                case Begin(fold):
                    self._folds.begin(fold)
                case Accumulate(fold):
                    self._folds.accumulate(fold)
                case Finish(fold):
                    self._folds.finish(fold)
                case Advance(fold):
                    self._folds.advance(fold)
        self._assert(checks)

    def _assert(self, checks: list[Check]) -> None:
        """Empties `checks`. A checked value is harmless even if it is bad, so its assertion can
        wait until the loads are under way, none of which could start before it had passed."""
        for node in checks:
            if node.fault.on_gpu and node.fault in self._code.faults:
                bad = self._tiles.mask(node.bad.axes, node.bad)
                self._text.line(f"tl.device_assert(~({bad}), {node.fault.message!r})")
        checks.clear()

    def _sparse_loop(self, loop: SparseLoop) -> None:
        line, span, visit = self._text.line, loop.span, loop.visit
        first, following = self._use(visit.tile), self._use(loop.following)
        number, index = f"{span.axis}_next", f".to({TYPES[self._tiles.index_type]})"
        if moves := visit.step in loop.following.axes:
            line(f"{number} = {first}")
        else:  # Triton 3.6 cannot pipeline a loop that hands on what it did not compute
            number = f"tl.where({visit.step} == 0, {first}, {following})"
        self._is_unmasked = visit.is_unmasked
        self._tiles.inside = span if visit.is_inside else None
        with self._text.block(f"for {visit.step} in range({self._use(visit.count)}{index}):"):
            self._tiles.enter(span, f"{number}{index} * {span.tile}")
            self._statements(loop.body)
            if moves:
                line(f"{number} = {following}")

    def _value(self, node: Expr) -> str:
        tiles = self._tiles
        if isinstance(node, Const):
            return full(node)
        if is_converted_byte(node):
            (byte,), is_streamed = node.operands, not self._schedule.multiplies
            is_signed = isinstance(byte, Load) and byte.value.dtype is torch.int8
            is_packed = is_signed and is_streamed and self._has_packs(node)
            return ("widen_bytes({})" if is_packed else _BYTE_TO_FLOAT).format(self._use(byte))
        if (
            is_op(node, "div")
            and node.type is F32
            and self._has_packs(node)
            and node.operands[0].axes
        ):
            return f"divide({', '.join(map(self._use, node.operands))})"
        if isinstance(node, Apply):
            return applied(node.op, node.args[-1].type, list(map(self._use, node.args)))
        if isinstance(node, Load):
            return self._load(node)
        if isinstance(node, Index):
            return f"({tiles.size(node.size)}).to({TYPES[node.type]})"
        if isinstance(node, Test):
            steps = {_step(node.size, span.axis) for span in tiles.tiled}
            if not node.exact and -1 in steps and 1 not in steps:
                # Only for a rising index does Triton see that whole vectors share a mask.
                return f"{tiles.size(-node.size - 1)} < 0"
            return f"{tiles.size(node.size)} {'==' if node.exact else '>='} 0"
        if node is UNMASKED:
            return full(const(self._is_unmasked, BOOL))  # Triton drops what that makes dead
        if isinstance(node, Scalar):
            return f"{node.symbol}.to(tl.int64)"
        assert isinstance(node, Check)
        shape = tiles.shape(node.axes)
        grows = shape != tiles.shape(node.arg.axes)
        return f"tl.broadcast_to({self._use(node.arg)}, {shape})" if grows else self._use(node.arg)

    def _has_packs(self, node: Expr) -> bool:
        each = math.prod(self._tiles.shape(node.axes)) // (self._schedule.warps * self._gpu.warp)
        return self._gpu.backend == "cuda" and each >= division.PACK

    def _load(self, node: Load, stop: str | None = None) -> str:
        return _widened(node, picked(node, self._tiles, self._stored) or self._stored(node, stop))

    def _stored(self, node: Load, stop: str | None = None) -> str:
        """The tile of `node` in the dtype of its buffer, with 0 where an axis has ended."""
        tiles, (offset,) = self._tiles, node.coords
        if (copied := self._dots.load(node)) is not None:
            return copied
        if (span := tiles.peels(node)) is not None:
            vectors = tiles.vectors(span, node.value, inside=False, stop=stop)
            mask = tiles.mask(node.axes - {span.axis}, vectors)
        else:
            mask = tiles.mask(node.axes, node.mask)
        operands = tiles.address(node.value, offset, node.axes)
        zero = "0.0" if node.type.is_float else "0"
        operands += "" if mask is None else f", {mask}, other={zero}"
        if (policy := self._eviction(node)) is not None:
            operands += f", eviction_policy='evict_{policy}'"
        return f"tl.load({operands})"

    def _eviction(self, node: Load) -> str | None:
        if self._loop is None or node.value not in self._reread:
            return None
        (low, high), axes = sizes.bounds(node.coords[0]), self._schedule.kernel.axes
        shared = not node.axes.issuperset(axes) or high - low < volume(axes) // PER_THREAD
        return "last" if shared or node.value in self._loop.again else "first"

    def _load_tail(self, node: Load) -> None:
        """Fills in, one by one, the elements of a vector that the buffer ends in."""
        tiles, name, span = self._tiles, self._use(node), self._tiles.peels(node)
        assert span is not None
        axis, others = span.axis, node.axes - {span.axis}
        self._text.line(f"place = tl.maximum({name}_stop, {axis}_at)")
        with self._text.block(f"while place < tl.minimum({axis}_end, {axis}_at + {span.tile}):"):
            mask = tiles.mask(others)
            operands = tiles.address(node.value, node.coords[0], others, place="place")
            operands += f", {mask}, other=0" * (mask is not None)
            one = _widened(node, f"tl.load({operands})")
            self._text.line(f"{name} = tl.where({axis}_place == place, {one}, {name})")
            # This is 1. A known step would get the loop unrolled, and the registers doubled.
            self._text.line("place += tl.num_programs(1)")

    def _store(self, store: Store) -> None:
        kernel, tiles, line = self._schedule.kernel, self._tiles, self._text.line
        in_place = any(node.value is store.out for node in kernel.loads)
        if in_place and len(kernel.stores) > 1 and not (self._fenced or self._follows(store)):
            # Another thread may still need the old value, for another of the stores.
            line("tl.debug_barrier()")
            self._fenced = True
        (offset,), value = store.coords, _narrowed(self._use(store.body), store.out.dtype)
        operands = f"{tiles.address(store.out, offset, store.axes)}, {value}"
        mask = tiles.mask(store.axes, store.mask)
        if (copied := self._dots.store(store.out, offset, value)) is not None:
            line(copied)
        elif store.combine is not None:
            line(f"{_ATOMICS[store.combine]}({operands}, {mask}, sem='relaxed')")
        elif store.mask is None and (span := tiles.grouped(offset)) is not None:
            axis, inside = span.axis, tiles.vectors(span, store.out, inside=True)
            line(f"tl.store({operands}, {tiles.mask(set(store.axes) - {axis}, inside)})")
            with tiles.at_edge(span):
                line(f"tl.store({operands}, {mask} & ~({inside}))")
        else:
            line(f"tl.store({operands}{'' if mask is None else f', {mask}'})")

    def _follows(self, store: Store) -> bool:
        """Whether, in a loop that a barrier would keep from loading ahead, each element's store
        waits for its only load. Triton repeats a load only if its tile leaves threads idle."""
        schedule, shape = self._schedule, self._tiles.shape(store.axes)
        fills = math.prod(shape) >= schedule.warps * self._gpu.warp * PER_THREAD
        uses = any(isinstance(n, Load) and n.value is store.out for n in walk([store.body]))
        return self._loop is not None and schedule.stages > 1 and fills and uses
