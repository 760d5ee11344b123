"""Joins a product, a kernel along the rows of its result, and a second product of those rows.

That is attention, whatever its scale, mask or score function. As one kernel it takes a block of
rows at a time, so the scores are never stored whole.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch

from braze import sizes
from braze.hardware import Gpu, Targets
from braze.hardware.blas import has_own_products
from braze.ir import expr as ex
from braze.ir.expr import Apply, Const, Dot, Expr, Load, Reduce, Scores, Value, axes_of
from braze.ir.flow import readers_in, writers_in
from braze.ir.graph import Call, Store
from braze.ir.kernel import Kernel, Launch, Plan
from braze.ir.ops import SUM
from braze.ir.template import Template
from braze.ir.types import HALVES
from braze.ir.walk import Rewriter, walk
from braze.lower.attention import ATTENTION, FEWEST_KEYS, MOST_STORED
from braze.lower.attention_tiles import WIDEST_HEAD, attention_tile, has_attention
from braze.matmul.cpu import DEPTH
from braze.matmul.regions import (
    Epilogue,
    Region,
    as_epilogue,
    as_prologue,
    is_pointwise,
    products_in,
)
from braze.matmul.steps import scaled, stores_of
from braze.options import Options
from braze.sizes import Axis, Leaf, Size

FARTHEST = 32  # steps, from the first of a chain to its last
TEMPLATE = Template(256, WIDEST_HEAD, DEPTH)  # of a CPU
LONGEST_IDLE = 512  # keys, that a few programs may sweep while most of a GPU waits


class _Factors(NamedTuple):
    """How a device multiplies. The scores are `scale` times the products of `q` and `k`."""

    q: Expr
    k: Expr
    v: Expr
    scale: float
    dtype: torch.dtype
    template: Template


def join_chains(plan: Plan, targets: Targets, options: Options) -> Plan:
    """A chain takes the place of its last step. Linear in the number of steps."""
    products = {r.position: r for r in products_in(plan, targets) if _may_join(r, targets, options)}
    if len(products) < 2:
        return plan
    finder, replaced = _Finder(plan, products, targets), dict[int, list[Launch]]()
    for second in products.values():
        if (chain := finder.chain(second)) is not None and replaced.keys().isdisjoint(chain[0]):
            members, launch = chain
            replaced |= {k: [launch] * (k == max(members)) for k in members}
    steps = (step for k, old in enumerate(plan.steps) for step in replaced.get(k, [old]))
    return replace(plan, steps=tuple(steps))


def _may_join(region: Region, targets: Targets, options: Options) -> bool:
    a = region.window("a").value
    if isinstance(target := targets(a.device), Gpu):
        return options.matmul_provider is None and has_attention(target, a.dtype)
    return has_own_products(target, options) and a.dtype is torch.float32


def stores_scores(plan: Plan) -> bool:
    """Whether torch's attention was left in parts, with arrays that its own kernel never holds."""
    return any(
        sizes.bounds(sizes.product(value.shape))[1] > MOST_STORED
        for step in plan.steps
        if isinstance(step, Call) and step.given and step.origins[-1].op == str(ATTENTION)
        for value in (*step.reads, *step.writes)
    )


