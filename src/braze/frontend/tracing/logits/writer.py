"""Adds ATen nodes to a graph, and the arithmetic for the sizes that they take."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import sympy
import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.node import map_aggregate
from torch.utils.checkpoint import CheckpointPolicy

from braze.frontend import nodes, private
from braze.frontend.tensors import without_autocast

aten = torch.ops.aten

Size: TypeAlias = Any
"""An int, or a sympy expression. Comparing those adds no guard."""

_dispatch = private.Module("torch._dispatch.python")


def shape_of(x: Node) -> list[Size]:
    return [as_size(n) for n in x.meta["val"].shape]


def dtype_of(x: Node) -> torch.dtype:
    return x.meta["val"].dtype  # type: ignore[no-any-return]


def as_size(n: Any) -> Size:
    n = n.meta["val"] if isinstance(n, Node) else n
    found = sympy.expand(n.node.expr if isinstance(n, torch.SymInt) else n)
    return int(found) if found.is_Integer else found


def product(sizes: Sequence[Size]) -> Size:
    return as_size(sympy.Mul(*sizes))


def symbols_of(graph: Graph) -> dict[Size, Node]:
    inputs = graph.find_nodes(op="placeholder")
    return {as_size(x): x for x in inputs if isinstance(x.meta.get("val"), torch.SymInt)}


class Writer:
    """Each node goes before `place`, and takes its line in the user's program from `origin`.

    If it `saves`, the backward pass computes none of the forward's nodes again.
    """

    def __init__(self, place: Node, origin: Node, *, is_backward: bool, saves: bool = True) -> None:
        self.origin = origin
        self._place = place
        self._is_backward = is_backward
        self._saves = saves and not is_backward
        self._like = origin.meta["val"]
        self._numbers = symbols_of(place.graph)

    def __call__(self, op: Any, *args: Any, **kwargs: Any) -> Node:
        args = map_aggregate(args, self.number)
        operands, settings = map_arg((args, kwargs), lambda x: x.meta["val"])
        with (
            torch.no_grad(),
            without_autocast(),
            _dispatch.enable_python_dispatcher(),
            self._like.fake_mode,
        ):
            return self.add(op, args, op(*operands, **settings), kwargs)

    def add(
        self, op: Any, args: Sequence[Any], result: Any, kwargs: Mapping[str, Any] = {}
    ) -> Node:
        node = nodes.insert(self._place, op, args, result, kwargs)
        node.meta = nodes.source(self.origin) | {"val": result}
        node.meta["partitioner_tag"] = "is_backward" if self._is_backward else "is_forward"
        if self._saves and not isinstance(result, torch.SymInt):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        return node

    def number(self, n: Any) -> Any:
        """The node of a polynomial in the graph's symbols. Anything else stays as it is."""
        if not isinstance(n, sympy.Expr):
            return n
        if n.is_Integer:
            return int(n)
        if n not in self._numbers:
            terms = [n.base] * int(n.exp) if n.is_Pow else n.args
            combine = functools.partial(self, operator.add if n.is_Add else operator.mul)
            self._numbers[n] = functools.reduce(combine, terms)
        return self._numbers[n]

    def full(self, shape: Sequence[Size], fill: float, dtype: torch.dtype) -> Node:
        return self(aten.full.default, [*shape], fill, dtype=dtype, device=self._like.device)

    def arange(self, count: Size) -> Node:
        return self(aten.arange.default, count, dtype=torch.int64, device=self._like.device)

    def cast(self, x: Node, dtype: torch.dtype) -> Node:
        return x if dtype_of(x) is dtype else self(aten._to_copy.default, x, dtype=dtype)

    def packed(self, x: Node) -> Node:
        return self(aten.clone.default, x, memory_format=torch.contiguous_format)

    def reshaped(self, x: Node, shape: Sequence[Size]) -> Node:
        """A contiguous copy, which fusion does not make."""
        return self(aten.view.default, self.packed(x), [*shape])

    def masked(self, x: Node, kept: Node | None) -> Node:
        return x if kept is None else self(aten.where.self, kept, x, self.full((), 0, dtype_of(x)))
