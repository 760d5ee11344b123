"""The pass that gives a GPU's products fewer launches, which is most of the time of decoding."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from braze.fuse.ordering import Ordering
from braze.hardware import Gpu, Targets
from braze.interning import derived
from braze.ir.expr import Load, Value
from braze.ir.flow import readers_in, storage_owners
from braze.ir.graph import Call, Origin
from braze.ir.kernel import Kernel, Launch, Plan
from braze.ir.template import Template
from braze.matmul import grafts
from braze.matmul.regions import NEAR

MOST_SECTIONS = 4  # in one kernel, whose code grows with each


def gather_products(plan: Plan, targets: Targets) -> Plan:
    """In turn, a product takes in a residual sum, its one reader, its siblings and its norm.

    Costs a few bounded searches for each product.
    """
    gatherer = _Gatherer(plan, targets)
    if not gatherer.products:
        return plan
    gatherer = _Gatherer(replace(plan, steps=tuple(gatherer.untangled())), targets)
    gatherer.take_residuals()
    gatherer.take_readers()
    gatherer.take_siblings()
    gatherer.take_norms()
    return replace(plan, steps=gatherer.finished())


class _Gatherer:
    def __init__(self, plan: Plan, targets: Targets) -> None:
        self._targets = targets
        self._returned = plan.interface.returned
        self._steps = dict(enumerate(plan.steps))
        self._owners = storage_owners(plan.steps)
        fusing = {
            decision.origin
            for decision in plan.decisions
            if isinstance(t := decision.winner, Template) and t.prologue and t.epilogue
        }
        self.products = {k for k, step in self._steps.items() if self._is_product(step, fusing)}
        self._readers = defaultdict(set, {v: {*ks} for v, ks in readers_in(plan.steps).items()})

    @derived
    def _order(self) -> Ordering:
        """Of the steps as they are once the residual sums have moved."""
        return Ordering(list(self._steps.values()), self._owners)

    def _is_product(self, step: Launch | Call, fusing: set[Origin]) -> bool:
        if not isinstance(step, Launch) or fusing.isdisjoint(step.origins):
            return False
        kernel, template = step.kernel, step.kernel.template
        return (
            isinstance(self._targets(step.device), Gpu)
            and template is not None
            and not (template.tma or kernel.split or kernel.scores or template.n == 1 < template.m)
            and len(kernel.rows) == 2
            and isinstance(kernel.rows[1].extent * kernel.folded[0].extent, int)
        )

    def untangled(self) -> Iterator[Launch | Call]:
        """The steps, with a reader of several products cut into an epilogue for each."""
        feeding: dict[int | None, list[Kernel]] = defaultdict(list)
        for k in sorted(self.products):
            feeding[self._only_reader(k)].append(self._launch(k).kernel)
        for k, step in self._steps.items():
            if isinstance(step, Launch) and len(feeding[k]) > 1:
                loaded = self._storage(node.value for node in step.kernel.loads)
                if loaded.isdisjoint(self._storage(step.overwrites)):
                    yield from map(step.running, grafts.by_product(feeding[k], step.kernel))
                    continue
            yield step

    def take_residuals(self) -> None:
        """Only from the very next step, so the order stays as it is."""
        for k in sorted(self.products):
            if self._only_reader(k) == k + 1 and k + 1 not in self.products:
                product, norm = self._launch(k), self._launch(k + 1)
                if pair := grafts.with_residual(product.kernel, norm.kernel):
                    self._put(k, product.running(pair[0]))
                    self._put(k + 1, norm.running(pair[1]))

    def take_readers(self) -> None:
        for k in sorted(self.products):
            if k in self.products and (reader := self._only_reader(k)) is not None:
                product, other = self._launch(k).kernel, self._launch(reader).kernel
                if other.template is None or reader in self.products:
                    self._merge(k, reader, grafts.in_reader(product, other))

    def take_siblings(self) -> None:
        leaders: dict[frozenset[Load], int] = {}
        for k in sorted(self.products, key=self._order.position.__getitem__):
            kernel = self._launch(k).kernel
            first = leaders.setdefault(key := grafts.operand(kernel), k)
            leader = self._launch(first).kernel
            is_free = first != k and first not in self._order.before[k]
            has_room = is_free and len(leader.siblings) < MOST_SECTIONS
            if not (has_room and self._merge(first, k, grafts.side_by_side(leader, kernel))):
                leaders[key] = k

    def take_norms(self) -> None:
        for k in sorted(self._steps.keys() - self.products):
            step = self._steps[k]
            is_norm = isinstance(step, Launch) and step.kernel.template is None
            if is_norm and (reader := self._only_reader(k)) in self.products:
                kernels = self._launch(k).kernel, self._launch(reader).kernel
                self._merge(k, reader, grafts.with_norm(*kernels))

    def finished(self) -> tuple[Launch | Call, ...]:
        for k in self.products:
            kernel = self._launch(k).kernel
            self._put(k, self._launch(k).running(replace(kernel, template=grafts.fitted(kernel))))
        position = self._order.position
        return tuple(self._steps[k] for k in sorted(position, key=position.__getitem__))

    def _launch(self, k: int) -> Launch:
        step = self._steps[k]
        assert isinstance(step, Launch)
        return step

    def _only_reader(self, k: int) -> int | None:
        """The launch that is all that needs what step `k` stores, and does not build on it."""
        value, *others = self._steps[k].writes
        if others or value in self._returned or len(self._readers[value]) != 1:
            return None
        (reader,) = self._readers[value]
        step = self._steps[reader]
        return reader if isinstance(step, Launch) and value not in step.overwrites else None

    def _put(self, k: int, launch: Launch) -> None:
        self._drop(k)
        self._steps[k] = launch
        for value in launch.reads:
            self._readers[value].add(k)

    def _drop(self, k: int) -> None:
        for value in self._steps[k].reads:
            self._readers[value].discard(k)

    def _merge(self, a: int, b: int, kernel: Kernel | None) -> bool:
        """`kernel` takes the place of both steps, under the name `a`, if it may."""
        first, second, position = self._launch(a), self._launch(b), self._order.position
        if kernel is None or abs(a - b) > NEAR or position[a] > position[b]:
            return False
        if self._storage(first.reads) & self._storage(second.overwrites) or not self._fits(kernel):
            return False
        if (obstacles := self._order.obstacles(a, b)) is None:
            return False
        between = (self._steps[k] for k in itertools.chain(*obstacles))
        if any(isinstance(step, Call) and step.ordered for step in between):
            return False  # such as the wait for a collective, which a product overlaps
        self._order.merge(a, b, obstacles, early=True)
        self._put(a, Launch((kernel,), tuple(dict.fromkeys(first.origins + second.origins))))
        self._drop(b)
        del self._steps[b]
        self.products.discard(b)
        self.products.add(a)
        return True

    def _storage(self, values: Iterable[Value]) -> set[Value]:
        return {owner for value in values for owner in (value, *self._owners.get(value, ()))}

    def _fits(self, kernel: Kernel) -> bool:
        """Whether shared memory holds both operands of every sum."""
        gpu, t = self._targets(kernel.device), grafts.fitted(kernel)
        assert isinstance(gpu, Gpu)
        width = max((dot.dtype.itemsize for dot in kernel.dots), default=0)
        return grafts.most_sums(kernel) * t.stages * (t.m + t.n) * t.k * width <= gpu.shared_bytes
