"""Has a float32 product of few terms store its result as the 16 bits that its reader rounds it to.

That is how a low-rank adapter adds into its base. The reader is cut at the rounding, if it could
not be the product's epilogue as a whole.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import torch

from braze import sizes
from braze.ir import expr as ex
from braze.ir.expr import Check, Expr, Fold, Load, Value
from braze.ir.flow import readers_in, writers_in
from braze.ir.graph import Call
from braze.ir.kernel import Kernel, Launch
from braze.ir.plan import Plan
from braze.ir.product import Product
from braze.ir.store import Store
from braze.ir.types import HALVES, THIN
from braze.ir.walk import Rewriter, walk
from braze.targets.protocol import Targets

SMALLEST = 1 << 20  # bytes of a result; if the library wins, the cut costs a launch


def narrow_in_products(plan: Plan, targets: Targets) -> Plan:
    """Each product costs a few walks of its reader."""
    products = [x for x in plan.steps if isinstance(x, Product) and _is_short(x, targets)]
    if not products:
        return plan
    steps, strides = list(plan.steps), dict(plan.strides)
    writers, readers = writers_in(steps), readers_in(steps)
    results = {x.out for x in products if len(readers[x.out]) == 1} - plan.interface.returned
    after = defaultdict[int, list[Launch | Call]](list)
    for out in (x.out for x in products if x.out in results):
        if type(reader := steps[k := readers[out][0]]) is not Launch or reader.kernel.dots:
            continue
        is_whole = not reader.kernel.folded and len(results.intersection(reader.reads)) == 1
        if is_whole or (pair := _cut(reader.kernel, out, results)) is None:
            continue
        first, steps[k] = map(reader.running, pair)
        (narrow,) = first.writes
        strides.setdefault(narrow, strides[out])
        writers[narrow] = max(writers.get(value, -1) for value in first.reads)
        after[writers[narrow]].append(first)
    ordered = (each for k, step in enumerate(steps) for each in (step, *after[k]))
    return replace(plan, steps=tuple(ordered), strides=strides)


def _is_short(product: Product, targets: Targets) -> bool:
    is_short = sizes.proves_le(product.roles.k.extent, THIN) and not product.images
    is_large = product.out.dtype is torch.float32 and product.out.bytes >= SMALLEST
    return is_short and is_large and targets(product.device).traits.computes_operands


def _cut(kernel: Kernel, out: Value, others: set[Value]) -> tuple[Kernel, Kernel] | None:
    """A pointwise kernel up to the first rounding of `out`, and the rest, if that needs no more."""
    load, *more = (node for node in kernel.loads if node.value is out)
    if more or load.operands or not _reads_each_once(load, kernel):
        return None
    roundings = ((x, dtype) for x in kernel.nodes for dtype in HALVES if _rounds(x, dtype))
    node, dtype = next((pair for pair in roundings if load in walk(pair[:1])), (None, None))
    if node is None or dtype is None or not all(_may_move(x, others - {out}) for x in walk([node])):
        return None
    narrow = Value(f"{out.name}.narrow", out.shape, dtype, out.device)
    own = (x for x in kernel.stores if x.body is node and x.out.dtype is dtype and x.is_dense)
    store = next(own, Store(narrow, kernel.axes, load.coords, node))
    rewrite = Rewriter(known={node: ex.load(store.out, store.coords)})
    rest = replace(
        kernel, stores=tuple(x.rewritten(rewrite) for x in kernel.stores if x is not store)
    )
    if not rest.stores or load in rest.nodes:
        return None
    return Kernel(kernel.axes, (), (replace(store, axes=kernel.axes),)).coalesced(), rest


def _reads_each_once(load: Load, kernel: Kernel) -> bool:
    """Each point then has its own place for what it rounds, which overlapping windows lack."""
    (offset,) = load.coords
    return sizes.solved(kernel.axes, offset, offset) == {axis: axis for axis in kernel.axes}


def _rounds(node: Expr, dtype: torch.dtype) -> bool:
    return len(node.operands) == 1 and ex.rounded(node.operands[0], dtype) is node


def _may_move(node: Expr, others: set[Value]) -> bool:
    return not isinstance(node, Fold | Check) and not (
        isinstance(node, Load) and node.value in others
    )
