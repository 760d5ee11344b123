"""When a reduction has too few rows for a GPU, and how it is then shared out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from braze import sizes
from braze.hardware import Gpu
from braze.ir.kernel import Kernel, planned, volume
from braze.sizes import Axis, Size
from braze.targets.protocol import MOST_PARTS

COLUMNS = 64  # rows that one program takes when they are neighbours in memory
LONGEST_HELD_COLUMN = 512
SHARE = 16384  # elements that one program folds in about the time of a launch


def takes_columns(kernel: Kernel) -> bool:
    """Whether a tile has many rows. A sector of each column must then fit beside a row's length."""
    return kernel.across_rows or (
        kernel.reads_across and volume(kernel.folded) > LONGEST_HELD_COLUMN
    )


@dataclass(frozen=True)
class GpuReductions:
    gpu: Gpu

    def starves(self, rows: int, length: int, across: bool) -> bool:
        width = min(rows, COLUMNS) if across else 1
        programs = -(-rows // max(width, 1))
        return programs < 2 * self.gpu.cores and length * width > 2 * SHARE * max(1, programs // 32)

    def chunk(self, kernel: Kernel) -> Size | None:
        across = takes_columns(kernel)
        rows, length = planned(kernel.rows, kernel.folded, across)
        if not self.starves(rows, length, across):
            return None
        width = min(rows, COLUMNS) if across else 1
        filling = -(-8 * self.gpu.cores * width // rows)
        parts = min(filling, length * width // (SHARE // 2), MOST_PARTS)
        step = max(16, 4096 // sizes.power_of_two(width))  # so that tiles fill a chunk
        return sizes.maximum(sizes.ceildiv(kernel.folded[0].extent, parts * step), 1) * step

    def holds_totals(self, columns: Sequence[Axis], totals: int) -> bool:
        width = sizes.bounds(sizes.product(axis.extent for axis in columns))[1]
        return width <= 16384 and sizes.power_of_two(int(width)) * (totals + 2) <= 3 * 16384

    def rows_per_program(self, kernel: Kernel) -> Size:
        width = sizes.power_of_two(volume(kernel.folded))
        # Whole tiles fill a chunk, since this is a multiple of the height that they will get.
        step = max(16 if kernel.across_rows else 4, 4096 // width if width <= 128 else 1)
        *batch, rows = (axis.extent for axis in kernel.rows)
        resident = self.gpu.cores * _resident_programs(width)
        programs = sizes.maximum(sizes.floordiv(resident, sizes.product(batch)), 1)
        return sizes.maximum(sizes.ceildiv(rows, programs * step), 1) * step


def _resident_programs(width: int) -> int:
    """How many programs that each keep totals of this width one multiprocessor runs at once."""
    if width > 512:
        return 1 if width > 4096 else 2
    return 3072 // width if width > 128 else 4
