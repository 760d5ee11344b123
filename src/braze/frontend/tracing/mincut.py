"""The minimum cut of a network, by shortest augmenting paths."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable

SOURCE: Hashable = "source"


class Unbounded(Exception):
    """A path from the source to a sink has no finite edge."""


class Network:
    """Capacities are whole numbers or infinite, so that a full edge has exactly no room left."""

    def __init__(self) -> None:
        self._room: dict[Hashable, dict[Hashable, float]] = defaultdict(dict)  # by head, then tail

    def connect(self, tail: Hashable, head: Hashable, capacity: float = math.inf) -> None:
        self._room[head][tail] = self._room[head].get(tail, 0) + capacity

    def cut(self, sinks: Iterable[Hashable]) -> set[Hashable]:
        """The vertices on the sinks' side of the cheapest cut that lies nearest to them.

        A sink that no more flow can reach stays so, as do the vertices before it. No search enters
        those again, so each stays local.
        """
        found: set[Hashable] = set()
        for sink in sinks:
            while sink not in found:
                successors = self._search(sink, found)
                if SOURCE in successors:
                    self._augment(successors, sink)
                else:
                    found.update(successors)
        return found

    def _search(self, sink: Hashable, closed: set[Hashable]) -> dict[Hashable, Hashable]:
        """For vertices that have a path with room to `sink`, the next one on a shortest path."""
        successors, queue = {sink: sink}, deque([sink])
        while queue and SOURCE not in successors:
            head = queue.popleft()
            for tail, room in self._room[head].items():
                if room > 0 and tail not in successors and tail not in closed:
                    successors[tail] = head
                    queue.append(tail)
        return successors

    def _augment(self, successors: dict[Hashable, Hashable], sink: Hashable) -> None:
        edges, tail = [], SOURCE
        while tail != sink:
            edges.append((tail, successors[tail]))
            tail = successors[tail]
        flow = min((self._room[head][tail] for tail, head in edges), default=math.inf)
        if flow == math.inf:
            raise Unbounded
        for tail, head in edges:
            self._room[head][tail] -= flow
            self.connect(head, tail, flow)
