"""Convolution in inference: channels last, as a product, a kernel or a library call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from braze import sizes
from braze.ir import expr as ex
from braze.ir.expr import Expr, Load
from braze.ir.graph import Window, coordinates
from braze.lower.builder import Builder, Coords, Result, Rules, Unsupported, View, lazy
from braze.lower.calls import add_call, new_window
from braze.lower.pointwise import multiply_add
from braze.sizes import Size

aten = torch.ops.aten
RULES = Rules()

CHANNELS_LAST = (0, 2, 3, 1)
MOST_TAPS = 49  # of a depthwise convolution, which is unrolled

Pair = Sequence[Size]
"""For the height and the width, or one for both."""


@RULES.lowers(aten.convolution.default)
def convolution(b: Builder, x: View, weight: View, bias: View | None, *geometry: Any) -> Result:
    """The bias is left to the kernel that reads the result."""
    stride, padding, dilation, transposed, _, groups = geometry
    # A saved tensor keeps its traced strides, so training would pay for copies both ways.
    if x.ndim != 4 or transposed or not b.inference or x.dtype is torch.float64:
        raise Unsupported("it runs in its traced layout")
    taps = sizes.product(weight.shape[2:])
    is_depthwise = groups == x.shape[1] == weight.shape[0] != 1 and x.dtype.is_floating_point
    if is_depthwise and not b.on_gpu and isinstance(taps, int) and taps <= MOST_TAPS:
        y = _depthwise(b, x, weight, stride, padding, dilation)
    else:
        y = View.of(_mixing(b, x, weight, geometry).value)
    return y if bias is None else lambda i: y.at(i) + bias.at(i[1:2])


def _mixing(b: Builder, x: View, weight: View, geometry: Sequence[Any]) -> Window:
    stride, padding, *rest, groups = geometry
    result = new_window(b, b.value(b.like.shape, b.like.dtype), CHANNELS_LAST)
    is_product = groups == 1 and _is_as_precise_as_a_product(b, x.dtype)
    if is_product and weight.shape[2:] == (1, 1) and all(n == 0 for n in padding):
        _multiply(b, x, weight, stride, result)
        return result
    if is_product and not b.on_gpu and x.dtype is torch.float32:
        # A CPU's template reads both where they are, but knows nothing of padding.
        operands = _channels_last(b, _padded(x, padding)), _packed(b, weight)
        geometry = (stride, [0] * len(padding), *rest, groups)
    else:
        operands = _channels_last(b, x), _channels_last(b, weight)
    add_call(b, aten.convolution.default, (*operands, None, *geometry), {}, [result])
    return result


def _is_as_precise_as_a_product(b: Builder, dtype: torch.dtype) -> bool:
    """torch has one setting for the precision of float32 convolutions, and another for products."""
    if dtype is not torch.float32:
        return dtype.is_floating_point
    library: Any = torch.backends.mkldnn
    return not b.on_gpu and library.matmul.fp32_precision == library.conv.fp32_precision


def _channels_last(b: Builder, x: View) -> Window:
    return b.strided(x, sizes.dense_strides(x.shape, CHANNELS_LAST))


def _packed(b: Builder, weight: View) -> Window:
    """Contiguous or channels last, whichever is likely to need no copy."""
    element, channel = weight.element, coordinates(weight.shape)[1]
    is_flat = isinstance(element, Load) and len(element.coords) == 1
    if is_flat and isinstance(channel, sizes.Axis):
        assert isinstance(element, Load)
        if sizes.stride_along(element.coords[0], channel) == 1:
            return _channels_last(b, weight)
    return b.strided(weight, sizes.dense_strides(weight.shape))


def _padded(x: View, padding: Pair) -> View:
    if all(n == 0 for n in padding):
        return x
    batch, channels, height, width = x.shape

    def element(i: Coords) -> Expr:
        row, column = i[2] - padding[0], i[3] - padding[-1]
        inside = ex.within(row, height) & ex.within(column, width)
        return ex.where(inside, x.at((*i[:2], row, column), inside), 0)

    shape = (batch, channels, height + 2 * padding[0], width + 2 * padding[-1])
    return replace(lazy(shape, element), dtype=x.dtype)


def _depthwise(
    b: Builder, x: View, weight: View, stride: Pair, padding: Pair, dilation: Pair
) -> View:
    """Each channel is a lane, so the weights too are turned to have their channels last."""
    source = _stored(b, _padded(x, padding), CHANNELS_LAST)
    filters = _stored(b, weight, (1, 2, 3, 0))
    height, width = map(sizes.hint, weight.shape[2:])

    def total(i: Coords) -> Expr:
        sums = []
        for down in range(height):
            row, partial = i[2] * stride[0] + down * dilation[0], None
            for across in range(width):
                pixel = source.at((*i[:2], row, i[3] * stride[-1] + across * dilation[-1]))
                factor = filters.at((i[1], 0, down, across))
                partial = (
                    pixel * factor if partial is None else multiply_add(pixel, factor, partial)
                )
            assert partial is not None
            sums.append(partial)
        return sum(sums[1:], sums[0])

    return b.compute(b.like.shape, total, b.like.dtype)


def _stored(b: Builder, x: View, order: Sequence[int]) -> View:
    """A copy that is not inlined, since each element has many readers."""
    copy = b.compute(x.shape, x.at, x.dtype)
    b.strided(copy, sizes.dense_strides(x.shape, order))
    return copy


def _multiply(b: Builder, x: View, weight: View, stride: Pair, result: Window) -> None:
    """A 1 x 1 kernel multiplies a row for each pixel, and so can take in what follows it."""
    batch, _, height, width = b.like.shape
    picked = lazy(
        (batch, x.shape[1], height, width),
        lambda i: x.at((i[0], i[1], i[2] * stride[0], i[3] * stride[-1])),
    )
    pixels, filters = (_channels_last(b, view) for view in (replace(picked, dtype=x.dtype), weight))
    columns = _rows(filters)
    columns = replace(columns, shape=columns.shape[::-1], strides=columns.strides[::-1])
    add_call(b, aten.mm.out, (_rows(pixels), columns), {}, [], given=_rows(result))


def _rows(x: Window) -> Window:
    """A channels-last tensor as a matrix with a column for each channel."""
    batch, channels, height, width = x.shape
    return replace(x, shape=(batch * height * width, channels), strides=(channels, 1))
