"""Fuses each product with its neighbours. Whether that pays is for choosing to say."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace

from braze import sizes
from braze.fuse.chains import take_chain
from braze.fuse.epilogue_totals import with_scatters_apart
from braze.fuse.fuser import Place, PlanFuser
from braze.fuse.neighbours import as_epilogue, as_prologue
from braze.ir.graph import Call
from braze.ir.kernel import Launch
from braze.ir.plan import Plan
from braze.ir.product import Product
from braze.options import Options
from braze.targets.protocol import Targets, Traits

SHORTEST_REDUCED = 32  # of M and N; partial results are then at most an eighth of the result


def fuse_products(plan: Plan, targets: Targets, options: Options) -> Plan:
    """Chains come first, then epilogues, then prologues. Each costs a few bounded searches."""
    if not any(isinstance(step, Product) for step in plan.steps):
        return plan
    plan = plan.with_steps(_with_scatters_apart(plan, targets))
    products = {k: targets(s.device) for k, s in enumerate(plan.steps) if isinstance(s, Product)}
    fuser = PlanFuser(plan)
    for k, target in products.items():
        take_chain(fuser, k, target, options)
    # Of two products with one reader, that with the wider result has more to gain.
    for k in sorted(products, key=lambda k: -plan.steps[k].writes[0].dtype.itemsize):
        _take_epilogue(fuser, k, products[k].traits)
    for k, target in products.items():
        _take_prologues(fuser, k, target.traits)
    return fuser.plan()


def _is_large(product: Product, traits: Traits) -> bool:
    """Whether its result is so large that reading it again costs more than another launch."""
    least, sides = traits.least_reduced_bytes, product.roles.rows[-2:]
    is_wide = all(sizes.hint(axis.extent) >= SHORTEST_REDUCED for axis in sides)
    return is_wide and product.out.bytes >= least and product.kernel.ranges is None


def _with_scatters_apart(plan: Plan, targets: Targets) -> Iterator[Launch | Call]:
    products = (step for step in plan.steps if isinstance(step, Product))
    large = {x.out for x in products if _is_large(x, targets(x.device).traits)}
    for step in plan.steps:
        if type(step) is Launch and step.kernel.folded and not large.isdisjoint(step.reads):
            yield from map(step.running, with_scatters_apart(step.kernel))
        else:
            yield step


def _take_epilogue(fuser: PlanFuser, k: int, traits: Traits) -> None:
    if not isinstance(product := fuser[k], Product):
        return
    is_large = _is_large(product, traits)

    def rule(product: Product, reader: Launch) -> Product | str:
        if isinstance(epilogue := as_epilogue(product, reader, is_large=is_large), str):
            return epilogue
        return replace(product, epilogue=epilogue, is_needed=not fuser.is_read_once(product.out))

    for reader in fuser.readers[product.out]:
        if type(fuser[reader]) is Launch and fuser.merge((k, reader), rule, Place.EARLY):
            return


def _take_prologues(fuser: PlanFuser, k: int, traits: Traits) -> None:
    def rule(name: str, writer: Launch, product: Product) -> Product | str:
        if isinstance(prologue := as_prologue(writer, product, name, traits), str):
            return prologue
        return replace(product, prologues={**product.prologues, name: prologue})

    if not isinstance(product := fuser[k], Product) or product.images:
        return
    for name in "ab":
        value = product.windows[name].value
        if (writer := fuser.writers.get(value)) is None or type(fuser[writer]) is not Launch:
            continue
        is_alone = fuser.is_read_once(value)
        if is_alone and fuser.order.after[fuser.group_of[writer]] == {fuser.group_of[k]}:
            fuser.merge((writer, k), functools.partial(rule, name), Place.LATE)
        else:
            fuser.refuse(writer, k, "other steps need the kernel's results in memory")
