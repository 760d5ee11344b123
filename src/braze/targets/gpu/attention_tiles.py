"""The tile of a GPU's attention kernel, and the sizes at which it beats the library's.

The rules come from timings on Hopper. A ratio below is braze's time over the library's on an H200,
for heads of 64, from `benchmarks/crossovers.py`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from braze import sizes
from braze.hardware import Gpu, has_matrix_units
from braze.ir.rival import AttentionProblem
from braze.ir.template import SMALLEST_MATRIX_TILE, Template
from braze.ir.types import HALVES
from braze.sizes import Size
from braze.targets.gpu.shared_memory import of_attention
from braze.targets.protocol import WIDEST_HEAD

WIDEST_FLOAT32_BYTES = 160 << 10  # of shared memory, for the backward pass of such heads
FEW_ROWS = 64  # that one program takes all of
HALF_A_TILE = 64  # keys: 0.46 to 0.55, however many rows there are
SHORT = 256  # keys: with FEW_SCORES, 0.91 at 128, 1.04 at 256 and 1.10 at 384
FEW_SCORES = 1 << 22  # with a quarter as many 0.92 to 0.99, and with four times 1.11 to 1.20
# With braze's backward pass, both passes take 0.73 to 0.95 up to this length, 1.02 at 384 and 1.11
# at 1,024. With heads of 128 they take 0.97 at 128 and 1.05 at 256.
SHORT_BACKWARD = 320
# If that pass saves the copy of its gradients into a projection's, and the sum for its bias, they
# take 0.89 at 384, 0.97 at 768 and 1.00 at 1,024. With heads of 128 they take 0.87 at 256.
ABSORBING_BACKWARD = 768
SHORT_DROPOUT = 512  # on an H100 0.84 at 128, 0.98 at 256 and 512, and 1.07 at 1,024
NARROW_HEAD = 64
UNSPLIT_TILES = 3  # of keys, which take no longer than a kernel that joins parts
MOST_PARTS = 32
LONGEST_IDLE = 512  # keys
TYPICAL = 4096  # queries and keys, whose tile may serve any number of them


@dataclass(frozen=True)
class AttentionTiles:
    gpu: Gpu
    few_rows = FEW_ROWS

    def accepts(self, dtype: torch.dtype, *widths: Size) -> bool:
        has_room = dtype in HALVES or self.gpu.shared_bytes >= WIDEST_FLOAT32_BYTES
        widest = WIDEST_HEAD if has_room else WIDEST_HEAD // 2
        fit = all(sizes.bounds(width)[1] <= widest for width in widths)
        return has_matrix_units(self.gpu.arch) and fit and dtype in (*HALVES, torch.float32)

    def is_worth_searching(self, keys: Size) -> bool:
        return sizes.hint(keys) > SHORT

    def beats_library(self, problem: AttentionProblem, *, absorbs: bool) -> bool:
        q, v = problem.q, problem.v
        are_few = sizes.hint(sizes.product((*q[:3], v[2]))) <= FEW_SCORES
        is_small = (are_few and sizes.hint(v[2]) <= SHORT) or _within([v], HALF_A_TILE)
        # The backward pass computes the scores twice, but the library's goes through memory.
        is_short = q[1] == v[1] and _within([q, v], SHORT_BACKWARD)
        if problem.skips:
            return True
        if problem.has_dropout:
            return q[1] == v[1] and _within([q, v], SHORT_DROPOUT)
        if not problem.trains:
            return is_small or sizes.bounds(q[2])[1] <= FEW_ROWS
        if not problem.is_backward:
            # Under a large bias, that pass needs the log-sum-exp as its own forward pass rounds it.
            return is_short and (is_small or problem.has_bias)
        is_near = _within([q, v], ABSORBING_BACKWARD) or _within([q, v], SHORT, 2 * NARROW_HEAD)
        return is_short or (absorbs and is_near and q[1] == v[1] and not problem.has_bias)

    def tile(
        self, dtype: torch.dtype, shape: Sequence[Size], products: int, granule: int
    ) -> Template:
        gpu, (batch, rows, length) = self.gpu, map(sizes.hint, shape[:3])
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
        while (
            k > SMALLEST_MATRIX_TILE and of_attention(m, k, row_bytes, products) > gpu.shared_bytes
        ):
            k //= 2
        return Template(m, width, k, warps=8 if m * width > 128 * 64 else 4, stages=3)

    def starves(self, tile: Template, batch: Size, rows: Size, keys: Size) -> bool:
        programs = sizes.hint(batch * sizes.ceildiv(rows, tile.m))
        return 2 * programs < self.gpu.cores and sizes.hint(keys) > LONGEST_IDLE

    def key_parts(self, tile: Template, batch: Size, rows: Size, keys: Size) -> int:
        """A symbolic number of keys is taken to grow."""
        tiles = sizes.bounds(keys)[1] / tile.k
        if sizes.bounds(rows)[1] > FEW_ROWS or tiles <= UNSPLIT_TILES:
            return 1
        programs = sizes.hint(batch * sizes.ceildiv(rows, tile.m))
        return max(1, int(min(self.gpu.cores / max(programs, 1), tiles, MOST_PARTS)))


class FixedTiles(AttentionTiles):
    """For `batch_invariant`. A forward pass's tile depends only on the dtype and a head's width."""

    def beats_library(self, problem: AttentionProblem, *, absorbs: bool) -> bool:
        return True

    def tile(
        self, dtype: torch.dtype, shape: Sequence[Size], products: int, granule: int
    ) -> Template:
        if products > 2:
            return super().tile(dtype, shape, products, granule)
        tile = super().tile(dtype, (1, TYPICAL, TYPICAL, shape[3]), products, granule)
        return replace(tile, in_order=True)

    def key_parts(self, tile: Template, batch: Size, rows: Size, keys: Size) -> int:
        return 1


def _within(shapes: Sequence[Sequence[Size]], length: int, width: int = NARROW_HEAD) -> bool:
    """Lengths count by their bounds, since on long ones these kernels would lose a large factor."""
    return all(sizes.proves_le(x[2], length) and sizes.proves_le(x[3], width) for x in shapes)


def _fitted(extent: float) -> int:
    return max(sizes.power_of_two(int(min(extent, 1 << 30))), SMALLEST_MATRIX_TILE)
