"""A convolution as a product: a row for each pixel of the result, and a term for each weight."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch

from braze import sizes
from braze.hardware import Cpu, Targets
from braze.ir import expr as ex
from braze.ir.expr import Expr
from braze.ir.graph import Call, Window
from braze.ir.types import HALVES, I32
from braze.lower.layouts import dense_order
from braze.lower.patches import CHANNELS_LAST, VECTOR
from braze.sizes import Axis, Size

aten = torch.ops.aten


class Patches(NamedTuple):
    """`windows` are both operands and the result as matrices, though A lies at `offset`."""

    windows: Mapping[str, Window]
    axes: tuple[Axis, Axis, Axis]  # M, N and K
    offset: Size
    masks: Mapping[str, Expr]  # by operand; elsewhere it is zero
    images: Window


def as_product(call: Call, targets: Targets) -> Patches | None:
    """Terms come in the order in which the weights lie, so that those need no copy.

    On a GPU, padding is a mask, and so is the rest of the last vector of terms.
    """
    if call.native is None or call.native.op is not aten.convolution.default:
        return None
    x, weight, bias, stride, padding, dilation, transposed, _, groups = call.native.arguments
    (out,) = call.results
    if not (isinstance(x, Window) and isinstance(weight, Window) and isinstance(out, Window)):
        return None
    assert isinstance(stride, list | tuple) and isinstance(dilation, list | tuple)
    assert isinstance(padding, list | tuple)
    is_alike = len({value.dtype for value in call.reads}) == 1
    if len(x.shape) != 4 or not is_alike or transposed or groups != 1:
        return None
    order = dense_order(weight.shape[1:], weight.strides[1:])
    steps_plainly = all(isinstance(n, int) and n > 0 for n in (*stride, *dilation))
    is_plain = steps_plainly and all(isinstance(n, int) and n >= 0 for n in padding)
    is_rows = out.strides == sizes.dense_strides(out.shape, CHANNELS_LAST)
    if order is None or not (is_plain and is_rows) or 0 in (*x.shape, *weight.shape, *out.shape):
        return None
    on_cpu = isinstance(targets(x.value.device), Cpu)
    is_float = x.value.dtype in (torch.float32, *HALVES)
    if not (is_float and not any(padding) if on_cpu else _suits(x, weight)):
        return None
    if isinstance(bias, Window) and not (on_cpu and bias.shape == weight.shape[:1]):
        return None

    (batch, filters, *area), group = out.shape, 1 if on_cpu else VECTOR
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
    masks = {"a": exists & _inside(row, column) if any(padding) else exists, "b": exists}
    windows = {
        "a": Window(x.value, (pixels, k.extent), (k.extent, 1), x.offset),
        "b": Window(weight.value, (k.extent, filters), (1, weight.strides[0]), weight.offset),
        "out": Window(out.value, (pixels, filters), (filters, 1)),
    }
    if isinstance(bias, Window):
        windows["bias"], masks["bias"] = bias, ex.TRUE
    offset = x.offset + sizes.dot((image, tap.get(0, 0), row.position, column.position), x.strides)
    return Patches(windows, (m, n, k), offset if on_cpu else sizes.recombine(offset), masks, x)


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


def _suits(x: Window, weight: Window) -> bool:
    """A GPU needs both with their channels last, in runs of whole vectors or of one half."""
    channels, *taps = weight.shape[1:]
    if not (isinstance(channels, int) and all(isinstance(n, int) for n in taps)):
        return False
    run = VECTOR // 2 if channels == VECTOR // 2 else VECTOR
    is_even = all(sizes.known_factor(n) % run == 0 for n in (channels, x.offset, weight.offset))
    is_last = all(w.strides == sizes.dense_strides(w.shape, CHANNELS_LAST) for w in (x, weight))
    return x.value.dtype in HALVES and is_even and is_last and sizes.hint(sum(taps)) < I32.bits
