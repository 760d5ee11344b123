"""The templates that a CPU is offered, and whether one is likely to beat its library."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from braze.hardware import AMX, VNNI
from braze.hardware.blas import (
    has_bfloat16_words,
    has_slow_halves,
    has_tuned_library,
    is_full_precision,
)
from braze.hardware.info import DeviceInfo
from braze.ir.template import Template
from braze.options import Options
from braze.targets.choices import Choice, External, Problem

TIMED_TEMPLATES = 3  # that `max-autotune` tries
DEPTH = 128  # words that are summed in registers
FEW_ROWS = 8  # the most that B is streamed for
PANEL = 64  # columns
SIDES = (16, 32, 64, 128, 256, 512)
MOST_TOTALS = 1 << 18  # of a block. braze's own take at most half of the second-level cache.
NARROWEST = 16  # columns; fewer leave most lanes idle
FEWEST_TERMS = 1 << 15  # in a product that is worth building a kernel for
MANY_TERMS = 1 << 24  # beside which the cost of calling the library is nothing
LARGE_SIDE = 256
LONG_K = 1 << 13
TILE_DTYPES = (torch.bfloat16, torch.int8, torch.uint8)


class _Unit(NamedTuple):
    """What multiplies. The costs are of moving one element, in its multiply-adds."""

    fewest_rows: int
    panel: int
    depth: int
    panel_cost: int
    row_cost: int
    gathered_row_cost: int


VECTORS = _Unit(SIDES[0], PANEL, DEPTH, 12, 2, 8)
TILES = _Unit(32, 32, 256, 96, 64, 128)


def offered(problem: Problem, device: DeviceInfo, options: Options) -> list[Template]:
    able = [t for t in _templates(problem, device) if not obstacle(t, problem, device)]
    likely = [t for t in able[:1] if _is_promising(t, problem, device)]
    return able[:TIMED_TEMPLATES] if options.autotune else likely


def in_order(problem: Problem, device: DeviceInfo, options: Options) -> list[Template]:
    """Always panels. A formula for B would set their depth, so it is stored first."""
    matrices = replace(problem, m=max(problem.m, 2), n=max(problem.n, 2))
    whole = next(t for t in _templates(matrices, device) if t.splits == 1)
    return [replace(whole, prologue=False, in_order=True)]


def best(candidates: Sequence[Choice], problem: Problem, device: DeviceInfo) -> Choice:
    """A CPU has no estimates. Another library's kernel comes first, and then a template."""
    externals = [choice for choice in candidates if isinstance(choice, External)]
    own = next((choice for choice in candidates if isinstance(choice, Template)), candidates[0])
    return min(externals, key=lambda choice: choice.seconds, default=own)


def obstacle(t: Template, problem: Problem, device: DeviceInfo) -> str | None:
    if problem.a.dtype.itemsize > 4:
        return "the device has no templates for this dtype"
    is_large = not t.is_vector and max(t.m * t.n, t.m * t.k, PANEL * t.k) > MOST_TOTALS
    return "its tile is too large for the device" if is_large else None


def is_worth_padding(problem: Problem) -> bool:
    return False


def gives_float32(dtype: torch.dtype, device: DeviceInfo) -> bool:
    return False


def shared_template(
    apart: Sequence[tuple[Problem, Choice]], device: DeviceInfo, options: Options
) -> Template | None:
    return None


def _templates(problem: Problem, device: DeviceInfo) -> list[Template]:
    """The likely fastest comes first."""
    along_k = (problem.a.strides[1], problem.b.strides[0]) == (1, 1)
    if (
        1 in (_rows(problem), problem.n)
        and along_k
        and problem.op not in ("convolution", "_int_mm")
    ):
        return [Template(1, 1, DEPTH)]
    fuses = problem.epilogue is None or not problem.epilogue.is_strided
    unit, most = _unit(problem, device), device.caches[2] // 8
    sides = [(m, n) for m, n in itertools.product(SIDES, SIDES[2:]) if m * n <= most]
    is_long = problem.k >= LONG_K and not problem.dynamic and problem.op != "convolution"
    found = [
        Template(m, n, unit.depth, splits=splits, epilogue=fuses)
        for (m, n), splits in itertools.product(sides, {1, device.cores if is_long else 1})
        if m >= unit.fewest_rows
    ]
    by_time = {_time(template, problem, device): template for template in reversed(found)}
    return [by_time[time] for time in sorted(by_time)]


def _is_promising(template: Template, problem: Problem, device: DeviceInfo) -> bool:
    """No other processor than x86 was measured."""
    terms = problem.batch * _rows(problem) * problem.k * problem.n
    if not problem.has_library:
        return True
    if device.arch not in ("avx2", "avx512") or not is_full_precision() or terms < FEWEST_TERMS:
        return False
    if template.is_vector:
        return True
    if problem.op == "_int_mm":
        return VNNI not in device.features or _rivals_library(problem)
    if problem.b.is_unpacked and (_is_streamed(problem) or problem.a.dtype is torch.float32):
        return problem.n >= NARROWEST
    if problem.a.dtype.itemsize == 2:
        suits = has_bfloat16_words(problem.a.dtype, device.features) and problem.n >= NARROWEST
        return has_slow_halves(device.arch) or (suits and _rivals_library(problem))
    if problem.n < NARROWEST or problem.op == "convolution":
        return problem.n >= NARROWEST
    # MKL's best kernels are ahead with a transposed A or a short K.
    is_awkward = problem.a.strides[0] == 1 or problem.k < DEPTH
    is_bare = problem.epilogue is None and terms >= MANY_TERMS
    is_outrun = is_awkward and is_bare and has_tuned_library(device)
    return _rows(problem) > 1 and 1 in problem.b.strides and not is_outrun


def _rivals_library(problem: Problem) -> bool:
    """Where both have the same instruction. With nothing to fuse, the library is level or ahead
    on a large product, and well ahead on one with a short K."""
    sides = problem.m, problem.n, problem.k
    is_short = problem.k < DEPTH and problem.batch * math.prod(sides) >= MANY_TERMS
    is_bare = problem.epilogue is None and not problem.b.is_unpacked
    is_outrun = is_bare and (is_short or min(sides) >= LARGE_SIDE)
    return _is_streamed(problem) or problem.op == "convolution" or not is_outrun


def _is_streamed(problem: Problem) -> bool:
    return _rows(problem) <= FEW_ROWS and problem.b.strides[0] == 1


def _rows(problem: Problem) -> int:
    """A symbolic M may be far larger than its hint."""
    return max(problem.m, SIDES[-2]) if "m" in problem.dynamic else problem.m


def _unit(problem: Problem, device: DeviceInfo) -> _Unit:
    has_tiles = AMX in device.features and problem.a.dtype in TILE_DTYPES
    return TILES if has_tiles else VECTORS


def _time(t: Template, p: Problem, device: DeviceInfo) -> float:
    """Of the busiest core, in multiply-adds."""
    unit = _unit(p, device)
    down, panels = math.ceil(_rows(p) / t.m), math.ceil(p.n / unit.panel)
    rows, mine = _rows(p) / down, math.ceil(p.batch * down * panels * t.splits / device.cores)
    blocks = math.ceil(mine / min(t.n // unit.panel, panels))
    row_cost = unit.gathered_row_cost if p.a.strides[0] == 1 else unit.row_cost
    each_term = mine * min(p.n, unit.panel) * (rows + unit.panel_cost) + blocks * rows * row_cost
    return each_term * (p.k / t.splits + unit.panel_cost * (t.splits > 1))
