"""Packs temporaries into one allocation per device, as far as that leaves the peak alone."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from braze.ir.expr import Value
from braze.ir.kernel import Arena

# The factor by which an arena may raise the peak. On a CPU, what it leaves out costs page faults.
SLACK = {"cuda": 1.02, "cpu": 1.5}
SPARE_BYTES = 1 << 20  # or by this much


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
    while len(values) > (device.type != "cpu"):
        lanes = _lanes(values, lives)
        inside = set(values)
        whole = Life(
            min(lives[value].first for value in values),
            max(lives[value].last for value in values),
            sum(lane.width for lane in lanes),
        )
        others = [life for value, life in lives.items() if value not in inside]
        if peak([whole, *others]) <= max(ideal * SLACK[device.type], ideal + SPARE_BYTES):
            return Arena(device, tuple(tuple((*t.values,) for t in lane.turns) for lane in lanes))
        values = [value for value in values if lives[value].bytes * 2 <= lives[values[0]].bytes]
    return None


@dataclass
class _Turn:
    values: list[Value]
    room: int  # bytes
    steps: int = 0  # as the bits of an integer


@dataclass
class _Lane:
    width: int
    turns: list[_Turn] = field(default_factory=list)
    steps: int = 0


def _lanes(values: Sequence[Value], lives: Mapping[Value, Life]) -> list[_Lane]:
    """Largest first, each takes a turn in an idle lane, or else joins a turn that has room."""
    lanes: list[_Lane] = []
    for value in values:
        life = lives[value]
        steps = (2 << life.last) - (1 << life.first)
        lane = next((lane for lane in lanes if not lane.steps & steps), None)
        if lane is None and (shared := _room(lanes, steps, life.bytes)):
            lane, turn = shared
        else:
            if lane is None:
                lanes.append(lane := _Lane(life.bytes))
            lane.turns.append(turn := _Turn([], lane.width))
        turn.values.append(value)
        turn.room -= life.bytes
        turn.steps |= steps
        lane.steps |= steps
    return lanes


def _room(lanes: Sequence[_Lane], steps: int, need: int) -> tuple[_Lane, _Turn] | None:
    """A turn with that many bytes to spare, which is alone in its lane during `steps`."""
    for lane in lanes:
        if lane.width < 2 * need:
            break  # they get narrower, and hold nothing smaller
        for turn in lane.turns:
            if turn.room >= need and turn.steps & steps == lane.steps & steps:
                return lane, turn
    return None
