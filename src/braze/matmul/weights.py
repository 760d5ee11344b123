"""For `freeze`: a GPU's library products of one input become one, over a copy of all their Bs."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from braze import sizes
from braze.hardware import GPU_VECTOR_BYTES, Targets
from braze.ir import expr as ex
from braze.ir.expr import Expr, Value
from braze.ir.flow import readers_in
from braze.ir.graph import Call, Store, Window, coordinates
from braze.ir.kernel import Launch, Plan
from braze.ir.redirect import redirected, window_at
from braze.matmul.regions import Region, offset_in, products_in
from braze.matmul.select import with_temporaries
from braze.matmul.siblings import neighbours
from braze.matmul.steps import call_on, plain
from braze.sizes import Axis, Size


class _Columns(NamedTuple):
    """Where a result with rows of `width` lies in `value`, whose rows are `pitch` apart."""

    value: Value
    start: int
    width: int
    pitch: int

    def offset(self, old: Size) -> Size:
        return self.start + old + sizes.floordiv(old, self.width) * (self.pitch - self.width)

    def coords(self, old: tuple[Size, ...]) -> tuple[Size, ...]:
        return (self.offset(old[0]),)

    def window(self, old: Window) -> Window:
        return window_at(old, self.value, self.offset, old.strides)


def merge_weights(plan: Plan, constants: set[Value], targets: Targets) -> Plan:
    """The steps that compute `constants` come first in the result. Linear in the plan."""
    copies: list[Launch] = []
    replaced: dict[Launch | Call, list[Call]] = {}
    moved: dict[Value, _Columns] = {}
    for group in _groups(plan, constants, targets):
        first, widths = group[0], [sizes.hint(region.rows[1].extent) for region in group]
        *starts, total = itertools.accumulate(widths, initial=0)
        made = {x: _joined(group, x, starts, total) for x in ("b", "bias") if x in first.arguments}
        copies += (launch for launch, _ in made.values())
        like, m = first.window("out").value, first.rows[0].extent
        out = Value(f"{like}.merged", (m * total,), like.dtype, like.device)
        windows = {name: window for name, (_, window) in made.items()}
        call = call_on(first, windows, Window(out, (m, total), (total, 1)))
        origins = tuple(origin for region in group for origin in region.call.origins)
        replaced |= {region.call: [] for region in group}
        replaced[first.call] = [replace(call, origins=origins)]
        for region, start, width in zip(group, starts, widths, strict=True):
            moved[region.window("out").value] = _Columns(out, start, width, total)
    if not copies:
        return plan
    early = dict.fromkeys(s for s in plan.steps if s.writes and constants.issuperset(s.writes))
    late = (new for step in plan.steps if step not in early for new in replaced.get(step, [step]))
    steps = (*early, *copies, *(redirected(step, moved) for step in late))
    return with_temporaries(replace(plan, steps=steps))


def _groups(plan: Plan, constants: set[Value], targets: Targets) -> list[list[Region]]:
    readers = readers_in(plan.steps)

    def may_move(region: Region) -> bool:
        out, width = region.window("out").value, sizes.hint(region.rows[1].extent)
        wider = _Columns(out, 0, width, 2 * width + 1)
        is_inside = out not in plan.interface.returned
        return is_inside and all(_follows(plan.steps[k], wider) for k in readers[out])

    return neighbours(
        products_in(plan, targets),
        suits=lambda region: _has_fixed_columns(region, constants) and may_move(region),
        key=lambda r: tuple(x for name, x in r.arguments.items() if name not in ("b", "bias")),
    )


def _has_fixed_columns(region: Region, constants: set[Value]) -> bool:
    """Whether all but A is constant and the same for each row, and the result is whole vectors."""
    (m, n), out = region.rows, region.window("out")
    fixed = [name for name in ("b", "bias") if name in region.arguments]
    return (
        region.window("a").value not in constants
        and all(region.window(name).value in constants for name in fixed)
        and all(sizes.leaves(region.offset(name)) <= {n, region.k} for name in fixed)
        and isinstance(n.extent, int)
        and isinstance(region.k.extent, int)
        and n.extent * out.value.dtype.itemsize % GPU_VECTOR_BYTES == 0
        and region.offset("out") == n + m * n.extent * (m.extent != 1)
    )


def _follows(reader: Launch | Call, columns: _Columns) -> bool:
    """Whether it can read the value with other rows between its own. Some need even strides."""
    value = columns.value
    if value in reader.overwrites:
        return False
    if isinstance(reader, Launch):
        loads = (node for node in reader.kernel.loads if node.value is value)
        offsets = [node.coords[0] for node in loads if reader.kernel.template is not None]
    elif not reader.lets_go:
        return False
    else:
        windows = (x for x in reader.operands if isinstance(x, Window) and x.value is value)
        offsets = [x.offset + sizes.dot(coordinates(x.shape), x.strides) for x in windows]
    return all({*sizes.atoms_of(columns.offset(at))} <= {*sizes.atoms_of(at)} for at in offsets)


def _joined(
    group: Sequence[Region], name: str, starts: Sequence[int], total: int
) -> tuple[Launch, Window]:
    """The arguments called `name`, end to end along N. B keeps the first one's order."""
    first, like = group[0], group[0].window(name)
    n = Axis(first.rows[1].number, total)
    axes = (first.k, n) if name == "b" else (n,)
    order = axes[::-1] if like.strides[:1] == (1,) else axes
    shape = tuple(axis.extent for axis in axes)
    own = f"{first.window('out').value}.merged_{name}"
    value = Value(own, (sizes.product(shape),), like.value.dtype, like.value.device)
    window = Window(value, shape, sizes.dense_strides(shape, list(map(axes.index, order))))
    body: Expr | None = None
    for region, start in zip(group, starts, strict=True):
        inside = ex.within(n - start, region.rows[1].extent)
        at = sizes.substitute(region.offset(name), {region.rows[1]: n - start})
        element = ex.load(region.window(name).value, (at,), inside)
        body = element if body is None else ex.where(inside, element, body)
    assert body is not None
    kernel = plain(order, (), [Store(value, order, (offset_in(window, axes),), body)])
    return Launch((kernel,), first.call.origins), window
