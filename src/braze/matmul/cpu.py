"""The templates that a CPU is offered, and whether one is likely to beat its library."""

from __future__ import annotations

import itertools
import math

from braze.hardware.info import DeviceInfo
from braze.ir.template import Template
from braze.lower.calls import is_full_precision
from braze.matmul.choices import Problem

DEPTH = 128  # terms that are summed in registers
SIDES = (16, 32, 64, 128, 256, 512)
MOST_TOTALS = 1 << 16  # of a block, which shares the second-level cache with its operands
NARROWEST = 16  # columns; fewer leave most lanes idle
FEWEST_TERMS = 1 << 15  # in a product that is worth building a kernel for
LONG_K = 1 << 13

# The time of moving one element, in multiply-adds.
PANEL_COST = 12
ROW_COST = 2
GATHERED_ROW_COST = 8


def templates(problem: Problem, device: DeviceInfo) -> list[Template]:
    """The likely fastest comes first."""
    along_k = (problem.a.strides[1], problem.b.strides[0]) == (1, 1)
    if 1 in (problem.m, problem.n) and along_k and problem.op != "convolution":
        return [Template(1, 1, DEPTH)]
    fuses = problem.epilogue is None or not problem.epilogue.is_strided
    sides = [(m, n) for m, n in itertools.product(SIDES, SIDES[2:]) if m * n <= MOST_TOTALS]
    is_long = problem.k >= LONG_K and not problem.dynamic and problem.op != "convolution"
    found = [
        Template(m, n, DEPTH, splits=splits, epilogue=fuses)
        for (m, n), splits in itertools.product(sides, {1, device.cores if is_long else 1})
    ]
    by_time = {_time(template, problem, device): template for template in reversed(found)}
    return [by_time[time] for time in sorted(by_time)]


def is_promising(template: Template, problem: Problem, device: DeviceInfo) -> bool:
    """No other processor than x86 was measured."""
    if device.arch not in ("avx2", "avx512") or not is_full_precision():
        return False
    if problem.batch * problem.m * problem.k * problem.n < FEWEST_TERMS:
        return False
    return template.is_vector or (problem.n >= NARROWEST and 1 in problem.b.strides)


def _time(t: Template, p: Problem, device: DeviceInfo) -> float:
    """Of the busiest core, in multiply-adds. A symbolic M may be far larger than its hint."""
    m = max(p.m, SIDES[-2]) if "m" in p.dynamic else p.m
    down, across = math.ceil(m / t.m), math.ceil(p.n / t.n)
    rows, columns = m / down, min(math.ceil(p.n / across / SIDES[2]) * SIDES[2], p.n)
    row_cost = GATHERED_ROW_COST if p.a.strides[0] == 1 else ROW_COST
    block = rows * columns + PANEL_COST * columns + row_cost * rows
    turns = math.ceil(p.batch * down * across * t.splits / device.cores)
    if "m" in p.dynamic:  # and far smaller, when only the columns can be shared out
        turns = down * math.ceil(p.batch * across / device.cores)
    return turns * block * (p.k / t.splits + PANEL_COST * (t.splits > 1))
