"""The fuser: which steps have merged, the order that they run in, and why others stayed apart.

A rule says whether two groups of steps can be one kernel. Only this file says whether they may run
at the same time.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Generic, TypeVar

from braze.frontend.collectives import latest_waits
from braze.fuse.ordering import Obstacles, Ordering
from braze.ir.expr import Value
from braze.ir.flow import readers_in, storage_owners, writers_in
from braze.ir.graph import AnyStep, Call
from braze.ir.kernel import Launch
from braze.ir.plan import Plan, Refusal

G = TypeVar("G")

NEAR = 16  # steps; a product's neighbour further away would keep its operands alive for too long


class Place(enum.Enum):
    """Where a merged group runs."""

    EARLY = enum.auto()  # as early as the steps between allow, which may move
    LATE = enum.auto()
    FIRST = enum.auto()  # just where its first member did, and nothing else moves
    LAST = enum.auto()


class Fuser(Generic[G]):
    """A step is named by its position at the start, and a group by that of its first step."""

    def __init__(self, steps: Sequence[AnyStep], groups: Mapping[int, G]) -> None:
        self.steps, self.groups = steps, dict(groups)
        self.owners = storage_owners(steps)
        self.order = Ordering(steps, self.owners)
        self.readers, self.writers = readers_in(steps), writers_in(steps)
        self.group_of = {k: k for k in range(len(steps))}
        self._members = {k: [k] for k in groups}
        self._waits = latest_waits(steps)
        self._refused: dict[tuple[int, int], str] = {}

    def __getitem__(self, step: int) -> G:
        return self.groups[self.group_of[step]]

    def try_merge(
        self, steps: Sequence[int], rule: Callable[..., G | str], place: Place, reach: int = 0
    ) -> str | None:
        """Replaces the groups of `steps` with what `rule` makes of them, or says why not.

        This costs the rule and one bounded search.
        """
        first, *others = names = [self.group_of[k] for k in steps]
        if isinstance(obstacles := self.obstacles(steps, place, reach), str):
            return obstacles
        if isinstance(merged := rule(*(self.groups[name] for name in names)), str):
            return merged
        for other in others:
            self.order.merge(first, other, obstacles, early=place in (Place.EARLY, Place.FIRST))
            self.group_of.update(dict.fromkeys(self._members[other], first))
            self._members[first] += self._members.pop(other)
            del self.groups[other]
        self.groups[first] = merged
        return None

    def merge(
        self, steps: Sequence[int], rule: Callable[..., G | str], place: Place, reach: int = NEAR
    ) -> bool:
        """`try_merge`, with the reason for a refusal kept for the report."""
        if (reason := self.try_merge(steps, rule, place, reach)) is not None:
            self.refuse(steps[0], steps[-1], reason)
        return reason is None

    def refuse(self, first: int, second: int, reason: str) -> None:
        self._refused[first, second] = reason

    def in_order(self) -> list[int]:
        return sorted(self.order.position, key=self.order.position.__getitem__)

    def refusals(self) -> tuple[Refusal, ...]:
        """The latest for each two groups."""
        ends = {pair: tuple(map(self.group_of.get, pair)) for pair in self._refused}
        latest = {ends[pair]: pair for pair in self._refused if len({*ends[pair]}) == 2}
        return tuple(
            Refusal(self.steps[a].origins[-1], self.steps[b].origins[-1], self._refused[a, b])
            for a, b in latest.values()
        )

    def obstacles(self, steps: Sequence[int], place: Place, reach: int) -> Obstacles | str:
        """The steps that must move for the groups of `steps` to run as one, or why they cannot.

        With a `reach`, they must lie that close, and pass no effect: a product may be there to
        overlap a collective.
        """
        order, names = self.order, [self.group_of[k] for k in steps]
        if reach and max(steps) - min(steps) > reach:
            return "they are too far apart"
        if reach and self._waits[max(steps)] > self._waits[min(steps)]:
            return "only the later one waits for a collective"
        found: Obstacles | None = set(), set()
        if any(order.position[a] >= order.position[b] for a, b in itertools.pairwise(names)):
            found = None
        elif place in (Place.EARLY, Place.LATE):
            found = order.obstacles(*names)
        elif not (order.can_sink(names) if place is Place.LAST else order.can_hoist(*names)):
            found = None
        if found is None:
            return "another step must run between them"
        passed = range(min(steps), max(steps)) if place is Place.LAST else itertools.chain(*found)
        if reach and any(_has_effect(self.steps[k]) for k in passed):
            return "a step with an effect lies between them"
        return found


class PlanFuser(Fuser[Launch | Call]):
    """Its groups are steps themselves."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan.steps, dict(enumerate(plan.steps)))
        self._plan = plan

    def only_reader(self, value: Value) -> int | None:
        """The group that is all that needs `value`."""
        readers = {self.group_of[k] for k in self.readers[value]}
        is_inside = len(readers) == 1 and value not in self._plan.interface.returned
        return readers.pop() if is_inside else None

    def is_read_once(self, value: Value) -> bool:
        """Whether it is a temporary that one step reads, and as one operand only."""
        is_single = value in self.writers and len(self.readers[value]) == 1
        return is_single and self.only_reader(value) is not None

    def plan(self) -> Plan:
        """An earlier pass's refusal is dropped if its steps have merged after all."""
        merged = (name for name, members in self._members.items() if len(members) > 1)
        group = {
            o: name for name in merged for k in self._members[name] for o in self.steps[k].origins
        }
        earlier = (x for x in self._plan.refusals if group.get(x.first, -1) != group.get(x.second))
        steps = tuple(self.groups[name] for name in self.in_order())
        return replace(self._plan, steps=steps, refusals=(*earlier, *self.refusals()))


def _has_effect(step: AnyStep) -> bool:
    return isinstance(step, Call) and step.ordered
