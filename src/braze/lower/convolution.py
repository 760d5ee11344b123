"""Convolution is a library call. Here it gets the layout that the libraries are fastest in."""

from __future__ import annotations

from typing import Any

import torch

from braze import sizes
from braze.lower.builder import Builder, Result, Rules, Unsupported, View
from braze.lower.calls import add_call, new_window

aten = torch.ops.aten
RULES = Rules()

CHANNELS_LAST = (0, 2, 3, 1)


@RULES.lowers(aten.convolution.default)
def convolution(b: Builder, x: View, weight: View, bias: View | None, *geometry: Any) -> Result:
    """Channels last, with the bias left to the kernel that reads the result."""
    transposed = geometry[3]
    # A saved tensor keeps its traced strides, so training would pay for copies both ways.
    if x.ndim != 4 or transposed or not b.inference or x.dtype is torch.float64:
        raise Unsupported("it runs in its traced layout")
    operands = [b.strided(v, sizes.dense_strides(v.shape, CHANNELS_LAST)) for v in (x, weight)]
    result = new_window(b, b.value(b.like.shape, b.like.dtype), CHANNELS_LAST)
    add_call(b, aten.convolution.default, (*operands, None, *geometry), {}, [result])
    y = View.of(result.value)
    return y if bias is None else lambda i: y.at(i) + bias.at(i[1:2])
