"""Gives products that have templates fewer launches, which are most of the time of decoding."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from braze.fuse import splices
from braze.fuse.fuser import Place, PlanFuser
from braze.ir.expr import Load
from braze.ir.flow import origins_of, readers_in, storage_owners, with_owners
from braze.ir.graph import Call
from braze.ir.kernel import Kernel, Launch
from braze.ir.plan import Plan
from braze.ir.template import Template
from braze.targets.protocol import Targets

MOST_SECTIONS = 4  # in one kernel, whose code grows with each


def join_launches(plan: Plan, targets: Targets) -> Plan:
    """In turn, a product takes in a residual sum, its one reader, its siblings and its norm.

    Costs a few bounded searches for each product.
    """
    if not _products(plan, targets):
        return plan
    plan = replace(plan, steps=tuple(_untangled(plan, targets)))
    joiner = _Joiner(_with_residuals(plan, targets), targets)
    joiner.take_readers()
    joiner.take_siblings()
    joiner.take_norms()
    return joiner.plan()


def _products(plan: Plan, targets: Targets) -> dict[int, Launch]:
    """Those that `splices` can work on, and whose template takes in neighbours."""
    winners = ((each.origin, each.winner) for each in plan.decisions)
    fusing = {o for o, t in winners if isinstance(t, Template) and t.prologue and t.epilogue}

    def suits(launch: Launch) -> bool:
        kernel, t = launch.kernel, launch.kernel.template
        if t is None or t.tma or kernel.split or kernel.is_chain or t.n == 1 < t.m:
            return False
        batch, _, n, k = kernel.roles
        is_static = not batch and isinstance(n.extent * k.extent, int)
        return is_static and targets(launch.device).traits.joins_products

    launches = ((k, step) for k, step in enumerate(plan.steps) if isinstance(step, Launch))
    return {k: step for k, step in launches if not fusing.isdisjoint(step.origins) and suits(step)}


def _feeders(plan: Plan, products: Mapping[int, Launch]) -> dict[int, list[int]]:
    """By a step, the products whose one result nothing else needs."""
    readers, found = readers_in(plan.steps), defaultdict[int, list[int]](list)
    for k, product in products.items():
        value, *others = product.writes
        is_alone = not others and value not in plan.interface.returned and len(readers[value]) > 0
        if is_alone and (reader := readers[value][0]) == readers[value][-1]:
            found[reader] += [] if value in plan.steps[reader].overwrites else [k]
    return found


def _untangled(plan: Plan, targets: Targets) -> Iterator[Launch | Call]:
    """The steps, with a reader of several products cut into an epilogue for each."""
    feeders, owners = _feeders(plan, _products(plan, targets)), storage_owners(plan.steps)
    for k, step in enumerate(plan.steps):
        kernels = [x.kernel for j in feeders[k] if isinstance(x := plan.steps[j], Launch)]
        if isinstance(step, Launch) and len(kernels) > 1:
            loaded = with_owners((node.value for node in step.kernel.loads), owners)
            if loaded.isdisjoint(with_owners(step.overwrites, owners)):
                yield from map(step.running, splices.by_product(kernels, step.kernel))
                continue
        yield step


def _with_residuals(plan: Plan, targets: Targets) -> Plan:
    """A sum moves only from the very next step, so the order stays as it is."""
    steps, products = list(plan.steps), _products(plan, targets)
    feeders = _feeders(plan, products)
    for k, product in products.items():
        norm = steps[k + 1] if k in feeders[k + 1] and k + 1 not in products else None
        if isinstance(norm, Launch) and (
            pair := splices.with_residual(product.kernel, norm.kernel)
        ):
            steps[k : k + 2] = product.running(pair[0]), norm.running(pair[1])
    return replace(plan, steps=tuple(steps))


class _Joiner(PlanFuser):
    def __init__(self, plan: Plan, targets: Targets) -> None:
        super().__init__(plan)
        self._targets = targets
        self._products = set(_products(plan, targets))

    def take_readers(self) -> None:
        for k in sorted(self._products):
            if k not in self._products or (reader := self._reader(k)) is None:
                continue
            if reader in self._products or self._kernel(reader).template is None:
                self._splice(k, reader, splices.in_reader)

    def take_siblings(self) -> None:
        leaders: dict[frozenset[Load], int] = {}
        for k in sorted(self._products, key=self.order.position.__getitem__):
            first = leaders.setdefault(key := splices.operand(self._kernel(k)), k)
            is_free = first != k and first not in self.order.before[k]
            has_room = is_free and len(self._kernel(first).siblings) < MOST_SECTIONS
            if not (has_room and self._splice(first, k, splices.side_by_side)):
                leaders[key] = k

    def take_norms(self) -> None:
        for k in sorted(self.groups.keys() - self._products):
            step = self.groups[k]
            is_norm = isinstance(step, Launch) and step.kernel.folded and not step.kernel.template
            if is_norm and (reader := self._reader(k)) in self._products:
                self._splice(k, reader, splices.with_norm)

    def plan(self) -> Plan:
        for k in self._products:
            kernel = replace(self._kernel(k), template=splices.fitted(self._kernel(k)))
            self.groups[k] = Launch((kernel,), self.groups[k].origins)
        return super().plan()

    def _kernel(self, k: int) -> Kernel:
        step = self.groups[k]
        assert isinstance(step, Launch)
        return step.kernel

    def _reader(self, k: int) -> int | None:
        """The launch that is all that needs what step `k` stores, and does not build on it."""
        value, *others = self.groups[k].writes
        if others or (reader := self.only_reader(value)) is None:
            return None
        step = self.groups[reader]
        return reader if isinstance(step, Launch) and value not in step.overwrites else None

    def _splice(self, a: int, b: int, splice: Callable[[Kernel, Kernel], Kernel | str]) -> bool:
        def rule(first: Launch, second: Launch) -> Launch | str:
            if isinstance(kernel := splice(first.kernel, second.kernel), str):
                return kernel
            if with_owners(first.reads, self.owners) & with_owners(second.overwrites, self.owners):
                return "one overwrites what the other reads"
            width = max((dot.dtype.itemsize for dot in kernel.dots), default=0)
            target = self._targets(first.device)
            if not target.has_room(splices.fitted(kernel), width, splices.most_sums(kernel)):
                return "the factors would not fit in shared memory"
            return Launch((kernel,), origins_of([first, second]))

        if is_merged := self.merge((a, b), rule, Place.EARLY):
            self._products.discard(b)
            self._products.add(a)
        return is_merged
