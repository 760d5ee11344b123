"""Products and convolutions of two dequantised tensors, as exact sums of their bytes.

A is made unsigned and B signed, as the instructions want. Zero points and scales go into the
formula after the sum, which the kernel that reads the result takes in. A zero point needs the sums
of the other factor's lines. Those are launches of their own, so that no stage can fuse with one
and so cease to be an epilogue.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from braze import sizes
from braze.hardware.blas import has_byte_instructions
from braze.ir import expr as ex
from braze.ir.expr import Const, Expr, Load, Ragged, Reduce, Value
from braze.ir.graph import Window
from braze.ir.kernel import Kernel, Launch
from braze.ir.ops import MAX, SUM
from braze.ir.product import Product
from braze.ir.store import Store
from braze.ir.types import F32, F64, I32
from braze.lower import products
from braze.lower.builder import Builder, Coords, Formula, Shape, View, lazy
from braze.lower.calls import new_window
from braze.lower.codes import Coded, coded
from braze.lower.graph import Form, Lowering, is_library_call
from braze.lower.im2col import convolve
from braze.lower.layouts import dense_order
from braze.lower.patches import channels_last, new_image, padded
from braze.lower.pointwise import clamp, multiply_add
from braze.sizes import Axis, Size

aten = torch.ops.aten

MOST_TERMS = (1 << 31) // 255**2  # whose sum fits int32, whatever the zero points
WORD = 4  # channels that one lane takes at a time


class _Factor(NamedTuple):
    """Its zero point is `near + far`: a value that a code can have, and as a rule nothing."""

    codes: View
    near: View
    far: View | None
    scale: View


def matrix_product(lowering: Lowering, node: Node, *args: Any, **kwargs: Any) -> Window:
    """Any other product than one of two dequantised matrices is a plain one."""
    b, like = lowering.b, node.meta["val"]
    if is_library_call(node) and all(x == 1 for x in kwargs.values()):
        b.device = like.device
        is_alike = all(x.value.dtype is like.dtype and 0 not in x.shape for x in args)
        is_computed = not any(lowering.layouts.is_external(x.value) for x in args[-2:])
        if is_alike and is_computed and _may_sum_bytes(b, like.dtype, args[-1].shape[-2]):
            *bias, x, y = map(lowering.layouts.view, args)
            if (left := coded(b, x, [-1])) and (right := coded(b, y, [-2])):
                formula = _of_matrices(b, left, right, next(iter(bias), None))
                return lowering.layouts.stored(formula, lowering.layouts.like(like))
    return products.product(lowering, node, *args, **kwargs)


def _of_matrices(b: Builder, x: Coded, y: Coded, bias: View | None) -> Formula:
    left, right = _factor(b, x, torch.uint8), _factor(b, y, torch.int8)
    *batch, k, n = range(y.codes.ndim)
    order = (*batch, n, k) if b.is_innermost(y.codes, k) else None
    windows = (
        b.strided(left.codes, sizes.dense_strides(x.codes.shape)),
        b.strided(right.codes, sizes.dense_strides(y.codes.shape, order)),
    )
    out = new_window(b, b.value((*x.codes.shape[:-1], y.codes.shape[-1]), torch.int32))
    products.multiply_bytes(b, *windows, out)
    total = _rescaled(b, left, right, out, n)
    return lambda i: total(i) + (bias.at(i) if bias else 0.0)  # no sum of products is -0.0


def convolution(
    b: Builder, x: View, weight: View, geometry: Sequence[Any], shape: Shape
) -> View | None:
    """Without the bias. None unless both are dequantised, and a code can stand for the padding."""
    stride, padding, dilation, transposed, _, groups = geometry
    _, channels, *taps = weight.shape
    is_static = all(isinstance(n, int) for n in (channels, *taps, *stride, *padding, *dilation))
    if transposed or groups != 1 or not is_static or min(stride) < 1 or min(padding) < 0:
        return None
    room = sizes.ceildiv(channels, WORD) * WORD
    if not _may_sum_bytes(b, x.dtype, room * sizes.product(taps)):
        return None
    image, kernel = (coded(b, each, [1, 2, 3]) for each in (x, weight))
    if image is None or kernel is None or not _is_code(image.zero.element, image.codes.dtype):
        return None
    left, right = _factor(b, image, torch.uint8), _factor(b, kernel, torch.int8)
    if room != channels or any(padding):
        b.keep(image.value)  # a padded copy is no epilogue, so it must not do the quantising
    windows = (
        channels_last(b, padded(left.codes, padding, left.near.element, room)),
        channels_last(b, padded(right.codes, [0], channels=room)),
    )
    out = new_image(b, shape, torch.int32)
    convolve(b, *windows, None, (stride, [0] * len(padding), *geometry[2:]), out)
    near, far, scale = right.near, right.far, right.scale
    right = _Factor(right.codes, _by_channel(near), far and _by_channel(far), _by_channel(scale))
    return lazy(shape, _rescaled(b, left, right, out, 1))


def _by_channel(of_filters: View) -> View:
    return of_filters.reshaped((1, of_filters.shape[0], 1, 1))


def _may_sum_bytes(b: Builder, dtype: torch.dtype, terms: Size) -> bool:
    """A provider might ask for the library, which has no such product."""
    is_wanted = b.inference and not b.options.exact_rounding and b.options.matmul_provider is None
    is_able = b.traits.multiplies_bytes and has_byte_instructions(b.target.hardware.arch)
    return is_wanted and is_able and dtype is torch.float32 and sizes.proves_le(terms, MOST_TERMS)


def _is_code(zero: Expr, dtype: torch.dtype) -> bool:
    limits = torch.iinfo(dtype)
    return isinstance(zero, Const) and zero.number in range(limits.min, limits.max + 1)


def _factor(b: Builder, x: Coded, dtype: torch.dtype) -> _Factor:
    """With codes of `dtype`. An infinite scale makes terms of both signs infinite, and so a NaN."""
    limits = torch.iinfo(dtype)
    shift = limits.min - torch.iinfo(x.codes.dtype).min
    codes = View(x.codes.shape, dtype, x.codes.element + shift)
    scale = ex.cast(x.scale.element, F32)
    scales = View(x.scale.shape, torch.float32, scale)
    if not isinstance(scale, Const):
        scales = _stored(b, replace(scales, element=scale + (scale - scale)))
    if _is_code(zero := x.zero.element, x.codes.dtype):
        assert isinstance(zero, Const)
        near = View(x.zero.shape, torch.int32, ex.const(zero.number + shift, I32))
        return _Factor(codes, near, None, scales)
    zero = ex.cast(zero, F64) + shift
    nearest = ex.apply("rint", clamp(zero, ex.const(limits.min, F64), ex.const(limits.max, F64)))
    near = View(x.zero.shape, torch.int32, ex.cast(nearest, I32))
    far = View(x.zero.shape, torch.float32, ex.cast(zero - nearest, F32))
    return _Factor(codes, _stored(b, near), _stored(b, far), scales)


def _stored(b: Builder, x: View) -> View:
    """So that an epilogue does not compute it again for each row."""
    return b.once(Builder.laid_out, x, tuple(range(x.ndim)))


def _rescaled(b: Builder, x: _Factor, y: _Factor, out: Window, dim: int) -> Formula:
    """Of the product that the last step stores in `out`, whose dimension `dim` is N."""
    product = b.steps[-1]
    assert isinstance(product, Product)
    (batch, m, n, k), sums = product.roles, View.of(out.value)
    of_rows = [1 if d == dim else extent for d, extent in enumerate(out.shape)]
    of_columns = [e if d == dim or d < len(batch) else 1 for d, e in enumerate(out.shape)]
    rows = _line_sums(b, product.factor("a"), (*batch, m), k, y, of_rows)
    columns = _line_sums(b, product.factor("b"), (*batch, n), k, x, of_columns)

    def element(i: Coords) -> Expr:
        """In int32 for the near parts of the zero points, where large sums cancel exactly."""
        terms, near_x, near_y = ex.index(k.extent, I32), x.near.at(i), y.near.at(i)
        whole = sums.at(i) - near_x * columns.at(i) if columns else sums.at(i)
        row = rows.at(i) - terms * near_x if rows else ex.const(0, I32)
        total, row = ex.cast(whole - near_y * row if rows else whole, F32), ex.cast(row, F32)
        if x.far and columns:
            total = multiply_add(-x.far.at(i), ex.cast(columns.at(i) - terms * near_y, F32), total)
            row -= ex.cast(terms, F32) * x.far.at(i)
        if y.far:
            total = multiply_add(-row, y.far.at(i), total)
        return total * x.scale.at(i) * y.scale.at(i)

    return element


def _line_sums(
    b: Builder, factor: Expr, rows: Sequence[Axis], k: Axis, other: _Factor, shape: Shape
) -> View | None:
    """Of `factor` along `k`. No term is read if all zero points of the `other` prove to be 0."""
    near, far = other.near, other.far
    if near.element is ex.const(0, I32):
        return None
    assert isinstance(factor, Load)
    factor = ex.load(factor.value, _coords(b, factor.value, factor.coords[0]))
    total: Expr = Reduce(SUM, (k,), factor)
    if far is not None:

        def needed(i: Coords) -> Expr:
            is_zero = ex.apply("eq", near.at(i), 0) & ex.apply("eq", far.at(i), 0)
            return ex.where(is_zero, 0, ex.index(k.extent, I32))

        total = Ragged.sum(k, b.reduce(MAX, near.shape, range(near.ndim), needed).element, factor)
    out = new_window(b, b.value(shape, torch.int32)).value
    position = sizes.flatten(rows, [axis.extent for axis in rows])
    store = Store(out, tuple(rows), _coords(b, out, position), total)
    b.steps.append(Launch((Kernel(tuple(rows), (k,), (store,)).squeezed(),), (b.origin,)))
    return View.of(out)


def _coords(b: Builder, value: Value, offset: Size) -> Coords:
    order = dense_order(value.shape, b.strides[value])
    assert order is not None
    found = dict(zip(order, sizes.unflatten(offset, [value.shape[d] for d in order]), strict=True))
    return tuple(found.get(dim, 0) for dim in range(len(value.shape)))


FORMS: Mapping[Any, Form] = dict.fromkeys(
    (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default), matrix_product
)
