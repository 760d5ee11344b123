"""The dependencies between steps, and an order of them that survives merging."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from braze.ir.expr import Value
from braze.ir.graph import Call, Stage
from braze.ir.kernel import Launch

VISIT_BUDGET = 400  # steps that one search may look at, which keeps fusion linear


class Ordering:
    """A topological order of steps, named by their first positions."""

    def __init__(
        self, steps: Sequence[Stage | Launch | Call], owners: Mapping[Value, frozenset[Value]]
    ) -> None:
        self.position = {k: k for k in range(len(steps))}
        self.before = dict(enumerate(_predecessors(steps, owners)))
        self.after: dict[int, set[int]] = {k: set() for k in self.before}
        for k, earlier in self.before.items():
            for other in earlier:
                self.after[other].add(k)

    def obstacles(self, a: int, b: int) -> tuple[set[int], set[int]] | None:
        """Of the steps between `a` and a later `b`: those that wait for `a`, and those that `b`
        waits for. None if one step does both, or if that would take too long to rule out."""
        following = self._reach(a, b, self.after)
        if following is None or not following.isdisjoint(self.before[b]):
            return None
        leading = self._reach(b, a, self.before)
        return None if leading is None else (following, leading)

    def merge(self, a: int, b: int, obstacles: tuple[set[int], set[int]], *, early: bool) -> None:
        """`a` stands for both from now on, as `early` or as late as the obstacles allow."""
        following, leading = (sorted(steps, key=self.position.__getitem__) for steps in obstacles)
        free = sorted(self.position[k] for k in (a, b, *following, *leading))
        del free[-1 if early else 0]  # any other would shift steps past those unrelated to them
        self.position.update(zip((*leading, a, *following), free, strict=True))
        del self.position[b]
        for near, far in ((self.before, self.after), (self.after, self.before)):
            for other in near.pop(b):
                if other in far:
                    far[other].discard(b)
                if other != a:
                    far[other].add(a)
                    near[a].add(other)
            near[a].discard(b)

    def _reach(self, start: int, end: int, edges: Mapping[int, set[int]]) -> set[int] | None:
        low, high = sorted((self.position[start], self.position[end]))
        found: set[int] = set()
        stack = [start]
        while stack:
            for k in edges[stack.pop()]:
                if low < self.position[k] < high and k not in found:
                    found.add(k)
                    stack.append(k)
            if len(found) > VISIT_BUDGET:
                return None
        return found


def _predecessors(
    steps: Sequence[Stage | Launch | Call], owners: Mapping[Value, frozenset[Value]]
) -> list[set[int]]:
    """Data, overwrites after the reads of the old value, effects in turn, and barriers."""
    writer: dict[Value, int] = {}
    readers: dict[Value, list[int]] = defaultdict(list)
    effect: list[int] = []
    barrier: list[int] = []
    found = []
    for k, step in enumerate(steps):
        reads = _with_owners(step.reads, owners)
        earlier = {*barrier, *(writer[value] for value in reads if value in writer)}
        for value in _with_owners(step.overwrites, owners):
            earlier.update(readers.pop(value, ()))
            writer[value] = k
        if isinstance(step, Call) and (step.ordered or step.barrier):
            earlier.update(effect)
            effect = [k]
            barrier = [k] if step.barrier else barrier
        for value in reads:
            readers[value].append(k)
        writer.update(dict.fromkeys(step.writes, k))
        found.append(earlier)
    return found


def _with_owners(values: Sequence[Value], owners: Mapping[Value, frozenset[Value]]) -> set[Value]:
    return set(values).union(*(owners.get(value, ()) for value in values))
