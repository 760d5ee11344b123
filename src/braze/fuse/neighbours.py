"""The rules that lay a kernel over a product's axes, as its prologue or its epilogue."""

from __future__ import annotations

import functools
from dataclasses import replace

from braze import sizes
from braze.fuse.epilogue_totals import is_divisible
from braze.fuse.partners import in_pairs
from braze.ir import expr as ex
from braze.ir.expr import Check, Expr, Load, axes_of
from braze.ir.kernel import Kernel, Launch, step_along, step_within, volume
from braze.ir.product import HEAD_RUN, Epilogue, Product, Prologue
from braze.ir.types import FORMATS
from braze.ir.walk import Rewriter
from braze.targets.protocol import Traits

MOST_STREAMS = 4  # of a prologue, each waiting in shared memory; a stencil has more
MOST_PACKED = 8  # elements of a factor that come from one of a stream, as 4-bit weights do

_OTHER_COORDINATES = "the kernel does not visit each element of the matrix once"
_WHOLE_REDUCTION = "a product's tile does not hold the whole of a reduction"


def as_epilogue(product: Product, launch: Launch, *, is_large: bool = False) -> Epilogue | str:
    """If the result `is_large`, each tile may store partial results along M or N, or read its
    results in pairs."""
    kernel, rows, n = launch.kernel, product.roles.rows, product.roles.n
    if reason := _why_not_plain(kernel) if is_large else _why_not_pointwise(kernel):
        return reason
    loads, own = [x for x in kernel.loads if x.value is product.out], product.offset("out")
    points, results = (sizes.product(axis.extent for axis in x) for x in (kernel.axes, rows))
    is_single = len(loads) == 1 and loads[0].mask is None
    if points != results or not (is_single or (is_large and not kernel.folded)):
        return _OTHER_COORDINATES
    mappings = (sizes.solved(kernel.axes, load.coords[0], own) for load in loads)
    if (mapping := next((x for x in mappings if x is not None), None)) is None:
        return _OTHER_COORDINATES
    gap, known = 0, dict[Expr, Expr]()
    if not is_single:
        gap, known = in_pairs(loads, Rewriter(mapping), ex.load(product.out, (own,)), n)
        if not known:
            return _OTHER_COORDINATES
    rewrite, along = Rewriter(mapping, known=known), None
    if kernel.folded:
        along, *others = rewrite.axes(kernel.folded)
        if others or along not in rows[-2:] or along in rewrite.axes(kernel.rows):
            return "the kernel reduces along neither the rows of the result nor its columns"
        if not is_divisible(kernel):
            return _WHOLE_REDUCTION
    kept = tuple(axis for axis in rows if axis is not along)
    stores = tuple(
        replace(store.rewritten(rewrite), axes=rows if kernel.is_wide(store) else kept)
        for store in kernel.stores
    )
    swept = Kernel(rows, (), stores).accesses
    step = functools.partial(step_within, run=HEAD_RUN) if is_large else step_along
    steps = {step(at, n) for _, at in swept if along in (None, *axes_of(at))}
    return Epilogue(launch, stores, is_strided=not steps <= {0, 1}, along=along, gap=gap)


def as_prologue(launch: Launch, product: Product, name: str, traits: Traits) -> Prologue | str:
    """Of the factor `name`."""
    kernel, (store, *others) = launch.kernel, launch.stores
    if (reason := _why_not_pointwise(kernel)) is not None:
        return reason
    if others:
        return "the kernel stores more than the factor"
    if store.out.dtype not in FORMATS:
        return "an 8-bit float is converted once, and not for each tile that reads it"
    if (mapping := sizes.solved(kernel.rows, store.coords[0], product.offset(name))) is None:
        return _OTHER_COORDINATES
    element = ex.rounded(Rewriter(mapping)(store.body), store.out.dtype)
    streams = sum(volume(node.axes) * MOST_PACKED >= volume(kernel.rows) for node in kernel.loads)
    is_copy = not traits.computes_operands and _is_copy(element, product, name)
    if not (is_copy or 0 < streams <= MOST_STREAMS):
        return "the factor comes from no matrix of its size, or from too many"
    return Prologue(launch, element, is_copy)


def _why_not_pointwise(kernel: Kernel) -> str | None:
    return _WHOLE_REDUCTION if kernel.folded else _why_not_plain(kernel)


def _why_not_plain(kernel: Kernel) -> str | None:
    if any(s.mask is not None or s.over or not sizes.is_affine(s.coords[0]) for s in kernel.stores):
        return "the kernel scatters, or changes part of a tensor"
    return "the kernel may raise" if any(isinstance(n, Check) for n in kernel.nodes) else None


def _is_copy(element: Expr, product: Product, name: str) -> bool:
    """The rows of A may start anywhere, and so may the matrices of a batch."""
    dtype = product.windows[name].value.dtype
    if not isinstance(element, Load) or element.operands or element.value.dtype is not dtype:
        return False
    side = product.roles.m if name == "a" else product.roles.n
    down, across = (step_along(element.coords[0], axis) for axis in (product.roles.k, side))
    return down is not None and 1 in (down, across) and (name == "a" or across is not None)
