"""The Plan: a Graph whose stages have become launches of kernels."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import torch

from braze import sizes
from braze.ir.expr import Value
from braze.ir.graph import Call, Interface
from braze.ir.kernel import Launch
from braze.ir.origin import Origin
from braze.ir.partition import Gap, Partition
from braze.ir.product import Product
from braze.sizes import Size


@dataclass(frozen=True, eq=False)
class Dispatch(Call):
    """Runs the case numbered `table[choice]`. All compute its given values from its operands.

    Whatever else a case writes is its own, and is freed when it ends.
    """

    cases: tuple[tuple[Launch | Call, ...], ...] = ()
    choice: Size = 0
    table: tuple[int, ...] = ()


@dataclass(frozen=True)
class Refusal:
    """Why two steps that share data were not fused."""

    first: Origin
    second: Origin
    reason: str


@dataclass(frozen=True)
class Decision:
    """How one matrix product runs at one size, and what else was considered."""

    origin: Origin
    problem: object
    winner: object
    candidates: tuple[object, ...]
    product: Product = field(repr=False)


@dataclass(frozen=True)
class Plan:
    """Steps in the order that they run. The fields from `homes` on are empty until placement."""

    interface: Interface
    steps: tuple[Launch | Call, ...]
    strides: Mapping[Value, tuple[Size, ...]]
    refusals: tuple[Refusal, ...] = ()
    decisions: tuple[Decision, ...] = ()
    setup: Setup | None = None  # under `freeze`, what depends on the weights alone
    donated: frozenset[Value] = frozenset()  # the inputs that kernels may write over
    homes: Mapping[Value, Value] = field(default_factory=dict)  # whose storage a value takes
    arenas: tuple[Arena, ...] = ()
    frees: Mapping[int, tuple[Value | Arena, ...]] = field(default_factory=dict)  # after a step
    partitions: tuple[Partition, ...] = ()
    gaps: tuple[Gap, ...] = ()

    @property
    def all_steps(self) -> Iterator[Launch | Call]:
        """With the steps of every case in place of a dispatch."""
        for step in self.steps:
            for case in step.cases if isinstance(step, Dispatch) else [(step,)]:
                yield from case

    def with_steps(self, steps: Iterable[Launch | Call]) -> Plan:
        """The values that they add are flat."""
        plan = replace(self, steps=tuple(steps))
        added = {value: (1,) for step in plan.all_steps for value in step.writes}
        return replace(plan, strides={**added, **self.strides})

    def home(self, value: Value) -> Value:
        return self.homes.get(value, value)

    def elements(self, value: Value) -> Size:
        """How many elements the storage of `value` holds."""
        return sizes.span(value.shape, self.strides[value])


class Setup(NamedTuple):
    """`plan` takes the inputs at `positions`. What it returns, the main plan takes last."""

    plan: Plan
    positions: tuple[int, ...]


Turn: TypeAlias = tuple[Value, ...]
"""Values that lie side by side in a lane, while no other turn has it."""


@dataclass(frozen=True, eq=False)
class Arena:
    """One allocation on `device`, cut into lanes. Each is as wide as the widest of its turns."""

    device: torch.device
    lanes: tuple[tuple[Turn, ...], ...]

    @property
    def values(self) -> list[Value]:
        return [value for lane in self.lanes for turn in lane for value in turn]
