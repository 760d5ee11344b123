"""Pads the rows of temporaries that a GPU's matrix products read or write.

With rows that do not start at multiples of 16 bytes, a product can run several times slower.
braze's own kernels gain nothing from padding, since they peel such rows.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from braze import sizes
from braze.hardware import Gpu, Targets
from braze.ir import expr as ex
from braze.ir.expr import Expr, Load, Value
from braze.ir.graph import Call, Store, Window, coordinates
from braze.ir.kernel import Launch, Plan
from braze.sizes import Axis, Div, Size

VECTOR_BYTES, LINE_BYTES = 16, 128
SHORTEST_ROW = 64  # elements; padding takes at most an eighth more room
SMALLEST_PADDED = 64 << 10  # bytes


class _Irregular(Exception):
    """An access runs from one row into the next."""


@dataclass(frozen=True)
class _Padding:
    """`old`, as rows of `length` elements that lie `pitch` apart in a flat value."""

    old: Value
    strides: tuple[Size, ...]
    length: Size
    pitch: Size

    @property
    def new(self) -> Value:
        rows = sizes.ceildiv(sizes.span(self.old.shape, self.strides), self.length)
        return Value(
            f"{self.old.name}.padded", (rows * self.pitch,), self.old.dtype, self.old.device
        )

    def step(self, step: Launch | Call) -> Launch | Call:
        if isinstance(step, Launch):
            kernel = step.kernel.rewritten({}, self._load)
            return step.running(replace(kernel, stores=tuple(map(self._store, kernel.stores))))
        assert step.native is not None
        return replace(
            step,
            operands=tuple(map(self._port, step.operands)),
            given=tuple(map(self._port, step.given)),
            native=replace(step.native, arguments=tuple(map(self._port, step.native.arguments))),
        )

    def _moved(self, offset: Size) -> Size:
        row = sizes.floordiv(offset, self.length)
        if any(isinstance(atom, Div) and atom.varies for atom in sizes.atoms_of(row)):
            raise _Irregular
        return offset + row * (self.pitch - self.length)

    def _place(self, coords: Sequence[Size]) -> tuple[Size]:
        return (self._moved(sizes.recombine(sizes.dot(coords, self.strides))),)

    def _load(self, node: Expr) -> Expr:
        if isinstance(node, Load) and node.value is self.old:
            return ex.load(self.new, self._place(node.coords), node.mask)
        return node

    def _store(self, store: Store) -> Store:
        if store.out is self.old:
            return replace(store, out=self.new, coords=self._place(store.coords))
        return store

    def _port(self, port: Any) -> Any:
        if not isinstance(port, Window) or port.value is not self.old:
            return port
        coords = coordinates(port.shape)
        at = self._moved(port.offset + sizes.dot(coords, port.strides))
        strides = tuple(sizes.coefficient(at, c) if isinstance(c, Axis) else 1 for c in coords)
        if sizes.varies(start := at - sizes.dot(coords, strides)):
            raise _Irregular
        return Window(self.new, port.shape, strides, start)


def pad_for_products(plan: Plan, targets: Targets) -> Plan:
    steps, strides = list(plan.steps), dict(plan.strides)
    users: dict[Value, list[int]] = defaultdict(list)
    for k, step in enumerate(steps):
        for value in dict.fromkeys((*step.reads, *step.writes)):
            users[value].append(k)
    for value, window in _windows(plan).items():
        padding = _padding(window, strides) if isinstance(targets(value.device), Gpu) else None
        if padding is None or not all(_allows(steps[k], value) for k in users[value]):
            continue
        try:
            changed = {k: padding.step(steps[k]) for k in users[value]}
        except _Irregular:
            continue
        for k, step in changed.items():
            steps[k] = step
        strides[padding.new] = (1,)
    return replace(plan, steps=tuple(steps), strides=strides)


def _is_product(step: Launch | Call) -> bool:
    """These are the library calls that write into a tensor of braze's."""
    return isinstance(step, Call) and step.native is not None and bool(step.given)


def _windows(plan: Plan) -> dict[Value, Window]:
    """The temporaries that products touch."""
    interface = plan.interface
    fixed = interface.given | interface.returned | interface.mutated
    calls = (step for step in plan.steps if isinstance(step, Call) and _is_product(step))
    ports = (port for call in calls for port in (*call.given, *call.operands))
    return {p.value: p for p in ports if isinstance(p, Window) and p.value not in fixed}


def _allows(step: Launch | Call, value: Value) -> bool:
    if isinstance(step, Call):
        return _is_product(step)
    return not any(value in (s.out, s.over) for s in step.stores if s.over is not None)


def _padding(window: Window, strides: Mapping[Value, tuple[Size, ...]]) -> _Padding | None:
    value, width = window.value, window.value.dtype.itemsize
    length = max(window.strides[-2:], key=sizes.hint, default=1)
    likely = sizes.hint(length)
    if likely * width % VECTOR_BYTES == 0 or likely < SHORTEST_ROW or value.bytes < SMALLEST_PADDED:
        return None
    unit = (LINE_BYTES if likely * width >= 16 * LINE_BYTES else VECTOR_BYTES) // width
    return _Padding(value, strides[value], length, sizes.ceildiv(length, unit) * unit)
