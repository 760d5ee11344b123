"""What tracing assumed of the numbers that come from data, as checks to make at run time.

Sizes are simplified by their symbols' ranges, so a number is checked as soon as it is learned,
before anything can rely on it. A check that the user wrote later goes first, for its message.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Graph, GraphModule, Node

from braze.frontend import formulas, nodes
from braze.frontend.symbols import Symbols
from braze.ir.graph import Number
from braze.ir.host import Verify
from braze.sizes import Size, bounds

ASSERT = torch.ops.aten._assert_scalar.default
_STOCK_MESSAGE = "Runtime assertion failed"


@dataclass(frozen=True)
class Check:
    """`verify` raises unless `operands` are valid, which they are if each pair is in order."""

    verify: Verify
    operands: tuple[Number, ...]
    pairs: tuple[tuple[Size, Size], ...] | None


class Assertions:
    """The conditions of one graph that are still to be checked."""

    def __init__(self, graph: Graph, symbols: Symbols) -> None:
        self._symbols = symbols
        self._written = {
            node: node.args[0].meta["val"] if isinstance(node.args[0], Node) else node.args[0]
            for node in graph.find_nodes(op="call_function", target=ASSERT)
        }
        self._deferred: list[Any] = []

    def covers(self, node: Node) -> bool:
        """Whether `node` is an assertion that has been checked."""
        return node.target is ASSERT and node not in self._written

    def due(self) -> Check | None:
        """One check of all that has become decidable."""
        symbols = self._symbols
        ready: dict[Any, str] = {}
        for node, value in sorted(self._written.items(), key=lambda item: _is_torchs(item[0])):
            condition = symbols.expression(value)
            if symbols.defines(condition):
                ready.setdefault(condition, str(node.args[1]))
                del self._written[node]
        ranges: dict[Any, tuple[Size, Size]] = {}
        for symbol, number, assumed in symbols.take_unbacked():
            self._deferred += assumed
            low, high = bounds(number.size)
            if not math.isinf(low):
                ranges[sympy.Le(int(low), symbol, evaluate=False)] = (int(low), number.size)
            if not math.isinf(high):
                ranges[sympy.Le(symbol, int(high), evaluate=False)] = (number.size, int(high))
        for condition in (*filter(symbols.defines, self._deferred), *ranges):
            ready.setdefault(condition, f"{_STOCK_MESSAGE} for expression {condition}")
        self._deferred = [condition for condition in self._deferred if condition not in ready]
        ready.pop(sympy.true, None)
        if not ready:
            return None
        parts = sorted({part for condition in ready for part in condition.free_symbols}, key=str)
        margins = [symbols.margin(condition) for condition in ready]
        pairs = (*ranges.values(), *((0, margin) for margin in margins if margin is not None))
        conditions = tuple((formulas.of(c, parts), message) for c, message in ready.items())
        return Check(
            Verify(conditions, tuple(map(str, parts))),
            tuple(map(symbols.number_of, parts)),
            None if None in margins else pairs,
        )


def _is_torchs(assertion: Node) -> bool:
    return str(assertion.args[1]).startswith(_STOCK_MESSAGE)


def keep_equalities(module: GraphModule) -> None:
    """For Dynamo's graph. Once an `item()` is checked to equal a size, tracing again would use that
    size and drop the item along with its check. So the two are compared as tensors."""
    env = nodes.shape_env()
    for inner in nodes.graph_modules(module):
        for node in list(inner.graph.nodes):
            bindings = node.meta.get("unbacked_bindings") or {}
            replaced = (env.replacements.get(s, sympy.S.Zero) for s in bindings if s.is_integer)
            if node.target == "item" and any(other.free_symbols for other in replaced):
                with inner.graph.inserting_after(node):
                    inner.graph.call_function(_require_equal, (node.args[0], node))
                inner.recompile()


def _require_equal(element: torch.Tensor, size: int) -> None:
    difference = (element.long() - size).item()
    ASSERT(difference == 0, f"{_STOCK_MESSAGE}: a number differs from a size that it must equal")
