"""Pads the rows of temporaries that a GPU's matrix products read or write.

With rows that do not start at multiples of 16 bytes, a product can run several times slower.
braze's own kernels gain nothing from padding, since they peel such rows.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from braze import sizes
from braze.hardware import GPU_LINE_BYTES, GPU_VECTOR_BYTES
from braze.interning import derived
from braze.ir.expr import Value
from braze.ir.flow import readers_in, writers_in
from braze.ir.graph import Call, Window
from braze.ir.kernel import Launch
from braze.ir.plan import Plan
from braze.ir.product import Product
from braze.ir.redirect import redirected, window_at
from braze.sizes import Div, Size
from braze.targets.protocol import Targets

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

    @derived
    def value(self) -> Value:
        rows = sizes.ceildiv(sizes.span(self.old.shape, self.strides), self.length)
        span = (rows - 1) * self.pitch + self.length
        return Value(f"{self.old.name}.padded", (span,), self.old.dtype, self.old.device)

    def coords(self, old: tuple[Size, ...]) -> tuple[Size, ...]:
        return (self._moved(sizes.recombine(sizes.dot(old, self.strides))),)

    def window(self, old: Window) -> Window:
        new = window_at(old, self.value, self._moved, [1] * len(old.shape))
        if sizes.varies(new.offset):
            raise _Irregular
        return new

    def _moved(self, offset: Size) -> Size:
        row = sizes.floordiv(offset, self.length)
        if any(isinstance(atom, Div) and atom.varies for atom in sizes.atoms_of(row)):
            raise _Irregular
        return offset + row * (self.pitch - self.length)


def pad_for_products(plan: Plan, targets: Targets) -> Plan:
    steps, strides = list(plan.steps), dict(plan.strides)
    writers, readers = writers_in(steps), readers_in(steps)
    for value, window in _windows(plan).items():
        is_wanted = targets(value.device).traits.needs_aligned_rows
        padding = _padding(window, strides) if is_wanted else None
        users = {writers[value], *readers[value]}
        if padding is None or not all(_allows(steps[k], value) for k in users):
            continue
        try:
            changed = {k: redirected(steps[k], {value: padding}) for k in users}
        except _Irregular:
            continue
        for k, step in changed.items():
            steps[k] = step
        strides[padding.value] = (1,)
    return replace(plan, steps=tuple(steps), strides=strides)


def _windows(plan: Plan) -> dict[Value, Window]:
    """The temporaries that products touch."""
    interface = plan.interface
    fixed = interface.given | interface.returned | interface.mutated
    products = (step for step in plan.steps if isinstance(step, Product) and step.is_given)
    windows = (window for product in products for window in product.windows.values())
    return {window.value: window for window in windows if window.value not in fixed}


def _allows(step: Launch | Call, value: Value) -> bool:
    if isinstance(step, Call) or (isinstance(step, Product) and not step.is_given):
        return False
    return not any(value in (s.out, s.over) for s in step.stores if s.over is not None)


def _padding(window: Window, strides: Mapping[Value, tuple[Size, ...]]) -> _Padding | None:
    value, width = window.value, window.value.dtype.itemsize
    length = max(window.strides[-2:], key=sizes.hint, default=1)
    likely = sizes.hint(length)
    is_small = likely < SHORTEST_ROW or value.bytes < SMALLEST_PADDED
    if is_small or likely * width % GPU_VECTOR_BYTES == 0:
        return None
    unit = (GPU_LINE_BYTES if likely * width >= 16 * GPU_LINE_BYTES else GPU_VECTOR_BYTES) // width
    return _Padding(value, strides[value], length, sizes.ceildiv(length, unit) * unit)
