"""Orders each kernel's loops, gives strides to what it stores, and turns coordinates to offsets."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from braze import sizes
from braze.ir import expr as ex
from braze.ir.expr import Expr, Load, Value
from braze.ir.graph import Call, Join
from braze.ir.kernel import Kernel, Launch, traffic
from braze.ir.plan import Plan
from braze.ir.product import Product
from braze.ir.store import Store
from braze.sizes import Axis, Size

Strides = dict[Value, tuple[Size, ...]]


def choose_layouts(plan: Plan) -> Plan:
    """A value whose strides nothing fixes follows the layouts that its kernel already touches."""
    strides: Strides = dict(plan.strides)
    for step in reversed(plan.steps):
        if isinstance(step, Join):
            (whole,) = step.writes
            shared = strides.setdefault(whole, sizes.dense_strides(whole.shape))
            strides.update(dict.fromkeys(step.reads, shared))
        for store in step.kernel.stores if isinstance(step, Launch) else ():
            if store.over is not None and store.out in strides:
                strides.setdefault(store.over, strides[store.out])
    wanted = plan.interface.returned.union(*(step.reads for step in plan.steps))

    def laid_out(step: Launch | Call) -> Launch | Call:
        if isinstance(step, Call | Product):
            return step
        if not ((kernel := step.kernel).is_chain or kernel.ranges):
            return step.running(_laid_out(kernel, strides))
        if not kernel.is_blocked_chain or kernel.stores[0].out in wanted:  # it needs both products
            kernel = replace(kernel, stores=tuple(s for s in kernel.stores if s.out in wanted))
        return step.running(_addressed(kernel, kernel.axes, strides))

    return replace(plan, steps=tuple(map(laid_out, plan.steps)), strides=strides)


def _laid_out(kernel: Kernel, strides: Strides) -> Kernel:
    for store in kernel.stores:
        if store.over is not None:
            strides.setdefault(store.out, strides[store.over])
    order = _loop_order(kernel, strides)
    rows = tuple(axis for axis in order if axis in kernel.rows)
    folded = kernel.folded if kernel.scans else tuple(a for a in order if a in kernel.folded)
    return _addressed(Kernel(rows, folded, kernel.stores), order, strides).coalesced()


def _addressed(kernel: Kernel, order: Sequence[Axis], strides: Strides) -> Kernel:
    for store in kernel.stores:
        if store.out not in strides:
            strides[store.out] = strides[store.over] if store.over else _following(store, order)

    def address(node: Expr) -> Expr:
        if not isinstance(node, Load):
            return node
        return ex.load(node.value, (_offset(node.coords, strides[node.value]),), node.mask)

    stores = tuple(
        replace(store, coords=(_offset(store.coords, strides[store.out]),))
        for store in kernel.stores
    )
    return replace(kernel, stores=stores).rewritten({}, address)


def _offset(coords: Sequence[Size], strides: Sequence[Size]) -> Size:
    return sizes.recombine(sizes.dot(coords, strides))


def _loop_order(kernel: Kernel, strides: Mapping[Value, Sequence[Size]]) -> list[Axis]:
    """Outermost first. Accesses vote on each pair of axes with their bytes; stores count double."""
    accesses = [(node.value, node.coords, 1) for node in kernel.loads]
    accesses += [(store.out, store.coords, 2) for store in kernel.stores]
    voters = []
    for value, coords, weight in accesses:
        known = value in strides
        offset = _offset(coords, strides[value] if known else sizes.dense_strides(value.shape))
        steps = {axis: abs(sizes.hint(sizes.coefficient(offset, axis))) for axis in kernel.axes}
        voters.append((steps, weight * traffic(value, offset) if known else 1))

    def compare(a: Axis, b: Axis) -> int:
        return sum(
            weight if steps[a] < steps[b] else -weight
            for steps, weight in voters
            if steps[a] and steps[b] and steps[a] != steps[b]
        )

    return sorted(kernel.axes, key=functools.cmp_to_key(compare))


def _following(store: Store, order: Sequence[Axis]) -> tuple[Size, ...]:
    """Dense strides with the dimensions in the order of the loops that write them."""

    def depth(dim: int) -> int:
        axes = sizes.leaves(store.coords[dim])
        return max((k for k, axis in enumerate(order) if axis in axes), default=-1)

    return sizes.dense_strides(store.out.shape, sorted(range(len(store.coords)), key=depth))
