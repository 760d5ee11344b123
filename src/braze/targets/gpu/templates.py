"""The templates that a GPU is offered, which of them it can run, and which is likely fastest."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import torch

from braze import sizes
from braze.hardware import has_matrix_units
from braze.hardware.info import DeviceInfo
from braze.ir.template import Template
from braze.ir.types import THIN
from braze.options import Options
from braze.targets.choices import SKINNY, Choice, External, Neighbour, Problem, ragged, runs
from braze.targets.gpu import cost, shared_memory

MOST_WARPS = 16
PER_WARP = 4096  # totals, which leaves each thread half of its registers
PER_PROGRAM = 32768  # and the multiprocessor
TIMED_TEMPLATES = 8  # that `max-autotune` tries, besides the unfused forms of the best
TALL = 128  # rows of a tile that suits any large M
WARP_GROUP_ROWS = 64  # of one of Hopper's instructions

# A row is M, N, bytes of K, warps and stages. Of the narrow tiles, N is the problem's long side.
_Rows: TypeAlias = Sequence[tuple[int, int, int, int, int]]
_TILES: _Rows = (
    (128, 256, 128, 8, 3),
    (128, 128, 128, 8, 3),
    (64, 128, 128, 4, 4),
    (128, 64, 128, 4, 4),
    (64, 64, 256, 4, 4),
    (64, 64, 128, 4, 4),
    (64, 32, 256, 4, 5),
    (32, 32, 256, 4, 4),
)
_TMA_TILES: _Rows = ((128, 256, 128, 8, 3), (128, 128, 128, 8, 5))
_SPECIALISED_TILES: _Rows = ((128, 256, 128, 8, 3), (128, 128, 128, 8, 6))
_TF32_TILES: _Rows = ((128, 128, 128, 8, 5),)  # a wider one's results would fill shared memory
# For float32 in parts. Of the thin tiles, N is the problem's short side.
_PARTS_TILES: _Rows = ((128, 128, 256, 8, 2), (64, 128, 128, 4, 3), (64, 64, 128, 4, 3))
_THIN_TILES: _Rows = ((128, 64, 256, 4, 3), (64, 64, 256, 4, 3))
# The first is for a convolution whose terms do not fill longer steps.
_PATCH_TILES: _Rows = ((128, 64, 64, 4, 4), *_TILES[:6])
_SKINNY_TILES: _Rows = ((16, 32, 512, 4, 5), (16, 16, 512, 2, 5), (16, 64, 256, 4, 5))
# By whether the matrix is contiguous along K. For short rows, the first is taken.
_VECTOR_TILES: Mapping[bool, _Rows] = {
    True: ((1, 1, 4096, 4, 1), (1, 4, 1024, 4, 4), (1, 1, 4096, 8, 1), (1, 2, 2048, 4, 3)),
    False: ((1, 64, 128, 4, 3), (1, 32, 256, 4, 4), (1, 128, 64, 4, 4)),
}
# Bytes. By `benchmarks/crossovers.py` on an H200, the first tile takes 0.93 of the second's time at
# 14 KB, and 1.08 at 20 KB.
LONG_VECTOR = 16 << 10
# For long rows of 8-bit weights, this takes 0.84 of the second tile's time. For narrower weights
# the first takes 0.69 of it.
_BYTE_TILE = (1, 4, 4096, 4, 3)
# Weights in words. A row of up to so many terms is one step: in two it took 1.8 times as long.
LONGEST_STEP, STEP_PER_WARP, LONG_ROWS_STEP = 8192, 1024, 2048
WORD_ROWS = 4  # that share each load of the vector


def offered(problem: Problem, device: DeviceInfo, options: Options) -> list[Template]:
    """The template that the cost model likes best or, to be timed, the best few."""
    distinct = dict.fromkeys(_templates(problem, device, options))
    fitting = (template for template in distinct if not obstacle(template, problem, device))
    ranked = sorted(fitting, key=lambda t: cost.seconds(t, problem, device))
    if not options.autotune or problem.groups:
        return [template for template in ranked if cost.is_trusted(template, problem)][:1]
    best_of_tile: dict[Template, Template] = {}
    for template in ranked:
        best_of_tile.setdefault(replace(template, splits=1, prologue=True), template)
    shortlist = list(best_of_tile.values())[:TIMED_TEMPLATES]
    if problem.epilogue is not None:
        shortlist += (replace(template, epilogue=False) for template in shortlist[:2])
    if problem.a.prologue or problem.b.prologue:
        shortlist += (
            replace(template, prologue=not template.prologue) for template in shortlist[:2]
        )
    return shortlist


def in_order(problem: Problem, device: DeviceInfo, options: Options) -> list[Template]:
    """Unsplit tiles that are tall enough for one instruction to serve them all.

    A computed factor may reach the matrix units with its terms permuted, and the sums of 8-bit
    floats are widened after each step.
    """
    m = max(problem.m, 2 * TALL if "m" in problem.dynamic else WARP_GROUP_ROWS)
    tiles = _tiles(replace(problem, m=m, n=max(problem.n, 2 * SKINNY)), device, options)
    able = (t for t in tiles if t.m >= WARP_GROUP_ROWS and t.warps % 4 == 0 and not t.in_parts)
    if problem.a.dtype.itemsize == 1:
        able = (replace(t, k=128) for t in able)
    takes_in = problem.epilogue is None or problem.epilogue.is_pointwise
    return [replace(t, in_order=True, prologue=False, epilogue=takes_in) for t in able]


def best(candidates: Sequence[Choice], problem: Problem, device: DeviceInfo) -> Choice:
    return min(candidates, key=lambda choice: cost.seconds(choice, problem, device))


def obstacle(t: Template, problem: Problem, device: DeviceInfo) -> str | None:
    width = problem.a.dtype.itemsize
    if not _has_templates(problem.a.dtype, device):
        return "the device has no templates for this dtype"
    if t.in_parts and (device.kind != "cuda" or width != 4 or t.is_vector):
        return "only NVIDIA's matrix units take float32 in parts"
    if width == 1 and (t.k < 32 or t.realign):
        return "8-bit numbers need 32 terms at a step, and cannot be copied"
    totals = t.m * t.n * (t.k if t.is_vector else 1)
    has_registers = t.warps <= MOST_WARPS and totals <= min(t.warps * PER_WARP, PER_PROGRAM)
    fits = has_registers and shared_memory.of_template(t, width) <= device.shared_bytes
    return None if fits else "its tile is too large for the device"


def is_worth_padding(problem: Problem) -> bool:
    return not (problem.a.is_aligned and problem.b.is_aligned) or bool(ragged(problem))


def gives_float32(dtype: torch.dtype, device: DeviceInfo) -> bool:
    if dtype is torch.bfloat16:
        return has_matrix_units(device.arch)
    return not torch.backends.cuda.matmul.allow_fp16_accumulation


def shared_template(
    apart: Sequence[tuple[Problem, Choice]], device: DeviceInfo, options: Options
) -> Template | None:
    """The best for the problems laid end to end along N, if it beats their own choices."""
    problems, first = [problem for problem, _ in apart], apart[0][0]
    if any(isinstance(c, External) or not _is_like(p, first) for p, c in apart):
        return None
    n = sum(problem.n for problem in problems)
    whole = replace(first, n=n, epilogue=_epilogues(problems))
    every = replace(options, autotune=whole.m > 1)  # since the best of all may be a split one
    unsplit = (replace(t, splits=1) for t in offered(whole, device, every))
    able = [
        t
        for t in unsplit
        if t.epilogue and not t.tma and cost.is_trusted(t, whole)
        if all(problem.n % t.n == 0 for problem in problems)
    ]
    fastest = min(able, key=lambda t: cost.seconds(t, whole, device), default=None)
    before = sum(cost.seconds(choice, problem, device) for problem, choice in apart)
    return fastest if fastest and cost.seconds(fastest, whole, device) < before else None


def _is_like(problem: Problem, first: Problem) -> bool:
    a, b = problem.a, problem.b
    is_plain = a.is_aligned and b.is_aligned and not (b.prologue or ragged(problem))
    is_plain &= problem.epilogue is None or problem.epilogue.is_pointwise
    return is_plain and problem.n > 1 and (b.strides[0] == 1) == (first.b.strides[0] == 1)


def _epilogues(problems: Sequence[Problem]) -> Neighbour:
    """As if one kernel stored all the results."""
    instructions = max(p.epilogue.instructions if p.epilogue else 0 for p in problems)
    written = sum(
        p.epilogue.bytes_fused if p.epilogue else p.m * p.n * p.out.dtype.itemsize for p in problems
    )
    return Neighbour(bytes_apart=written, bytes_fused=written, instructions=instructions)


def _has_templates(dtype: torch.dtype, device: DeviceInfo) -> bool:
    if dtype.itemsize > 4 or not has_matrix_units(device.arch):
        return False
    if device.kind == "hip" and dtype.itemsize == 1 and dtype.is_floating_point:
        return False  # its 8-bit floats are of other kinds
    return dtype in device.flops


def _templates(problem: Problem, device: DeviceInfo, options: Options) -> Iterator[Template]:
    """Each tile whole, and split so as to fill the device once or twice."""
    prologues = (True, False) if problem.a.prologue or problem.b.prologue else (True,)
    is_pointwise = problem.epilogue is None or problem.epilogue.is_pointwise
    for tile in _tiles(problem, device, options):
        tiles = problem.batch * math.ceil(problem.m / tile.m) * math.ceil(problem.n / tile.n)
        # Where a plain tile would reduce or pair its results, only timing can tell if that pays.
        takes_in = options.autotune or tile.specialised or tile.in_parts or is_pointwise
        waves = (2, 4) if tile.in_parts else (1, 2)
        filling = (min(count * device.cores // tiles, problem.k // tile.k) for count in waves)
        is_whole = _serves_all_sizes(problem) or tile.specialised or problem.groups
        counts = {1} if is_whole else {1, *filling} - {0}
        for splits, prologue in itertools.product(sorted(counts), prologues):
            if not (tile.specialised and prologue and len(prologues) > 1):  # TMA only copies
                yield replace(tile, splits=splits, prologue=prologue, epilogue=takes_in)


def _serves_all_sizes(problem: Problem) -> bool:
    """No dispatch picks a convolution's kernel, so it must suit far more pixels than were seen."""
    return problem.op == "convolution" and "m" in problem.dynamic


