"""Which steps write and read each value. A step is named by its position."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from braze.ir.expr import Value
from braze.ir.graph import AnyStep, Call, Interface, Stage
from braze.ir.origin import Origin

Steps: TypeAlias = Iterable[AnyStep]


def writers_in(steps: Steps) -> dict[Value, int]:
    return {value: k for k, step in enumerate(steps) for value in step.writes}


def readers_in(steps: Steps) -> defaultdict[Value, list[int]]:
    """In order. A step is listed as often as its `reads` have the value, so `x @ x` is twice."""
    readers = defaultdict[Value, list[int]](list)
    for k, step in enumerate(steps):
        for value in step.reads:
            readers[value].append(k)
    return readers


def live_steps(interface: Interface, steps: Sequence[AnyStep]) -> list[AnyStep]:
    """Those that have an effect, or that an output or such a step depends on."""
    needed = set(interface.returned)
    kept: list[AnyStep] = []
    for step in reversed(steps):
        if isinstance(step, Call):
            has_effect = step.ordered or step.barrier or not step.writes or step.reason is not None
        else:
            has_effect = isinstance(step, Stage) and step.store.out in interface.mutated
        if has_effect or not needed.isdisjoint(step.writes):
            needed.update(step.reads)
            kept.append(step)
    return kept[::-1]


def storage_owners(steps: Sequence[AnyStep]) -> dict[Value, frozenset[Value]]:
    """For each result of a call that may return a view, the first holders of its storage.

    A holder that only the call reads can conflict with no other step. It is left out where another
    links the results anyway, or else the sets would grow with each call of a chain.
    """
    owners: dict[Value, frozenset[Value]] = {}
    calls = [step for step in steps if isinstance(step, Call) and step.aliases]
    readers = readers_in(steps if calls else ())
    for call in calls:
        seen = [v for v in call.reads if v in owners or readers[v][0] != readers[v][-1]]
        shared = frozenset[Value]().union(*(owners.get(v) or [v] for v in seen))
        owners.update(dict.fromkeys(call.writes, shared or frozenset(call.reads)))
    return owners


def with_owners(values: Iterable[Value], owners: Mapping[Value, frozenset[Value]]) -> set[Value]:
    return {owner for value in values for owner in (value, *owners.get(value, ()))}


def origins_of(steps: Steps) -> tuple[Origin, ...]:
    """Those of the step that they merge into."""
    return tuple(dict.fromkeys(origin for step in steps for origin in step.origins))
