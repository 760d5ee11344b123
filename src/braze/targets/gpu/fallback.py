"""A second schedule, for a kernel that may turn out to need more than a card has.

Only Triton knows how much shared and tensor memory a kernel takes, and it may build a variant long
after the Program was assembled, even in another process. So the request carries the fallback along.
That runs under the first schedule's launch: each program takes several of its smaller blocks.
"""

from __future__ import annotations

from dataclasses import replace

from braze.hardware import Gpu
from braze.ir.expr import Unpacked, is_partner
from braze.ir.template import SMALLEST_MATRIX_TILE
from braze.ir.tile import Span, TileCode
from braze.targets.gpu.attention import in_halves
from braze.targets.gpu.schedule import GpuSchedule
from braze.targets.gpu.shared_memory import is_sure_to_fit
from braze.targets.gpu.worker import MOST_THREADS
from braze.tile.anonymise import Binding
from braze.tile.tiler import tile

WARPS = 4  # for smaller tiles


def fallback(schedule: GpuSchedule, gpu: Gpu) -> GpuSchedule | None:
    """It has the largest tiles that are sure to fit. Most schedules need none."""
    plain = replace(schedule, stages=1, registers=None, descriptors=(), shifted=(), halves=())
    # The stages of a product are an option of Triton's, which the worker lowers by itself.
    is_staged = schedule.stages > 1 and not schedule.multiplies
    has_threads = schedule.warps * gpu.warp <= MOST_THREADS
    if has_threads and not is_staged and not schedule.descriptors and is_sure_to_fit(plain, gpu):
        return None
    smaller = plain
    while not is_sure_to_fit(smaller, gpu) and (halved := _halved(smaller)) is not None:
        smaller = halved
    warps = schedule.warps if has_threads and smaller is plain else min(schedule.warps, WARPS)
    return replace(smaller, warps=warps, resident=schedule.grid)


def retiled(code: TileCode[GpuSchedule], schedule: GpuSchedule) -> TileCode[GpuSchedule]:
    """The same kernel with the same parameters, under another schedule."""
    unbound = tile(code.name, Binding(schedule.kernel, {}, {}, {}), schedule)
    return replace(code, schedule=schedule, body=unbound.body)


def _halved(schedule: GpuSchedule) -> GpuSchedule | None:
    """With half of its largest tile, or of the last of several such."""
    kernel = schedule.kernel
    able = [span for span in reversed(schedule.spans) if span.tile > _least(schedule, span)]
    if not able:
        return None
    old = max(able, key=lambda span: span.tile)
    new = replace(old, tile=old.tile // 2)
    is_split = any(each and each.axis is old.axis for each in (kernel.split, kernel.ranges))
    sweeps_rows = bool(kernel.mix_order) and (kernel.is_chain or not kernel.dots)
    if old.axis in kernel.folded and kernel.visits:
        new = replace(new, overshoots=old.is_ragged)
        kernel = replace(kernel, visits=tuple(map(in_halves, kernel.visits)))
    elif old.block == old.tile and not (old.axis in kernel.folded or is_split or sweeps_rows):
        new = replace(new, block=new.tile)
    spans = tuple(new if span is old else span for span in schedule.spans)
    return replace(schedule, kernel=kernel, spans=spans)


def _least(schedule: GpuSchedule, span: Span) -> int:
    """Attention holds its heads whole, and any mix-order reduction all that it needs at once."""
    kernel = schedule.kernel
    if kernel.scores:
        is_free = span.axis in kernel.folded or (span.axis is kernel.roles.m and not kernel.split)
        return SMALLEST_MATRIX_TILE if is_free else span.tile
    if kernel.dots and any(span.axis in fold.over for fold in kernel.mix_order):
        return span.tile
    if kernel.dots and span.axis is kernel.roles.n and any(map(is_partner, kernel.nodes)):
        return span.tile
    if kernel.dots:
        is_fp8 = span.axis in kernel.folded and any(x.dtype.itemsize == 1 for x in kernel.dots)
        words = (x for x in kernel.nodes if isinstance(x, Unpacked) and x.axis is span.axis)
        return max(
            [SMALLEST_MATRIX_TILE * (2 if is_fp8 else 1), *(2 * len(x.parts) for x in words)]
        )
    return span.tile if kernel.mix_order and span.axis in kernel.folded else max(span.group, 2)
