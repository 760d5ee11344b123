"""Fuses each product with its neighbours. Whether that pays is for choosing to say."""

from __future__ import annotations

import functools
from dataclasses import replace

from braze.fuse.chains import take_chain
from braze.fuse.fuser import Place, PlanFuser
from braze.fuse.neighbours import as_epilogue, as_prologue
from braze.ir.kernel import Launch
from braze.ir.plan import Plan
from braze.ir.product import Product
from braze.options import Options
from braze.targets.protocol import Targets, Traits


def fuse_products(plan: Plan, targets: Targets, options: Options) -> Plan:
    """Chains come first, then epilogues, then prologues. Each costs a few bounded searches."""
    products = {k: targets(s.device) for k, s in enumerate(plan.steps) if isinstance(s, Product)}
    if not products:
        return plan
    fuser = PlanFuser(plan)
    for k, target in products.items():
        take_chain(fuser, k, target, options)
    for k in products:
        _take_epilogue(fuser, k)
    for k, target in products.items():
        _take_prologues(fuser, k, target.traits)
    return fuser.plan()


def _take_epilogue(fuser: PlanFuser, k: int) -> None:
    if not isinstance(product := fuser[k], Product):
        return

    def rule(product: Product, reader: Launch) -> Product | str:
        if isinstance(epilogue := as_epilogue(product, reader), str):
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
