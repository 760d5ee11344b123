"""Convolution: channels last, as a product, a kernel or a library call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from braze import sizes
from braze.hardware import Cpu
from braze.hardware.blas import has_bfloat16_words, has_slow_halves
from braze.ir import expr as ex
from braze.ir.expr import Expr, Load
from braze.ir.graph import Stage, Window
from braze.ir.ops import SUM
from braze.ir.store import coordinates
from braze.ir.types import HALVES
from braze.lower import byte_products
from braze.lower.builder import (
    RECENT,
    Builder,
    Coords,
    Formula,
    Result,
    Rules,
    Shape,
    Unsupported,
    View,
    lazy,
)
from braze.lower.im2col import convolve
from braze.lower.patches import (
    CHANNELS_LAST,
    VECTOR,
    Pair,
    channels_last,
    has_ragged_channels,
    is_embedding,
    multiply_patches,
    new_image,
    padded,
)
from braze.lower.pointwise import multiply_add

aten = torch.ops.aten
RULES = Rules()

LINE_BYTES = 64
CROWDED = 256  # channels
FEWEST_CHANNELS = 4  # that a GPU's input is padded to


@RULES.lowers(aten.convolution.default)
def convolution(b: Builder, x: View, weight: View, bias: View | None, *geometry: Any) -> Result:
    if x.ndim == 3:
        return _of_sequences(b, x, weight, bias, geometry)
    return _of_images(b, x, weight, bias, geometry, b.like.shape)


def _of_sequences(
    b: Builder, x: View, weight: View, bias: View | None, geometry: Sequence[Any]
) -> Formula:
    """As images of height 1, where that makes a product. Its gradients keep the traced layout."""
    stride, padding, dilation, transposed, _, groups = geometry
    is_product = (weight.ndim, groups, transposed) == (3, 1, False) and _has_templates(b, x.dtype)
    if not (is_product and b.inference) or has_ragged_channels(b, x):
        raise Unsupported("it runs in its traced layout")
    x, weight = (each.reshaped((*each.shape[:2], 1, each.shape[2])) for each in (x, weight))
    geometry = ([1, *stride], [0, *padding], [1, *dilation], False, [0, 0], 1)
    y = _of_images(b, x, weight, bias, geometry, (*b.like.shape[:2], 1, b.like.shape[2]))
    at = y.at if isinstance(y, View) else y
    return lambda i: at((i[0], i[1], 0, i[2]))


def _of_images(
    b: Builder, x: View, weight: View, bias: View | None, geometry: Sequence[Any], shape: Shape
) -> Formula | View:
    """The bias is left to the kernel that reads the result, unless that adds a rounding."""
    stride, padding, dilation, transposed, _, groups = geometry
    require_images(x, weight, bias or weight, dilation)
    taps = zip(
        (weight.shape[3], sizes.product(weight.shape[2:])), b.traits.unrolled_taps, strict=True
    )
    unrolls = isinstance(weight.shape[3], int) and all(
        sizes.bounds(n)[1] <= most for n, most in taps
    )
    is_depthwise = groups == x.shape[1] == weight.shape[0] != 1 and x.dtype.is_floating_point
    if is_depthwise and not transposed and unrolls:
        y = _depthwise(b, x, weight, stride, padding, dilation)
    elif (of_bytes := byte_products.convolution(b, x, weight, geometry, shape)) is not None:
        return lambda i: of_bytes.at(i) + (bias.at(i[1:2]) if bias else 0.0)  # never -0.0
    elif bias is not None and x.dtype in HALVES and not b.traits.rounds_before_bias:
        return View.of(mixing(b, x, weight, b.strided(bias, (1,)), geometry, shape).value)
    else:
        y = View.of(mixing(b, x, weight, None, geometry, shape).value)
    return y if bias is None else lambda i: y.at(i) + bias.at(i[1:2])


def require_images(x: View, weight: View, other: View, dilation: Pair) -> None:
    if x.ndim != 4 or x.dtype is torch.float64:
        raise Unsupported("it runs in its traced layout")
    is_alike = x.dtype is weight.dtype is other.dtype
    if not is_alike or any(isinstance(n, int) and n < 1 for n in dilation):
        raise Unsupported("the library refuses these arguments, though tracing did not")


def mixing(
    b: Builder, x: View, weight: View, bias: Window | None, geometry: Sequence[Any], shape: Shape
) -> Window:
    stride, padding, _, transposed, _, groups = geometry
    result = new_image(b, shape, x.dtype)
    is_product = groups == 1 and not transposed and b.target.is_product_as_precise(x.dtype)
    is_pixelwise = weight.shape[2:] == (1, 1) and all(n == 0 for n in padding)
    if is_product and (is_pixelwise or is_embedding(b, x, weight, geometry)):
        multiply_patches(b, x, weight, bias, stride, result)
        return result
    if is_product and has_ragged_channels(b, x):
        x, weight = _widened(x), _widened(weight)
    if is_product and _has_templates(b, x.dtype) and not b.traits.computes_operands:
        # A CPU's template reads both where they are, but knows nothing of padding.
        operands = pixels(b, x, padding), _packed(b, weight)
        geometry = (stride, [0] * len(padding), *geometry[2:])
    else:
        operands = channels_last(b, x), channels_last(b, weight)
    convolve(b, *operands, bias, geometry, result)
    return result


def _has_templates(b: Builder, dtype: torch.dtype) -> bool:
    is_ours = dtype is torch.float32 or has_slow_halves(b.target.hardware.arch)
    is_ours = is_ours or has_words(b, dtype)
    return b.target.is_product_as_precise(dtype) and (is_ours or b.traits.computes_operands)


def has_words(b: Builder, dtype: torch.dtype) -> bool:
    """Whether an instruction takes neighbouring terms, which should then be neighbours in A."""
    chip = b.target.hardware
    return isinstance(chip, Cpu) and has_bfloat16_words(dtype, chip.features)


def _widened(x: View) -> View:
    """With zeros for channels up to a whole number of vectors, or up to half of one."""
    count, channels, *area = x.shape
    unit = FEWEST_CHANNELS if sizes.proves_le(channels, FEWEST_CHANNELS) else VECTOR

    def element(i: Coords) -> Expr:
        exists = ex.within(i[1], channels)
        return ex.where(exists, x.at(i, exists), 0)

    shape = (count, sizes.ceildiv(channels, unit) * unit, *area)
    return replace(lazy(shape, element), dtype=x.dtype)


def _packed(b: Builder, weight: View) -> Window:
    """Channels last is the faster order, but for float32 not worth a copy in every call."""
    element, channel = weight.element, coordinates(weight.shape)[1]
    offset = element.coords[-1] if isinstance(element, Load) and element.coords else 0
    is_last = isinstance(channel, sizes.Axis) and sizes.stride_along(offset, channel) == 1
    order = CHANNELS_LAST if is_last or b.options.freeze or has_words(b, weight.dtype) else None
    return b.strided(weight, sizes.dense_strides(weight.shape, order))


def pixels(b: Builder, x: View, padding: Pair) -> Window:
    """In a padded copy, a gap keeps neighbouring pixels out of each other's cache sets."""
    image = padded(x, padding)
    batch, channels, *area = image.shape
    has_gap = image is not x and sizes.known_factor(channels) % CROWDED == 0
    room = (batch, channels + LINE_BYTES // x.dtype.itemsize * has_gap, *area)
    return b.strided(image, sizes.dense_strides(room, CHANNELS_LAST))


def _depthwise(
    b: Builder, x: View, weight: View, stride: Pair, padding: Pair, dilation: Pair
) -> View:
    """Each channel is a lane, so the weights too are turned to have their channels last."""
    if b.traits.tiles_have_planes:
        source = padded(_stored(b, x), padding)
    else:
        source = b.laid_out(padded(x, padding), CHANNELS_LAST)
    filters = b.laid_out(weight, (1, 2, 3, 0))

    def row_total(i: Coords, r: Coords) -> Expr:
        row, total = i[2] * stride[0] + r[0] * dilation[0], None
        for across in range(sizes.hint(weight.shape[3])):
            pixel = source.at((*i[:2], row, i[3] * stride[-1] + across * dilation[-1]))
            factor = filters.at((i[1], 0, r[0], across))
            total = pixel * factor if total is None else multiply_add(pixel, factor, total)
        assert total is not None
        return total

    return b.fold(SUM, b.like.shape, weight.shape[2:3], row_total, unrolled=b.traits.unrolled_rows)


def _stored(b: Builder, x: View) -> View:
    """`x`, which is then not computed again for each tap."""
    if isinstance(x.element, Load):
        if x.element.value in b.strides:
            return x
        for k in range(len(b.steps))[: -RECENT - 1 : -1]:
            if isinstance(step := b.steps[k], Stage) and step.store.out is x.element.value:
                b.steps[k] = replace(step, is_kept=True)
                return x
    return b.laid_out(x, CHANNELS_LAST)
