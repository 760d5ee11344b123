"""Packs temporaries into one allocation per device, as far as that leaves the peak alone."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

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
            sum(lives[lane[0]].bytes for lane in lanes),
        )
        others = [life for value, life in lives.items() if value not in inside]
        if peak([whole, *others]) <= max(ideal * SLACK[device.type], ideal + SPARE_BYTES):
            return Arena(device, lanes)
        values = [value for value in values if lives[value].bytes * 2 <= lives[values[0]].bytes]
    return None


def _lanes(values: Sequence[Value], lives: Mapping[Value, Life]) -> tuple[tuple[Value, ...], ...]:
    """First fit, largest first. A lane's steps are the bits of an integer."""
    lanes: list[list[Value]] = []
    busy: list[int] = []
    for value in values:
        steps = (2 << lives[value].last) - (1 << lives[value].first)
        k = next((k for k, used in enumerate(busy) if not used & steps), len(busy))
        if k == len(busy):
            lanes.append([])
            busy.append(0)
        lanes[k].append(value)
        busy[k] |= steps
    return tuple(map(tuple, lanes))
