"""Lets a short kernel start while the one before it still runs, on sm_90 and later.

Such a kernel waits for all earlier work on its stream before it loads or stores anything, and only
then lets the next kernel start. So it may follow or precede any other work. Under a plain launch
the wait does nothing.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from braze import sizes
from braze.build.toolchain import Variant
from braze.hardware import GPU_LINE_BYTES, Gpu, Target, Targets
from braze.ir.expr import Load
from braze.ir.graph import Call
from braze.ir.kernel import Dispatch, Kernel, Launch, Plan, traffic
from braze.ir.program import ALIGNMENT
from braze.ir.tile import TileCode
from braze.sizes import Axis

SHORT_BYTES = 64 << 20  # the most traffic of a kernel that overlaps; with 0, none does
PREFETCHED_BYTES = 16 << 20  # the most that a product asks the L2 cache for before it waits
FEWEST_PREFETCHED = 256 << 10  # bytes; a smaller factor is likely to be there already

_WAIT = (
    'tl.inline_asm_elementwise("griddepcontrol.wait; griddepcontrol.launch_dependents; // $0", '
    '"=r", [], tl.int32, False, 1)'
)

# Each program's first thread asks for the start of that program's share of the lines.
PREFETCH = f"""
@triton.jit
def prefetch(first, lines, share, wanted):
    start = tl.minimum(tl.program_id(0).to(tl.int64) * share, lines)
    length = tl.minimum(lines - start, wanted).to(tl.int32) * {GPU_LINE_BYTES}
    tl.inline_asm_elementwise(
        "{{ .reg .pred asks; mov.u32 $0, %tid.x; setp.eq.u32 asks, $0, 0; "
        "setp.gt.and.s32 asks, $2, 0, asks; @asks cp.async.bulk.prefetch.L2.global [$1], $2; }}",
        "=&r,l,r", [first.to(tl.int64) + start * {GPU_LINE_BYTES}, length], tl.int32, False, 1,
    )
"""


def overlaps(code: TileCode, gpu: Gpu) -> bool:
    return not code.packed and _is_short(code.schedule.kernel, gpu)


def _is_short(kernel: Kernel, target: Target) -> bool:
    if not (isinstance(target, Gpu) and target.has_tma):
        return False
    return 0 < sum(traffic(*access) for access in kernel.accesses) <= SHORT_BYTES


def place_prefetches(plan: Plan, targets: Targets) -> Plan:
    """Only a short kernel lets the next start early. After any other step, a product's requests
    would merely compete with its own loads."""

    def is_short(step: Launch | Call) -> bool:
        if isinstance(step, Dispatch):
            return any(is_short(case[-1]) for case in step.cases)
        if isinstance(step, Call) or len(step.kernels) > 1:
            return False
        return _is_short(step.kernel, targets(step.device))

    def marked(steps: Sequence[Launch | Call], is_early: bool) -> Iterator[Launch | Call]:
        for step in steps:
            if isinstance(step, Dispatch):
                yield replace(step, cases=tuple((*marked(c, is_early),) for c in step.cases))
            elif is_early and isinstance(step, Launch) and step.kernels[0].template is not None:
                yield step.running(replace(step.kernel, prefetches=True))
            else:
                yield step
            is_early = is_short(step)

    return replace(plan, steps=tuple(marked(plan.steps, False)))


def opening(code: TileCode, variant: Variant, gpu: Gpu) -> Iterator[str]:
    """The lines that a kernel begins with."""
    if not overlaps(code, gpu):
        return
    if code.schedule.kernel.prefetches and variant.aligned:
        yield from _prefetches(code)
    yield _WAIT


def _prefetches(code: TileCode) -> Iterator[str]:
    """A large factor is likely to be a weight. If instead it is still being written, no harm is
    done, since those writes go through the same cache."""
    runs = {load: _run(load) for load in _loads(code.schedule.kernel)}
    runs = {load: run for load, run in runs.items() if len(run) >= FEWEST_PREFETCHED}
    total = sum(map(len, runs.values()))
    for load, run in runs.items():
        lines, first = len(run) // GPU_LINE_BYTES, run.start // load.value.dtype.itemsize
        share = -(-lines // max(sizes.hint(code.schedule.grid), 1))
        if wanted := share * min(PREFETCHED_BYTES, total) // total:
            yield f"prefetch({load.value} + {first}, {lines}, {share}, {wanted})"


def _loads(kernel: Kernel) -> Iterator[Load]:
    """Those of a section vary over its own run of N only, since beyond it they leave the buffer."""
    if not kernel.sections:
        yield from kernel.loads
    for run, own in kernel.siblings.items():
        n = kernel.rows[-1]
        yield from own.rewritten({n: run.start + Axis(n.number, len(run))}).loads


def _run(load: Load) -> range:
    """The bytes of its buffer that `load` reads, if in every call they are one aligned run."""
    (offset,), width = load.coords, load.value.dtype.itemsize
    is_static = all(isinstance(axis.extent, int) for axis in load.axes)
    if load.operands or not is_static or not load.axes.issuperset(sizes.atoms_of(offset)):
        return range(0)
    low, high = sizes.bounds(offset)
    run = range(int(low) * width, (int(high) + 1) * width)
    return (
        run if len(run) == traffic(load.value, offset) and not run.start % ALIGNMENT else range(0)
    )