def _tiles(problem: Problem, device: DeviceInfo, options: Options) -> Iterator[Template]:
    if problem.op == "convolution":
        least = TALL * _serves_all_sizes(problem)
        tall = [row for row in _PATCH_TILES[problem.k % 64 == 0 :] if row[0] >= least]
        yield from _fitted(tall, replace(problem, m=max(problem.m, least)))
        return
    if problem.groups:  # of which some are far larger than the mean
        problem = replace(problem, m=max(problem.m + problem.m // 2, 2), k=max(problem.k, TALL))
    short, is_wide = min(problem.m, problem.n), problem.m <= problem.n
    is_heavy = cost.has_heavy_epilogue(problem)  # for which the widest tile leaves no registers
    if short == 1:
        rows = _vector_tiles(problem)[: None if options.autotune else 1]
    else:
        rows = _SKINNY_TILES if short <= SKINNY else _TILES[is_heavy:]
    if short <= SKINNY and not is_wide:
        rows = [(n, m, k, warps, stages) for m, n, k, warps, stages in rows]
    is_aligned = problem.a.is_aligned and problem.b.is_aligned
    is_shifted = short > 1 and not (is_aligned and ragged(problem) <= {"n"})
    for tile in _fitted(rows, problem):
        yield replace(tile, stages=1) if is_shifted else tile  # which waits in registers
    if problem.a.dtype is torch.float32 and short > 1:
        yield from (replace(x, in_parts=True) for x in _fitted(_parts_tiles(problem), problem))
    if device.arch == 90 and short >= TALL and _suits_roles(problem):
        # The wide tile's one group of warps cannot hide the loads of more tensors.
        tiles = _fitted(_SPECIALISED_TILES[cost.has_heavy_epilogue(problem, 2.5) :], problem)
        tiles = _fitted(_TF32_TILES, problem) if problem.allows_tf32 else tiles
        yield from (
            replace(x, tma=True, specialised=True, realign=problem.allows_tf32) for x in tiles
        )
    has_tma = isinstance(device.arch, int) and device.arch >= 90
    is_single = problem.batch == 1 and not problem.groups
    if has_tma and is_single and short >= 64 and problem.a.dtype.itemsize <= 2:
        for tile in _fitted(_TMA_TILES[is_heavy:], problem):
            yield replace(tile, tma=True, realign=not is_aligned)


def _parts_tiles(p: Problem) -> _Rows:
    """With few terms, the registers are better spent on the epilogue."""
    if min(p.m, p.n) > THIN:
        return _PARTS_TILES[(p.k < THIN) + cost.has_heavy_epilogue(p) :]
    return (
        _THIN_TILES if p.m > p.n else [(n, m, k, w, stages) for m, n, k, w, stages in _THIN_TILES]
    )


def _suits_roles(p: Problem) -> bool:
    """Whether TMA can fetch both factors, and the epilogue's vectors lie along N."""
    is_even = all(x.is_aligned for x in (p.a, p.b, p.out)) and "n" not in ragged(p)
    is_along_n = p.out.strides[1] == 1 and not (p.epilogue and p.epilogue.is_strided)
    is_taken = (p.a.dtype.itemsize == 2 or p.allows_tf32) and p.groups != "k"
    return is_even and is_along_n and is_taken and p.addend is None


def _vector_tiles(problem: Problem) -> _Rows:
    """The likeliest first."""
    matrix, dim = runs(problem)[problem.m <= problem.n]
    rows = _VECTOR_TILES[dim == "k"]
    if dim == "k" and matrix.prologue is not None and matrix.prologue.has_words:
        terms = sizes.power_of_two(problem.k) if problem.k <= LONGEST_STEP else LONG_ROWS_STEP
        warps = max(terms // STEP_PER_WARP, 1) if problem.k <= LONGEST_STEP else 4
        return ((1, WORD_ROWS, terms * matrix.dtype.itemsize, warps, 1), *rows)
    if dim != "k" or problem.k * matrix.dtype.itemsize <= LONG_VECTOR:
        return rows
    if matrix.prologue is None or not matrix.is_unpacked:
        return (rows[1], rows[0], *rows[2:])
    has_bytes = matrix.prologue.bytes_fused >= problem.batch * problem.m * problem.k * problem.n
    return (_BYTE_TILE, *rows) if has_bytes else rows


def _fitted(rows: _Rows, problem: Problem) -> Iterator[Template]:
    """No side is much longer than the problem's."""
    least = 1 if 1 in (problem.m, problem.n) else SKINNY
    most_m, most_n, most_k = map(sizes.power_of_two, (problem.m, problem.n, problem.k))
    for m, n, k, warps, stages in rows:
        m, n = max(min(m, most_m), least), max(min(n, most_n), least)
        k = max(
            min(k // problem.a.dtype.itemsize, most_k),
            SKINNY if problem.a.dtype.itemsize == 4 else 32,
        )
        yield Template(m, n, k, warps=warps, stages=stages)
