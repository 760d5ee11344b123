"""Reductions in a product's epilogue. Each tile stores its share, and a kernel finishes those."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace

from braze import sizes
from braze.ir import expr as ex
from braze.ir.expr import Check, Dot, Expr, Ragged, Reduce, Scan, Value
from braze.ir.kernel import Kernel
from braze.ir.ops import PRODUCT
from braze.ir.partials import share
from braze.ir.store import Store
from braze.ir.types import DTYPES
from braze.ir.walk import Rewriter, walk
from braze.sizes import Axis


def is_divisible(kernel: Kernel) -> bool:
    """Whether nothing that a tile must find needs a total of the whole row."""
    passes, totals = kernel.passes, _totals(kernel)
    if kernel.mix_order or any(isinstance(node, Scan | Ragged) for node in kernel.nodes):
        return False
    if any(passes[x] for store in kernel.stores if kernel.is_wide(store) for x in store.roots):
        return False
    are_shared = all(share(lambda node: node, total) is not None for total in totals)
    return bool(totals) and are_shared and all(total.monoid is not PRODUCT for total in totals)


def with_scatters_apart(kernel: Kernel) -> Iterator[Kernel]:
    """If it scatters by its totals or checks them, as after an argmin, a second kernel does so."""
    late = [store for store in kernel.stores if not kernel.is_wide(store)]
    late = [x for x in late if x.over or any(isinstance(n, Check) for n in walk(x.roots))]
    totals = _totals(kernel)
    needed = [
        x for x in totals if any(x in n.operands for s in late for n in walk(s.roots, totals))
    ]
    needed += [x for x in totals if x not in needed and any(x in store.roots for store in late)]
    if not needed or not is_divisible(kernel):
        yield kernel
        return
    offset = sizes.flatten(kernel.rows, extents := [axis.extent for axis in kernel.rows])
    stores = {
        x: Store(_value(late[0], k, sizes.product(extents), x), kernel.rows, (offset,), x)
        for k, x in enumerate(needed)
    }
    rewrite = Rewriter(known={x: ex.load(store.out, (offset,)) for x, store in stores.items()})
    yield replace(kernel, stores=(*(x for x in kernel.stores if x not in late), *stores.values()))
    yield Kernel(kernel.rows, (), tuple(store.rewritten(rewrite) for store in late))


def by_tiles(kernel: Kernel, axis: Axis, tile: int) -> tuple[Kernel, Kernel]:
    """A product whose reductions along `axis` each cover one `tile`, and what finishes them."""
    split = kernel.split_along(axis, tile)
    kept = tuple(each for each in kernel.rows if each is not axis)
    extents = [each.extent for each in (split.part, *kept)]
    offset = sizes.flatten((split.part, *kept), extents)
    late, shares = [store for store in kernel.stores if axis not in store.axes], list[Store]()

    @functools.cache
    def stored(node: Expr) -> Expr:
        value = _value(late[0], f"tile{len(shares)}", sizes.product(extents), node)
        shares.append(Store(value, kept, (offset,), node))
        return ex.load(value, (offset,))

    finished: dict[Expr, Expr] = {}
    for total in (x for x in _totals(kernel) if axis in x.over):
        term = share(stored, total)
        assert term is not None
        finished[total] = Reduce(total.monoid, (split.part,), Rewriter(known=finished)(term))
    finals = tuple(store.rewritten(Rewriter(known=finished)) for store in late)
    early = (store for store in kernel.stores if axis in store.axes)
    return replace(kernel, stores=(*early, *shares), split=split), Kernel(
        kept, (split.part,), finals
    )


def _totals(kernel: Kernel) -> list[Reduce]:
    return [node for node in kernel.nodes if isinstance(node, Reduce) and not isinstance(node, Dot)]


def _value(like: Store, name: object, length: sizes.Size, node: Expr) -> Value:
    return Value(f"{like.out.name}.total.{name}", (length,), DTYPES[node.type], like.out.device)
