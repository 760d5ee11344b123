"""Which steps write and read each value. A step is named by its position."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import TypeAlias

from braze.ir.expr import Value
from braze.ir.graph import Call, Stage
from braze.ir.kernel import Launch

Steps: TypeAlias = Iterable[Stage | Launch | Call]


def writers_in(steps: Steps) -> dict[Value, int]:
    return {value: k for k, step in enumerate(steps) for value in step.writes}


def readers_in(steps: Steps) -> defaultdict[Value, list[int]]:
    """In order. A step is listed as often as its `reads` have the value, so `x @ x` is twice."""
    readers = defaultdict[Value, list[int]](list)
    for k, step in enumerate(steps):
        for value in step.reads:
            readers[value].append(k)
    return readers


def storage_owners(steps: Steps) -> dict[Value, frozenset[Value]]:
    """For each result of a call that may return a view, the first holders of its storage."""
    owners: dict[Value, frozenset[Value]] = {}
    for step in steps:
        if isinstance(step, Call) and step.aliases:
            shared = frozenset[Value]().union(*(owners.get(v) or [v] for v in step.reads))
            owners.update(dict.fromkeys(step.writes, shared))
    return owners
