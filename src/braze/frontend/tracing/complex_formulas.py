"""Complex ops in terms of real and imaginary parts, with eager's infinities and NaNs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from braze.frontend.nodes import overloads

aten = torch.ops.aten


class Pair(NamedTuple):
    real: Tensor
    imag: Tensor


def _mul(z: Pair, w: Pair) -> Pair:
    return Pair(z.real * w.real - z.imag * w.imag, z.real * w.imag + z.imag * w.real)


def _add(z: Pair, w: Pair, alpha: Pair) -> Pair:
    """Eager multiplies even by 1, which turns the part beside an infinite one into NaN."""
    scaled = _mul(alpha, w)
    return Pair(z.real + scaled.real, z.imag + scaled.imag)


def _neg(z: Pair) -> Pair:
    return Pair(-z.real, -z.imag)


def _div(z: Pair, w: Pair) -> Pair:
    """Smith's method, which divides by the larger part of `w` so that no square overflows."""
    is_wide, is_zero = w.real.abs() >= w.imag.abs(), (w.real == 0) & (w.imag == 0)
    large, small = torch.where(is_wide, w.real, w.imag), torch.where(is_wide, w.imag, w.real)
    ratio = small / large
    scale = (large + small * ratio).reciprocal()
    real = torch.where(is_wide, z.real + z.imag * ratio, z.real * ratio + z.imag) * scale
    imag = torch.where(is_wide, z.imag - z.real * ratio, z.imag * ratio - z.real) * scale
    return Pair(
        *(torch.where(is_zero, x * math.inf, y) for x, y in zip(z, (real, imag), strict=True))
    )


def _exp(z: Pair) -> Pair:
    """The length may overflow where a part does not, so its root is applied twice."""
    is_large = z.real > math.log(torch.finfo(z.real.dtype).max) - 1
    first = torch.where(is_large, z.real * 0.5, z.real).exp()
    second = torch.where(is_large, first, torch.ones_like(first))
    real, imag = (turn * first * second for turn in (z.imag.cos(), z.imag.sin()))
    is_decided = z.real.isinf() & (z.imag * 0).isnan()  # by the length, with no angle
    imag = torch.where(is_decided & ~is_large, first, imag)
    return Pair(torch.where(is_decided, first, real), torch.where(z.imag == 0, z.imag, imag))


def _abs(z: Pair) -> Tensor:
    return torch.hypot(*z)


def _sign(z: Pair) -> Pair:
    length = _abs(z)
    return Pair(*(torch.where(length == 0, length, x / length) for x in z))


def _conjugate(z: Pair) -> Pair:
    return Pair(z.real, -z.imag)


# Each takes all of its op's arguments by position, with tensors and numbers as pairs.
ARITHMETIC: Mapping[Any, Callable[..., Pair | Tensor]] = {
    **dict.fromkeys((aten.add.Tensor, aten.add.Scalar), _add),
    **dict.fromkeys((aten.sub.Tensor, aten.sub.Scalar), lambda z, w, a: _add(z, w, _neg(a))),
    **dict.fromkeys((aten.mul.Tensor, aten.mul.Scalar), _mul),
    **dict.fromkeys((aten.div.Tensor, aten.div.Scalar), _div),
    **dict.fromkeys((aten._conj.default, aten._conj_physical.default), _conjugate),
    aten.neg.default: _neg,
    aten.exp.default: _exp,
    aten.abs.default: _abs,
    aten.sgn.default: _sign,
    aten.angle.default: lambda z: torch.atan2(z.imag, z.real),
    aten.complex.default: lambda x, y: Pair(*map(torch.clone, _broadcast(x.real, y.real))),
    aten.polar.default: lambda r, t: Pair(r.real * t.real.cos(), r.real * t.real.sin()),
}


def _broadcast(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """With no size among the arguments."""
    always = torch.ones_like(x, dtype=torch.bool)
    return torch.where(always, x, y), torch.where(always, y, x)


# Ops that only move or add elements, and so treat each part as they would a real tensor.
RESHAPES = overloads("view _unsafe_view")
LINEAR = RESHAPES | overloads(
    "alias detach expand permute select.int slice.Tensor squeeze squeeze.dim squeeze.dims t "
    "transpose.int unsqueeze cat clone flip gather index.Tensor index_select repeat roll stack "
    "select_backward select_scatter slice_backward slice_scatter where.self "
    "sum sum.dim_IntList mean mean.dim"
)
