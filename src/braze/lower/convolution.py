"""Convolution is a library call in the layout that libraries are fastest in, or a product."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from braze import sizes
from braze.ir.graph import Window
from braze.lower.builder import Builder, Result, Rules, Unsupported, View, lazy
from braze.lower.calls import add_call, new_window
from braze.sizes import Size

aten = torch.ops.aten
RULES = Rules()

CHANNELS_LAST = (0, 2, 3, 1)


@RULES.lowers(aten.convolution.default)
def convolution(b: Builder, x: View, weight: View, bias: View | None, *geometry: Any) -> Result:
    """Channels last, with the bias left to the kernel that reads the result."""
    stride, padding, _, transposed, _, groups = geometry
    # A saved tensor keeps its traced strides, so training would pay for copies both ways.
    if x.ndim != 4 or transposed or not b.inference or x.dtype is torch.float64:
        raise Unsupported("it runs in its traced layout")
    result = new_window(b, b.value(b.like.shape, b.like.dtype), CHANNELS_LAST)
    is_pointwise = weight.shape[2:] == (1, 1) and groups == 1 and all(n == 0 for n in padding)
    if is_pointwise and _is_as_precise_as_a_product(b, x.dtype):
        _multiply(b, x, weight, stride, result)
    else:
        operands = [_channels_last(b, view) for view in (x, weight)]
        add_call(b, aten.convolution.default, (*operands, None, *geometry), {}, [result])
    y = View.of(result.value)
    return y if bias is None else lambda i: y.at(i) + bias.at(i[1:2])


def _is_as_precise_as_a_product(b: Builder, dtype: torch.dtype) -> bool:
    """torch has one setting for the precision of float32 convolutions, and another for products."""
    if dtype is not torch.float32:
        return dtype.is_floating_point
    library: Any = torch.backends.mkldnn
    return not b.on_gpu and library.matmul.fp32_precision == library.conv.fp32_precision


def _channels_last(b: Builder, x: View) -> Window:
    return b.strided(x, sizes.dense_strides(x.shape, CHANNELS_LAST))


def _multiply(b: Builder, x: View, weight: View, stride: Sequence[Size], result: Window) -> None:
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