class _Finder:
    def __init__(self, plan: Plan, products: dict[int, Region], targets: Targets) -> None:
        self._plan = plan
        self._targets = targets
        self._products = products
        self._writers, self._readers = writers_in(plan.steps), readers_in(plan.steps)

    def chain(self, second: Region) -> tuple[list[int], Launch] | None:
        """The positions of the steps that `second` ends, and the launch that does their work."""
        weights = second.window("a").value
        middle = self._plan.steps[position := self._writers.get(weights, second.position)]
        if not isinstance(middle, Launch) or not _runs_along_rows(middle.kernel):
            return None
        sources = (self._products.get(self._writers.get(value, -1)) for value in middle.reads)
        first = next((r for r in sources if r and self._feeds_only(r.window("out").value)), None)
        if first is None or not _are_thin(first, second):
            return None
        members = [first.position, position, second.position]
        if not self._can_wait(members):
            return None
        q, k, v = (self._factor(*x, members) for x in ((first, "a"), (first, "b"), (second, "b")))
        second = self._with_epilogue(second, members)
        target = self._targets(weights.device)
        if isinstance(target, Gpu):
            found = _on_the_units(target, first, second, (q, k, v))
        else:
            found = _Factors(q, k, v, 1.0, torch.float32, TEMPLATE)
        if found is None or (rows := _over_the_scores(middle.kernel, first, second, found)) is None:
            return None
        (own,) = (store for store in rows if store.out is weights)
        if own.coords != (second.offset("a"),) or second.k not in own.axes:
            return None
        if found.dtype is torch.float16 is not weights.dtype and not _is_softmax(own.body):
            return None  # they might not fit
        total = Dot((second.k,), own.body, found.v, found.dtype, False)
        is_inside = self._feeds_only(weights) and second.call.reads.count(weights) == 1
        stores = [store for store in rows if store is not own or not is_inside]
        stores += stores_of(second, scaled(second, total), with_epilogue=True)
        if not {store.out for store in stores}.isdisjoint(_loaded(stores)):
            return None
        origins = dict.fromkeys(o for k in sorted(members) for o in self._plan.steps[k].origins)
        kernel = Kernel(second.rows, (second.k,), tuple(stores), template=found.template)
        return members, Launch((kernel,), tuple(origins))

    def _feeds_only(self, value: Value) -> bool:
        return len(self._readers[value]) == 1 and value not in self._plan.interface.returned

    def _can_wait(self, members: list[int]) -> bool:
        """Whether all can run where the last does: nothing between needs them or changes memory."""
        if max(members) - min(members) > FARTHEST:
            return False
        written = {value for k in members for value in self._plan.steps[k].writes}
        between = (
            self._plan.steps[k] for k in range(min(members), max(members)) if k not in members
        )
        return not any(
            step.overwrites or (isinstance(step, Call) and step.ordered) or written & {*step.reads}
            for step in between
        )

    def _factor(self, region: Region, name: str, members: list[int]) -> Expr:
        """A mere copy joins the `members`, and the product reads its source."""
        value = region.window(name).value
        step = self._plan.steps[position := self._writers.get(value, region.position)]
        if isinstance(step, Launch) and is_pointwise(step) and self._feeds_only(value):
            prologue = as_prologue(position, step, region, name)
            if (
                prologue
                and (prologue.is_copy if region.on_cpu else _widened(prologue.element))
                and self._can_wait([*members, position])
            ):
                members.append(position)
                return prologue.element
        return region.element(name)

    def _with_epilogue(self, region: Region, members: list[int]) -> Region:
        value = region.window("out").value
        for position in self._readers[value][:1]:
            step, epilogue = self._plan.steps[position], None
            if isinstance(step, Launch) and is_pointwise(step):
                epilogue = as_epilogue(position, step, region)
            if self._suits(epilogue, members):
                members.append(position)
                return replace(region, epilogue=epilogue, is_needed=not self._feeds_only(value))
        return region

    def _suits(self, epilogue: Epilogue | None, members: list[int]) -> bool:
        if epilogue is None or epilogue.is_strided:
            return False
        earlier = {value for k in members for value in self._plan.steps[k].writes}
        is_apart = len(earlier.intersection(epilogue.launch.reads)) == 1
        return is_apart and self._can_wait([*members, epilogue.position])


def _on_the_units(
    gpu: Gpu, first: Region, second: Region, factors: tuple[Expr, Expr, Expr]
) -> _Factors | None:
    """A GPU's matrix units take 16-bit floats, which torch's math path has widened and scaled.

    They round the weights too, so the result must be no wider.
    """
    q, k, v = map(_widened, factors)
    if q is None or k is None or v is None or v[1] != 1:
        return None
    dtype, (*batch, m, d), n = q[0].value.dtype, second.rows, second.k
    if any(x.dtype is not dtype for x in (k[0].value, v[0].value, *second.results)):
        return None
    if not has_attention(gpu, dtype, first.k.extent, d.extent):
        return None
    count = sizes.product(axis.extent for axis in batch)
    width = sizes.maximum(first.k.extent, d.extent)
    tile = attention_tile(gpu, dtype, (count, m.extent, n.extent, width))
    programs = sizes.hint(count * sizes.ceildiv(m.extent, tile.m))
    if 2 * programs < gpu.cores and sizes.hint(n.extent) > LONGEST_IDLE:
        return None
    return _Factors(q[0], k[0], v[0], q[1] * k[1], dtype, tile)


