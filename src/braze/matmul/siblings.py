"""Finds the products that multiply one input, and the template that suits them in one launch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace

from braze.hardware.info import DeviceInfo
from braze.ir.flow import writers_in
from braze.ir.kernel import Plan
from braze.ir.template import Template
from braze.matmul import cost, providers
from braze.matmul.choices import Choice, External, Neighbour, Problem, ragged
from braze.matmul.regions import NEAR, Region
from braze.options import Options


def sibling_groups(regions: Iterable[Region], plan: Plan) -> list[list[Region]]:
    """A GPU's nearby products of static sizes, whose operands all exist before the first runs."""
    writers = writers_in(plan.steps)
    return neighbours(
        regions,
        suits=lambda region: all(isinstance(a.extent, int) for a in (*region.rows, region.k)),
        key=lambda region: region.window("a"),
        ready=lambda region: max(writers.get(value, -1) for value in region.call.reads),
    )


def neighbours(
    regions: Iterable[Region],
    suits: Callable[[Region], bool],
    key: Callable[[Region], Hashable],
    ready: Callable[[Region], int] = lambda _: -1,
) -> list[list[Region]]:
    """Runs of a GPU's single products with equal keys. The first is after each one's `ready`."""
    groups: dict[Hashable, list[list[Region]]] = defaultdict(list)
    for region in regions:
        if region.on_cpu or region.op not in ("mm", "addmm") or not suits(region):
            continue
        own = groups[key(region)]
        if own and ready(region) < own[-1][0].position >= region.position - NEAR:
            own[-1].append(region)
        else:
            own.append([region])
    return [group for own in groups.values() for group in own if len(group) > 1]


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
    offered = (replace(t, splits=1) for t in providers.template_choices(whole, device, every))
    able = [
        t
        for t in offered
        if t.epilogue and not t.tma and cost.is_trusted(t, whole)
        if all(problem.n % t.n == 0 for problem in problems)
    ]
    best = min(able, key=lambda t: cost.seconds(t, whole, device), default=None)
    before = sum(cost.seconds(choice, problem, device) for problem, choice in apart)
    return best if best is not None and cost.seconds(best, whole, device) < before else None


def _is_like(problem: Problem, first: Problem) -> bool:
    a, b = problem.a, problem.b
    is_plain = a.is_aligned and b.is_aligned and not (b.prologue or ragged(problem))
    return is_plain and problem.n > 1 and (b.strides[0] == 1) == (first.b.strides[0] == 1)


def _epilogues(problems: Sequence[Problem]) -> Neighbour:
    """As if one kernel stored all the results."""
    instructions = max(p.epilogue.instructions if p.epilogue else 0 for p in problems)
    written = sum(
        p.epilogue.bytes_fused if p.epilogue else p.m * p.n * p.out.dtype.itemsize for p in problems
    )
    return Neighbour(bytes_apart=written, bytes_fused=written, instructions=instructions)
