"""Tells the kinds of kernel apart, and makes a schedule from a plane and a tiling."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from braze import sizes
from braze.hardware import Gpu
from braze.ir.expr import Scan
from braze.ir.kernel import Kernel, has_runs
from braze.ir.program import ALIGNMENT
from braze.ir.tile import Span
from braze.sizes import Axis, Symbol
from braze.targets.gpu.attention import attention_schedules
from braze.targets.gpu.folds import PER_THREAD
from braze.targets.gpu.online import with_fewer_sweeps
from braze.targets.gpu.pairs import along_pairs
from braze.targets.gpu.plane import Plane, likely_multiples, peeled
from braze.targets.gpu.products import product_schedule
from braze.targets.gpu.reductions import takes_columns
from braze.targets.gpu.schedule import GpuSchedule
from braze.targets.gpu.tilings import (
    NARROWEST_COLUMNS,
    ROW_TILE,
    Tiling,
    for_columns,
    for_mix_order,
    for_points,
    for_rows,
    is_held,
    near,
)
from braze.targets.gpu.vectors import vector_length
from braze.tile.anonymise import Binding


def schedules(binding: Binding, gpu: Gpu) -> Iterator[GpuSchedule]:
    """The preferred one, and then others near it."""
    if binding.kernel.scores:
        yield from attention_schedules(binding.kernel, gpu, likely_multiples(binding))
        return
    if binding.kernel.template is not None:
        yield product_schedule(binding.kernel, gpu, likely_multiples(binding))
        return
    if binding.kernel.ragged is not None:
        yield _ragged(binding.kernel, gpu, likely_multiples(binding))
        return
    plane, first = _preferred(binding.kernel, gpu, likely_multiples(binding))
    yield _scheduled(plane, first, gpu)
    if plane.inner is None:
        return
    yield from (_scheduled(plane, each, gpu) for each in near(plane, first, gpu) if each != first)
    if plane.is_skewed:
        plain = replace(plane, group=1, origin=0)
        yield from (_scheduled(plain, each, gpu) for each in near(plane, first, gpu))


def _ragged(kernel: Kernel, gpu: Gpu, multiples: tuple[Symbol, ...]) -> GpuSchedule:
    """It is tiled as a pointwise kernel, and each thread takes its terms one after another."""
    points = _scheduled(*for_points(replace(kernel, folded=()), gpu, multiples), gpu)
    (axis,), folding = kernel.folded, replace(points.kernel, folded=kernel.folded)
    return replace(points, kernel=folding, spans=(*points.spans, Span(axis, 1, axis.extent)))


def _preferred(kernel: Kernel, gpu: Gpu, multiples: tuple[Symbol, ...]) -> tuple[Plane, Tiling]:
    if not kernel.folded:
        return for_points(along_pairs(kernel), gpu, multiples)
    across = takes_columns(kernel)
    if not kernel.mix_order:
        is_apart = across and _has_own_tiles(kernel.rows[-1])
        kernel = kernel.flattened(kernel.rows[:-1] if is_apart else kernel.rows)
    plane = Plane(kernel, next(reversed(kernel.rows), None), kernel.folded[0], multiples)
    if any(isinstance(node, Scan) and plane.outer not in node.axes for node in kernel.nodes):
        # Triton scans wrongly when a tile's rows are copies of one row.
        plane, across = replace(plane, outer=None), False
    if kernel.mix_order:
        return plane, for_mix_order(plane, gpu)
    if across:
        return plane, for_columns(plane, gpu)
    aligned = peeled(plane)
    longest, most = (sizes.bounds(p.length)[1] for p in (aligned, plane))
    # In a short row, the elements at the two ends cost more than the vectors between them save.
    is_plain = is_held(plane, gpu) and (
        sizes.power_of_two(int(longest)) >= 2 * most
        or (any(map(kernel.is_wide, kernel.stores)) and most <= ROW_TILE * (1 + (most % 2 == 0)))
    )
    plane = plane if is_plain or (kernel.split and aligned.is_skewed) else aligned
    return plane, for_rows(plane, gpu)


def _has_own_tiles(columns: Axis) -> bool:
    """A tile then lies within one member of the batch, so that no column needs a division."""
    count = sizes.hint(columns.extent)
    fewest = NARROWEST_COLUMNS * (6 if isinstance(columns.extent, int) else 1)
    return count % NARROWEST_COLUMNS == 0 or count >= fewest


def _run(plane: Plane, tiling: Tiling, gpu: Gpu) -> int:
    """Triton gives a thread 16 bytes of the narrowest access, where the tile has enough for all."""
    kernel = plane.kernel
    has_two_layouts = kernel.across_rows or kernel.reads_across
    if not kernel.folded or kernel.mix_order or has_two_layouts or plane.loses_vectors:
        return 1
    widths = (x.dtype.itemsize for x, at in kernel.accesses if has_runs(at, kernel.folded[0]))
    share = tiling.height * tiling.width // (tiling.warps * gpu.warp)
    return min(ALIGNMENT // min(widths, default=ALIGNMENT), share)


def _ends_within_vector(plane: Plane, tiling: Tiling) -> bool:
    """Whether many columns lie in aligned vectors but for the last, as in padded rows."""
    kernel, columns = plane.kernel, plane.outer
    if columns is None or kernel.mix_order or not kernel.across_rows or plane.loses_vectors:
        return False
    is_long = isinstance(columns.extent, int) and columns.extent >= 8 * tiling.height
    return is_long and not plane.is_even(columns.extent, min(PER_THREAD, tiling.height))


def _scheduled(plane: Plane, tiling: Tiling, gpu: Gpu) -> GpuSchedule:
    kernel, spans = plane.kernel, []
    for axis in kernel.axes:
        if axis is plane.inner:
            block = plane.length if kernel.folded else tiling.width * tiling.steps
            spans.append(Span(axis, tiling.width, block, plane.group, plane.origin))
        else:
            tile = tiling.height if axis is plane.outer else 1
            rows = axis.extent if kernel.split is None else kernel.split.chunk
            sweeps = any(axis in fold.over for fold in kernel.mix_order)
            spans.append(Span(axis, tile, rows if sweeps else tile))
    is_cut = _ends_within_vector(plane, tiling)
    vector = vector_length(plane, spans, gpu.warp, is_cut)
    schedule = GpuSchedule(
        kernel,
        tuple(spans),
        warps=tiling.warps,
        stages=tiling.stages,
        vector=vector,
        run=min(vector, _run(plane, tiling, gpu)),
        multiples=plane.multiples,
        edge=plane.outer if is_cut else None,
    )
    if not spans or not (row := spans[-1]).loops:
        return schedule
    # The code for a peeled row's ends must not take the registers of a second program.
    looping = replace(schedule, registers=64 if plane.is_skewed and tiling.warps == 16 else None)
    if not kernel.folded:
        return looping
    if kernel.revisits and not kernel.split and sizes.hint(row.reach) <= row.tile:
        held = replace(row, block=row.tile, is_held=True)
        looping = replace(looping, held=replace(schedule, spans=(*spans[:-1], held), stages=1))
    return replace(looping, kernel=with_fewer_sweeps(kernel))
