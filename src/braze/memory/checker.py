"""Replays a placed plan and confirms every read. It shares no logic with placement."""

from __future__ import annotations

from collections.abc import Hashable

from braze.errors import InternalError
from braze.ir.expr import Value
from braze.ir.kernel import Arena, Launch, Plan


def check_storage(plan: Plan) -> Plan:
    """Raises unless each value that a step reads, or the graph returns, is still in its storage."""
    lane_of = {
        value: (arena, k)
        for arena in plan.arenas
        for k, lane in enumerate(arena.lanes)
        for value in lane
    }

    def storage(value: Value) -> Hashable:
        return lane_of.get(plan.home(value), plan.home(value))

    holds: dict[Hashable, Value] = {value: value for value in plan.interface.given}

    def confirm(value: Value, when: str) -> None:
        if (found := holds.get(storage(value))) is not value:
            raise InternalError(f"{when} reads {value}, but its storage holds {found}")

    for k, step in enumerate(plan.steps):
        when = f"step {k} ({step.origins[-1]})"
        for value in step.reads:
            confirm(value, when)
        if len({storage(value) for value in step.writes}) != len(step.writes):
            raise InternalError(f"{when} writes two values to one place")
        for value in step.writes:
            old = holds.get(storage(value))
            if old in step.reads and not (isinstance(step, Launch) and _in_step(step, value, old)):
                raise InternalError(f"{when} overwrites {old} with {value} while reading it")
            if plan.home(value) in plan.interface.given and value not in plan.interface.mutated:
                raise InternalError(f"{when} overwrites the input {plan.home(value)}")
            holds[storage(value)] = value
        for freed in plan.frees.get(k, ()):
            lanes = (
                [(freed, n) for n in range(len(freed.lanes))]
                if isinstance(freed, Arena)
                else [freed]
            )
            for place in lanes:
                holds.pop(place, None)
    for value in plan.interface.returned:
        confirm(value, "the return")
        if plan.home(value) in lane_of:
            raise InternalError(f"{value} is returned from an arena")
    return plan


def _in_step(launch: Launch, new: Value, old: Value | None) -> bool:
    """Whether each point of the kernel reads `old` only where that same point writes `new`."""
    (written,) = (store.coords for store in launch.kernel.stores if store.out is new)
    same_width = old is not None and old.dtype.itemsize == new.dtype.itemsize
    return same_width and all(n.coords == written for n in launch.kernel.loads if n.value is old)
