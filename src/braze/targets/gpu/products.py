"""The schedule of a matrix product: its template, spelled out as spans."""

from __future__ import annotations

from dataclasses import replace

from braze import sizes
from braze.hardware import Gpu
from braze.ir.expr import Lookup, Value, lookups_in
from braze.ir.kernel import Kernel, step_along
from braze.ir.program import ALIGNMENT
from braze.ir.template import Template
from braze.ir.tile import Span
from braze.sizes import Axis, Size, Symbol
from braze.targets.gpu import shared_memory
from braze.targets.gpu.plane import Plane
from braze.targets.gpu.schedule import GpuSchedule, Matrix
from braze.targets.gpu.specialised import specialised
from braze.targets.gpu.words import by_words

BAND = 8  # rows of tiles that are swept together, so that they share operands in the L2 cache
LONGEST_BOX = 256  # elements along one side of what TMA moves at once


def product_schedule(kernel: Kernel, gpu: Gpu, multiples: tuple[Symbol, ...]) -> GpuSchedule:
    template, (batch, m, n, k) = kernel.template, kernel.roles
    assert template is not None
    spans: tuple[Span, ...] = (
        Span(m, template.m, template.m),
        Span(n, template.n, template.n),
        Span(
            k, template.k, split.chunk if (split := kernel.split) and split.axis is k else k.extent
        ),
    )
    if (ranges := kernel.ranges) is not None:
        parts = ranges.part.extent if ranges.axis is m else None
        spans = tuple(
            replace(x, overshoots=True, parts=parts) if x.axis is ranges.axis else x for x in spans
        )
    tma = template.tma and gpu.has_tma and not template.is_vector
    plane = Plane(kernel, m, n, multiples)
    loads = (node for node in kernel.loads if k in node.axes and node.mask is None)
    found = (_matrix(spans, node.value, node.coords[0]) for node in loads)
    operands = [] if template.is_vector else [matrix for matrix in found if matrix is not None]
    copied = [matrix for matrix in operands if tma and not ranges and _suits_tma(matrix, plane)]
    narrow = (x for x in operands if x not in copied and x.buffer.dtype.itemsize == 2)
    shifted = tuple(x for x in narrow if _loses_vectors(x, plane) and sizes.proves_le(0, x.offset))
    shifted = () if ranges else shifted
    # Shifted loads wait in registers, so a second program must have room to compute meanwhile.
    is_small = template.m * template.n <= 64 * template.warps * gpu.warp
    schedule = GpuSchedule(
        kernel,
        (*(Span(axis, 1, 1) for axis in batch), *spans),
        warps=template.warps,
        stages=template.stages,
        registers=128 if shifted and is_small else None,
        multiples=multiples,
        band=1 if template.is_vector else BAND,
        resident=gpu.cores * _programs_per_core(kernel, template, gpu) if tma else 0,
        descriptors=(*copied, *_results(plane, spans)[:1]) if tma and not ranges else (),
        shifted=shifted,
        hoists=template.is_vector,
    )
    if not (tma and template.specialised and gpu.has_warp_groups):
        return by_words(schedule, gpu) or schedule
    boxes = (_in_batch(matrix, (*batch, *lookups_in(matrix.offset))) for matrix in operands)
    factors = tuple(x for x in boxes if _suits_tma(x, plane))
    return specialised(replace(schedule, descriptors=factors), gpu) or schedule


def _in_batch(matrix: Matrix, batch: tuple[Axis | Lookup, ...]) -> Matrix:
    moving = (axis for axis in batch if sizes.proves_le(1, sizes.coefficient(matrix.offset, axis)))
    return replace(matrix, batch=tuple(moving)[:1])


def _programs_per_core(kernel: Kernel, t: Template, gpu: Gpu) -> int:
    """Where two fit, one's epilogue overlaps the other's products."""
    streamed = (node.value for node in kernel.loads if kernel.roles.k in node.axes)
    width = max((value.dtype.itemsize for value in streamed), default=0)
    fits_twice = 2 * shared_memory.of_template(t, width) <= gpu.shared_bytes
    return 2 if fits_twice and t.m * t.n <= 128 * 128 else 1


def _matrix(spans: tuple[Span, ...], buffer: Value, offset: Size) -> Matrix | None:
    steps = {span: step_along(offset, span.axis) for span in spans}
    moving = sorted((span for span in spans if steps[span] != 0), key=lambda s: steps[s] == 1)
    is_gathered = any(span.axis in x.value.axes for x in lookups_in(offset) for span in spans)
    if is_gathered or len(moving) != 2 or steps[moving[0]] is None or steps[moving[1]] != 1:
        return None
    return Matrix(buffer, offset, moving[0], moving[1])


def _in_vectors(matrix: Matrix, plane: Plane, *lengths: Size) -> bool:
    return all(plane.is_even(n, ALIGNMENT // matrix.buffer.dtype.itemsize) for n in lengths)


def _loses_vectors(matrix: Matrix, plane: Plane) -> bool:
    return not _in_vectors(matrix, plane, matrix.start, matrix.pitch, matrix.inner.axis.extent)


def _suits_tma(matrix: Matrix, plane: Plane) -> bool:
    """Its rows must be aligned, though they may end anywhere."""
    return (
        not sizes.varies(matrix.start)
        and sizes.proves_le(matrix.inner.axis.extent, matrix.pitch)
        and max(matrix.outer.tile, matrix.inner.tile) <= LONGEST_BOX
        and _in_vectors(matrix, plane, matrix.start, matrix.pitch, *matrix.strides)
    )


def _results(plane: Plane, spans: tuple[Span, ...]) -> list[Matrix]:
    """The stores that TMA could make. Each would take a tile of shared memory."""
    read = {node.value for node in plane.kernel.loads}
    found = (_matrix(spans, s.out, s.coords[0]) for s in plane.kernel.stores if s.out not in read)
    narrow = (x for x in found if x is not None and x.buffer.dtype.itemsize <= 4)
    return [x for x in narrow if _suits_tma(x, plane) and not _loses_vectors(x, plane)]
