"""The nodes that compute a symbolic size from the symbols among a graph's inputs."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

# By the name of a class of sympy's, or of torch's additions to it.
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    **dict.fromkeys(("Pow", "PowByNatural"), operator.pow),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    "Max": torch.sym_max,
    "Min": torch.sym_min,
}


class Arithmetic:
    """`add` makes a node of a function and its arguments."""

    def __init__(self, symbols: list[Node], add: Callable[[Any, Any], Node]) -> None:
        self._nodes: dict[Any, Any] = {x.meta["val"].node.expr: x for x in symbols}
        self._add = add

    def computes(self, expression: Any) -> bool:
        if expression.is_Integer or expression in self._nodes:
            return True
        is_known = type(expression).__name__ in _OPERATORS and expression.is_integer
        return bool(is_known) and all(map(self.computes, expression.args))

    def node(self, expression: Any) -> Node | int:
        if expression.is_Integer:
            return int(expression)
        if expression not in self._nodes:
            apply = functools.partial(self._apply, _OPERATORS[type(expression).__name__])
            self._nodes[expression] = functools.reduce(apply, map(self.node, expression.args))
        return self._nodes[expression]  # type: ignore[no-any-return]

    def _apply(self, function: Callable[[Any, Any], Any], *operands: Any) -> Node:
        node = self._add(function, operands)
        node.meta["val"] = function(*torch.fx.map_arg(operands, lambda x: x.meta["val"]))
        return node
