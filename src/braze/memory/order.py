"""Advances the steps that free much memory and postpones those that take much, to lower the peak.

Linear but for sorting.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from braze.frontend import nodes
from braze.ir.flow import readers_in, storage_owners, writers_in
from braze.ir.graph import Call
from braze.ir.host import Invoke
from braze.ir.kernel import Launch
from braze.ir.plan import Plan
from braze.memory.arena import SPARE_BYTES
from braze.memory.donation import may_be_donated
from braze.memory.footprint import MOST_BYTES, live_bytes
from braze.memory.placement import place

LARGE = 1 / 32  # of the largest value; a step that takes less keeps its place


def lower_peak(plan: Plan, owns_inputs: bool) -> Plan:
    if not plan.steps:
        return plan
    advanced = replace(plan, steps=_Ordering(plan, owns_inputs).advanced())
    best = _Placed.of(plan, owns_inputs)
    best = best.or_else(_Ordering(advanced, owns_inputs).postponed(), owns_inputs)
    best = best.or_else(_Ordering(best.plan, owns_inputs).past_the_peak(best.live), owns_inputs)
    return best.plan


@dataclass(frozen=True)
class _Placed:
    plan: Plan
    live: list[int]  # bytes, during each step
    lodged: int  # the bytes of the largest value in an arena

    @staticmethod
    def of(plan: Plan, owns_inputs: bool) -> _Placed:
        placed = place(replace(plan, donated=may_be_donated(plan, owns_inputs)), owns_inputs)
        lodged = max((v.bytes for arena in placed.arenas for v in arena.values), default=0)
        return _Placed(plan, live_bytes(placed, owns_inputs), lodged)

    def or_else(self, steps: tuple[Launch | Call, ...], owns_inputs: bool) -> _Placed:
        """Partitions hold what leaves the arena for longer, which takes back a small gain."""
        if steps == self.plan.steps:
            return self
        new = _Placed.of(replace(self.plan, steps=steps), owns_inputs)
        least = MOST_BYTES if new.lodged < self.lodged else SPARE_BYTES
        return new if max(self.live) - max(new.live) >= least else self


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
            gain = sum(v.bytes for v in dying) - _written(step)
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

    def past_the_peak(self, live: Sequence[int]) -> tuple[Launch | Call, ...]:
        """The largest result that is not needed by the peak waits until others have freed enough.

        That pays even though its operands are held meanwhile. The usual case is the gradient of a
        language model's head, which would lie beside that of the logits and all that is saved.
        """
        steps, peak = self._steps, live.index(max(live))
        ends = {value: max(readers) for value, readers in self._readers.items()}

        def held(step: Launch | Call, until: int) -> int:
            return sum(v.bytes for v in set(step.reads) - self._kept if ends[v] < until)

        def relief(k: int) -> int:
            is_needed = any(j <= peak for value in steps[k].writes for j in self._readers[value])
            return 0 if is_needed else _written(steps[k]) - held(steps[k], peak)

        step = steps[k := max(range(peak + 1), key=relief)]
        if relief(k) < self._large or step.overwrites or not self._is_movable(step):
            return steps
        best, lowest, passed = k, live[peak], 0
        for j, other in enumerate(steps[k + 1 :], k + 1):
            depends = {*step.writes} & {*other.reads} or {*step.reads} & {*other.overwrites}
            if depends or not self._is_movable(other):
                break
            beside = live[j] + held(step, j)
            passed = max(passed, beside - _written(step))
            if j >= peak and max(passed, beside) < lowest:
                best, lowest = j, max(passed, beside)
        return (*steps[:k], *steps[k + 1 : best + 1], step, *steps[best + 1 :])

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
        return _written(step) - sum(v.bytes for v in freed) >= self._large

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


def _written(step: Launch | Call) -> int:
    return sum(value.bytes for value in step.writes)
