"""What it does to the peak of memory if a run of steps allocates first and frees last."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass

import torch

from braze import sizes
from braze.ir.expr import Value
from braze.ir.graph import Call, Window
from braze.ir.plan import Arena, Plan
from braze.memory.arena import SPARE_BYTES
from braze.sizes import Size, Symbol

SLACK = 0.05  # of the peak, less what a backward pass borrows, by which partitions may raise it,
MOST_BYTES = 8 << 20  # and the most that this may come to
GROWTH = 64  # sizes may outgrow their hints, so the limit must hold at this multiple too


@dataclass(frozen=True)
class _Timeline:
    """Bytes, summed over the steps before each position."""

    taken: list[int]  # by the caller or by braze
    freed: list[int]
    libraries: list[int]  # what they hold during that one step
    limit: float


class Footprint:
    def __init__(
        self, plan: Plan, gpus: Container[torch.device], copied: set[Value], owns_inputs: bool
    ) -> None:
        calls = (step for step in plan.steps if isinstance(step, Call))
        results = {port.value for c in calls for port in c.results if isinstance(port, Window)}
        self._timelines = [
            _timeline(plan, gpus, results - copied, owns_inputs, value_of)
            for value_of in (sizes.hint, _grown)
        ]

    def allows(self, first: int, unit: range) -> bool:
        """Whether a partition that begins at the step `first` may take in `unit`."""
        return all(
            t.taken[unit.stop] - t.freed[first] + max(t.libraries[k] for k in unit) <= t.limit
            for t in self._timelines
        )


def live_bytes(plan: Plan, owns_inputs: bool) -> list[int]:
    """By the hints, what is allocated during each step, on all devices and with the inputs."""
    values = plan.interface.given.union(*(step.writes for step in plan.steps))
    line = _timeline(plan, {value.device for value in values}, set(), owns_inputs, sizes.hint)
    return [taken - freed for taken, freed in zip(line.taken[1:], line.freed, strict=False)]


def _grown(size: Size) -> int:
    symbols = (leaf for leaf in sizes.leaves(size) if isinstance(leaf, Symbol))
    return sizes.evaluate(size, {symbol: symbol.hint * GROWTH for symbol in symbols})


def _timeline(
    plan: Plan,
    gpus: Container[torch.device],
    results: set[Value],
    owns_inputs: bool,
    value_of: Callable[[Size], int],
) -> _Timeline:
    def bytes_of(block: Value | Arena) -> int:
        if isinstance(block, Arena):
            return sum(max(sum(map(bytes_of, turn)) for turn in lane) for lane in block.lanes)
        return value_of(plan.elements(block)) * block.dtype.itemsize if block.device in gpus else 0

    arena_of = {value: arena for arena in plan.arenas for value in arena.values}
    given = plan.interface.given
    kept = plan.interface.borrowed if owns_inputs else given
    held: dict[Value | Arena, int] = {value: bytes_of(value) for value in given}
    taken, freed, libraries, in_libraries = [sum(held.values())], [0], [], 0
    for k, step in enumerate(plan.steps):
        blocks = {arena_of.get(home, home) for home in map(plan.home, step.writes)}
        born = {block: bytes_of(block) for block in blocks if block not in held}
        held |= born
        dying = [block for block in plan.frees.get(k, ()) if block not in kept]
        taken.append(taken[-1] + sum(n for block, n in born.items() if block not in results))
        freed.append(freed[-1] + sum(held[block] for block in dying if block not in results))
        in_libraries += sum(n for block, n in born.items() if block in results)
        libraries.append(in_libraries)
        in_libraries -= sum(held[block] for block in dying if block in results)
    moments = zip(taken[1:], freed, libraries, strict=False)
    peak = max((a - b + c for a, b, c in moments), default=0)
    own = peak - (sum(map(bytes_of, kept)) if owns_inputs else 0)
    return _Timeline(taken, freed, libraries, peak + min(max(own * SLACK, SPARE_BYTES), MOST_BYTES))
