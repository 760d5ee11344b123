"""An order of a plan's steps, which changes only within a budget of memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from braze.ir.expr import Value
from braze.ir.plan import Plan


class Holdings:
    """A value counts from its writer to its last reader, with the bytes that the hints give it.

    A collective holds its operands until its wait, whose result is the collective's own.
    """

    def __init__(
        self, plan: Plan, awaited: Mapping[int, int], spare_bytes: int, owns_inputs: bool
    ) -> None:
        steps, interface = plan.steps, plan.interface
        self.order, self.position = list(range(len(steps))), list(range(len(steps)))
        same = {value: steps[k].reads[0] for k in awaited for value in steps[k].writes}
        kept = {same.get(value, value) for value in interface.returned} | interface.mutated
        kept |= interface.borrowed if owns_inputs else interface.given
        self._taken = [
            sum(v.bytes for v in step.writes if v not in same and v not in interface.mutated)
            for step in steps
        ]
        self._used: list[set[Value]] = []
        self._users = defaultdict[Value, list[int]](list)
        for k, step in enumerate(steps):
            values = (*step.reads, *step.writes, *(steps[awaited[k]].reads if k in awaited else ()))
            self._used.append({same.get(value, value) for value in values} - kept)
            for value in self._used[k]:
                self._users[value].append(k)
        self._held = [0]  # before each position, beyond the inputs
        during, after = zip(*self._replay(0, self.order), strict=True)
        self._held += after
        self._limit = max(during) + spare_bytes

    def arrange(self, start: int, steps: Sequence[int]) -> bool:
        """Gives the steps from the position `start` on this order, if the budget allows it."""
        during, after = zip(*self._replay(start, steps), strict=True)
        if max(during) > self._limit:
            return False
        self.order[start : start + len(steps)] = steps
        self._held[start + 1 : start + 1 + len(steps)] = after
        for position, k in enumerate(steps, start):
            self.position[k] = position
        return True

    def _replay(self, start: int, steps: Sequence[int]) -> Iterator[tuple[int, int]]:
        """The bytes that are held during and after each of `steps`."""
        freed, end = defaultdict[int, int](int), start + len(steps)
        for value, last in {value: k for k in steps for value in self._used[k]}.items():
            if all(self.position[k] < end for k in self._users[value]):
                freed[last] += value.bytes
        held = self._held[start]
        for k in steps:
            during = held + self._taken[k]
            yield during, (held := during - freed[k])
