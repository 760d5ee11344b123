"""The dynamic sizes of an exported program. Nothing recompiles, so only declared ranges count."""

from __future__ import annotations

import contextlib
import itertools
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node
from torch.fx.experimental.sym_node import SymNode
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from braze.errors import Unstorable
from braze.frontend import hints
from braze.frontend.assertions import ASSERT
from braze.ir.signature import Dynamic, Range

ASSUMED = 2  # tracing takes every size to be at least this, whatever was declared

# Products are tuned for a few sizes of each range. With more rows than these the best choice
# hardly changes, and timing them could exhaust the memory.
LARGEST_TUNED, LARGEST_TUNED_TOGETHER = 2**12, 2**16  # one size, and the product of all
SIZES_TUNED = 5  # of one range


class Ranges:
    """The caller checks extents that are linear in one size, and the graph checks the rest."""

    def __init__(self, env: Any, declared: Mapping[Any, Any]) -> None:
        self._env = env
        self._declared = declared
        self._earlier_guards = len(env.guards)
        self._ranges: dict[Any, Range] = {}  # by symbol
        self._names: dict[Any, Any] = {}
        self._conditions: list[Any] = []

    @property
    def declared(self) -> tuple[Range, ...]:
        return tuple(self._ranges.values())

    def describe(self, names: Sequence[str], fakes: Sequence[Any]) -> list[tuple[Any, ...]]:
        """The shape of each input. Call it after tracing, which may have narrowed the sizes."""
        shapes = [
            tuple(self._extent(n, f"{name}.shape[{dim}]") for dim, n in enumerate(fake.shape))
            if isinstance(fake, torch.Tensor)
            else (self._extent(fake, name),)
            for name, fake in zip(names, fakes, strict=True)
        ]
        for condition in self._conditions:
            if not condition.free_symbols <= self._ranges.keys():
                raise Unstorable(f"no input gives the sizes in {self._named(condition)}")
        for number, guard in enumerate(self._env.guards):
            self._require(self._env.replace(guard.expr), is_new=number >= self._earlier_guards)
        for fact in itertools.chain(*self._env.deferred_runtime_asserts.values()):
            self._require(self._env.replace(fact.expr), is_new=False)
        return shapes

    def _extent(self, extent: int | torch.SymInt, name: str) -> int | Dynamic:
        if isinstance(extent, int):
            return extent
        expr = extent.node.expr
        if expr.is_Integer:
            _warn(f"{name} == {expr}")
            return int(expr)
        offset, rest = expr.as_coeff_Add()
        scale, symbol = rest.as_coeff_Mul()
        if not (symbol.is_Symbol and scale.is_Integer and scale > 0):
            scale, symbol, offset = 1, sympy.Symbol(name, integer=True, nonnegative=True), 0
            self._conditions.append(sympy.Eq(symbol, expr, evaluate=False))
            self._ranges[symbol] = Range(0, None)
        if symbol not in self._ranges:
            self._ranges[symbol] = self._range(symbol, name)
            self._names[symbol] = (sympy.Symbol(name) - offset) / scale
        return Dynamic(list(self._ranges).index(symbol), int(scale), int(offset))

    def _range(self, symbol: Any, name: str) -> Range:
        traced = self._env.var_to_range[symbol]
        declared = self._declared.get(symbol, traced)
        low = max(declared.lower, traced.lower) if traced.lower > ASSUMED else declared.lower
        sources = (source.name for source in self._env.var_to_sources.get(symbol, ()))
        if low == ASSUMED and self._env.source_name_to_debug_name.keys().isdisjoint(sources):
            low = 1  # only a named `Dim` is sure to mean it: `Dim.AUTO` gets this bound too
        high = min(declared.upper, traced.upper)
        found = Range(int(max(low, 0)), int(high) if high != int_oo else None)
        if low > declared.lower or high < declared.upper:
            _warn(f"{name} is {found}")
        return found

    def _require(self, condition: Any, *, is_new: bool) -> None:
        symbols = condition.free_symbols
        known = symbols and symbols <= self._ranges.keys()
        if known and self._env.bound_sympy(condition).lower is not sympy.true:
            self._conditions.append(condition)
            if is_new:
                _warn(self._named(condition))

    def _named(self, expr: Any) -> str:
        names = {symbol: sympy.Symbol(str(name)) for symbol, name in self._names.items()}
        with sympy.evaluate(False):
            return str(expr.xreplace(names))

    def spread_hints(self, most_points: int) -> None:
        """Gives size hints across its range to each size that has none, in at most `most_points`
        combinations."""
        seen = {s: int(n) for s in self._ranges if (n := self._env.backed_var_to_val.get(s))}
        given = {symbol: hints.hints_for(symbol, self._env) for symbol in seen}
        room = most_points // math.prod(len(own) for own in given.values() if own)
        examples = {symbol: n for symbol, n in seen.items() if not given[symbol]}
        count = next((n for n in range(SIZES_TUNED, 1, -1) if n ** len(examples) <= room), 0)
        for symbol, top in self._tops(examples).items() if count else ():
            low = max(self._ranges[symbol].low, 1)
            spread = (round(low * (top / low) ** share) for share in (1, 0, 2 / 3, 1 / 3))
            sizes = list(dict.fromkeys([examples[symbol], *spread]))
            hints.note_size(symbol, self._env, tuple(sizes[:count]))

    def _tops(self, examples: Mapping[Any, int]) -> dict[Any, int]:
        """The largest size to tune each symbol for. None is below its example."""
        tops = {
            symbol: max(min(self._ranges[symbol].high or LARGEST_TUNED, LARGEST_TUNED), n)
            for symbol, n in examples.items()
        }
        while math.prod(tops.values()) > LARGEST_TUNED_TOGETHER and tops != examples:
            symbol = max(tops, key=lambda symbol: tops[symbol] / examples[symbol])
            tops[symbol] = max(tops[symbol] // 2, examples[symbol])
        return tops

    def spell(self, result: Any) -> str:
        example = result.meta["val"] if isinstance(result, Node) else result
        if not isinstance(example, torch.Tensor):
            return type(example).__name__.removeprefix("Sym").lower()
        numbered = {s: sympy.Symbol(f"s{k}", integer=True) for k, s in enumerate(self._ranges)}
        shape = (n if isinstance(n, int) else n.node.expr.xreplace(numbered) for n in example.shape)
        dtype = str(example.dtype).removeprefix("torch.")
        return f"{dtype}[{', '.join(map(str, shape))}] on {example.device}"

    @contextlib.contextmanager
    def applied_to(self, graph: Graph) -> Iterator[None]:
        """Makes the sizes the graph's first inputs. Within this they have their declared ranges."""
        with graph.inserting_before(next(iter(graph.nodes))):
            for number, (symbol, limits) in enumerate(self._ranges.items()):
                size = torch.SymInt(SymNode(symbol, self._env, int, limits.low))
                graph.placeholder(f"size_{number}").meta["val"] = size
        with graph.inserting_before(next(n for n in graph.nodes if n.op != "placeholder")):
            for condition in dict.fromkeys(self._conditions):
                message = f"the inputs must satisfy {self._named(condition)}"
                graph.call_function(ASSERT, (condition, message))
        traced = self._env.var_to_range
        self._env.var_to_range = traced | {
            symbol: ValueRanges(limits.low, int_oo if limits.high is None else limits.high)
            for symbol, limits in self._ranges.items()
        }
        try:
            yield
        finally:
            self._env.var_to_range = traced


def _warn(condition: str) -> None:
    warnings.warn(
        f"An op narrows the declared sizes, so the package will require that {condition}.",
        stacklevel=1,
    )
