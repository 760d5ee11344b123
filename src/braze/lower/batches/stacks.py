"""The operands of a batch: tensors that lie evenly spaced in one storage, or can be put there."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from braze.frontend import nodes, storage
from braze.frontend.tracing.inserting import stride_order
from braze.hardware import GPU_VECTOR_BYTES
from braze.lower.layouts import VIEWS, dense_order
from braze.lower.stages import is_strided

aten = torch.ops.aten


class Place(NamedTuple):
    """Where a tensor starts, in elements from the start of the result of `owner`."""

    owner: Node
    offset: int


def example(node: Node) -> Any:
    return node.meta.get("val")


def is_static(x: Any) -> bool:
    """Whether `x` is a plain tensor with elements, and no symbol in its layout."""
    if not is_strided(x) or not all(type(n) is int for n in (*x.shape, *x.stride())):
        return False
    return type(x.storage_offset()) is int and x.numel() > 0


class Stacks:
    """A stack holds the results of several nodes end to end, each in its traced layout."""

    def __init__(self, graph: Graph) -> None:
        self._sources: dict[Node, Node] = {}  # for each node, the one that it is or is a view of
        self._homes: dict[Node, Place] = {}  # of the sources that lie in a stack
        self.reads = Counter[Node]()  # of each source
        self.made: set[Node] = set()
        exposed = nodes.escaping(graph)
        for node in graph.nodes:
            viewed = self._viewed(node)
            self._sources[node] = node if viewed is None else self._sources[viewed]
            if viewed is None:
                operands = nodes.leaves((node.args, node.kwargs))
                self.reads.update(self._sources[x] for x in operands if isinstance(x, Node))
            if "as_strided" in nodes.op_name(node.target):  # which counts from the storage's start
                exposed.update(node.all_input_nodes)
        roots = storage.Roots()
        self._pinned = {roots[node] for node in exposed}

    @staticmethod
    def _viewed(node: Node) -> Node | None:
        first = next(iter(node.all_input_nodes), None)
        view = first if node.target is operator.getitem else node
        is_view = view is not None and view.target in VIEWS
        return first if is_view and view and view.target is not aten.as_strided.default else None

    def place(self, node: Node) -> Place | None:
        source = self._sources[node]
        if not (is_static(example(node)) and is_static(example(source))):
            return None
        owner, start = self._homes.get(source, (source, 0))
        moved = example(node).storage_offset() - example(source).storage_offset()
        return Place(owner, start + moved)

    def may_hold(self, node: Node) -> bool:
        """Whether nothing could tell that the result of `node` lies in a stack."""
        x = example(node)
        if node in self._pinned or node in self._homes or not is_static(x):
            return False
        is_aligned = x.numel() * x.itemsize % GPU_VECTOR_BYTES == 0
        return is_aligned and dense_order(x.shape, x.stride()) is not None

    def gather(self, sources: Sequence[Node], before: Node) -> None:
        """Has pointwise results of one layout written into a new stack."""
        x = example(sources[0])
        order = stride_order(x)
        shape = [x.shape[dim] for dim in order]
        pieces = [
            nodes.insert(before, aten.permute.default, (each, order), nodes.example(x, shape))
            for each in sources
        ]
        whole = nodes.example(x, [len(sources), *shape])
        self._settle(sources, nodes.insert(before, aten.stack.default, (pieces,), whole))
        for each in sources:
            each.meta[nodes.RECOMPUTED] = True  # so that its other readers see the same numbers

    def replace(self, members: Sequence[Node], batch: Node) -> None:
        """Each member becomes a view of its share of `batch`."""
        self._settle(members, batch)
        batch.meta[nodes.TWINS] = tuple(map(nodes.source, members[1:]))
        for each in members:
            x, offset = example(each), self._homes[each].offset
            each.target, each.kwargs = storage.part, {}
            each.args = (batch, list(x.shape), list(x.stride()), offset)

    def _settle(self, sources: Sequence[Node], stack: Node) -> None:
        self.made.add(stack)
        for k, source in enumerate(sources):
            self._homes[source] = Place(stack, k * example(source).numel())

    def joined(self, operands: Sequence[Node], rank: int, before: Node) -> Node:
        """Evenly spaced `operands` as one view, with `rank` dimensions after that of the batch."""
        x, (first, second) = example(operands[0]), map(self.place, operands[:2])
        assert first is not None and second is not None
        shape = [len(operands), *[1] * (rank - x.ndim), *x.shape]
        strides = [second.offset - first.offset, *[x.numel()] * (rank - x.ndim), *x.stride()]
        arguments = (first.owner, shape, strides, first.offset)
        return nodes.insert(before, storage.part, arguments, nodes.example(x, shape, strides))
