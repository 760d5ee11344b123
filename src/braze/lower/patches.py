"""Convolutions whose patches do not overlap, as plain products with a row for each patch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from braze import sizes
from braze.ir import expr as ex
from braze.ir.expr import Expr, Operand
from braze.ir.graph import Window
from braze.ir.types import HALVES
from braze.lower.builder import Builder, Coords, Formula, View, lazy
from braze.lower.calls import new_window
from braze.lower.products import multiply
from braze.sizes import Size

aten = torch.ops.aten

CHANNELS_LAST = (0, 2, 3, 1)
VECTOR = 8  # 16-bit channels that a GPU loads at once

Pair = Sequence[Size]
"""For the height and the width, or one for both."""


def has_ragged_channels(b: Builder, x: View) -> bool:
    channels = x.shape[1]
    is_ragged = x.dtype in HALVES and isinstance(channels, int) and channels % VECTOR != 0
    return is_ragged and b.traits.needs_aligned_rows


def is_embedding(b: Builder, x: View, weight: View, geometry: Sequence[Any]) -> bool:
    """Patches that lie side by side cost no more to copy than padding their channels would."""
    stride, padding, dilation, transposed, _, groups = geometry
    return (
        weight.shape[2:] == (stride[0], stride[-1]) != (1, 1)
        and has_ragged_channels(b, x)
        and (groups, transposed, {*padding}, {*dilation}) == (1, False, {0}, {1})
    )


def multiply_patches(
    b: Builder, x: View, weight: View, bias: Window | None, stride: Pair, result: Window
) -> None:
    """Fills `result`, which is channels last. The product can take in what follows it."""
    rows = _patches(b, x, weight.shape[1:], stride, result.shape[2:])
    op, first = (aten.mm.out, ()) if bias is None else (aten.addmm.out, (bias,))
    multiply(b, op, (*first, rows, _turned(_filters(b, weight))), pixel_rows(result))


def input_gradient(b: Builder, grad: View, weight: View, stride: Pair) -> Formula:
    (batch, _, *grid), patch = grad.shape, weight.shape[1:]
    upstream, shape = pixel_rows(channels_last(b, grad)), (batch, sizes.product(patch), *grid)
    return _spread(_product(b, upstream, _filters(b, weight), shape), patch, stride)


def weight_gradient(b: Builder, grad: View, x: View, weight: View, stride: Pair) -> View:
    filters, *patch = weight.shape
    upstream = _turned(pixel_rows(channels_last(b, grad)))
    rows = _patches(b, x, patch, stride, grad.shape[2:])
    return _product(b, upstream, rows, (filters, sizes.product(patch), 1, 1)).reshaped(weight.shape)


def _product(b: Builder, left: Window, right: Window, shape: Sequence[Size]) -> View:
    result = new_image(b, shape, left.value.dtype)
    multiply(b, aten.mm.out, (left, right), pixel_rows(result))
    return View.of(result.value)


def new_image(b: Builder, shape: Sequence[Size], dtype: torch.dtype) -> Window:
    return new_window(b, b.value(shape, dtype), CHANNELS_LAST)


def channels_last(b: Builder, x: View) -> Window:
    return b.strided(x, sizes.dense_strides(x.shape, CHANNELS_LAST))


def padded(x: View, padding: Pair, fill: Operand = 0, channels: Size | None = None) -> View:
    """With `fill` around each image, and in any further `channels`."""
    batch, own, height, width = x.shape
    if all(n == 0 for n in padding) and channels in (None, own):
        return x

    def element(i: Coords) -> Expr:
        row, column = i[2] - padding[0], i[3] - padding[-1]
        inside = ex.within(row, height) & ex.within(column, width)
        inside &= ex.TRUE if channels is None else ex.within(i[1], own)
        return ex.where(inside, x.at((*i[:2], row, column), inside), fill)

    shape = (batch, channels or own, height + 2 * padding[0], width + 2 * padding[-1])
    return replace(lazy(shape, element), dtype=x.dtype)


def _patches(b: Builder, x: View, patch: Sequence[Size], stride: Pair, grid: Pair) -> Window:
    def term(i: Coords) -> Expr:
        channel, down, across = sizes.unflatten(i[1], patch)
        return x.at((i[0], channel, i[2] * stride[0] + down, i[3] * stride[-1] + across))

    shape = (x.shape[0], sizes.product(patch), *grid)
    return pixel_rows(channels_last(b, replace(lazy(shape, term), dtype=x.dtype)))


def _spread(terms: View, patch: Sequence[Size], stride: Pair) -> Formula:
    """Each term back at its pixel. Those between the patches or beyond the last get 0."""

    def pixel(i: Coords) -> Expr:
        steps = list(zip(i[2:], (stride[0], stride[-1]), strict=True))
        cell, spot = ([divide(*each) for each in steps] for divide in (sizes.floordiv, sizes.mod))
        inside = ex.within(cell[0], terms.shape[2]) & ex.within(cell[1], terms.shape[3])
        inside &= ex.within(spot[0], patch[1]) & ex.within(spot[1], patch[2])
        term = terms.at((i[0], sizes.flatten((i[1], *spot), patch), *cell), inside)
        return ex.where(inside, term, 0)

    return pixel


def _filters(b: Builder, weight: View) -> Window:
    shape = (weight.shape[0], sizes.product(weight.shape[1:]), 1, 1)
    return pixel_rows(channels_last(b, weight.reshaped(shape)))


def pixel_rows(x: Window) -> Window:
    """A channels-last tensor as a matrix with a column for each channel."""
    batch, channels, height, width = x.shape
    return replace(x, shape=(batch * height * width, channels), strides=(channels, 1))


def _turned(matrix: Window) -> Window:
    return replace(matrix, shape=matrix.shape[::-1], strides=matrix.strides[::-1])
