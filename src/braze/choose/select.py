"""The pass that decides how each matrix product runs."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from braze.choose import providers
from braze.choose.dispatch import Grid, dispatch
from braze.choose.problems import Point, problem_at
from braze.choose.providers import obstacle
from braze.choose.siblings import sibling_groups
from braze.choose.steps import steps_for
from braze.hardware.info import DeviceInfo, describe
from braze.ir.flow import writers_in
from braze.ir.graph import Call
from braze.ir.kernel import Launch
from braze.ir.plan import Decision, Plan
from braze.ir.product import Product
from braze.ir.template import Template
from braze.options import Options
from braze.targets.choices import Choice, External, Problem, Vendor
from braze.targets.protocol import Targets, Traits
from braze.targets.templates import templates_of

log = logging.getLogger("braze")


@dataclass(frozen=True, eq=False)
class Contest:
    """The candidates for one problem, and the first product that posed it."""

    problem: Problem
    device: DeviceInfo
    candidates: Sequence[Choice]
    product: Product
    point: Point


Judge = Callable[[Sequence[Contest], Plan], list[Choice]]


def by_estimate(contests: Sequence[Contest], plan: Plan) -> list[Choice]:
    return [
        templates_of(c.device).best(c.candidates, c.problem, c.device)
        if len(c.candidates) > 1
        else c.candidates[0]
        for c in contests
    ]


def choose_products(plan: Plan, targets: Targets, options: Options, judge: Judge) -> Plan:
    """Each distinct problem is judged once. Linear in the number of products."""
    products = {step: k for k, step in enumerate(plan.steps) if isinstance(step, Product)}
    grids = {product: Grid.of(product, plan.interface.hints) for product in products}
    contests: dict[object, Contest] = {}
    entered: dict[Product, list[Contest]] = {product: [] for product in products}
    for product, grid in grids.items():
        for point in grid.points:
            problem = problem_at(product, point)
            key = (problem, product.out.device)
            if key not in contests:
                contests[key] = _contest(problem, product, point, targets, options)
            entered[product].append(contests[key])
    winners = dict(zip(contests.values(), judge(list(contests.values()), plan), strict=True))
    if options.matmul_provider is None and not options.batch_invariant:
        _agree(_siblings(products, plan), entered, winners, options)
    for contest, winner in winners.items():
        log.info("%s runs as %s", contest.problem, winner)
    decisions = (
        Decision(product.origins[-1], c.problem, winners[c], tuple(c.candidates), product)
        for product in products
        for c in entered[product]
    )
    replaced: dict[Launch | Call, Sequence[Launch | Call]] = {
        p: _steps(p, grids[p], entered[p], winners, targets(p.device).traits) for p in products
    }
    steps = (step for old in plan.steps for step in replaced.get(old, [old]))
    return replace(plan, decisions=tuple(decisions)).with_steps(steps)


def _siblings(products: Mapping[Product, int], plan: Plan) -> list[list[Product]]:
    """Those of static sizes, whose operands all exist before the first runs."""
    writers = writers_in(plan.steps)
    static = (p for p in products if all(isinstance(axis.extent, int) for axis in p.kernel.axes))
    return sibling_groups(
        {product: products[product] for product in static},
        key=lambda product: product.windows["a"],
        ready=lambda product: max(writers.get(value, -1) for value in product.library.reads),
    )


def _agree(
    groups: Iterable[Sequence[Product]],
    entered: dict[Product, list[Contest]],
    winners: dict[Contest, Choice],
    options: Options,
) -> None:
    """Siblings that are faster in one launch all get its template, in contests of their own."""
    agreed: dict[tuple[Contest, ...], list[Contest]] = {}
    for group in groups:
        contests = tuple(entered[product][0] for product in group)
        if contests not in agreed:
            apart = [(contest.problem, winners[contest]) for contest in contests]
            agreed[contests] = list(contests)
            device = contests[0].device
            if shared := templates_of(device).shared_template(apart, device, options):
                own = {c: _with_candidate(c, shared) for c in contests}
                agreed[contests] = [own[contest] for contest in contests]
                winners.update(dict.fromkeys(own.values(), shared))
        entered.update((r, [c]) for r, c in zip(group, agreed[contests], strict=True))


def _with_candidate(contest: Contest, choice: Choice) -> Contest:
    return replace(contest, candidates=list(dict.fromkeys([*contest.candidates, choice])))


def _contest(
    problem: Problem, product: Product, point: Point, targets: Targets, options: Options
) -> Contest:
    place = product.out.device
    device = describe(targets(place).hardware, place)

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
    return Contest(problem, device, found, product, point)


def _steps(
    product: Product,
    grid: Grid,
    contests: Sequence[Contest],
    winners: Mapping[Contest, Choice],
    traits: Traits,
) -> Sequence[Launch | Call]:
    """Equal winners share a case. Far from a size that was only seen, the library is safest."""
    chosen = [(winners[contest], contest.problem) for contest in contests]
    first = chosen[0][0]
    is_binding = isinstance(first, External) or (isinstance(first, Template) and first.in_order)
    if grid.seen and product.has_library and not (traits.templates_suit_any_size or is_binding):
        chosen.append((Vendor(), contests[0].problem))
    problems = dict(chosen)
    cases = [steps_for(choice, product, problem, traits) for choice, problem in problems.items()]
    if len(cases) == 1:
        return cases[0]
    nearest = (grid if len(chosen) > len(contests) else replace(grid, seen=())).nearest
    table = [list(problems).index(choice) for choice, _ in chosen]
    return [dispatch(product, cases, table, nearest)]
