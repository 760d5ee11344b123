"""The dependencies between steps, and an order of them that survives merging."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from braze.ir.expr import Value
from braze.ir.flow import with_owners
from braze.ir.graph import AnyStep, Call

# One search may find this many steps and look at this many edges, which keeps fusion linear.
VISIT_BUDGET = 400
EDGE_BUDGET = 4000

Obstacles = tuple[set[int], set[int]]


class Ordering:
    """A topological order of steps, named by their first positions."""

    def __init__(self, steps: Sequence[AnyStep], owners: Mapping[Value, frozenset[Value]]) -> None:
        self.position = {k: k for k in range(len(steps))}
        self._at: list[int | None] = list(self.position)  # None: a merge left the position empty
        self.before = dict(enumerate(_predecessors(steps, owners)))
        self.after: dict[int, set[int]] = {k: set() for k in self.before}
        for k, earlier in self.before.items():
            for other in earlier:
                self.after[other].add(k)

    def obstacles(self, a: int, b: int) -> Obstacles | None:
        """Of the steps between `a` and a later `b`: those that wait for `a`, and those that `b`
        waits for. None if one step does both, or if that would take too long to rule out."""
        following = self._reach(a, b, self.after)
        if following is None or not following.isdisjoint(self.before[b]):
            return None
        leading = self._reach(b, a, self.before)
        return None if leading is None else (following, leading)

    def can_hoist(self, a: int, b: int) -> bool:
        """Whether `b` waits for nothing after `a`. Then an early merge has no obstacles."""
        return all(self.position[k] <= self.position[a] for k in self.before[b])

    def can_sink(self, steps: Sequence[int]) -> bool:
        """Whether nothing before the last of `steps` waits for them. Late merges then have none."""
        last = max(map(self.position.__getitem__, steps))
        waiting = set[int]().union(*(self.after[k] for k in steps)).difference(steps)
        return all(self.position[k] > last for k in waiting)

    def merge(self, a: int, b: int, obstacles: Obstacles, *, early: bool) -> None:
        """`a` stands for both from now on, as `early` or as late as the obstacles allow."""
        following, leading = (sorted(steps, key=self.position.__getitem__) for steps in obstacles)
        free = sorted(self.position[k] for k in (a, b, *following, *leading))
        # Emptying any other position would shift steps past those unrelated to them.
        self._at[free.pop(-1 if early else 0)] = None
        for k, position in zip((*leading, a, *following), free, strict=True):
            self.position[k], self._at[position] = position, k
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
        """A step may have thousands of edges. If fewer steps lie between, those are looked at."""
        position = self.position
        low, high = sorted((position[start], position[end]))
        found: set[int] = set()
        stack, budget = [start], EDGE_BUDGET
        while stack:
            near = edges[stack.pop()]
            if (budget := budget - min(len(near), high - low)) < 0:
                return None
            if len(near) > high - low:
                near = near.intersection(self._at[low + 1 : high])
            new = [k for k in near if low < position[k] < high and k not in found]
            found.update(new)
            stack += new
            if len(found) > VISIT_BUDGET:
                return None
        return found


def _predecessors(
    steps: Sequence[AnyStep], owners: Mapping[Value, frozenset[Value]]
) -> list[set[int]]:
    """Data, overwrites after the reads of the old value, effects in turn, and barriers."""
    writer: dict[Value, int] = {}
    readers: dict[Value, list[int]] = defaultdict(list)
    effect: list[int] = []
    barrier: list[int] = []
    found = []
    for k, step in enumerate(steps):
        reads = with_owners(step.reads, owners)
        earlier = {*barrier, *(writer[value] for value in reads if value in writer)}
        for value in with_owners(step.overwrites, owners):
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
