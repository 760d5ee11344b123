"""A convolution as an implicit GEMM: a row for each pixel of the result, a term for each weight."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from braze import sizes
from braze.ir import expr as ex
from braze.ir.expr import Expr
from braze.ir.graph import Window
from braze.ir.kernel import Roles
from braze.ir.product import offset_in
from braze.ir.types import HALVES, I32
from braze.lower.builder import Builder, Formula, View
from braze.lower.calls import new_call, new_window
from braze.lower.layouts import dense_order
from braze.lower.patches import CHANNELS_LAST, VECTOR, Pair, pixel_rows
from braze.lower.products import biased, new_product, plain, whole
from braze.sizes import Axis, Size
from braze.targets.protocol import Traits

aten = torch.ops.aten


def convolve(
    b: Builder, x: Window, weight: Window, bias: Window | None, geometry: Sequence[Any], out: Window
) -> None:
    """Fills `out`, which is channels last. What the target cannot gather is left to the library.

    If `out` is int32, the operands are bytes that need no padding, and there is no bias.
    """
    call = new_call(b.origin, aten.convolution.default, (x, weight, bias, *geometry), {}, [out])
    stride, padding, dilation, transposed, _, groups = geometry
    order = dense_order(weight.shape[1:], weight.strides[1:])
    steps_plainly = all(isinstance(n, int) and n > 0 for n in (*stride, *dilation))
    is_plain = steps_plainly and all(isinstance(n, int) and n >= 0 for n in padding)
    is_whole = groups == 1 and not transposed and (bias is None or bias.shape == weight.shape[:1])
    are_bytes = (x.value.dtype, out.value.dtype) == (torch.uint8, torch.int32)
    suits = are_bytes or _suits(b.traits, x, weight, padding)
    if order is None or not (is_plain and is_whole and suits):
        b.steps.append(call)
        return

    # Terms come in the order in which the weights lie, so that those need no copy.
    (batch, filters, *area), group = out.shape, VECTOR if b.traits.needs_aligned_rows else 1
    pixels, terms = batch * sizes.product(area), sizes.product(weight.shape[1:])
    m, n, k = Axis(0, pixels), Axis(1, filters), Axis(2, sizes.ceildiv(terms, group) * group)
    image, *pixel = sizes.unflatten(m, (batch, *area))
    tap = dict(zip(order, sizes.unflatten(k, [weight.shape[1 + d] for d in order]), strict=True))
    row, column = (
        _Side(pixel[d] * stride[d] - padding[d], dilation[d], tap.get(own, 0), taps, extent)
        for d, own, taps, extent in zip((0, -1), (1, 2), weight.shape[2:], x.shape[2:], strict=True)
    )
    # Triton sees that a test of a quotient is the same for a whole run of channels.
    exists = ex.within(sizes.floordiv(k, x.shape[1]), row.taps * column.taps)
    exists = ex.TRUE if k.extent == terms else exists
    inside = exists & _inside(row, column) if any(padding) else exists

    patches = Window(x.value, (pixels, k.extent), (k.extent, 1), x.offset)
    weights = Window(weight.value, (k.extent, filters), (1, weight.strides[0]), weight.offset)
    result = Window(out.value, (pixels, filters), (filters, 1))
    at = x.offset + sizes.dot((image, tap.get(0, 0), row.position, column.position), x.strides)
    factors = (
        _or_zero(x, sizes.recombine(at) if b.traits.computes_operands else at, inside),
        _or_zero(weight, offset_in(weights, (k, n)), exists),
    )
    bare = whole if are_bytes else plain
    formula = (
        biased(result, bias, patches, weights, 1, 1) if bias else bare(result, patches, weights)
    )
    assert formula is not None
    product = new_product(call, formula, Roles((), m, n, k), factors, result, x.shape)
    b.steps.append(replace(product, has_library=not are_bytes))


def correlate(
    b: Builder, x: Window, grad: Window, taps: Sequence[Size], stride: Pair, dilation: Pair
) -> Formula:
    """The gradient of the weights: a row for each weight of a filter, and a term for each pixel.

    `x` needs no padding, and `grad` is channels last.
    """
    (batch, filters, *area), upstream = grad.shape, pixel_rows(grad)
    patch = (*taps, x.shape[1])
    m, n, k = Axis(0, sizes.product(patch)), Axis(1, filters), Axis(2, upstream.shape[0])
    (*tap, channel), (image, *pixel) = sizes.unflatten(m, patch), sizes.unflatten(k, (batch, *area))
    row, column = (pixel[d] * stride[d] + tap[d] * dilation[d] for d in (0, -1))
    at = x.offset + sizes.dot((image, channel, row, column), x.strides)
    patches = Window(x.value, (m.extent, k.extent), (1, m.extent), x.offset)
    out = new_window(b, b.value((m.extent, filters), x.value.dtype))
    call = new_call(b.origin, aten.mm.out, (patches, upstream), {}, [], given=out)
    formula = plain(out, patches, upstream)
    assert formula is not None
    factors = ex.load(x.value, (at,)), ex.load(grad.value, (offset_in(upstream, (k, n)),))
    product = new_product(call, formula, Roles((), m, n, k), factors, out, x.shape)
    b.steps.append(replace(product, has_library=False))
    return lambda i: View.of(out.value).at((sizes.flatten((*i[2:], i[1]), patch), i[0]))


def _or_zero(x: Window, offset: Size, mask: Expr) -> Expr:
    return ex.where(mask, ex.load(x.value, (offset,), mask), 0)


class _Side(NamedTuple):
    """A patch's `taps` along the height or the width of an image, `gap` apart from `first` on."""

    first: Size
    gap: int
    tap: Size
    taps: Size
    extent: Size

    @property
    def position(self) -> Size:
        return self.first + self.tap * self.gap

    def before(self, position: Size) -> Size:
        """How many taps lie before `position`."""
        distance = sizes.maximum(position - self.first, 0)
        return sizes.minimum(sizes.ceildiv(distance, self.gap), self.taps)


def _inside(row: _Side, column: _Side) -> Expr:
    """Each pixel has a bit for each row and column of its patch that is in the image.

    A step then takes one test for each pixel. Four comparisons would hold up the matrix units.
    """

    def bit(number: Size) -> Expr:
        return ex.apply("shl", ex.const(1, I32), ex.index(number, I32) & (I32.bits - 1))

    def present(side: _Side, lowest: Size) -> Expr:
        return bit(lowest + side.before(side.extent)) - bit(lowest + side.before(0))

    absent = ~(present(column, 0) | present(row, column.taps))
    return ex.apply("eq", absent & (bit(column.tap) | bit(column.taps + row.tap)), 0)


def _suits(traits: Traits, x: Window, weight: Window, padding: Sequence[int]) -> bool:
    """Padding is a mask. For aligned rows, channels lie last, in whole vectors or in one half."""
    if any(padding) and not traits.computes_operands:
        return False
    if not traits.needs_aligned_rows:
        return x.value.dtype in (torch.float32, *HALVES)
    channels, *taps = weight.shape[1:]
    if not (isinstance(channels, int) and all(isinstance(n, int) for n in taps)):
        return False
    run = VECTOR // 2 if channels == VECTOR // 2 else VECTOR
    is_even = all(sizes.known_factor(n) % run == 0 for n in (channels, x.offset, weight.offset))
    is_last = all(w.strides == sizes.dense_strides(w.shape, CHANNELS_LAST) for w in (x, weight))
    return x.value.dtype in HALVES and is_even and is_last and sizes.hint(sum(taps)) < I32.bits
