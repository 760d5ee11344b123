"""The rule that joins a product, a kernel along its rows, and a second product of those rows.

That is attention, whatever its scale, mask or score function. As one kernel it takes a block of
rows at a time, so the scores are never stored whole.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from braze import sizes
from braze.fuse.fuser import Place, PlanFuser
from braze.fuse.neighbours import as_epilogue, as_prologue
from braze.ir import expr as ex
from braze.ir.expr import Apply, Const, Dot, Expr, Load, Reduce, Scores, axes_of, is_op
from braze.ir.flow import origins_of
from braze.ir.kernel import Kernel, Launch
from braze.ir.ops import SUM
from braze.ir.product import Product
from braze.ir.store import Store
from braze.ir.template import Template
from braze.ir.types import HALVES
from braze.ir.walk import Rewriter, walk
from braze.options import Options
from braze.sizes import Axis, Leaf, Size
from braze.targets.protocol import FEWEST_KEYS, NO_GRANULE, WIDEST_HEAD, FlashAttention, Target

FARTHEST = 32  # steps, from the first of a chain to its last


class _Form(NamedTuple):
    """How the target multiplies."""

    products: Expr  # of the queries and the keys, over the first product's axes
    values: Expr
    dtype: torch.dtype
    template: Template
    is_fast: bool = False


def take_chain(fuser: PlanFuser, k: int, target: Target, options: Options) -> None:
    """Of which the product `k` is the second. It takes the place of its last step."""
    if not isinstance(second := fuser[k], Product) or not second.is_given:
        return
    middle = fuser.writers.get(second.windows["a"].value, k)
    if type(rows := fuser[middle]) is not Launch or not _runs_along_rows(rows.kernel):
        return
    single = (x for x in rows.reads if x in fuser.writers and len(fuser.readers[x]) == 1)
    for position in map(fuser.writers.__getitem__, single):
        if isinstance(first := fuser[position], Product) and first.is_given:
            _Chain(fuser, target, [position, middle, k]).join(first, rows.kernel, second, options)
            return


class _Chain:
    def __init__(self, fuser: PlanFuser, target: Target, members: list[int]) -> None:
        self._fuser, self._target, self._members = fuser, target, members

    def join(self, first: Product, rows: Kernel, second: Product, options: Options) -> None:
        if not _are_thin(first, second):
            return
        q, k, v = self._factor(first, "a"), self._factor(first, "b"), self._factor(second, "b")
        second = self._with_epilogue(second)

        def rule(*steps: Launch) -> Launch | str:
            flash, dtype = self._target.flash, first.dot.dtype
            form: _Form | str = "the target has no kernel for these products"
            if second.dot.dtype is dtype and (
                template := self._target.blocked_chain(dtype, options)
            ):
                form = _Form(Dot(first.dot.over, q, k, dtype, False), v, dtype, template)
            elif (
                flash
                and flash.accepts(dtype)
                and flash.accepts(second.dot.dtype)
                and options.matmul_provider is None
                and not options.batch_invariant
            ):
                form = _on_matrix_units(flash, first, second, (q, k, v))
            kernel = form if isinstance(form, str) else self._kernel(first, rows, second, form)
            return kernel if isinstance(kernel, str) else Launch((kernel,), origins_of(steps))

        self._fuser.merge(sorted(self._members), rule, Place.LAST, FARTHEST)

    def _kernel(self, first: Product, rows: Kernel, second: Product, form: _Form) -> Kernel | str:
        weights, roles = second.windows["a"].value, second.roles
        is_saved = not self._fuser.is_read_once(first.out)
        between = _over_the_scores(rows, first, second, form.products, is_saved) or []
        own = next((store for store in between if store.out is weights), None)
        if own is None or own.coords != (second.offset("a"),) or roles.k not in own.axes:
            return "the kernel between the products does not run along the rows of the scores"
        if form.dtype is torch.float16 is not weights.dtype and not _is_softmax(own.body):
            return "the weights might not fit float16"
        total = Dot((roles.k,), own.body, form.values, form.dtype, form.is_fast)
        stores = [s for s in between if s is not own or not self._fuser.is_read_once(weights)]
        stores += second.storing(second.result(total))
        kernel = Kernel(roles.rows, (roles.k,), tuple(stores), template=form.template)
        is_apart = {store.out for store in stores}.isdisjoint(x.value for x in kernel.loads)
        return kernel if is_apart else "the second product needs other results of the same kernel"

    def _factor(self, product: Product, name: str) -> Expr:
        """A mere copy joins the chain, and the product reads its source."""
        value, flash = product.windows[name].value, self._target.flash
        if self._fuser.is_read_once(value) and (
            step := self._free(k := self._fuser.writers[value])
        ):
            found = as_prologue(step, product, name, self._target.traits)
            if not isinstance(found, str) and (
                _scaled_load(flash, found.element) if flash else found.is_copy
            ):
                self._members.append(k)
                return found.element
        return product.factor(name)

    def _with_epilogue(self, product: Product) -> Product:
        earlier = {value for k in self._members for value in self._fuser[k].writes}
        for k in self._fuser.readers[product.out][:1]:
            if (step := self._free(k)) and len(earlier.intersection(step.reads)) == 1:
                epilogue = as_epilogue(product, step)
                if not isinstance(epilogue, str) and not epilogue.is_strided:
                    self._members.append(k)
                    is_needed = not self._fuser.is_read_once(product.out)
                    return replace(product, epilogue=epilogue, is_needed=is_needed)
        return product

    def _free(self, k: int) -> Launch | None:
        """The kernel at `k`, if it could join the chain."""
        step, members = self._fuser[k], sorted({*self._members, k})
        is_free = k not in self._members and type(step) is Launch and step is self._fuser.steps[k]
        may = is_free and not isinstance(self._fuser.obstacles(members, Place.LAST, FARTHEST), str)
        return step if may and isinstance(step, Launch) else None


def _on_matrix_units(
    flash: FlashAttention, first: Product, second: Product, factors: Sequence[Expr]
) -> _Form | str:
    """They take TF32 and 16-bit floats, which torch's math path has widened and scaled.

    They round the weights too, so the result must be no wider.
    """
    q, k, v = (_scaled_load(flash, x) for x in factors)
    if q is None or k is None or v is None or v[1] != 1:
        return "the factors are neither 16-bit floats nor TF32"
    dtype, (batch, m, d, n), width = q[0].value.dtype, second.roles, first.roles.k.extent
    if any(x.dtype is not dtype for x in (k[0].value, v[0].value, *second.writes)):
        return "the factors and the result differ in dtype"
    # A row of float32 counts twice, since the tiles that fit beside it are too small.
    if not flash.accepts(dtype, *(x * (dtype.itemsize // 2) for x in (width, d.extent))):
        return "the heads are too wide"
    shape = (sizes.product(axis.extent for axis in batch), m.extent, n.extent)
    tile = flash.tile(dtype, (*shape, sizes.maximum(width, d.extent)), 2, NO_GRANULE)
    if flash.starves(tile, *shape):
        return "the rows are too few to fill the device"
    is_fast, plane = dtype is torch.float32, (first.roles.m, first.roles.n)
    if is_fast and not (first.dot.is_fast and second.dot.is_fast):
        return "a product may not use TF32"
    scores = Scores(first.dot.over, q[0], k[0], dtype, is_fast, plane)
    return _Form(scores * (q[1] * k[1]), v[0], dtype, tile, is_fast)


def _scaled_load(flash: FlashAttention, element: Expr) -> tuple[Load, float] | None:
    """The load that matrix units take, and the constant, that `element` is the product of."""
    factor = 1.0
    if isinstance(element, Apply) and element.op.name == "mul":
        element, by = element.args
        if not isinstance(by, Const):
            return None
        factor = by.number
    if not isinstance(element, Load) or element.operands:
        return None
    is_taken = element.value.dtype in HALVES or flash.takes_tf32(element.value.dtype)
    return (element, factor) if is_taken else None


def _is_softmax(weight: Expr) -> bool:
    """Whether it is 0, or else an exponential over the sum of all."""
    if isinstance(weight, Apply) and weight.op.name == "where":
        return all(map(_is_softmax, weight.args[1:]))
    totals = (x for x in walk([weight]) if isinstance(x, Reduce) and x.monoid is SUM)
    powers = (x for x in totals if is_op(x.arg, "exp", "quick_exp"))
    is_zero = weight is ex.const(0, weight.type)
    return is_zero or any(weight in (x.arg / x, x.arg * (1 / x)) for x in powers)


def _runs_along_rows(kernel: Kernel) -> bool:
    is_plain = all(s.mask is None and s.over is None and not s.scatters for s in kernel.stores)
    is_special = kernel.split or kernel.template or kernel.mix_order or kernel.scans
    return len(kernel.folded) == 1 and is_plain and not is_special


def _are_thin(first: Product, second: Product) -> bool:
    """Otherwise the operands are larger than the scores, and a product does better alone."""
    batch, m, d, n = second.roles
    if [axis.extent for axis in first.roles.rows] != [axis.extent for axis in (*batch, m, n)]:
        return False
    is_long = sizes.bounds(n.extent)[1] >= FEWEST_KEYS
    return is_long and all(sizes.hint(x.extent) <= WIDEST_HEAD for x in (first.roles.k, d))


def _over_the_scores(
    kernel: Kernel, first: Product, second: Product, products: Expr, is_saved: bool
) -> list[Store] | None:
    """The stores of `kernel` over the axes of `second`, with the first product for its load.

    If that product `is_saved` for the backward pass, it is stored too.
    """
    scores, (batch, m, _, n) = first.windows["out"], second.roles
    loads = [node for node in kernel.loads if node.value is scores.value]
    points = sizes.product(axis.extent for axis in kernel.axes)
    if len(loads) != 1 or loads[0].mask is not None or points != sizes.product(scores.shape):
        return None
    _, _, keys, terms = first.roles
    renamed: dict[Leaf, Size] = {keys: n, terms: Axis(n.number + 1, terms.extent)}
    written = sizes.substitute(first.offset("out"), renamed)
    mapping = sizes.solved(kernel.axes, loads[0].coords[0], written)
    if mapping is None or mapping[kernel.folded[0]] != n:
        return None
    if any(n in axes_of(mapping[axis]) for axis in kernel.rows):
        return None
    if any(not {*kernel.rows} <= {*store.axes} for store in kernel.stores):
        return None
    score = ex.rounded(Rewriter(renamed)(first.result(products)), scores.value.dtype)
    rewrite, outer = Rewriter(mapping, known={loads[0]: score}), (*batch, m)
    stores = [
        replace(store.rewritten(rewrite), axes=(*outer, n) if kernel.is_wide(store) else outer)
        for store in kernel.stores
    ]
    return [Store(scores.value, (*outer, n), (written,), score)] * is_saved + stores
