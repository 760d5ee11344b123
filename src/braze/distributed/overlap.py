"""Moves computation between each collective and its wait, until that is estimated to hide it.

Collectives keep their order among themselves and among other effects. So nothing here need be the
same on two ranks. Each collective costs a search of at most `REACH` steps in either direction.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from braze.distributed.holdings import Holdings
from braze.frontend import collectives, nodes
from braze.fuse.ordering import Ordering
from braze.hardware.costs import cost
from braze.ir.flow import storage_owners, writers_in
from braze.ir.graph import Call
from braze.ir.kernel import Launch
from braze.ir.plan import Dispatch, Plan

REACH = 256
PATIENCE = 8  # times a collective's estimate; a wait that is later still only holds memory


class _Rates(NamedTuple):
    """Time is counted in the bytes that the device's memory moves meanwhile."""

    flops_per_byte: int
    latency: int
    link_slowdown: int


# Assumed, not measured: an H100 on a link of 400 Gb/s and 20 us, and a CPU with 20 GB/s and 100
# GFLOP/s on one of 10 Gb/s and 100 us. On a faster link, some memory is held for nothing.
_RATES = {"cuda": _Rates(256, 64 << 20, 64), "cpu": _Rates(5, 2 << 20, 16)}


def overlap(plan: Plan, spare_bytes: int, owns_inputs: bool) -> Plan:
    """By the hints, the peak of memory rises by at most `spare_bytes`."""
    schedule = _Schedule(plan, spare_bytes, owns_inputs)
    for wait in reversed(schedule.awaited):
        schedule.postpone(wait)
    for wait in schedule.awaited:
        schedule.advance(wait)
    return replace(plan, steps=tuple(plan.steps[k] for k in schedule.holdings.order))


class _Schedule:
    """A step is named by its position at the start."""

    def __init__(self, plan: Plan, spare_bytes: int, owns_inputs: bool) -> None:
        self._steps = steps = plan.steps
        writer = writers_in(steps)
        sources = {k: writer.get(s.reads[0]) for k, s in enumerate(steps) if collectives.waits(s)}
        self.awaited = {  # the collective of each wait
            k: j for k, j in sources.items() if j is not None and collectives.starts(steps[j])
        }
        self.holdings = Holdings(plan, self.awaited, spare_bytes, owns_inputs)
        self._times = [0 if k in sources else _time(step) for k, step in enumerate(steps)]
        self._before = self._predecessors()
        self._after = defaultdict[int, set[int]](set)
        for k, earlier in self._before.items():
            for j in earlier:
                self._after[j].add(k)

    def _predecessors(self) -> dict[int, set[int]]:
        """A wait leaves the chain of effects, but stays ahead of those that may write unseen."""
        steps = [
            replace(step, ordered=False) if isinstance(step, Call) and k in self.awaited else step
            for k, step in enumerate(self._steps)
        ]
        before, open_waits = Ordering(steps, storage_owners(steps)).before, set()
        for k, step in enumerate(steps):
            if k in self.awaited:
                open_waits.add(k)
            elif _may_write(step):
                before[k] |= open_waits
                open_waits = set()
        return before

    def postpone(self, wait: int) -> None:
        """A wait may go well past its estimate. Its readers go along only until that is hidden.

        A link carries one collective at a time, so nothing is gained beyond a later one's wait.
        """
        order, start = self.holdings.order, self.holdings.position[wait]
        bare, moving, ends = self._bare(wait), {wait}, []
        margin = (PATIENCE - 1) * self._transfer(wait)
        for end, k in enumerate(order[start + 1 : start + REACH], start + 2):
            is_reader = not moving.isdisjoint(self._before[k])
            is_alone = len(moving) == 1 and not is_reader
            if bare + margin * is_alone <= 0 or (is_reader and collectives.starts(self._steps[k])):
                break
            if is_reader:
                moving.add(k)
            elif not is_alone and self._is_on_the_same_link(k, wait):
                break
            elif is_alone or self._times[k]:
                bare -= self._times[k]
                ends.append(end)
        for end in _ever_fewer(ends):
            if self.holdings.arrange(start, sorted(order[start:end], key=moving.__contains__)):
                return

    def advance(self, wait: int) -> None:
        """Its collective overtakes other work, along with all that it needs but a wait."""
        collective = self.awaited[wait]
        order, end = self.holdings.order, self.holdings.position[collective] + 1
        bare, moving, starts = self._bare(wait), {collective}, []
        for start in reversed(range(max(end - REACH, 0), end - 1)):
            is_needed = not moving.isdisjoint(self._after[k := order[start]])
            if bare <= 0 or (is_needed and k in self.awaited):
                break
            if is_needed:
                moving.add(k)
            elif self._times[k] or k in self.awaited:
                bare -= self._times[k]
                starts.append(start)
        for start in _ever_fewer(starts):
            if self.holdings.arrange(
                start, sorted(order[start:end], key=lambda k: k not in moving)
            ):
                return

    def _transfer(self, wait: int) -> int:
        """The time that its collective takes."""
        step = self._steps[self.awaited[wait]]
        rates = _RATES.get(step.reads[0].device.type, _RATES["cuda"])
        carried = max(sum(value.bytes for value in side) for side in (step.reads, step.writes))
        return rates.latency + carried * rates.link_slowdown

    def _bare(self, wait: int) -> int:
        """How much of that the steps between the two do not hide."""
        order, position = self.holdings.order, self.holdings.position
        between = order[position[self.awaited[wait]] : position[wait]]
        return self._transfer(wait) - sum(self._times[k] for k in between)

    def _is_on_the_same_link(self, step: int, wait: int) -> bool:
        pair = (self._steps[self.awaited[k]] for k in (step, wait))
        return step in self.awaited and len(set(map(collectives.group, pair))) == 1


def _ever_fewer(moves: Sequence[int]) -> Iterator[int]:
    """The longest move, and then ones of half the length."""
    counts = itertools.takewhile(bool, (len(moves) >> k for k in itertools.count()))
    return (moves[count - 1] for count in counts)


def _time(step: Launch | Call) -> int:
    if isinstance(step, Dispatch):
        return sum(map(_time, step.cases[-1]))
    if isinstance(step, Call) and (step.run is None or collectives.starts(step)):
        return 0
    work = cost(step)
    rates = _RATES.get(work.device.type, _RATES["cuda"])
    return max(work.bytes, work.flops // rates.flops_per_byte)


def _may_write(step: Launch | Call) -> bool:
    """An op's schema says what it writes, except for the likes of `irecv`."""
    if isinstance(step, Launch) or not step.ordered or collectives.starts(step):
        return False
    target = getattr(step.run, "target", None)
    return bool(step.overwrites) or not nodes.is_overload(target) or "c10d" in str(target)
