"""For `freeze`: the library's products of one input become one, over a copy of all their Bs."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from braze import sizes
from braze.choose.siblings import sibling_groups
from braze.choose.steps import pointwise
from braze.hardware import GPU_VECTOR_BYTES
from braze.ir import expr as ex
from braze.ir.expr import Expr, Value
from braze.ir.flow import readers_in
from braze.ir.graph import Call, Window
from braze.ir.kernel import Launch
from braze.ir.plan import Plan
from braze.ir.product import Product, offset_in
from braze.ir.redirect import redirected, window_at
from braze.ir.store import Store, coordinates
from braze.sizes import Axis, Size
from braze.targets.protocol import Targets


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
        first, widths = group[0], [sizes.hint(product.roles.n.extent) for product in group]
        *starts, total = itertools.accumulate(widths, initial=0)
        made = {x: _joined(group, x, starts, total) for x in ("b", "bias") if x in first.windows}
        copies += (launch for launch, _ in made.values())
        like, m = first.out, first.roles.m.extent
        out = Value(f"{like}.merged", (m * total,), like.dtype, like.device)
        windows = {name: window for name, (_, window) in made.items()}
        call = first.library_on({**windows, "out": Window(out, (m, total), (total, 1))})
        origins = tuple(origin for product in group for origin in product.origins)
        replaced |= {product.library: [] for product in group}
        replaced[first.library] = [replace(call, origins=origins)]
        for product, start, width in zip(group, starts, widths, strict=True):
            moved[product.out] = _Columns(out, start, width, total)
    if not copies:
        return plan
    early = dict.fromkeys(s for s in plan.steps if s.writes and constants.issuperset(s.writes))
    late = (new for step in plan.steps if step not in early for new in replaced.get(step, [step]))
    steps = (*early, *copies, *(redirected(step, moved) for step in late))
    return plan.with_steps(steps)


def _groups(plan: Plan, constants: set[Value], targets: Targets) -> list[list[Product]]:
    readers = readers_in(plan.steps)

    def may_move(product: Product) -> bool:
        out, width = product.out, sizes.hint(product.roles.n.extent)
        wider = _Columns(out, 0, width, 2 * width + 1)
        is_inside = out not in plan.interface.returned
        return is_inside and all(_follows(plan.steps[k], wider) for k in readers[out])

    def likeness(product: Product) -> object:
        """The library's arguments, with all that its siblings may have of their own left out."""
        assert product.library.native is not None
        numbers = (x for x in product.library.native.arguments if not isinstance(x, Window))
        return product.windows["a"], *numbers

    positions = {step: k for k, step in enumerate(plan.steps)}
    left = (each.product for each in plan.decisions if each.product.library in positions)
    joining = (p for p in left if targets(p.device).traits.joins_products)
    suited = (p for p in joining if _has_fixed_columns(p, constants) and may_move(p))
    return sibling_groups({product: positions[product.library] for product in suited}, likeness)


def _has_fixed_columns(product: Product, constants: set[Value]) -> bool:
    """Whether all but A is constant and the same for each row, and the result is whole vectors."""
    (_, m, n, _), out = product.roles, product.windows["out"]
    fixed = [name for name in ("b", "bias") if name in product.windows]
    return (
        product.windows["a"].value not in constants
        and all(product.windows[name].value in constants for name in fixed)
        and all(sizes.leaves(product.offset(name)) <= {n, product.roles.k} for name in fixed)
        and isinstance(n.extent, int)
        and isinstance(product.roles.k.extent, int)
        and n.extent * out.value.dtype.itemsize % GPU_VECTOR_BYTES == 0
        and product.offset("out") == n + m * n.extent * (m.extent != 1)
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
    group: Sequence[Product], name: str, starts: Sequence[int], total: int
) -> tuple[Launch, Window]:
    """The arguments called `name`, end to end along N. B keeps the first one's order."""
    first, like = group[0], group[0].windows[name]
    n = Axis(first.roles.n.number, total)
    axes = (first.roles.k, n) if name == "b" else (n,)
    order = axes[::-1] if like.strides[:1] == (1,) else axes
    shape = tuple(axis.extent for axis in axes)
    own = f"{first.out}.merged_{name}"
    value = Value(own, (sizes.product(shape),), like.value.dtype, like.value.device)
    window = Window(value, shape, sizes.dense_strides(shape, list(map(axes.index, order))))
    body: Expr | None = None
    for product, start in zip(group, starts, strict=True):
        inside = ex.within(n - start, product.roles.n.extent)
        at = sizes.substitute(product.offset(name), {product.roles.n: n - start})
        element = ex.load(product.windows[name].value, (at,), inside)
        body = element if body is None else ex.where(inside, element, body)
    assert body is not None
    return pointwise(Store(value, order, (offset_in(window, axes),), body), first.origins), window
