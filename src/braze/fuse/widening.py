"""Has a thin float32 product read a factor from the 16-bit tensor that it is a copy of.

That is how a low-rank adapter in float32 meets a model in bfloat16. Each such product gets a copy
of its own to take in as its prologue, and a shared copy that nothing else reads is dropped.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from braze import sizes
from braze.ir import expr as ex
from braze.ir.expr import Const, Expr, Load, Value, is_op
from braze.ir.flow import readers_in, storage_owners, with_owners
from braze.ir.graph import Call
from braze.ir.kernel import Kernel, Launch
from braze.ir.plan import Plan
from braze.ir.product import Product
from braze.ir.store import Store
from braze.ir.types import HALVES, THIN
from braze.ir.walk import Rewriter
from braze.targets.protocol import Targets

SMALLEST = 1 << 20  # bytes of a factor; if the library wins, each copy costs a launch


def widen_in_products(plan: Plan, targets: Targets) -> Plan:
    """Linear in the number of steps."""
    thin = {x for x in plan.steps if isinstance(x, Product) and _is_thin(x, targets)}
    if not thin:
        return plan
    owners, readers = storage_owners(plan.steps), readers_in(plan.steps)
    changing = with_owners((value for step in plan.steps for value in step.overwrites), owners)
    launches = (step for step in plan.steps if type(step) is Launch and not step.kernel.dots)
    copies = {
        copy.stores[0].out: copy
        for launch in launches
        for copy in _copies(launch)
        if changing.isdisjoint(with_owners([*copy.reads, *copy.writes], owners))
    }
    steps, strides = list[Launch | Call](), dict(plan.strides)
    for step in plan.steps:
        if isinstance(step, Product) and step in thin:
            steps += _with_own_copies(step, copies, strides)
        else:
            steps.append(step)
    needed = plan.interface.returned.union(readers_in(steps))
    unread = {value for value in copies if readers[value] and value not in needed}
    return replace(plan, steps=tuple(_without(unread, steps)), strides=strides)


def _is_thin(product: Product, targets: Targets) -> bool:
    if product.dot.dtype is not torch.float32 or not product.is_given:
        return False
    shortest = min(sizes.bounds(axis.extent)[1] for axis in product.roles.rows[-2:])
    is_large = max(product.windows[name].value.bytes for name in "ab") >= SMALLEST
    return shortest <= THIN and is_large and targets(product.device).traits.computes_operands


def _copies(launch: Launch) -> Iterator[Launch]:
    """For each float32 store that is a multiple of a 16-bit tensor, a kernel that reads that."""
    plain = [store for store in launch.stores if store.is_dense]
    halves = (store for store in plain if store.out.dtype in HALVES)
    stored = {(ex.rounded(x.body, x.out.dtype), x.axes): ex.load(x.out, x.coords) for x in halves}
    for store in (store for store in plain if store.out.dtype is torch.float32):
        element = _unscaled(store.body)
        load = stored.get((element, store.axes), element)
        if isinstance(load, Load) and load.value.dtype in HALVES and not load.operands:
            copy = replace(store, body=Rewriter(known={element: load})(store.body))
            origins = launch.origins * (len(launch.stores) == 1)  # the others keep their kernel
            yield Launch((Kernel(store.axes, (), (copy,)),), origins)


def _unscaled(x: Expr) -> Expr:
    return x.operands[0] if is_op(x, "mul") and isinstance(x.operands[1], Const) else x


def _with_own_copies(
    product: Product, copies: Mapping[Value, Launch], strides: dict[Value, tuple[sizes.Size, ...]]
) -> Iterator[Launch]:
    for name in "ab":
        window = product.windows[name]
        if (copy := copies.get(old := window.value)) is None:
            continue
        new = Value(f"{product.out}.{name}.wide", old.shape, old.dtype, old.device)
        strides[new], changed = strides[old], {name: replace(window, value=new)}
        store: Store = replace(copy.stores[0], out=new)
        yield Launch((replace(copy.kernel, stores=(store,)),), copy.origins or product.origins)
        product = product.moved(product.library_on(changed), {**product.windows, **changed})
    yield product


def _without(unread: set[Value], steps: list[Launch | Call]) -> Iterator[Launch | Call]:
    for step in steps:
        if not isinstance(step, Launch) or unread.isdisjoint(step.writes):
            yield step
        elif stores := tuple(store for store in step.stores if store.out not in unread):
            yield step.running(replace(step.kernel, stores=stores))
