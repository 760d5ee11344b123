"""sympy's expressions as plain data, and their values."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch.utils._sympy.functions  # noqa: F401  # defines the functions that are torch's own

from braze.ir.host import Formula, Hole, Verify


def of(expr: Any, operands: Sequence[Any]) -> Formula:
    """`operands` are the symbols of `expr`, in the order in which their values will come."""
    if expr.is_Symbol:
        return Hole(operands.index(expr))
    if expr.is_Float:
        return float(expr)
    if expr.is_Rational:
        return int(expr) if expr.is_Integer else ("sympy.Rational", expr.p, expr.q)
    return (_name(type(expr)), *(of(part, operands) for part in expr.args))


def value(formula: Formula, numbers: Sequence[float]) -> Any:
    if isinstance(formula, tuple):
        name, *parts = formula
        return _function(name)(*(value(part, numbers) for part in parts))
    return sympy.sympify(numbers[formula.position] if isinstance(formula, Hole) else formula)


def verify(check: Verify, numbers: Sequence[float]) -> None:
    for condition, message in check.conditions:
        used = sorted(set(_positions(condition)))
        if any(numbers[k] != numbers[k] for k in used):  # sympy refuses to compare a NaN
            holds = isinstance(condition, tuple) and condition[0] == _name(sympy.Ne)
        else:
            holds = value(condition, numbers)
        if not holds:
            given = (f"{check.names[k]} = {sympy.sympify(numbers[k])}" for k in used)
            raise RuntimeError(f"{message} ({', '.join(given)})")


def _positions(formula: Formula) -> Iterator[int]:
    if isinstance(formula, Hole):
        yield formula.position
    elif isinstance(formula, tuple):
        for part in formula[1:]:
            yield from _positions(part)


def _name(function: type) -> str:
    """torch has a `Mod`, a `Min` and a `Max` of its own."""
    return f"{function.__module__.partition('.')[0]}.{function.__name__}"


@functools.cache
def _function(name: str) -> Any:
    candidates = [sympy.Basic]
    for candidate in candidates:
        if _name(candidate) == name:
            return candidate
        candidates += candidate.__subclasses__()
    raise LookupError(f"this torch has no symbolic function {name}")