def _widened(element: Expr) -> tuple[Load, float] | None:
    """The 16-bit load and the constant that `element` is the product of."""
    factor = 1.0
    if isinstance(element, Apply) and element.op.name == "mul":
        element, by = element.args
        if not isinstance(by, Const):
            return None
        factor = by.number
    if isinstance(element, Load) and not element.operands and element.value.dtype in HALVES:
        return element, factor
    return None


def _is_softmax(weight: Expr) -> bool:
    """Whether it is 0, or else an exponential over the sum of all."""
    if isinstance(weight, Apply) and weight.op.name == "where":
        return all(map(_is_softmax, weight.args[1:]))
    totals = (x for x in walk([weight]) if isinstance(x, Reduce) and x.monoid is SUM)
    powers = (x for x in totals if isinstance(x.arg, Apply) and x.arg.op.name == "exp")
    is_zero = weight is ex.const(0, weight.type)
    return is_zero or any(weight in (x.arg / x, x.arg * (1 / x)) for x in powers)


def _loaded(stores: list[Store]) -> set[Value]:
    return {load.value for load in Kernel((), (), tuple(stores)).loads}


def _runs_along_rows(kernel: Kernel) -> bool:
    is_plain = all(s.mask is None and s.over is None and not s.scatters for s in kernel.stores)
    is_special = kernel.split or kernel.template or kernel.crossing or kernel.scans
    return len(kernel.folded) == 1 and is_plain and not is_special


def _are_thin(first: Region, second: Region) -> bool:
    """Otherwise the operands are larger than the scores, and a product does better alone."""
    extents = [axis.extent for axis in first.rows]
    if extents != [axis.extent for axis in (*second.rows[:-1], second.k)]:
        return False
    widths = (first.k.extent, second.rows[-1].extent)
    is_long = sizes.bounds(second.k.extent)[1] >= FEWEST_KEYS
    return is_long and all(sizes.hint(width) <= WIDEST_HEAD for width in widths)


def _over_the_scores(
    kernel: Kernel, first: Region, second: Region, factors: _Factors
) -> list[Store] | None:
    """The stores of `kernel` over the axes of `second`, with the first product for its load."""
    scores, n = first.window("out"), second.k
    loads = [node for node in kernel.loads if node.value is scores.value]
    points = sizes.product(axis.extent for axis in kernel.axes)
    if len(loads) != 1 or loads[0].mask is not None or points != sizes.product(scores.shape):
        return None
    renamed: dict[Leaf, Size] = {first.rows[-1]: n, first.k: Axis(n.number + 1, first.k.extent)}
    mapping = sizes.solved(
        kernel.axes, loads[0].coords[0], sizes.substitute(first.offset("out"), renamed)
    )
    if mapping is None or mapping[kernel.folded[0]] != n:
        return None
    if any(n in axes_of(mapping[axis]) for axis in kernel.rows):
        return None
    total = Dot((first.k,), factors.q, factors.k, factors.dtype, False)
    if not first.on_cpu:
        total = Scores(total.over, *total.factors, total.dtype, first.rows[-2:])
    product = Rewriter(renamed)(scaled(first, total * factors.scale))

    def visit(node: Expr) -> Expr:
        is_score = isinstance(node, Load) and node.value is scores.value
        return ex.rounded(product, scores.value.dtype) if is_score else node

    rewrite, outer = Rewriter(mapping, visit), second.rows[:-1]
    if any(not {*kernel.rows} <= {*store.axes} for store in kernel.stores):
        return None
    return [
        replace(store.rewritten(rewrite), axes=(*outer, n) if kernel.is_wide(store) else outer)
        for store in kernel.stores
    ]
