"""The ops that PT2E puts around a quantised tensor. They go by name, as torch loads them late."""

from __future__ import annotations

from typing import Any

import torch

from braze.ir import expr as ex
from braze.ir.expr import Const, Expr
from braze.ir.ops import Fault
from braze.ir.types import F32, F64, I32, type_of
from braze.lower.builder import (
    Builder,
    Coords,
    Formula,
    Rules,
    Scalar,
    Unsupported,
    View,
    number,
    static,
)
from braze.lower.pointwise import clamp

RULES = Rules()

CODES = (torch.uint8, torch.int8, torch.int16, torch.int32)
ZERO_SCALE = Fault(ZeroDivisionError, "float division by zero")
_REFUSED = "eager refuses these arguments, though tracing did not"


def _named(op: str, *overloads: str) -> list[str]:
    return [f"quantized_decomposed.{op}.{overload}" for overload in overloads]


@RULES.lowers(*_named("quantize_per_tensor", "default", "tensor"))
def quantize_per_tensor(
    b: Builder, x: View, scale: View | Scalar, zero: View | Scalar, *codes: Any
) -> Formula:
    """The scale is inverted in float64, as Python does."""
    _require_codes(*codes)
    divisor, shift = _item(scale), ex.cast(_item(zero), F32)
    if isinstance(divisor, Const) and divisor.number != 0:
        inverse: Expr = ex.const(1 / divisor.number, F32)
    else:
        divisor = ex.check(divisor, ex.apply("eq", divisor, 0), ZERO_SCALE)
        inverse = b.compute((), lambda _: ex.cast(1 / divisor, F32)).element
    return lambda i: _code(ex.rounded(x.at(i), x.dtype) * inverse, shift, *codes)


@RULES.lowers(*_named("quantize_per_channel", "default"))
def quantize_per_channel(
    b: Builder, x: View, scales: View, zeros: View, axis: int, *codes: Any
) -> Formula:
    _require_codes(*codes)
    _require_channels(x, axis, scales, zeros)
    dtype = torch.promote_types(torch.float32, scales.dtype)
    if not scales.dtype.is_floating_point or torch.promote_types(dtype, zeros.dtype) is not dtype:
        raise Unsupported("its scales are integers, or narrower than its zero points")

    def element(i: Coords) -> Expr:
        inverse = ex.rounded(1 / ex.rounded(scales.at((i[axis],)), scales.dtype), scales.dtype)
        scaled = ex.cast(ex.rounded(x.at(i), x.dtype), inverse.type) * inverse
        return _code(scaled, ex.cast(zeros.at((i[axis],)), inverse.type), *codes)

    return element


@RULES.lowers(*_named("dequantize_per_tensor", "default", "tensor", "tensor2"))
def dequantize_per_tensor(
    b: Builder, x: View, scale: View | Scalar, zero: View | Scalar, *codes: Any, **_: Any
) -> Formula:
    dtype = b.like.dtype
    if x.dtype is not codes[-1] or x.dtype not in CODES or not dtype.is_floating_point:
        raise Unsupported(_REFUSED)
    factor, shift = (ex.cast(_item(each), type_of(dtype)) for each in (scale, zero))
    return lambda i: ex.rounded(ex.rounded(x.at(i), dtype) - shift, dtype) * factor


@RULES.lowers(*_named("dequantize_per_channel", "default"))
def dequantize_per_channel(
    b: Builder, x: View, scales: View, zeros: View | None, axis: int, *codes: Any, **_: Any
) -> Formula:
    """The difference has the promoted dtype, so it wraps if the zero points are bytes too."""
    _require_codes(*codes)
    _require_channels(x, axis, scales, zeros or scales)
    shifted = torch.promote_types(x.dtype, (zeros or x).dtype)
    scaled = torch.promote_types(shifted, scales.dtype)
    if zeros is not None and zeros.dtype is torch.bool:
        raise Unsupported(_REFUSED)

    def element(i: Coords) -> Expr:
        code = ex.rounded(x.at(i), shifted)
        if zeros is not None:
            code = ex.rounded(code - ex.rounded(zeros.at((i[axis],)), shifted), shifted)
        found = ex.rounded(code, scaled) * ex.rounded(scales.at((i[axis],)), scaled)
        return ex.rounded(ex.rounded(found, scaled), b.like.dtype)

    return element


def _code(scaled: Expr, zero: Expr, low: int, high: int, dtype: torch.dtype) -> Expr:
    """Only a NaN is out of range, and it has the same low bits by way of int32 as of int64."""
    limits = (ex.const(limit, scaled.type) for limit in (low, high))
    return ex.cast(clamp(ex.apply("rint", scaled) + zero, *limits), I32)


def _item(x: View | Scalar) -> Expr:
    if isinstance(x, View):
        return ex.cast(ex.rounded(x.at((0,) * x.ndim), x.dtype), F64)
    return number(x, F64)


def _require_codes(low: int, high: int, dtype: torch.dtype) -> None:
    limits = torch.iinfo(dtype) if dtype in CODES else None
    if limits is None or not limits.min <= static(low) <= static(high) <= limits.max:
        raise Unsupported("its range of integers is empty, or not that of their dtype")


def _require_channels(x: View, axis: int, scales: View, zeros: View) -> None:
    if not -x.ndim <= static(axis) < x.ndim or not scales.shape == zeros.shape == (x.shape[axis],):
        raise Unsupported("it has not one scale and one zero point for each channel")
