"""A sum of the products of two broadcast tensors, which is a batch of matrix products.

State-space models are written so. No library call stands in for it, since that might use TF32.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from braze import sizes
from braze.ir import expr as ex
from braze.ir.expr import Expr, Load, is_op
from braze.ir.graph import Window
from braze.ir.kernel import volume
from braze.ir.store import coordinates, only_axes
from braze.ir.template import SMALLEST_MATRIX_TILE
from braze.ir.types import F32, HALVES
from braze.ir.walk import Rewriter
from braze.lower.builder import Builder, View
from braze.lower.products import multiply_alone
from braze.sizes import Axis, Leaf, Size

FEWEST_TERMS = 1 << 22  # with fewer, the sum is as quick as the launches that its fusion saves


def contracted(b: Builder, x: View, dims: Sequence[int]) -> View | None:
    """The sum of `x` along `dims`, which stay with size 1, if that is a product of some size."""
    if b.options.batch_invariant or (factors := _factors(b, x)) is None:
        return None
    places, (left, right) = coordinates(x.shape), factors
    k = only_axes([places[dim] for dim in dims])
    kept = [axis for axis in only_axes(places) if axis not in k]
    m, n = ([axis for axis in kept if axis not in other.axes] for other in (right, left))
    if m and n and m[-1].number > n[-1].number:  # N is to be the innermost
        left, right, m, n = right, left, n, m
    batch = [axis for axis in kept if axis not in m + n]
    is_shared = left.axes & right.axes >= {*k} and {*m}.isdisjoint(n)
    is_wide = min(map(volume, (m, n, k))) >= SMALLEST_MATRIX_TILE
    if not (is_shared and is_wide and volume([*kept, *k]) >= FEWEST_TERMS):
        return None
    is_half = x.dtype in HALVES and all(f.value.dtype is x.dtype for f in factors)
    dtype = x.dtype if is_half and b.traits.computes_operands else torch.float32
    first = _matrices(b, left, [*([axis] for axis in batch), m, k], dtype)
    second = _matrices(b, right, [*([axis] for axis in batch), k, n], dtype)
    shape = (*first.shape[:-1], second.shape[-1])
    result = dtype if dtype is b.like.dtype else torch.float32
    out = Window(b.value([sizes.product(shape)], result), shape, sizes.dense_strides(shape))
    b.strides[out.value] = (1,)
    multiply_alone(b, torch.ops.aten.bmm.out, first, second, out)
    axes = [*batch, *m, *n]
    element = ex.load(out.value, (sizes.flatten(axes, [axis.extent for axis in axes]),))
    return View(tuple(1 if dim in dims else n for dim, n in enumerate(x.shape)), result, element)


def _factors(b: Builder, x: View) -> tuple[Load, Load] | None:
    """Over the coordinates of `x`, if a stage multiplies them that nothing has since outdated."""
    load = x.element
    if not isinstance(load, Load) or load.operands or load.type is not F32:
        return None
    stage = b.stage_of(load.value)
    if stage is None or stage.rounds or not (stage.is_dense and is_op(stage.store.body, "mul")):
        return None
    left, right = (
        View(load.value.shape, x.dtype, factor).at(load.coords)
        for factor in stage.store.body.operands
    )
    if not (isinstance(left, Load) and isinstance(right, Load)) or left.axes == right.axes:
        return None
    return None if any(step.overwrites for step in b.after(load.value)) else (left, right)


def _matrices(
    b: Builder, factor: Load, groups: Sequence[Sequence[Axis]], dtype: torch.dtype
) -> Window:
    """With a dimension for each group of axes. It is copied unless one of the last two has runs."""
    shape = tuple(sizes.product(axis.extent for axis in group) for group in groups)
    places, mapping = coordinates(shape), dict[Leaf, Size]()
    for place, group in zip(places, groups, strict=True):
        parts = sizes.unflatten(place, [axis.extent for axis in group])
        mapping.update(zip(group, parts, strict=True))
    element: Expr = Rewriter(mapping)(factor)
    assert isinstance(element, Load)
    laid = b.strides.get(element.value) or sizes.dense_strides(element.value.shape)
    offset = sizes.recombine(sizes.dot(element.coords, laid))
    strides = tuple(sizes.coefficient(offset, axis) for axis in only_axes(places))
    start = offset - sizes.dot(places, strides)
    if element.value.dtype is dtype and 1 in strides[-2:] and not sizes.varies(start):
        b.strides[element.value] = laid
        return Window(element.value, shape, strides, start)
    return b.strided(b.compute(shape, lambda _: element, dtype), sizes.dense_strides(shape))
