"""Writes torch code into an ATen graph. That is much quicker than tracing a fragment."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode

from braze.frontend import nodes, storage
from braze.frontend.symbols import Symbolic, size_hint

_PLACEMENT = ("partitioner_tag", "recompute", "ac_graph_id", "custom")  # keys of a node's `meta`


class Inserting(TorchDispatchMode):
    """Within it, each op on examples becomes a node before `place`."""

    place: Node

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._nodes: dict[object, Node] = {}  # each keeps its example's identity from being reused

    def example(self, node: Node) -> Any:
        """Several nodes may have one example, so a tensor stands for the last that was asked."""
        self._nodes[_key(found := node.meta["val"])] = node
        return found

    def node(self, example: Any) -> Any:
        return self._nodes[_key(example)] if isinstance(example, Tensor | Symbolic) else example

    def shape(self, x: Tensor) -> Sequence[Any]:
        """Its sizes, which ops may then take."""
        for dim, n in enumerate(x.shape):
            if isinstance(n, torch.SymInt):
                self.add(torch.ops.aten.sym_size.int, (self.node(x), dim), {}, n)
        return x.shape

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if nodes.is_builtin(func):
            self.add(func, *map_aggregate((args, kwargs or {}), self.node), result)
        return result

    def add(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        node = nodes.insert(self.place, op, args, result, kwargs)
        node.meta.update(
            {key: self.place.meta[key] for key in _PLACEMENT if key in self.place.meta}
        )
        self._nodes[_key(result)] = node
        for k, item in enumerate(result if isinstance(result, tuple | list) else ()):
            self.add(operator.getitem, (node, k), {}, item)


def _key(example: Any) -> object:
    return (type(example), example.node.expr) if isinstance(example, Symbolic) else id(example)


def stride_order(x: Tensor) -> list[int]:
    """The dimensions from the outermost."""
    return sorted(range(x.ndim), key=lambda dim: -size_hint(x.stride(dim)))


def packed(x: Tensor, order: Sequence[int]) -> Tensor:
    """A contiguous copy of `x.permute(order)`."""
    return permuted(x, order).clone(memory_format=torch.contiguous_format)


def permuted(x: Tensor, order: Sequence[int]) -> Tensor:
    return x if list(order) == sorted(order) else x.permute(*order)


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def laid_out(x: Tensor, like: Tensor) -> Tensor:
    """`x` with its dimensions in the order of those of `like`."""
    order = stride_order(like)
    return x if storage.same_layout(x, like) else permuted(packed(x, order), inverse(order))
