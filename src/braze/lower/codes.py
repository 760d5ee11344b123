"""Finds the bytes behind a float32 tensor whose formula is `(code - zero) * scale`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from braze.ir import expr as ex
from braze.ir.expr import Const, Expr, Load, Value
from braze.ir.graph import Stage
from braze.ir.store import coordinates, only_axes
from braze.ir.types import DTYPES, F32, F64, I32
from braze.lower.builder import Builder, View

BYTES = (torch.uint8, torch.int8)


class Coded(NamedTuple):
    """`zero` and `scale` have size 1 in each dimension that they do not vary along."""

    codes: View
    zero: View
    scale: View
    value: Value  # that holds the codes


def coded(b: Builder, x: View, summed: Sequence[int]) -> Coded | None:
    """If neither the zero point nor the scale varies along the dimensions `summed`."""
    search, coords = _Search(b), coordinates(x.shape)
    for shifted, scale in search.factors(x.element):
        code, zero = search.difference(shifted)
        if not isinstance(code, Load) or code.value.dtype not in BYTES or code.operands:
            continue
        if isinstance(scale, Const) and not math.isfinite(ex.const(scale.number, F32).number):
            continue
        is_even = (zero.axes | scale.axes).isdisjoint(only_axes([coords[d] for d in summed]))
        if is_even and search.still_holds():
            codes = View(x.shape, code.value.dtype, code)
            return Coded(codes, _least(x, zero), _least(x, scale), code.value)
    return None


def _least(like: View, element: Expr) -> View:
    dims = zip(like.shape, coordinates(like.shape), strict=True)
    shape = tuple(n if axis in element.axes else 1 for n, axis in dims)
    return View(shape, DTYPES[element.type], element)


class _Search:
    """Goes back through the stages that compute an element."""

    def __init__(self, b: Builder) -> None:
        self._b = b
        self._passed: list[Value] = []

    def factors(self, x: Expr) -> list[tuple[Expr, ...]]:
        """The ways to take it for a product."""
        x = self._opened(x)
        if ex.is_op(x, "to_f32") and x.operands[0].type is F64:
            x = self._opened(x.operands[0])
        return [x.operands, x.operands[::-1]] if ex.is_op(x, "mul") else [(x, ex.const(1, F32))]

    def difference(self, x: Expr) -> tuple[Expr, Expr]:
        x = self._widened(x)
        if ex.is_op(x, "sub"):
            return self._widened(x.operands[0]), x.operands[1]
        return x, ex.const(0, I32)

    def still_holds(self) -> bool:
        """Whether what those stages read is intact. A scatter overwrites only its own base."""
        steps = max(map(self._b.after, self._passed), key=len, default=[])
        return all(isinstance(x, Stage) and x.store.scatters for x in steps if x.overwrites)

    def _opened(self, x: Expr) -> Expr:
        """The formula of what `x` loads, unless storing that rounds it."""
        while isinstance(x, Load) and not x.operands and x.value.dtype is DTYPES[x.type]:
            stage = self._b.stage_of(x.value)
            if stage is None or not stage.is_dense or stage.folded:
                break
            self._passed.append(x.value)
            x = View(x.value.shape, x.value.dtype, stage.store.body).at(x.coords)
        return x

    def _widened(self, x: Expr) -> Expr:
        """`x` before any conversions from an integer, or to a wider float."""
        x = self._opened(x)
        while ex.is_op(x, "to_f32", "to_f64", "to_i64"):
            if x.operands[0].type.is_float and x.type is not F64:
                break
            x = self._opened(x.operands[0])
        return x
