"""Turns a formula on elements into a rule: broadcasting, type promotion and scalars."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from braze import sizes
from braze.frontend import nodes
from braze.frontend.nodes import overload
from braze.ir import expr as ex
from braze.ir.expr import Expr
from braze.ir.graph import Number
from braze.ir.types import BOOL, I32, type_of
from braze.lower.builder import Builder, Coords, Formula, Rules, Scalar, Unsupported, View, number

F = TypeVar("F", bound=Callable[..., Expr])

_NUMERIC = ("Tensor", "number", "Optional[Tensor]", "Optional[number]")


def common_dtype(operands: Sequence[View | Scalar]) -> torch.dtype:
    """torch's promotion: a 0-d tensor, then a number, counts only if it is of a higher kind."""
    views = [x for x in operands if isinstance(x, View)]
    tiers = (
        [x.dtype for x in views if x.ndim],
        [x.dtype for x in views if not x.ndim],
        [_default_dtype(x) for x in operands if not isinstance(x, View)],
    )
    found, *weaker = (functools.reduce(torch.promote_types, tier) for tier in tiers if tier)
    for dtype in weaker:
        if _kind(dtype) > _kind(found):
            found = dtype
    return found


def _default_dtype(x: Scalar) -> torch.dtype:
    kind = x.kind if isinstance(x, Number) else int if isinstance(x, sizes.Poly) else type(x)
    return {bool: torch.bool, int: torch.int64}.get(kind) or torch.get_default_dtype()


def _kind(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype is not torch.bool)


def broadcast_shape(operands: Sequence[View]) -> Coords:
    rank = max(x.ndim for x in operands)
    padded = [(1,) * (rank - x.ndim) + x.shape for x in operands]
    # A size such as `n // 2` may be symbolic though tracing found it to be 1.
    return tuple(
        max(extents, key=lambda n: (sizes.hint(n) != 1, n != 1))
        for extents in zip(*padded, strict=True)
    )


def _fits(x: float, dtype: torch.dtype) -> bool:
    if dtype.is_floating_point:
        return not math.isfinite(x) or abs(x) <= torch.finfo(dtype).max
    return dtype is torch.bool or torch.iinfo(dtype).min <= x <= torch.iinfo(dtype).max


def element(x: View | Scalar, i: Coords, dtype: torch.dtype, *, exact: bool = True) -> Expr:
    """An operand converted to `dtype`. Unless `exact`, a scalar keeps float32's precision."""
    if isinstance(x, View) and x.dtype is dtype:
        return x.at(i)
    if exact and isinstance(x, int | float) and not _fits(x, dtype):
        raise Unsupported(f"{x} does not fit {dtype}")  # some ops wrap it, and most raise
    found = x.at(i) if isinstance(x, View) else number(x, type_of(dtype))
    if exact or not dtype.is_floating_point or (isinstance(x, View) and x.ndim):
        return ex.rounded(found, dtype)
    return ex.cast(found, type_of(dtype))


def elementwise(
    op: Any, formula: Callable[..., Expr], *, exact: bool = False, compares: bool = False
) -> Callable[..., Formula]:
    """`formula` gets every argument of `op` by position, tensors and scalars as expressions.

    They have the result's dtype, or their own common one if the op `compares`.
    """
    numeric = [kind in _NUMERIC for kind in nodes.argument_types(op)]

    def rule(b: Builder, *args: Any, **kwargs: Any) -> Formula:
        values = nodes.positional(op, args, kwargs)
        converts = [flag and x is not None for flag, x in zip(numeric, values, strict=True)]
        operands = [x for x, flag in zip(values, converts, strict=True) if flag]
        dtype = common_dtype(operands) if compares else b.like.dtype

        def convert(x: Any, i: Coords) -> Expr:
            if compares and not isinstance(x, View):
                found = ex.rounded(number(x, type_of(dtype)), dtype)
            else:
                found = element(x, i, dtype, exact=exact or compares)
            return ex.cast(found, I32) if found.type is BOOL else found

        return lambda i: formula(
            *(convert(x, i) if flag else x for x, flag in zip(values, converts, strict=True))
        )

    return rule


class ElementwiseRules(Rules):
    def row(
        self,
        names: str,
        formula: Callable[..., Expr],
        *,
        exact: bool = False,
        compares: bool = False,
    ) -> None:
        """`names` lists ATen overloads, such as "add.Tensor add.Scalar"; "neg" is "neg.default"."""
        for name in names.split():
            op = overload(name)
            self[op] = elementwise(op, formula, exact=exact, compares=compares)

    def quickly(self, name: str) -> Callable[[F], F]:
        """Adds to an op's row a formula for a GPU's 16-bit floats, whose memory is faster than
        the precise functions. It is within 1e-5 of the result: a fiftieth of float16's last place.
        """
        op = overload(name)

        def add(formula: F) -> F:
            precise, quick = self[op], elementwise(op, formula)

            def rule(b: Builder, *args: Any, **kwargs: Any) -> Any:
                return (quick if b.takes_quick_math else precise)(b, *args, **kwargs)

            self[op] = rule
            return formula

        return add

    def formula(self, names: str, *, exact: bool = False) -> Callable[[F], F]:
        def add(formula: F) -> F:
            self.row(names, formula, exact=exact)
            return formula

        return add
