"""The boundary between torch's sympy expressions and braze's sizes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import sympy
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import resolve_unbacked_bindings
from torch.utils._sympy import functions as fn

from braze import sizes
from braze.errors import InternalError
from braze.ir import expr as ex
from braze.ir.expr import Expr
from braze.ir.graph import Number
from braze.ir.types import F64
from braze.sizes import Size, Symbol

Symbolic: TypeAlias = torch.SymInt | torch.SymFloat | torch.SymBool
Evaluate: TypeAlias = Callable[[Callable[..., Sequence[Any]], Sequence[Number], Number], None]

UNKNOWN_SIZE_HINT = 4096  # what a size that depends on data is tuned for

_FUNCTIONS: dict[type, Callable[[Size, Size], Size]] = {
    sympy.Add: lambda a, b: a + b,
    sympy.Mul: lambda a, b: a * b,
    sympy.Min: sizes.minimum,
    sympy.Max: sizes.maximum,
    sympy.Mod: sizes.mod,
    fn.Min: sizes.minimum,
    fn.Max: sizes.maximum,
    fn.FloorDiv: sizes.floordiv,
    fn.CleanDiv: sizes.floordiv,
    fn.Mod: sizes.mod,
    fn.PythonMod: sizes.mod,
}

# Only ops that are correctly rounded, so that a kernel gets Python's very number.
_FLOAT_OPS: dict[type, str] = {
    sympy.Add: "add",
    sympy.Mul: "mul",
    fn.FloatTrueDiv: "div",
    fn.IntTrueDiv: "div",
    fn.OpaqueUnaryFn_sqrt: "sqrt",
    fn.ToFloat: "",
}


class Symbols:
    """The symbols of one graph.

    An expression outside the size algebra becomes a new symbol, and `evaluate` is asked to
    compute it at run time: it gets a function, that function's operands and its result.
    """

    def __init__(self, evaluate: Evaluate) -> None:
        self._evaluate = evaluate
        self._known: dict[sympy.Basic, Number] = {}
        self._count = 0
        self._env: Any = None

    def fresh(self, kind: type = int) -> Number:
        """A number about which nothing is known."""
        return Number(self._symbol(-math.inf, math.inf, 0), kind)

    def is_known(self, value: int | Symbolic) -> bool:
        if isinstance(value, int):
            return True
        expr = self._expr(value)
        return expr in self._known or all(part in self._known for part in expr.free_symbols)

    def bind(self, value: Symbolic) -> Number:
        """A symbol for a number that the program receives."""
        return (
            self.fresh(_kind(value))
            if self.is_known(value)
            else self._define(self._expr(value), _kind(value))
        )

    def learned_by(self, node: Node, env: Any) -> list[tuple[Number, Callable[[Any], Any]]]:
        """The symbols that `node` defines, each with the way to read it off the result."""
        self._env = env
        bindings = resolve_unbacked_bindings(env, node.meta.get("unbacked_bindings")) or {}
        return [
            (
                self._define(symbol, int if symbol.is_integer else float),
                functools.partial(_follow, path),
            )
            for symbol, path in bindings.items()
            if symbol not in self._known
        ]

    def size(self, value: int | torch.SymInt) -> Size:
        return value if isinstance(value, int) else self._convert(self._expr(value))

    def stride(self, value: int | torch.SymInt) -> Size:
        """Like `size`, but without the `max(1, n)` that matters only to empty tensors."""
        if isinstance(value, int):
            return value
        expr = self._expr(value)
        padded = [part for part in expr.atoms(fn.Max) if len(part.args) == 2 and 1 in part.args]
        return self._convert(expr.xreplace({m: next(a for a in m.args if a != 1) for m in padded}))

    def number(self, value: Symbolic, *, for_kernels: bool = False) -> Size | Number | float:
        """An integer as a size; a float or a bool as a constant, or else as a `Number`."""
        if isinstance(value, torch.SymInt):
            return self.size(value)
        expr, kind = self._expr(value), _kind(value)
        if not expr.free_symbols:
            return kind(expr)  # type: ignore[no-any-return]
        if for_kernels and kind is float:
            return Number(0, float, self._formula(expr))
        return self._computed(expr, kind)

    def _formula(self, expr: Any) -> Expr:
        """`expr` in float64, as Python computes it."""
        if expr.is_Number:
            return ex.const(float(expr), F64)
        if expr.is_integer:
            return ex.index(self._convert(expr), F64)
        if type(expr) not in _FLOAT_OPS or expr in self._known:
            return ex.as_float(self._computed(expr, float).size)
        name, operands = _FLOAT_OPS[type(expr)], list(map(self._formula, expr.args))
        if len(operands) == 1:
            return ex.apply(name, *operands) if name else operands[0]
        return functools.reduce(functools.partial(ex.apply, name), operands)

    def _expr(self, value: Symbolic) -> Any:
        self._env = value.node.shape_env or self._env
        # A condition keeps its written form: torch rewrites it by the very facts that it checks.
        written: Any = value.node._expr
        if isinstance(value, torch.SymBool) and all(s in self._known for s in written.free_symbols):
            return written
        return value.node.expr

    def _convert(self, expr: Any) -> Size:
        if expr.is_Integer:
            return int(expr)
        if expr not in self._known:
            if type(expr) in _FUNCTIONS and all(part.is_integer for part in expr.args):
                size = functools.reduce(_FUNCTIONS[type(expr)], map(self._convert, expr.args))
            elif expr.is_Pow and expr.exp.is_Integer and expr.exp > 0:
                size = sizes.product([self._convert(expr.base)] * int(expr.exp))
            elif (ratio := _rounded_ratio(expr)) is not None:
                size = sizes.floordiv(*map(self._convert, ratio))
            else:
                return self._computed(expr, int).size
            self._known[expr] = Number(size)
        return self._known[expr].size

    def _computed(self, expr: Any, kind: type) -> Number:
        if expr not in self._known:
            parts = sorted(expr.free_symbols, key=str)
            if not all(part in self._known for part in parts):
                raise InternalError(f"nothing in the graph defines {expr}")
            operands = [self._known[part] for part in parts]
            self._evaluate(_evaluator(expr, parts, kind), operands, self._define(expr, kind))
        return self._known[expr]

    def _define(self, expr: Any, kind: type) -> Number:
        if kind is not int:
            number = self.fresh(kind)
        else:
            limits = self._env.bound_sympy(expr)
            low = int(limits.lower) if limits.lower.is_Integer else -math.inf
            high = int(limits.upper) if limits.upper.is_Integer else math.inf
            example = expr.xreplace(self._env.backed_var_to_val)
            hint = int(example) if example.is_Integer else min(max(UNKNOWN_SIZE_HINT, low), high)
            number = Number(self._symbol(low, high, int(hint)))
        self._known[expr] = number
        return number

    def _symbol(self, low: float, high: float, hint: int) -> Symbol:
        self._count += 1
        return Symbol(f"s{self._count - 1}", low, high, hint)


def _kind(value: Symbolic) -> type:
    return {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(value)]


def _rounded_ratio(expr: Any) -> tuple[Any, Any] | None:
    """`n` and `d` if `expr` rounds a float in a way that equals `n // d` for any real size."""
    if not isinstance(expr, fn.CeilToInt | fn.FloorToInt | fn.TruncToInt):
        return None
    scale, rest = expr.args[0].as_coeff_Mul()
    if isinstance(rest, fn.IntTrueDiv) and scale == 1:
        n, d = rest.args
    elif isinstance(rest, fn.ToFloat) and (exact := sympy.Rational(scale)).q <= 1 << 10:
        n, d = rest.args[0] * exact.p, sympy.Integer(exact.q)
    else:
        return None
    if not (n.is_nonnegative and d.is_positive):
        return None
    return (n + d - 1 if isinstance(expr, fn.CeilToInt) else n), d


def _follow(path: Sequence[Any], result: Any) -> Any:
    for key in path:
        result = key.get(result)
    return result


def _evaluator(expr: Any, parts: Sequence[Any], kind: type) -> Callable[..., Sequence[Any]]:
    @functools.lru_cache(maxsize=1024)  # sympy takes milliseconds, and sizes repeat
    def evaluate(*values: float) -> Sequence[Any]:
        return (kind(expr.xreplace(dict(zip(parts, map(sympy.sympify, values), strict=True)))),)

    return evaluate
