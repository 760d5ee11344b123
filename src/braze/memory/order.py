"""Advances the steps that free much memory and postpones those that take much, to lower the peak.

Linear but for sorting.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from braze.frontend import nodes
from braze.ir.flow import readers_in, storage_owners, writers_in
from braze.ir.graph import Call
from braze.ir.host import Invoke
from braze.ir.kernel import Launch
from braze.ir.plan import Plan
from braze.memory.arena import SPARE_BYTES
from braze.memory.footprint import live_bytes
from braze.memory.placement import place

LARGE = 1 / 32  # of the largest value; a step that takes less keeps its place


def lower_peak(plan: Plan, owns_inputs: bool) -> Plan:
    advanced = replace(plan, steps=_Ordering(plan, owns_inputs).advanced())
    steps = _Ordering(advanced, owns_inputs).postponed()
    if steps == plan.steps:
        return plan
    new = replace(plan, steps=steps)
    before, after = (max(live_bytes(place(each), owns_inputs)) for each in (plan, new))
    return new if before - after >= SPARE_BYTES else plan


class _Ordering:
    """All that a waiting step depends on has run. A value's readers are those that have yet to."""

    def __init__(self, plan: Plan, owns_inputs: bool) -> None:
        self._steps = plan.steps
        interface = plan.interface
        self._kept = interface.returned | (interface.borrowed if owns_inputs else interface.given)
        largest = max((value.bytes for step in plan.steps for value in step.writes), default=0)
        self._large = max(largest * LARGE, SPARE_BYTES)
        owners = storage_owners(plan.steps)
        self._shared = set(owners).union(*owners.values())
        self._readers = defaultdict(set, {v: {*ks} for v, ks in readers_in(plan.steps).items()})
        self._waiting: set[int] = set()
        self._order: list[int] = []

    def advanced(self) -> tuple[Launch | Call, ...]:
        """A step that frees much runs right after the last one that it has to follow."""
        writer, fence = writers_in(self._steps), -1
        last = {value: max(readers) for value, readers in self._readers.items()}
        places: list[int] = []  # for each step, the position of the unmoved one that it follows
        for k, step in enumerate(self._steps):
            dying = {v for v in step.reads if v not in self._kept and last[v] == k}
            dying.update(step.overwrites)
            gain = sum(v.bytes for v in dying) - sum(v.bytes for v in step.writes)
            fence = fence if self._is_movable(step) else k
            if gain < self._large:
                places.append(k)
                continue
            before = {writer[value] for value in step.reads if value in writer}
            before.update(*(self._readers[value] for value in dying))
            places.append(max([fence, *(places[j] for j in before if j < k)]))
        return tuple(self._steps[k] for k in sorted(range(len(places)), key=places.__getitem__))

    def postponed(self) -> tuple[Launch | Call, ...]:
        """A step waits until another needs it, or until it frees about as much as it takes."""
        writer = writers_in(self._steps)
        for k, step in enumerate(self._steps):
            needed = {writer[value] for value in step.reads if value in writer}
            needed.update(*(self._readers[value] for value in step.overwrites))
            is_movable = self._is_movable(step)
            self._release(needed if is_movable else self._waiting)
            self._waiting.add(k)
            if not (is_movable and self._grows(k)):
                self._release([k])
        self._release(self._waiting)
        return tuple(self._steps[k] for k in self._order)

    def _is_movable(self, step: Launch | Call) -> bool:
        """Nothing passes any other step, so effects, collectives and barriers keep their places."""
        if isinstance(step, Call):
            is_pure = isinstance(step.run, Invoke) and nodes.is_pure(step.run.target)
            if step.ordered or step.barrier or step.aliases or not (step.lets_go or is_pure):
                return False
        return self._shared.isdisjoint(step.reads)

    def _grows(self, k: int) -> bool:
        step = self._steps[k]
        dying = (v for v in set(step.reads) - self._kept if len(self._readers[v]) == 1)
        freed = {*dying, *step.overwrites}
        return sum(v.bytes for v in step.writes) - sum(v.bytes for v in freed) >= self._large

    def _release(self, steps: Iterable[int]) -> None:
        stack = sorted(steps, reverse=True)
        while stack:
            if (k := stack.pop()) not in self._waiting:
                continue
            self._waiting.remove(k)
            self._order.append(k)
            for value in self._steps[k].reads:
                readers = self._readers[value]
                readers.discard(k)
                if len(readers) == 1:
                    stack += (last for last in readers & self._waiting if not self._grows(last))
