"""Sums of floats that are the same in any order, since their terms are added as integers.

A term counts in units of 2^-60 of the largest one's power of two. Its upper and its lower bits have
a total each, so that four billion terms cannot overflow.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from braze.ir import expr as ex
from braze.ir.expr import Expr, apply
from braze.ir.ops import MAX, MIN, SUM, Monoid
from braze.ir.types import F32, F64, I32, I64

UNITS = 2.0**60  # in a scaled term of 1; none reaches 4
LOWER_BITS = 31
_FORMATS = {F32: (I32, 23, 127), F64: (I64, 52, 1023)}  # with the fraction's bits and the bias


def finite_size(term: Expr) -> Expr:
    size = apply("abs", term)
    return ex.where(size < math.inf, size, 0)


def exact_sum(fold: Callable[[Monoid, Expr], Expr], term: Expr, largest: Expr) -> Expr:
    """`fold` reduces or scans. No `finite_size` of a term exceeds `largest`."""
    scale = _inverse_power(largest)
    units = ex.cast(apply("rint", term * scale * UNITS), I64)
    parts = apply("shr", units, LOWER_BITS), units & (1 << LOWER_BITS) - 1
    upper, lower = (ex.cast(fold(SUM, part), F64) for part in parts)
    total = (upper * 2.0**LOWER_BITS + lower) / UNITS / ex.cast(scale, F64)
    high, low = fold(MAX, term), fold(MIN, term)
    is_finite = (high < math.inf) & (low > -math.inf)
    return ex.where(is_finite, ex.cast(total, term.type), high + low)


def _inverse_power(size: Expr) -> Expr:
    """The reciprocal of its power of two, as far as that is a normal number."""
    whole, fraction, bias = _FORMATS[size.type]
    exponent = apply("shr", apply(f"bits_{whole.value}", size), fraction)
    bits = apply("shl", apply("max", 2 * bias - exponent, 1), fraction)
    return apply(f"bits_{size.type.value}", bits)
