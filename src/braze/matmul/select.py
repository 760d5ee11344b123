"""The pass that decides how each matrix product runs."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from braze.hardware import Targets
from braze.hardware.info import DeviceInfo, describe
from braze.ir.graph import Call
from braze.ir.kernel import Decision, Launch, Plan
from braze.ir.template import Template
from braze.matmul import cost, providers
from braze.matmul.choices import Choice, External, Problem, Vendor, obstacle
from braze.matmul.dispatch import Grid, dispatch
from braze.matmul.problems import Point, problem_at
from braze.matmul.regions import Region, find_regions
from braze.matmul.siblings import shared_template, sibling_groups
from braze.matmul.steps import steps_for
from braze.options import Options

log = logging.getLogger("braze")


@dataclass(frozen=True, eq=False)
class Contest:
    """The candidates for one problem, and the first region that posed it."""

    problem: Problem
    device: DeviceInfo
    candidates: Sequence[Choice]
    region: Region
    point: Point


Judge = Callable[[Sequence[Contest], Plan], list[Choice]]


def by_estimate(contests: Sequence[Contest], plan: Plan) -> list[Choice]:
    """A CPU has no estimates. There another library's kernel comes first, and then a template."""

    def best(contest: Contest) -> Choice:
        candidates, device = contest.candidates, contest.device
        if len(candidates) == 1 or device.kind == "cpu":
            externals = [choice for choice in candidates if isinstance(choice, External)]
            own = next((c for c in candidates if isinstance(c, Template)), candidates[0])
            return min(externals, key=lambda choice: choice.seconds, default=own)
        return min(candidates, key=lambda choice: cost.seconds(choice, contest.problem, device))

    return list(map(best, contests))


def choose_products(plan: Plan, targets: Targets, options: Options, judge: Judge) -> Plan:
    """Each distinct problem is judged once. Linear in the number of products."""
    regions, order = find_regions(plan, targets)
    grids = {region: Grid.of(region, plan.interface.hints) for region in regions}
    contests: dict[object, Contest] = {}
    entered: dict[Region, list[Contest]] = {region: [] for region in regions}
    for region, grid in grids.items():
        for point in grid.points:
            problem = problem_at(region, point)
            key = (problem, region.window("out").value.device)
            if key not in contests:
                contests[key] = _contest(problem, region, point, targets, options)
            entered[region].append(contests[key])
    winners = dict(zip(contests.values(), judge(list(contests.values()), plan), strict=True))
    if options.matmul_provider is None:
        _agree(sibling_groups(regions, plan), entered, winners, options)
    for contest, winner in winners.items():
        log.info("%s runs as %s", contest.problem, winner)
    decisions = (
        Decision(region.call.origins[-1], c.problem, winners[c], tuple(c.candidates))
        for region in regions
        for c in entered[region]
    )
    plan = replace(plan, decisions=tuple(decisions))
    if all(winner == Vendor() for winner in winners.values()):
        return plan

    replaced = {r.position: _steps(r, grids[r], entered[r], winners) for r in regions}
    steps = tuple(step for k in order for step in replaced.get(k, [plan.steps[k]]))
    return with_temporaries(replace(plan, steps=steps))


def _agree(
    groups: Iterable[Sequence[Region]],
    entered: dict[Region, list[Contest]],
    winners: dict[Contest, Choice],
    options: Options,
) -> None:
    """Siblings that are faster in one launch all get its template, in contests of their own."""
    agreed: dict[tuple[Contest, ...], list[Contest]] = {}
    for group in groups:
        contests = tuple(entered[region][0] for region in group)
        if contests not in agreed:
            apart = [(contest.problem, winners[contest]) for contest in contests]
            agreed[contests] = list(contests)
            if (shared := shared_template(apart, contests[0].device, options)) is not None:
                own = {c: _with_candidate(c, shared) for c in contests}
                agreed[contests] = [own[contest] for contest in contests]
                winners.update(dict.fromkeys(own.values(), shared))
        entered.update((r, [c]) for r, c in zip(group, agreed[contests], strict=True))


def _with_candidate(contest: Contest, choice: Choice) -> Contest:
    return replace(contest, candidates=list(dict.fromkeys([*contest.candidates, choice])))


def with_temporaries(plan: Plan) -> Plan:
    """The values that choices add are flat."""
    added = {value: (1,) for step in plan.all_steps for value in step.writes}
    return replace(plan, strides={**added, **plan.strides})


def _contest(
    problem: Problem, region: Region, point: Point, targets: Targets, options: Options
) -> Contest:
    place = region.window("out").value.device
    device = describe(targets(place), place)

    def possible(offered: Sequence[Choice]) -> list[Choice]:
        reasons = {c: obstacle(c, problem, device) for c in offered}
        for choice, reason in reasons.items():
            if reason is not None:
                log.debug("%s cannot run as %s: %s", problem, choice, reason)
        return [choice for choice, reason in reasons.items() if reason is None]

    found: list[Choice] = [Vendor()]
    if min(problem.batch, problem.m, problem.k, problem.n) > 0:
        found = possible(providers.candidates(problem, device, options))
        found = found or possible(providers.standard_choices(problem, device, options))
    return Contest(problem, device, found, region, point)


def _steps(
    region: Region, grid: Grid, contests: Sequence[Contest], winners: Mapping[Contest, Choice]
) -> Sequence[Launch | Call]:
    """Equal winners share a case. Far from a size that was only seen, a GPU's library is safest."""
    chosen = [(winners[contest], contest.problem) for contest in contests]
    on_gpu = contests[0].device.kind != "cpu"
    if grid.seen and on_gpu and not isinstance(chosen[0][0], External):
        chosen.append((Vendor(), contests[0].problem))
    problems = dict(chosen)
    cases = [steps_for(choice, region, problem) for choice, problem in problems.items()]
    if len(cases) == 1:
        return cases[0]
    nearest = (grid if len(chosen) > len(contests) else replace(grid, seen=())).nearest
    table = [list(problems).index(choice) for choice, _ in chosen]
    return [dispatch(region, cases, table, nearest)]
