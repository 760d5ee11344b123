"""Replays a placed plan and confirms every read. It shares no logic with placement."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from braze.errors import InternalError
from braze.ir.expr import Value
from braze.ir.graph import Join
from braze.ir.kernel import Launch
from braze.ir.plan import Arena, Plan, Turn


def check_storage(plan: Plan) -> Plan:
    """Raises unless each value that a step reads, or the graph returns, is still in its storage."""
    turn_of = {
        value: ((arena, k), turn)
        for arena in plan.arenas
        for k, lane in enumerate(arena.lanes)
        for turn in lane
        for value in turn
    }
    turns: dict[Hashable, Turn] = {}  # the one that has each lane
    joins = (step for step in plan.steps if isinstance(step, Join))
    wholes = {piece: join.writes[0] for join in joins for piece in join.reads}
    # A home holds one value, or pieces of one.
    holds: dict[Value, set[Value]] = {value: {value} for value in plan.interface.given}
    protected = plan.interface.given - plan.donated

    def confirm(value: Value, when: str) -> None:
        if value not in (found := holds.get(plan.home(value), set())):
            raise InternalError(f"{when} reads {value}, but its storage holds {found or 'nothing'}")

    for k, step in enumerate(plan.steps):
        when, reads = f"step {k} ({step.origins[-1]})", set(step.reads)
        for value in step.reads:
            confirm(value, when)
        written = {wholes.get(value, value) for value in step.writes}
        homes = set(map(plan.home, written))
        if len(homes) != len(written):
            raise InternalError(f"{when} writes two values to one place")
        for lane, turn in (turn_of[home] for home in homes if home in turn_of):
            for evicted in () if turns.get(lane) is turn else turns.get(lane, ()):
                if evicted in homes or not reads.isdisjoint(holds.pop(evicted, ())):
                    raise InternalError(f"{when} overwrites {evicted} while using it")
            turns[lane] = turn
        at = _accesses(step) if isinstance(step, Launch) else None
        for value in step.writes:
            held = holds.setdefault(plan.home(value), set())
            for old in () if isinstance(step, Join) else held & reads:
                # Only the point that writes an element may read what was there.
                same_width = old.dtype.itemsize == value.dtype.itemsize
                if at is None or not (same_width and at[old] <= at[value]):
                    raise InternalError(f"{when} overwrites {old} with {value} while reading it")
            if plan.home(value) in protected and value not in plan.interface.mutated:
                raise InternalError(f"{when} overwrites the input {plan.home(value)}")
            if value not in wholes or wholes.get(next(iter(held), value)) is not wholes[value]:
                held.clear()
            held.add(value)
        for freed in plan.frees.get(k, ()):
            for home in freed.values if isinstance(freed, Arena) else [freed]:
                holds.pop(home, None)
    for value in plan.interface.returned:
        confirm(value, "the return")
        if plan.home(value) in turn_of:
            raise InternalError(f"{value} is returned from an arena")
    return plan


def _accesses(launch: Launch) -> dict[Value, set[Hashable]]:
    """For each value, which of the kernels touch it, and at which offsets."""
    found: dict[Value, set[Hashable]] = defaultdict(set)
    for k, kernel in enumerate(launch.kernels):
        for value, offset in kernel.accesses:
            found[value].add((k, offset))
        for store in kernel.stores if kernel.is_chain else ():
            if kernel.roles.n not in store.axes:  # it comes before the second product's reads
                found[store.out] = set()
    return found
