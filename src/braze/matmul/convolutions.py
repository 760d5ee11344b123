"""A convolution as a product: a row for each pixel of the result, and a term for each weight."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch

from braze import sizes
from braze.ir.graph import Call, Window
from braze.lower.convolution import CHANNELS_LAST
from braze.lower.layouts import dense_order
from braze.sizes import Axis, Size

aten = torch.ops.aten


class Patches(NamedTuple):
    """`windows` are both operands and the result as matrices. A has no strides, only `offset`."""

    windows: Mapping[str, Window]
    axes: tuple[Axis, Axis, Axis]  # M, N and K
    offset: Size


def as_product(call: Call) -> Patches | None:
    """Terms come in the order in which the weights lie, so that those need no copy."""
    if call.native is None or call.native.op is not aten.convolution.default:
        return None
    x, weight, bias, stride, padding, dilation, transposed, _, groups = call.native.arguments
    (out,) = call.results
    if not (isinstance(x, Window) and isinstance(weight, Window) and isinstance(out, Window)):
        return None
    assert isinstance(stride, list | tuple) and isinstance(dilation, list | tuple)
    assert isinstance(padding, list | tuple)
    is_float32 = x.value.dtype is weight.value.dtype is torch.float32
    if len(x.shape) != 4 or not is_float32 or bias is not None or transposed or groups != 1:
        return None
    order = dense_order(weight.shape[1:], weight.strides[1:])
    steps_plainly = all(isinstance(n, int) and n > 0 for n in (*stride, *dilation))
    is_plain = steps_plainly and all(n == 0 for n in padding)
    is_rows = out.strides == sizes.dense_strides(out.shape, CHANNELS_LAST)
    if order is None or not (is_plain and is_rows) or 0 in (*x.shape, *out.shape):
        return None

    batch, filters, height, width = out.shape
    pixels, terms = batch * height * width, sizes.product(weight.shape[1:])
    m, n, k = Axis(0, pixels), Axis(1, filters), Axis(2, terms)
    image, row, column = sizes.unflatten(m, (batch, height, width))
    tap = dict(zip(order, sizes.unflatten(k, [weight.shape[1 + d] for d in order]), strict=True))
    row = row * stride[0] + tap.get(1, 0) * dilation[0]
    column = column * stride[-1] + tap.get(2, 0) * dilation[-1]
    windows = {
        "a": Window(x.value, (pixels, terms), (0, 0), x.offset),
        "b": Window(weight.value, (terms, filters), (1, weight.strides[0]), weight.offset),
        "out": Window(out.value, (pixels, filters), (filters, 1)),
    }
    offset = x.offset + sizes.dot((image, tap.get(0, 0), row, column), x.strides)
    return Patches(windows, (m, n, k), offset)
