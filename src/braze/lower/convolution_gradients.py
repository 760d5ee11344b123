"""The gradients of a convolution: products where those are faster, and else the library's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from braze import sizes
from braze.ir.ops import SUM
from braze.lower import convolution, patches
from braze.lower.builder import Builder, Formula, Result, Rules, View, lazy
from braze.lower.calls import add_call
from braze.lower.im2col import correlate
from braze.lower.patches import CHANNELS_LAST, channels_last
from braze.sizes import Size

aten = torch.ops.aten
RULES = Rules()

FEWEST_CHANNELS = 32  # along a CPU's lanes; with 16, the library took 0.75 of the time on a Zen 5


@RULES.lowers(aten.convolution_backward.default)
def convolution_backward(
    b: Builder, grad: View, x: View, weight: View, _bias_shape: Any, *rest: Any
) -> Sequence[Result]:
    """The bias's gradient is a plain sum, which the kernel that writes `grad` can take in."""
    geometry, (*wanted, of_bias) = rest[:-1], b.likes
    convolution.require_images(x, weight, grad, geometry[2])
    found: list[Result] = [
        own(b, grad, x, weight, geometry) if like else None
        for like, own in zip(wanted, (_of_input, _of_weight), strict=True)
    ]
    if any(left := [None if own else like for own, like in zip(found, wanted, strict=True)]):
        results = [patches.new_image(b, y.shape, y.dtype) if y else None for y in (*left, None)]
        operands = (channels_last(b, each) for each in (grad, x, weight))
        args = (*operands, None, *geometry, [each is not None for each in results])
        add_call(b, aten.convolution_backward.default, args, {}, results)
        found = [View.of(y.value) if y else own for own, y in zip(found, results, strict=False)]
    if of_bias is None:
        return [*found, None]
    return [*found, b.reduce(SUM, grad.shape, (0, 2, 3), grad.at).reshaped(of_bias.shape)]


def _of_input(b: Builder, grad: View, x: View, weight: View, geometry: Sequence[Any]) -> Result:
    """With a stride of 1, it is a convolution of `grad` with the weights turned about."""
    stride, padding, dilation, *others = geometry
    if _are_apart(b, x, weight, geometry):
        return patches.input_gradient(b, grad, weight, stride)
    filters, channels, height, width = weight.shape
    if not _gathers(b, x, weight, geometry, channels) or {*stride} != {1}:
        return None
    margins = [dilation[d] * (n - 1) - padding[d] for d, n in ((0, height), (-1, width))]
    if not all(sizes.proves_le(0, n) for n in margins):
        return None
    turned = lazy(
        (channels, filters, height, width),
        lambda i: weight.at((i[1], i[0], height - 1 - i[2], width - 1 - i[3])),
    )
    turned = b.laid_out(replace(turned, dtype=weight.dtype), CHANNELS_LAST)
    geometry = (stride, margins, dilation, *others)
    return View.of(convolution.mixing(b, grad, turned, None, geometry, x.shape).value)


def _of_weight(
    b: Builder, grad: View, x: View, weight: View, geometry: Sequence[Any]
) -> Formula | View | None:
    stride, padding, dilation, *_ = geometry
    if _are_apart(b, x, weight, geometry):
        return patches.weight_gradient(b, grad, x, weight, stride)
    if not _gathers(b, x, weight, geometry, weight.shape[0]):
        return None
    operands = convolution.pixels(b, x, padding), channels_last(b, grad)
    return correlate(b, *operands, weight.shape[2:], stride, dilation)


def _is_ours(b: Builder, x: View, weight: View, geometry: Sequence[Any]) -> bool:
    stride, padding, dilation, transposed, _, groups = geometry
    is_static = all(isinstance(n, int) for n in (*stride, *padding, *dilation, *weight.shape))
    is_plain = is_static and (groups, transposed) == (1, False) and 0 not in x.shape
    return is_plain and b.target.blocked_chain(x.dtype, b.options) is not None


def _gathers(b: Builder, x: View, weight: View, geometry: Sequence[Any], columns: Size) -> bool:
    """For patches that overlap. In bfloat16, the library took 0.8 to 0.9 of the time."""
    suits = x.dtype is torch.float32 and sizes.hint(columns) >= FEWEST_CHANNELS
    return suits and _is_ours(b, x, weight, geometry)


def _are_apart(b: Builder, x: View, weight: View, geometry: Sequence[Any]) -> bool:
    """Whether the patches are rows of a plain product, since they do not overlap."""
    stride, padding, dilation, *_ = geometry
    if not _is_ours(b, x, weight, geometry):
        return patches.is_embedding(b, x, weight, geometry)
    fits = all(
        sizes.proves_le(n, stride[d]) for d, n in zip((0, -1), weight.shape[2:], strict=True)
    )
    return fits and ({*padding}, {*dilation}) == ({0}, {1})
