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
from braze.targets.protocol import FEWEST_KEYS, NO_GRANULE, WIDEST_HEAD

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
NARROW_HEAD, WIDE_HEAD = 64, 128
UNSPLIT_TILES = 3  # of keys, which take no longer than a kernel that joins parts
MOST_PARTS = 32
LONGEST_IDLE = 512  # keys
TYPICAL = 4096  # queries and keys, whose tile may serve any number of them


@dataclass(frozen=True)
class AttentionTiles:
    gpu: Gpu
    allows_tf32: bool = False
    few_rows = FEW_ROWS

    def accepts(self, dtype: torch.dtype, *widths: Size) -> bool:
        has_room = dtype in HALVES or self.gpu.shared_bytes >= WIDEST_FLOAT32_BYTES
        widest = WIDEST_HEAD if has_room else WIDEST_HEAD // 2
        fit = all(sizes.bounds(width)[1] <= widest for width in widths)
        return has_matrix_units(self.gpu.arch) and fit and dtype in (*HALVES, torch.float32)

    def takes_tf32(self, dtype: torch.dtype) -> bool:
        return dtype is torch.float32 and self.allows_tf32

    def is_worth_searching(self, keys: Size) -> bool:
        return sizes.hint(keys) > SHORT

    def beats_library(self, problem: AttentionProblem, *, absorbs: bool) -> bool:
        """Both passes take 0.31 to 0.47 of the memory-efficient kernel's time. Of jagged sequences
        they take 0.32 with up to 64 tokens, 0.95 with 512 and 0.90 with 4,096."""
        q, v = problem.q, problem.v
        are_few = sizes.hint(sizes.product((*q[:3], v[2]))) <= FEW_SCORES
        is_small = (are_few and sizes.hint(v[2]) <= SHORT) or _within([v], HALF_A_TILE)
        # The backward pass computes the scores twice, but the library's goes through memory.
        is_short = q[1] == v[1] and _within([q, v], SHORT_BACKWARD)
        if problem.is_jagged:
            return self.gpu.has_warp_groups
        if not all(sizes.proves_le(x[3], WIDE_HEAD) for x in (q, v)):
            return (problem.skips or problem.is_generic) and self.gpu.has_warp_groups
        if problem.skips or problem.is_generic:
            return True
        if problem.has_dropout:
            return q[1] == v[1] and _within([q, v], SHORT_DROPOUT)
        if not problem.trains:
            return is_small or sizes.bounds(q[2])[1] <= FEW_ROWS
        if not problem.is_backward:
            # Under a large bias, that pass needs the log-sum-exp as its own forward pass rounds it.
            return is_short and (is_small or problem.has_bias)
        is_near = _within([q, v], ABSORBING_BACKWARD) or _within([q, v], SHORT, WIDE_HEAD)
        return is_short or (absorbs and is_near and q[1] == v[1] and not problem.has_bias)

    def beats_products(self, dtype: torch.dtype, shape: Sequence[int]) -> bool:
        """In TF32, both passes take about 0.6 with heads of 64, and 1.2 with heads of 128."""
        batch, queries, keys, *widths = shape
        is_quick = dtype in HALVES or self.takes_tf32(dtype)
        is_quick &= max(widths) * dtype.itemsize <= 256 or self._is_widest(dtype, max(widths))
        if not (is_quick and self.accepts(dtype, *widths)) or min(shape) < 1:
            return False
        tile = self.tile(dtype, (batch, queries, keys, max(widths)), 2, NO_GRANULE)
        sweeps = (queries, keys), (keys, queries)
        return keys >= FEWEST_KEYS and not any(self.starves(tile, batch, *x) for x in sweeps)

    def holds_both(self, width: Size) -> bool:
        return sizes.bounds(width)[1] <= WIDE_HEAD

    def tile(
        self, dtype: torch.dtype, shape: Sequence[Size], products: int, granule: int
    ) -> Template:
        gpu, (batch, rows, length) = self.gpu, map(sizes.hint, shape[:3])
        most_rows, longest, width = (_fitted(sizes.bounds(size)[1]) for size in shape[1:])
        row_bytes = width * dtype.itemsize
        m = k = 64 if row_bytes <= 256 and (dtype in HALVES or self.takes_tf32(dtype)) else 32
        programs = batch * -(-rows // m)
        if most_rows <= FEW_ROWS or (2 * programs <= gpu.cores and length <= 4 * k):
            m, k = most_rows if most_rows <= FEW_ROWS else 16, 2 * k if row_bytes <= 128 else k
        elif self._is_widest(dtype, width) and granule >= 128:
            m = 128 if batch * -(-rows // 128) * 2 >= gpu.cores else 64
            stages = 3 if products == 2 else 2
            return Template(m, width, min(32, longest), warps=m // 16, stages=stages)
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

    def _is_widest(self, dtype: torch.dtype, width: float) -> bool:
        """Whether these are heads above 128, on the card that has the tiles for them."""
        return dtype in HALVES and width > WIDE_HEAD and self.gpu.has_warp_groups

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

    def takes_tf32(self, dtype: torch.dtype) -> bool:
        return False

    def beats_library(self, problem: AttentionProblem, *, absorbs: bool) -> bool:
        """The tiles of a jagged sequence would depend on where it starts."""
        return not problem.is_jagged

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
