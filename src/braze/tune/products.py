"""The races among a product's choices. Each becomes a Program of its own, neighbours and all."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from braze import sizes
from braze.choose.problems import Point, value_at
from braze.choose.select import Contest, by_estimate
from braze.choose.steps import steps_for
from braze.ir.graph import Interface, Number, Window
from braze.ir.kernel import Launch
from braze.ir.plan import Plan
from braze.ir.product import Product
from braze.memory.placement import place
from braze.options import Options
from braze.runtime.assemble import assemble
from braze.runtime.catalogue import Catalogue
from braze.sizes import Symbol
from braze.targets.choices import Choice, External, Vendor
from braze.targets.protocol import Targets
from braze.tune.timer import Layout, Trial
from braze.tune.tuner import Build, Race, winners


def by_timing(
    contests: Sequence[Contest], plan: Plan, targets: Targets, options: Options
) -> list[Choice]:
    """Made-up data would give a grouped product no groups, so that goes by the estimate."""
    grouped = [contest for contest in contests if contest.problem.groups]
    real = [c for c in contests if [*c.candidates] != [Vendor()] and not c.problem.groups]
    found = winners([race(c, plan, targets, options) for c in real], "tuning matrix products")
    chosen = {contest: _choices(contest)[k] for contest, k in zip(real, found, strict=True)}
    chosen.update(zip(grouped, by_estimate(grouped, plan), strict=True))
    return [chosen.get(contest, Vendor()) for contest in contests]


def _choices(contest: Contest) -> list[Choice]:
    """Eager's own call is the default, even if no provider offered it."""
    return list(dict.fromkeys([Vendor(), *contest.candidates]))


def race(contest: Contest, plan: Plan, targets: Targets, options: Options) -> Race:
    """From the product's symbols and the flat storage of what it reads, to that of its results."""
    product, point, choices = contest.product, contest.point, _choices(contest)
    symbols, reads = _symbols(product, plan), list(dict.fromkeys(product.reads))
    inputs, results = (
        tuple(Window(value, (plan.elements(value),), (1,)) for value in values)
        for values in (reads, product.writes)
    )
    alone = Plan(Interface((*map(Number, symbols), *inputs), results), (), plan.strides)

    def start(position: int) -> Build:
        traits = targets(product.device).traits
        own = alone.with_steps(steps_for(choices[position], product, contest.problem, traits))
        catalogue = Catalogue(targets, replace(options, build_ahead=False))
        program, _ = assemble(place(own), {}, catalogue, owns_inputs=False)
        return lambda: replace(program, kernels=catalogue.built())

    trial = Trial(
        numbers=tuple(value_at(symbol, point) for symbol in symbols),
        buffers=tuple((value_at(plan.elements(v), point), v.dtype, v.device) for v in reads),
        written=_written(product, point),
    )
    problem = replace(contest.problem, dynamic=frozenset()), sorted(contest.problem.dynamic)
    key = contest.device, problem, [*map(_named, contest.candidates)]
    return Race(str(contest.problem), key, trial, choices, start, Vendor() in contest.candidates)


def _named(choice: Choice) -> object:
    if not isinstance(choice, External):
        return choice
    kind = type(choice.function)
    return [getattr(choice.function, x, getattr(kind, x)) for x in ("__module__", "__qualname__")]


def _symbols(product: Product, plan: Plan) -> list[Symbol]:
    used = [plan.elements(value) for value in (*product.reads, *product.writes)]
    used += (axis.extent for axis in product.kernel.axes)
    for step in product.parts:
        if isinstance(step, Launch):
            used += (*step.kernel.indices, *(axis.extent for axis in step.kernel.axes))
        else:
            for window in (x for x in (*step.given, *step.operands) if isinstance(x, Window)):
                used += (*window.shape, *window.strides, window.offset)
    found = {leaf for size in used for leaf in sizes.leaves(size) if isinstance(leaf, Symbol)}
    return sorted(found, key=lambda symbol: symbol.rank)


def _written(product: Product, point: Point) -> tuple[Layout, ...]:
    """The part of each result's storage that is written. The rest holds anything."""
    out = product.windows["out"]
    found = {out.value: (out.shape, out.strides, out.offset)}
    for store in product.epilogue.launch.stores if product.epilogue else ():
        steps = tuple(sizes.coefficient(store.coords[0], axis) for axis in store.axes)
        start = store.coords[0] - sizes.dot(store.axes, steps)
        found[store.out] = (tuple(axis.extent for axis in store.axes), steps, start)
    return tuple(
        (
            tuple(value_at(n, point) for n in shape),
            tuple(value_at(n, point) for n in steps),
            value_at(start, point),
        )
        for shape, steps, start in map(found.__getitem__, product.writes)
    )
