"""Spells a product whose warps are specialised as Gluon, in which each tile has a layout.

Each role is a function. They hand on buffers of shared memory through pairs of barriers: `full` and
`empty` for each stage of the factors, and `ready` and `taken` for the results.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from braze import sizes
from braze.hardware import GPU_LINE_BYTES, GPU_VECTOR_BYTES, Gpu
from braze.ir.expr import Load, lookups_in
from braze.ir.tile import PROGRAM, Let, Loop, Phase, Span, Statement, TileCode
from braze.ir.walk import walk
from braze.sizes import Axis
from braze.targets.gpu import dependent_launch
from braze.targets.gpu.printer import Printer
from braze.targets.gpu.schedule import GpuSchedule, Matrix
from braze.targets.gpu.specialised import GROUP, TEAMS
from braze.targets.gpu.tiles import element
from braze.targets.protocol import Variant

# Gluon lacks a few of Triton's names, and renames its own from one release to the next.
HEADER = """\
import types

import triton.language
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.language.extra import libdevice

tl = types.ModuleType("tl")
vars(tl).update(vars(triton.language) | vars(gluon.language))
tl.barrier = getattr(tl, "barrier", None) or tl.thread_barrier
mbarrier, tma = hopper.mbarrier, hopper.tma
"""

# Of a thread. The warps of the epilogue get those that are left, which is at least 112.
MULTIPLYING_REGISTERS = {64: 48, 128: 56}  # besides so many totals
LOADING_REGISTERS = 24
FEWEST_ALONG = 4  # threads that share a row which is reduced
SWIZZLE = 128  # bytes of the longest run that shared memory keeps together
WIDEST_INSTRUCTION = 128  # columns; ptxas wants it to fit the registers that a thread starts with
INSTRUCTION_BYTES = 32  # along K

# ptxas 12.8 can leave one team without the address of a tile, if it finds that to be the other's
# too. So they count their steps from two zeros that it cannot know: the grid has one dimension.
_TEAMS_ZERO = "tl.program_id(1 + team)"
_LINES = f"tl.BlockedLayout([1, 1], [16, 2], [{GROUP}, 1], [1, 0])"
_PREFETCH = (
    'tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", '
    "[({}).to(tl.int64)], tl.int32, False, 1)"
)
_BARRIER = "mbarrier.MBarrierLayout()"
_SHARED = "a_tiles, b_tiles, staged, halves, full, empty, ready, taken"


def print_gluon(code: TileCode[GpuSchedule], gpu: Gpu) -> str:
    return _Roles(code, Variant(), gpu).run().replace("@triton.jit", "@gluon.jit")


class _Roles(Printer):
    header = HEADER

    def _kernel(self) -> None:
        first, second = self._code.body
        assert isinstance(first, Phase) and isinstance(second, Phase)
        self._whole, (multiplying, finishing) = self._code.schedule, self._code.schedule.halves
        self._staged = multiplying.kernel.stores[0].out
        self._terms = self._tiles.size(self._whole.kernel.roles.k.extent)
        self._parameters = ", ".join(map(str, self._code.parameters))
        self._loading(multiplying)
        self._multiplying(multiplying, first.body)
        self._finishing(finishing, second.body)
        self._entry()

    def _entry(self) -> None:
        line, (m, n, _), stages = self._text.line, self._whole.mnk, self._whole.stages
        dtype = element(self._staged.dtype)
        with self._function(self._code.name, self._parameters):
            for name, matrix, count in zip("ab", self._boxes(), (TEAMS, 1), strict=True):
                self._describe(name, matrix)
                shape = [stages * count, *_box(matrix)]
                line(f"{name}_tiles = tl.allocate_shared_memory({dtype}, {shape}, {name}.layout)")
            rows = "tl.SwizzledSharedLayout(8, 1, 8, [1, 0])"
            height = self._whole.halves[1].spans[-2].tile
            slices, halves = ([m.tile // x, x, n.tile] for x in (height, m.tile // TEAMS))
            line(f"staged = tl.allocate_shared_memory({dtype}, {slices}, {rows})")
            line(f"halves = staged._reinterpret({dtype}, {halves}, {rows})")
            barriers = {
                "full": (stages, 1),
                "empty": (stages, TEAMS),
                "ready": (1, TEAMS),
                "taken": (1, 1),
            }
            for name, (count, arrivals) in barriers.items():
                line(f"{name} = tl.allocate_shared_memory(tl.int64, [{count}, 1], {_BARRIER})")
                with self._text.block(f"for stage in tl.static_range({count}):"):
                    line(f"mbarrier.init({name}.index(stage), count={arrivals})")
            for each in dependent_launch.opening(self._code, self._variant, self._gpu):
                line(each)
            given = f"{self._parameters}, {_SHARED}"
            roles = [
                f"(finish, ({given}))",
                *(f"(multiply, ({given}, tl.constexpr({team})))" for team in range(TEAMS)),
                f"(load, ({given}, a, b))",
            ]
            totals = m.tile * n.tile // (TEAMS * GROUP * self._gpu.warp)
            registers = [totals + MULTIPLYING_REGISTERS[totals]] * TEAMS + [LOADING_REGISTERS]
            line(f"tl.warp_specialize([{', '.join(roles)}], {[GROUP] * TEAMS + [1]}, {registers})")

    def _boxes(self) -> list[Matrix]:
        """What TMA fetches at once. Each team has its own rows of A."""
        own = {span.axis: span for span in self._whole.halves[0].spans}
        return [
            replace(x, outer=own[x.outer.axis], inner=own[x.inner.axis])
            for x in self._whole.descriptors
        ]

    def _describe(self, name: str, matrix: Matrix) -> None:
        size, width = self._tiles.size, matrix.buffer.dtype.itemsize
        axes = [*matrix.batch, matrix.outer.axis, matrix.inner.axis]
        shape = ", ".join(size(axis.extent) for axis in axes)
        strides = ", ".join(size(sizes.coefficient(matrix.offset, axis)) for axis in axes)
        swizzle = min(matrix.inner.tile * width, SWIZZLE)
        layout = f"tl.NVMMASharedLayout({swizzle}, {8 * width}, {len(axes)})"
        tensor = f"{matrix.buffer} + ({size(matrix.start)}), [{shape}], [{strides}]"
        self._text.line(f"{name} = tma.make_tensor_descriptor({tensor}, {_box(matrix)}, {layout})")

    def _loading(self, schedule: GpuSchedule) -> None:
        line, (m, n, k), stages = self._text.line, self._whole.mnk, self._whole.stages
        with self._role("load", schedule, None, "a, b"):
            line(f"{m.axis}_at = {m.axis}_start")
            looked_up = (x.value for box in self._boxes() for x in lookups_in(box.offset))
            self._statements([Let(node) for node in walk(looked_up)])
            with self._text.block(f"for {k.axis}_at in range(0, {self._terms}, {k.tile}):"):
                line(f"stage = step % {stages}")
                line(f"mbarrier.wait(empty.index(stage), step // {stages} % 2 ^ 1)")
                count = (m.tile + n.tile) * k.tile * self._staged.dtype.itemsize
                line(f"mbarrier.expect(full.index(stage), {count})")
                a, b = self._boxes()
                for team in range(TEAMS):
                    shift = {m.axis: f" + {team * m.tile // TEAMS}"}
                    self._fetch("a", a, f"stage * {TEAMS} + {team}", shift)
                self._fetch("b", b, "stage", {})
                line("step += 1")

    def _fetch(self, name: str, matrix: Matrix, slot: str, shift: dict[Axis, str]) -> None:
        corner = [f"{x.axis}_at{shift.get(x.axis, '')}" for x in (matrix.outer, matrix.inner)]
        corner = [*map(self._tiles.size, matrix.batch), *corner]
        into = f"full.index(stage), {name}_tiles.index({slot})"
        self._text.line(f"tma.async_copy_global_to_shared({name}, [{', '.join(corner)}], {into})")

    def _multiplying(self, schedule: GpuSchedule, body: Sequence[Statement]) -> None:
        """A stage is given back once the product after it has begun. A bias is loaded while the
        last one runs."""
        line, (m, n, k), stages = self._text.line, schedule.mnk, self._whole.stages
        (dot,), (store,) = schedule.kernel.dots, schedule.kernel.stores
        instruction = [16, WIDEST_INSTRUCTION, INSTRUCTION_BYTES // dot.dtype.itemsize]
        layout = f"tl.NVMMADistributedLayout([3, 0], [{GROUP}, 1], {instruction})"
        total, lets = self._use(dot), [x for x in _flattened(body) if isinstance(x, Let)]
        early = [x for x in lets if dot not in walk([x.node])]

        def begin(before: str, settings: str = "") -> None:
            line(f"stage = step % {stages}")
            line(f"mbarrier.wait(full.index(stage), step // {stages} % 2)")
            slots = (f"stage * {TEAMS} + team", "stage")
            boxes = zip("ab", self._boxes(), slots, (m, k), strict=True)
            factors = ", ".join(_operand(*each) for each in boxes)
            line(f"sums = hopper.warpgroup_mma({factors}, {before}, is_async=True{settings})")
            line("step += 1")

        with self._role("multiply", schedule, layout, "team: tl.constexpr", _TEAMS_ZERO):
            self._tiles.enter(m, f"{m.axis}_start + team * {m.tile}")
            self._prefetch(m, n)
            begin(f"tl.zeros({[m.tile, n.tile]}, tl.float32, {layout})", ", use_acc=False")
            with self._text.block(f"for _ in range({k.tile}, {self._terms}, {k.tile}):"):
                begin("hopper.warpgroup_mma_wait(1, (sums,))")
                line("hopper.warpgroup_mma_wait(1, (sums,))")
                line(f"mbarrier.arrive(empty.index((step - 2) % {stages}))")
            self._statements(early)
            line(f"{total} = hopper.warpgroup_mma_wait(0, (sums,))")
            line(f"mbarrier.arrive(empty.index((step - 1) % {stages}))")
            self._statements([x for x in lets if x not in early])
            line(f"results = {self._use(store.body)}.to({element(self._staged.dtype)})")
            line("mbarrier.wait(taken.index(0), turn % 2 ^ 1)")
            line("halves.index(team).store(results)")
            line("tl.barrier()")
            line("mbarrier.arrive(ready.index(0))")

    def _prefetch(self, m: Span, n: Span) -> None:
        """What the epilogue will load for these rows is on its way to the L2 cache meanwhile."""
        row, column = (Axis(span.axis.number + 100, span.axis.extent) for span in (m, n))
        for load in self._whole.halves[1].kernel.loads:
            (offset,), step = load.coords, GPU_LINE_BYTES // load.value.dtype.itemsize
            if load.value is self._staged or load.operands or not load.axes >= {m.axis, n.axis}:
                continue
            for side, (axis, span, gap) in enumerate([(row, m, 1), (column, n, step)]):
                count = max(span.tile // gap, 1)
                places = f"tl.arange(0, {count}, tl.SliceLayout({1 - side}, {_LINES}))"
                places += ("[:, None]", "[None, :]")[side]
                last = self._tiles.size(axis.extent - 1)
                self._text.line(f"{axis} = tl.minimum({span.axis}_at + {places} * {gap}, {last})")
            at = self._tiles.size(sizes.substitute(offset, {m.axis: row, n.axis: column}))
            self._text.line(_PREFETCH.format(f"{load.value} + ({at})"))

    def _finishing(self, schedule: GpuSchedule, body: Sequence[Statement]) -> None:
        self._folds.define_combiners(schedule.kernel.nodes)
        with self._role("finish", schedule, _blocked(schedule, self._gpu)):
            for statement in body:
                if isinstance(statement, Loop):
                    self._text.line("mbarrier.wait(ready.index(0), turn % 2)")
                self._statements([statement])
                if isinstance(statement, Loop):
                    self._text.line("tl.barrier()")
                    self._text.line("mbarrier.arrive(taken.index(0))")

    def _stored(self, node: Load, stop: str | None = None) -> str:
        if node.value is not self._staged:
            return super()._stored(node, stop)
        m, _ = self._tiles.tiled
        number = f"({m.axis}_at - {m.axis}_start) // {m.tile}"
        return f"staged.index({number}).load({self._tiles.layout})"

    def _eviction(self, node: Load) -> str | None:
        """The factors need the L2 cache more than a tensor that is read once."""
        return "first" if node.axes.issuperset(self._whole.kernel.rows) else None

    @contextlib.contextmanager
    def _role(
        self,
        name: str,
        schedule: GpuSchedule,
        layout: str | None,
        more: str = "",
        first_step: str = "tl.to_tensor(0)",
    ) -> Iterator[None]:
        """Opens the scope of one tile. `step` counts the stages so far, and `turn` the tiles."""
        line, whole = self._text.line, self._whole
        self._follow(schedule, layout)
        if layout is None:
            self._tiles.tiled = []  # it needs only their corners
        with self._function(name, ", ".join(filter(None, [self._parameters, _SHARED, more]))):
            line(f"step, turn = {first_step}, tl.to_tensor(0)")
            count = self._tiles.size(whole.programs)
            turns = f"for {PROGRAM} in range(tl.program_id(0), {count}, {whole.resident}):"
            with self._text.block(turns), self._blocks():
                yield
                line("turn += 1")


def _box(matrix: Matrix) -> list[int]:
    return [1] * len(matrix.batch) + [matrix.outer.tile, matrix.inner.tile]


def _operand(name: str, matrix: Matrix, slot: str, rows: object) -> str:
    tile = f"{name}_tiles.index({slot})"
    tile += f".reshape({_box(matrix)[1:]})" * len(matrix.batch)
    return tile + ".permute((1, 0))" * (matrix.outer != rows)


def _flattened(body: Sequence[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield from _flattened(statement.body) if isinstance(statement, Loop) else [statement]


def _blocked(schedule: GpuSchedule, gpu: Gpu) -> str:
    """A reduction stays within a warp. Each thread takes 16 bytes of the widest tensor."""
    kernel, n = schedule.kernel, schedule.spans[-1]
    wide = (x for x, at in kernel.accesses if {n.axis, kernel.rows[-1]} <= sizes.leaves(at))
    vector = GPU_VECTOR_BYTES // min(max(value.dtype.itemsize for value in wide), 4)
    across = GROUP if kernel.mix_order else 1
    most = FEWEST_ALONG if kernel.split and kernel.split.axis is n.axis else gpu.warp
    threads = min(n.tile // (vector * across), most)
    lanes, warps = [gpu.warp // threads, threads], [schedule.warps // across, across]
    return f"tl.BlockedLayout([1, {vector}], {lanes}, {warps}, [1, 0])"
