"""Chooses the axis that runs along the vector lanes, and the blocks that threads share out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from braze import sizes
from braze.hardware import Cpu
from braze.ir.expr import Fold, Reduce
from braze.ir.kernel import Kernel, traffic, volume
from braze.ir.ops import TRANSCENDENTAL
from braze.ir.tile import Span
from braze.ir.walk import cost
from braze.sizes import Axis, Leaf, Size
from braze.targets.cpu.chains import chain_schedule
from braze.targets.cpu.products import product_schedule, vector_schedule
from braze.targets.cpu.schedule import CpuSchedule, turned_loads
from braze.targets.cpu.vectors import FEWEST_LANES

BLOCK = 4096  # elements per program: long enough to hide finding them, short enough to share
THREAD_WORK = 200_000  # instructions per element times elements that are worth waking a thread
TURNED_BLOCKS = ((32, 1024), (16, 1024), (32, 512), (64, 256), (32, 128))  # height, width
CACHED_BYTES = 4 << 20  # below this, prefetching cost more than it saved on a Xeon
MOST_TURNED = 4  # loads, each of which has a block of scratch memory


def schedules(kernel: Kernel, cpu: Cpu) -> Iterator[CpuSchedule]:
    """The preferred one, and then others near it."""
    if kernel.template is not None:
        if not kernel.template.is_vector:
            yield (chain_schedule if kernel.is_chain else product_schedule)(kernel, cpu)
            return
        if (streamed := vector_schedule(kernel, cpu)) is not None:
            yield streamed
            return
        lone: dict[Leaf, Size] = {axis: 0 for axis in kernel.rows if axis.extent == 1}
        kernel = replace(kernel.rewritten(lone), template=None)
    kernel = _arranged(kernel)
    lane = _lane_axis(kernel)
    lanes = _lanes(kernel, lane, cpu)
    if (outer := _transposed_axis(kernel)) is not None:
        first, *others = (_turning(kernel, outer, lanes, *block) for block in TURNED_BLOCKS)
        yield from (first, *others, replace(first, prefetches=not first.prefetches))
        return
    unrolls = [
        _unroll(kernel, lane, lanes),
        *((1, 2, 4) if lane is not None and not kernel.scans else ()),
    ]
    for unroll in dict.fromkeys(unrolls):
        schedule = _blocked(kernel, lane, lanes, unroll)
        yield schedule
        if schedule.keeps and kernel.revisits:
            yield replace(schedule, keeps=False)
        if schedule.prefetches:
            yield replace(schedule, prefetches=False)


def _turning(kernel: Kernel, outer: Axis, lanes: int, height: int, width: int) -> CpuSchedule:
    spans = [Span(axis, 1, 1) for axis in kernel.rows[:-1] if axis is not outer]
    spans += Span(outer, 1, height), Span(kernel.rows[-1], lanes, width)
    far = sum(traffic(*access) for access in kernel.accesses) > CACHED_BYTES
    grain = _grain(kernel, spans)
    return CpuSchedule(kernel, tuple(spans), prefetches=far, transposed=outer, grain=grain)


def _blocked(kernel: Kernel, lane: Axis | None, lanes: int, unroll: int) -> CpuSchedule:
    blocks: dict[Axis, Size] = {axis: axis.extent for axis in (*kernel.folded, *_serial(kernel))}
    if kernel.mix_order:
        blocks[kernel.rows[0]] = kernel.rows[0].extent
    if kernel.split is not None:
        blocks[kernel.split.axis] = kernel.split.chunk
    room = BLOCK // max(1, volume(kernel.folded))
    order = [
        *(axis for axis in kernel.rows if axis is not lane),
        *(a for a in kernel.rows if a is lane),
    ]
    for axis in reversed(order):
        step = lanes * unroll if axis is lane else 1
        blocks.setdefault(axis, max(step, room // step * step))
        room //= max(1, sizes.hint(axis.extent))
    spans = tuple(
        Span(axis, lanes if axis is lane else 1, blocks[axis]) for axis in (*order, *kernel.folded)
    )
    keeps = kernel.folded == (lane,)
    prefetches = keeps and bool(kernel.rows) and kernel.revisits
    grain = _grain(kernel, spans)
    return CpuSchedule(
        kernel, spans, unroll=unroll, keeps=keeps, prefetches=prefetches, grain=grain
    )


def _work(kernel: Kernel) -> int:
    return cost(kernel.nodes) + 2 * len(kernel.accesses)


def _grain(kernel: Kernel, spans: Sequence[Span]) -> Size:
    elements = sizes.product(sizes.minimum(span.block, span.axis.extent) for span in spans)
    return sizes.ceildiv(THREAD_WORK // _work(kernel) + 1, sizes.maximum(elements, 1))


def _transposed_axis(kernel: Kernel) -> Axis | None:
    outer = None if kernel.folded or _serial(kernel) else kernel.transposed_axis
    if outer is None or sizes.bounds(outer.extent)[1] < FEWEST_LANES:
        return None
    return outer if len(turned_loads(kernel, outer)) <= MOST_TURNED else None


def _arranged(kernel: Kernel) -> Kernel:
    """An innermost axis too short for a vector is joined with the next."""
    while not kernel.folded and len(kernel.rows) > 1 and not _serial(kernel):
        if sizes.bounds(kernel.rows[-1].extent)[1] >= FEWEST_LANES:
            break
        kernel = kernel.flattened(kernel.rows[-2:])
    return kernel


def _lane_axis(kernel: Kernel) -> Axis | None:
    if kernel.mix_order or (kernel.folded and not kernel.across_rows):
        return kernel.folded[-1]
    if kernel.folded:
        return max(reversed(kernel.rows), key=kernel.contiguous_bytes)
    return kernel.rows[-1] if kernel.rows else None


def _lanes(kernel: Kernel, lane: Axis | None, cpu: Cpu) -> int:
    """As many as fit a register, for the widest type that varies along the lanes."""
    varying = [node for node in kernel.nodes if lane in node.axes or isinstance(node, Fold)]
    bits = max((node.type.bits for node in varying), default=32)
    return max(FEWEST_LANES, cpu.vector_bytes * 8 // bits)


def _unroll(kernel: Kernel, lane: Axis | None, lanes: int) -> int:
    """Several accumulators hide the latency of a reduction's chain, or of a long formula."""
    work = _work(kernel)
    brief = work < TRANSCENDENTAL or work * volume(kernel.axes) < 10 * THREAD_WORK
    if lane is None or kernel.scans or (brief and not kernel.folded):
        return 1
    chains = sum(isinstance(node, Reduce) for node in kernel.nodes) // max(
        1, *kernel.passes.values()
    )
    wanted = 4 if chains <= 2 and work < 64 else 2 if chains <= 4 and work < 160 else 1
    while wanted > 1 and wanted * lanes > sizes.hint(lane.extent):
        wanted //= 2
    return wanted


def _serial(kernel: Kernel) -> list[Axis]:
    """The axes along which two points may store to one place, so that threads would race.

    One program takes all of them. Fusion keeps scatters out of kernels that fold.
    """
    offsets = [store.coords[0] for store in kernel.stores if store.scatters]
    assert not (offsets and kernel.split)
    return [a for a in kernel.rows if any(sizes.stride_along(at, a) in (0, None) for at in offsets)]
