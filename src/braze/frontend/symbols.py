"""The boundary between torch's sympy expressions and braze's sizes."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import itertools
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import sympy
import torch
from torch.fx import Node
from torch.utils._pytree import GetAttrKey, SequenceKey, tree_leaves_with_path

from braze import sizes
from braze.errors import InternalError
from braze.frontend import formulas, nodes, private
from braze.frontend.hints import hints_for
from braze.ir import expr as ex
from braze.ir.expr import Expr
from braze.ir.graph import Number, Window
from braze.ir.host import Formula, Path
from braze.ir.types import F64
from braze.sizes import Size, Symbol

fn = private.Module("torch.utils._sympy.functions")  # one that is missing is evaluated in Python
CallMethodKey, ConvertIntKey, DivideByKey, InnerTensorKey = (
    private.find(f"torch.fx.experimental.symbolic_shapes.{name}")
    for name in ("CallMethodKey", "ConvertIntKey", "DivideByKey", "InnerTensorKey")
)

Symbolic: TypeAlias = torch.SymInt | torch.SymFloat | torch.SymBool
Evaluate: TypeAlias = Callable[[Formula, Sequence[Number], Number], None]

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

_COMPARISONS: dict[type, Callable[..., Size]] = {  # the margin, from left minus right
    sympy.Ge: lambda d: d,
    sympy.Gt: lambda d: d - 1,
    sympy.Le: lambda d: -d,
    sympy.Lt: lambda d: -d - 1,
    sympy.Eq: lambda d: sizes.minimum(d, -d),
    sympy.Ne: lambda d: sizes.maximum(d, -d) - 1,
}

_CONNECTIVES: dict[type, Callable[[Sequence[Size]], Size]] = {
    sympy.And: functools.partial(functools.reduce, sizes.minimum),
    sympy.Or: functools.partial(functools.reduce, sizes.maximum),
    sympy.Not: lambda margins: -margins[0] - 1,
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

_KEYS: dict[type, str] = {
    CallMethodKey: "call",
    DivideByKey: "divide",
    GetAttrKey: "attribute",
    InnerTensorKey: "attribute",
}


def size_hint(size: Any) -> int:
    """What `size` was in the traced call. Unlike `int`, this adds no guard."""
    if isinstance(size, int):
        return size
    if size.node.is_nested_int():
        return UNKNOWN_SIZE_HINT
    example = size.node.expr.xreplace(size.node.shape_env.backed_var_to_val)
    return int(example) if example.is_Integer else UNKNOWN_SIZE_HINT


class Symbols:
    """The symbols of one graph.

    An expression outside the size algebra becomes a new symbol, and `evaluate` is asked to
    compute it at run time: it gets a formula, that formula's operands and its result.
    """

    def __init__(self, evaluate: Evaluate) -> None:
        self._evaluate = evaluate
        self._known: dict[sympy.Basic, Number] = {}
        self._unchecked: list[Any] = []
        self._names = itertools.count()
        self.hints: dict[Size, tuple[int, ...]] = {}  # the sizes that the user gave, by symbol
        self._env: Any = nodes.shape_env()

    def nested(self, evaluate: Evaluate) -> Symbols:
        """The symbols of a body. It sees those defined so far, and keeps its own to itself."""
        inner = copy.copy(self)
        inner._evaluate, inner._known, inner._unchecked = evaluate, dict(self._known), []
        return inner

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Forgets afterwards what is defined inside, since a subgraph may be lowered again."""
        outer, self._known = self._known, dict(self._known)
        try:
            yield
        finally:
            self._known = outer

    def assume(self, value: int | Symbolic, given: Size | float | Number) -> None:
        """A number that a subgraph was traced with stands for `given` in this scope."""
        if not isinstance(value, Symbolic) or not (expr := self._expr(value)).free_symbols:
            return
        if isinstance(given, float):
            given = Number(struct.unpack("q", struct.pack("d", given))[0], float)
        number = given if isinstance(given, Number) else Number(given, _kind(value))
        if self._known.get(expr, number) != number:
            self._known = {e: n for e, n in self._known.items() if not e.has(expr)}
        self._known[expr] = number

    def fresh(self, kind: type = int) -> Number:
        """A number about which nothing is known."""
        return Number(self._symbol(-math.inf, math.inf, 0), kind)

    def bounded(self, low: float, high: float, hint: int) -> Number:
        return Number(self._symbol(low, high, int(min(max(hint, low), high))))

    def is_known(self, value: int | Symbolic) -> bool:
        if isinstance(value, int):
            return True
        expr = self._expr(value)
        return expr in self._known or self.defines(expr)

    def expression(self, value: bool | Symbolic) -> Any:
        return self._expr(value) if isinstance(value, Symbolic) else sympy.sympify(value)

    def defines(self, expr: Any) -> bool:
        return all(part in self._known for part in expr.free_symbols)

    def number_of(self, symbol: Any) -> Number:
        return self._known[symbol]

    def take_unbacked(self) -> list[tuple[Any, Number, list[Any]]]:
        """The symbols from data that are new since the last call, with what was assumed of each."""
        new, self._unchecked = self._unchecked, []
        assumed = self._env.deferred_runtime_asserts if new else {}
        return [(s, self._known[s], [fact.expr for fact in assumed.get(s, ())]) for s in new]

    def bind(self, value: Symbolic) -> Number:
        """A symbol for a number that the program receives."""
        return (
            self.fresh(_kind(value))
            if self.is_known(value)
            else self._define(self._expr(value), _kind(value))
        )

    def complete_bindings(self, node: Node) -> None:
        """torch does not always note the symbols that a region, a mutating op or a read defines."""
        found = {
            n.node.expr: path
            for path, n in _numbers_in(node.meta.get("val"))
            if isinstance(n, torch.SymInt) and n.node.expr.is_Symbol and not self.is_known(n)
        }
        if not node.meta.get("unbacked_bindings"):
            node.meta["unbacked_bindings"] = found

    def learned_by(self, node: Node) -> list[tuple[Number, Path]]:
        """The symbols that `node` defines, each with the way to read it off the result."""
        bindings = node.meta.get("unbacked_bindings") or {}
        return [(self._learn(s), _path(path)) for s, path in bindings.items()]

    def _learn(self, symbol: Any) -> Number:
        """Each tracing names the number anew, and may have assumed things under either name."""
        first, kind = (
            self._env.unbacked_renamings.get(symbol, symbol),
            int if symbol.is_integer else float,
        )
        number = self.fresh(kind) if first in self._known else self._define(first, kind)
        if symbol not in self._known:
            self._known[symbol] = self._known[first]
            self._unchecked.append(symbol)
        return number

    def measure(self, node: Node, result: Any) -> list[Size | Number]:
        """What the symbols that `node` defines are, if its tensors are the windows in `result`."""
        paths = (node.meta.get("unbacked_bindings") or {}).values()
        return [functools.reduce(self._measure, path, result) for path in paths]

    def _measure(self, found: Any, key: Any) -> Any:
        if isinstance(key, CallMethodKey):
            assert isinstance(found, Window)
            return {"size": found.shape, "stride": found.strides}.get(key.name, found.offset)
        if isinstance(key, DivideByKey):
            return sizes.floordiv(found, self.size(key.divisor))
        return found if isinstance(key, ConvertIntKey) else key.get(found)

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
        if kind is bool and (margin := self.margin(expr)) is not None:
            return Number(sizes.is_less(-1, margin), bool)
        return self._computed(expr, kind)

    def margin(self, condition: Any) -> Size | None:
        """A size that is negative just if `condition` is false. None if it compares floats."""
        if condition in self._known:
            return self._known[condition].size - 1
        if condition in (sympy.true, sympy.false):
            return 0 if condition else -1
        if type(condition) in _CONNECTIVES:
            parts = [m for part in condition.args if (m := self.margin(part)) is not None]
            return (
                _CONNECTIVES[type(condition)](parts) if len(parts) == len(condition.args) else None
            )
        if type(condition) in _COMPARISONS and all(side.is_integer for side in condition.args):
            return _COMPARISONS[type(condition)](self._convert(condition.lhs - condition.rhs))
        return None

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
            elif expr.is_Piecewise and (chosen := self._chosen(*expr.args)) is not None:
                size = chosen
            else:
                return self._computed(expr, int).size
            self._known[expr] = Number(size)
        return self._known[expr].size

    def _chosen(self, case: Any, *rest: Any) -> Size | None:
        if not rest:
            return self._convert(case.expr)
        margin, otherwise = self.margin(case.cond), self._chosen(*rest)
        if margin is None or otherwise is None:
            return None
        return otherwise + (self._convert(case.expr) - otherwise) * sizes.is_less(-1, margin)

    def _computed(self, expr: Any, kind: type) -> Number:
        if expr not in self._known:
            parts = sorted(expr.free_symbols, key=str)
            if not all(part in self._known for part in parts):
                raise InternalError(f"nothing in the graph defines {expr}")
            operands = [self._known[part] for part in parts]
            self._evaluate(formulas.of(expr, parts), operands, self._define(expr, kind))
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
            if given := hints_for(expr, self._env):
                self.hints[number.size] = given
        self._known[expr] = number
        if expr.is_Symbol and expr not in self._env.backed_var_to_val:
            self._unchecked.append(expr)
        return number

    def _symbol(self, low: float, high: float, hint: int) -> Symbol:
        return Symbol(f"s{next(self._names)}", low, high, hint)


def _numbers_in(result: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """The leaves of a traced result and their sizes, each with its path."""
    for path, leaf in tree_leaves_with_path(result):
        yield path, leaf
        for dim, n in enumerate(leaf.shape if isinstance(leaf, torch.Tensor) else ()):
            yield (*path, CallMethodKey("size"), SequenceKey(dim)), n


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


def _path(keys: Sequence[Any]) -> Path:
    """torch's keys have one field each. A bool needs no conversion to be read as an integer."""
    return tuple(
        (_KEYS.get(type(key), "item"), getattr(key, dataclasses.fields(key)[0].name))
        for key in keys
        if not isinstance(key, ConvertIntKey)
    )
