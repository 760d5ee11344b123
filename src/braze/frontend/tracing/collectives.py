"""Functional collectives: each is issued as early, and awaited as late, as memory allows.

Collectives keep their order among themselves and among other effects, so ranks that traced the
same sequence still agree on it, however their graphs differ otherwise.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import Graph, Node

from braze.frontend import nodes

_NAMESPACE = "_c10d_functional"
_WAIT = f"{_NAMESPACE}.wait_tensor.default"


def is_communication(target: Any) -> bool:
    return isinstance(target, OpOverload) and target.namespace == _NAMESPACE


def overlap_communication(graph: Graph) -> None:
    """A collective overtakes the work since the previous effect, and no more than that.

    A run of all-gathers is thus fetched one ahead, not all at once.
    """
    if not any(map(_is_wait, graph.nodes)):
        return
    schedule = _Schedule()
    for node in graph.nodes:
        if _is_wait(node) or nodes.is_movable(node):
            schedule.pending[node] = None
        elif _may_write(node):
            schedule.place(schedule.pending, then=node)
        elif node.op == "call_function":
            needed = schedule.needed_by([node])
            if not is_communication(node.target) or any(map(_is_wait, needed)):
                needed |= schedule.ready()
            schedule.place(needed, then=node)
            if is_communication(node.target):
                work = [other for other in schedule.pending if not _is_wait(other)]
                schedule.place(schedule.needed_by(work).union(work))
    output = schedule.order.pop()
    for node in schedule.order:
        output.prepend(node)


class _Schedule:
    def __init__(self) -> None:
        self.order: list[Node] = []
        self.pending: dict[Node, None] = {}  # passed over so far, in the graph's order

    def needed_by(self, users: Iterable[Node]) -> set[Node]:
        found: set[Node] = set()
        stack = list(users)
        while stack:
            new = {x for x in stack.pop().all_input_nodes if x in self.pending} - found
            found |= new
            stack += new
        return found

    def ready(self) -> set[Node]:
        """What can run without waiting."""
        blocked: set[Node] = set()
        for node in self.pending:
            if _is_wait(node) or not blocked.isdisjoint(node.all_input_nodes):
                blocked.add(node)
        return self.pending.keys() - blocked

    def place(self, chosen: Collection[Node], then: Node | None = None) -> None:
        """What is ready goes first. A wait goes just before its first user, or else last."""
        ready = self.ready()
        batch = [node for node in self.pending if node in chosen]
        for node in sorted(batch, key=lambda node: (node not in ready, _is_wait(node))):
            self._place_after_waits(node)
        self.order += [] if then is None else [then]

    def _place_after_waits(self, node: Node) -> None:
        if node in self.pending:
            del self.pending[node]
            for operand in node.all_input_nodes:
                self._place_after_waits(operand)
            self.order.append(node)


def _is_wait(node: Node) -> bool:
    return is_communication(node.target) and str(node.target) == _WAIT


def _may_write(node: Node) -> bool:
    """A collective may still be reading its operand, so such a node follows all waits."""
    if node.op != "call_function":
        return node.op == "output"
    return not isinstance(node.target, OpOverload) or node.target._schema.is_mutable


def _of_contiguous(op: Any) -> Callable[..., Any]:
    def decompose(operand: Tensor | list[Tensor], *args: Any) -> Any:
        if isinstance(operand, Tensor):
            return NotImplemented if operand.is_contiguous() else op(operand.contiguous(), *args)
        packed = all(x.is_contiguous() for x in operand)
        return NotImplemented if packed else op([x.contiguous() for x in operand], *args)

    return decompose


# These return contiguous tensors, but their fake kernels keep the operand's strides. Restriding
# such a result would read it before it has arrived.
WITH_CONTIGUOUS_OPERANDS: Mapping[Any, Callable[..., Any]] = {
    op.default: _of_contiguous(op.default)
    for name in ("all_reduce_coalesced", "broadcast")
    if (op := getattr(getattr(torch.ops, _NAMESPACE), name, None)) is not None
}
