"""Packs temporaries into one allocation per device, as far as that leaves the peak alone."""

from __future__ import annotations

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from braze.ir.expr import Value
from braze.ir.plan import Arena

# The factor by which an arena may raise the peak. On a CPU, what it leaves out costs page faults.
SLACK = {"cuda": 1.02, "cpu": 1.5}
SPARE_BYTES = 1 << 20  # or by this much
MOST_BYTES = {"cuda": 4 << 20, "cpu": math.inf}  # but never by more
SEARCHED_LANES = 64  # the widest with room, in which a value looks for a turn to share


@dataclass(frozen=True)
class Life:
    first: int
    last: int
    bytes: int


def peak(lives: Iterable[Life]) -> int:
    changes: dict[int, int] = defaultdict(int)
    for life in lives:
        changes[life.first] += life.bytes
        changes[life.last + 1] -= life.bytes
    return max(itertools.accumulate(changes[k] for k in sorted(changes)), default=0)


def pack(lives: Mapping[Value, Life], candidates: Sequence[Value]) -> tuple[Arena, ...]:
    by_device: dict[torch.device, list[Value]] = defaultdict(list)
    for value in sorted(candidates, key=lambda value: -lives[value].bytes):
        by_device[value.device].append(value)
    arenas = (
        _largest_harmless(
            device, values, {v: life for v, life in lives.items() if v.device == device}
        )
        for device, values in by_device.items()
    )
    return tuple(arena for arena in arenas if arena is not None)


def _largest_harmless(
    device: torch.device, values: list[Value], lives: Mapping[Value, Life]
) -> Arena | None:
    """Leaves out the largest values, halving the limit, until the arena costs little memory.

    An arena is held from its first use to its last, while a backward pass frees as it goes.
    """
    ideal = peak(lives.values())
    spare = min(max(ideal * (SLACK[device.type] - 1), SPARE_BYTES), MOST_BYTES[device.type])
    while len(values) > (device.type != "cpu"):
        lanes = _lanes(values, lives)
        inside = set(values)
        whole = Life(
            min(lives[value].first for value in values),
            max(lives[value].last for value in values),
            sum(lane.width for lane in lanes),
        )
        others = [life for value, life in lives.items() if value not in inside]
        if peak([whole, *others]) <= ideal + spare:
            return Arena(device, tuple(tuple((*t.values,) for t in lane.turns) for lane in lanes))
        values = [value for value in values if lives[value].bytes * 2 <= lives[values[0]].bytes]
    return None


@dataclass
class _Turn:
    values: list[Value]
    room: int  # bytes
    first: int
    last: int


@dataclass
class _Lane:
    width: int
    turns: list[_Turn] = field(default_factory=list)  # in the order of time; no two overlap
    roomy: int = 0  # how many of them could take another value

    def during(self, life: Life) -> range:
        """The positions of the turns that overlap `life`."""
        start = bisect.bisect_left(self.turns, life.first, key=lambda turn: turn.last)
        return range(start, bisect.bisect_right(self.turns, life.last, key=lambda turn: turn.first))


class _Occupancy:
    """A segment tree over the steps. It holds sets of busy lanes, as the bits of integers."""

    def __init__(self, steps: int) -> None:
        self._leaves = 1 << steps.bit_length()
        self._throughout = [0] * (2 * self._leaves)  # busy in every step below a node
        self._somewhere = [0] * (2 * self._leaves)  # busy in at least one

    def first_idle(self, life: Life) -> int:
        inside, above = self._cover(life)
        busy = 0
        for node in inside:
            busy |= self._somewhere[node]
        for node in above:
            busy |= self._throughout[node]
        return (~busy & (busy + 1)).bit_length() - 1

    def occupy(self, lane: int, life: Life) -> None:
        (inside, above), bit = self._cover(life), 1 << lane
        for node in inside:
            self._throughout[node] |= bit
        for node in (*inside, *above):
            self._somewhere[node] |= bit

    def _cover(self, life: Life) -> tuple[list[int], set[int]]:
        """The fewest nodes that make up `life`, and the nodes above either of its ends."""
        low, high = self._leaves + life.first, self._leaves + life.last + 1
        above = {end >> up for end in (low, high - 1) for up in range(1, low.bit_length())}
        inside = []
        while low < high:
            inside += [low] * (low & 1) + [high - 1] * (high & 1)
            low, high = (low + 1) >> 1, high >> 1
        return inside, above


def _lanes(values: Sequence[Value], lives: Mapping[Value, Life]) -> list[_Lane]:
    """Largest first, each takes a turn in an idle lane, or else joins a turn that has room.

    A value costs the logarithm of the number of steps, and a bounded search for room.
    """
    occupancy = _Occupancy(max(lives[value].last for value in values))
    least = lives[values[-1]].bytes
    lanes: list[_Lane] = []
    roomy: list[int] = []  # the lanes that have such a turn, in order
    for value in values:
        life = lives[value]
        k = occupancy.first_idle(life)
        if k == len(lanes) and (shared := _room(lanes, roomy[:SEARCHED_LANES], life)):
            k, turn = shared
            lanes[k].roomy -= 1
        else:
            if k == len(lanes):
                lanes.append(_Lane(life.bytes))
            turn = _Turn([], lanes[k].width, life.first, life.last)
            lanes[k].turns.insert(lanes[k].during(life).start, turn)
        turn.values.append(value)
        turn.room -= life.bytes
        turn.first, turn.last = min(turn.first, life.first), max(turn.last, life.last)
        occupancy.occupy(k, life)
        lanes[k].roomy += turn.room >= least
        roomy[bisect.bisect_left(roomy, k) : bisect.bisect(roomy, k)] = [k] * bool(lanes[k].roomy)
    return lanes


def _room(lanes: Sequence[_Lane], among: Iterable[int], life: Life) -> tuple[int, _Turn] | None:
    """A turn with bytes to spare for `life`, which is alone in its lane meanwhile."""
    for k in among:
        if lanes[k].width < 2 * life.bytes:
            break  # they get narrower, and hold nothing smaller
        found = lanes[k].during(life)
        if len(found) == 1 and (turn := lanes[k].turns[found.start]).room >= life.bytes:
            return k, turn
    return None
