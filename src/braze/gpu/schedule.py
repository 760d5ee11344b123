"""Chooses tiles and warps. A tile has at most two dimensions; other axes are flattened."""

from __future__ import annotations

from braze import sizes
from braze.hardware import Gpu
from braze.ir.expr import axes_of
from braze.ir.kernel import Kernel, step_along, traffic, volume
from braze.ir.tile import Schedule, Span
from braze.sizes import Axis, Size

POINTWISE_TILE = 1024
ROW_TILE = 2048
LONGEST_HELD_ROW = 8192  # elements that stay in registers across passes
TRANSPOSE_TILE = 64
COLUMN_TILE = 64
PER_THREAD = 8  # elements: 16 bytes of the narrowest floats


def schedule(kernel: Kernel, gpu: Gpu) -> Schedule:
    return _folding(kernel, gpu) if kernel.folded else _pointwise(kernel, gpu)


def _power_of_two(n: int) -> int:
    """The least one that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def _fitted(tile: int, axis: Axis) -> int:
    """`tile`, or less if the axis is likely to be shorter."""
    return max(1, min(tile, _power_of_two(sizes.hint(axis.extent))))


def _warps(elements: int, per_thread: int, gpu: Gpu) -> int:
    return max(1, min(elements // (per_thread * gpu.warp), 512 // gpu.warp))


def _pointwise(kernel: Kernel, gpu: Gpu) -> Schedule:
    points = volume(kernel.rows)
    size = POINTWISE_TILE
    while size > 128 and points < size * gpu.cores:
        size //= 2
    if (crossing := _transposed_axis(kernel)) is not None:
        inner = kernel.rows[-1]
        kernel = kernel.flattened([axis for axis in kernel.rows if axis not in (crossing, inner)])
        tiles = {axis: _fitted(TRANSPOSE_TILE, axis) for axis in (crossing, inner)}
    elif len(kernel.rows) > 1 and (width := _even_width(kernel.rows[-1], size)) is not None:
        kernel = kernel.flattened(kernel.rows[:-1])
        tiles = {kernel.rows[0]: _fitted(size // width, kernel.rows[0]), kernel.rows[1]: width}
    else:
        kernel = kernel.flattened(kernel.rows)
        tiles = {axis: _fitted(size, axis) for axis in kernel.rows}
    spans = tuple(Span(axis, tiles.get(axis, 1), tiles.get(axis, 1)) for axis in kernel.rows)
    elements = sizes.hint(sizes.product(tiles.values()))
    return Schedule(
        kernel,
        spans,
        warps=max(_warps(elements, 2 * PER_THREAD, gpu), min(4, _warps(elements, 2, gpu))),
    )


def _even_width(axis: Axis, size: int) -> int | None:
    """A tile width that wastes no lanes on `axis` and keeps accesses long, if there is one."""
    if not isinstance(axis.extent, int):
        return _fitted(size, axis)
    width = min(axis.extent & -axis.extent, size)
    return width if width >= 64 or width == axis.extent >= PER_THREAD else None


def _transposed_axis(kernel: Kernel) -> Axis | None:
    """An outer axis along which a good part of the traffic is contiguous."""
    total = sum(traffic(*access) for access in kernel.accesses)

    def crossing_bytes(axis: Axis) -> int:
        return sum(
            traffic(value, offset)
            for value, offset in kernel.accesses
            if step_along(offset, axis) == 1 and kernel.rows[-1] in axes_of(offset)
        )

    best = max(kernel.rows[:-1], key=crossing_bytes, default=None)
    return best if best is not None and crossing_bytes(best) * 8 > total else None


def _folding(kernel: Kernel, gpu: Gpu) -> Schedule:
    across = kernel.across_rows
    kernel = kernel.flattened(kernel.rows)
    (axis,) = kernel.folded
    block: Size = axis.extent if kernel.split is None else kernel.split.chunk
    parts = 1 if kernel.split is None else sizes.hint(kernel.split.part.extent)
    rows, longest = volume(kernel.rows), sizes.bounds(block)[1]

    if across:
        height = _fitted(COLUMN_TILE, kernel.rows[0])
        while height > 16 and rows * parts < height * gpu.cores:
            height //= 2
        length = min(ROW_TILE // height, _power_of_two(sizes.hint(block)))
    else:
        held = longest <= (LONGEST_HELD_ROW if max(kernel.passes.values()) else ROW_TILE)
        length = (
            _power_of_two(int(longest)) if held else min(ROW_TILE, _power_of_two(sizes.hint(block)))
        )
        height = _fitted(ROW_TILE // length, kernel.rows[0]) if kernel.rows else 1
        while height > 1 and rows * parts < 2 * height * gpu.cores:
            height //= 2
    length = max(length, 2)
    spans = (*(Span(row, height, height) for row in kernel.rows), Span(axis, length, block))
    per_thread = 2 * PER_THREAD if rows * parts >= 2 * height * gpu.cores else PER_THREAD
    return Schedule(kernel, spans, warps=_warps(height * length, per_thread, gpu))
