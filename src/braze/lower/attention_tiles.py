"""The tile of a GPU's attention kernel. The rules come from timings on Hopper."""

from __future__ import annotations

import torch

from braze import sizes
from braze.hardware import Gpu, has_matrix_units
from braze.ir.template import SMALLEST_MATRIX_TILE, Template
from braze.ir.types import HALVES
from braze.sizes import Size

WIDEST_HEAD = 256
WIDEST_FLOAT32_BYTES = 160 << 10  # of shared memory, for the backward pass of such heads
FEW_ROWS = 64  # that one program takes all of
SHORT_BACKWARD = 320  # keys or queries
NARROW_HEAD = 64
UNSPLIT_TILES = 3  # of keys, which take no longer than a kernel that joins parts
MOST_PARTS = 32
NO_GRANULE = 1 << 30  # which every tile divides


def has_attention(gpu: Gpu, dtype: torch.dtype, *widths: Size) -> bool:
    has_room = dtype in HALVES or gpu.shared_bytes >= WIDEST_FLOAT32_BYTES
    widest = WIDEST_HEAD if has_room else WIDEST_HEAD // 2
    fit = all(sizes.bounds(width)[1] <= widest for width in widths)
    return has_matrix_units(gpu.arch) and fit and dtype in (*HALVES, torch.float32)


def attention_tile(
    gpu: Gpu,
    dtype: torch.dtype,
    shape: tuple[Size, Size, Size, Size],
    products: int = 2,
    granule: int = NO_GRANULE,
) -> Template:
    """`shape` is the batch, the rows, the swept axis and the widest head."""
    batch, rows, length = map(sizes.hint, shape[:3])
    most_rows, longest, width = (_fitted(sizes.bounds(size)[1]) for size in shape[1:])
    row_bytes = width * dtype.itemsize
    m = k = 64 if row_bytes <= 256 and dtype.itemsize == 2 else 32
    programs = batch * -(-rows // m)
    if most_rows <= FEW_ROWS or (2 * programs <= gpu.cores and length <= 4 * k):
        m, k = most_rows if most_rows <= FEW_ROWS else 16, 2 * k if row_bytes <= 128 else k
    elif m == 64 and width == 128 and programs >= 4 * gpu.cores:
        m = 128
    elif m == 64 and width <= NARROW_HEAD and products > 2 and length <= SHORT_BACKWARD:
        k = 32  # so that more programs fit at once, and hide each other's starts
        m = 128 if -rows % 128 < 64 and programs >= 8 * gpu.cores else m
    m, k = min(m, granule), min(k, longest, granule)
    while k > SMALLEST_MATRIX_TILE and (products * m + 4 * k) * row_bytes > gpu.shared_bytes:
        k //= 2
    return Template(m, width, k, warps=8 if m * width > 128 * 64 else 4, stages=3)


def key_parts(gpu: Gpu, tile: Template, batch: Size, rows: Size, keys: Size) -> int:
    """How many programs share the keys of one row. A symbolic number of keys is taken to grow."""
    tiles = sizes.bounds(keys)[1] / tile.k
    if sizes.bounds(rows)[1] > FEW_ROWS or tiles <= UNSPLIT_TILES:
        return 1
    programs = sizes.hint(batch * sizes.ceildiv(rows, tile.m))
    return max(1, int(min(gpu.cores / max(programs, 1), tiles, MOST_PARTS)))


def _fitted(extent: float) -> int:
    return max(sizes.power_of_two(int(min(extent, 1 << 30))), SMALLEST_MATRIX_TILE)
