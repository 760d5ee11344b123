"""Writes through `unfold`.

Tracing undoes that view with `unfold_backward`, which zeroes the elements that no window holds. So
each `unfold` is taken of a slice of everything. Undoing the slice then shows the tensor that was
written to, from which those elements can be had.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule

from braze.frontend import nodes

aten = torch.ops.aten

_UNFOLDS = ("unfold", Tensor.unfold, aten.unfold, aten.unfold.default)


def mark_windows(module: GraphModule) -> None:
    """For Dynamo's graph."""
    for owner in nodes.graph_modules(module):
        calls = (node for node in owner.graph.nodes if node.op.startswith("call_"))
        if unfolds := [node for node in calls if node.target in _UNFOLDS]:
            for node in unfolds:
                _retarget(owner.graph, node, _unfold, node.args)
            owner.recompile()


def keep_between_windows(module: GraphModule) -> None:
    """For the ATen graph of one that was marked."""
    for owner in nodes.graph_modules(module):
        graph = owner.graph
        for undo in graph.find_nodes(op="call_function", target=aten.unfold_backward.default):
            windows, _, *placement = undo.args
            for user in undo.users:
                if user.target is aten.slice_scatter.default and user.args[1] is undo:
                    _retarget(graph, undo, with_windows, (user.args[0], windows, *placement))
                    break


def with_windows(base: Tensor, windows: Tensor, dim: int, size: int, step: int) -> Tensor:
    """A contiguous copy of `base`, whose windows hold `windows`. They do not overlap."""
    result = base.clone(memory_format=torch.contiguous_format)
    result.unfold(dim, size, step).copy_(windows)
    return result


def _unfold(x: Tensor, dimension: int, size: int, step: int) -> Tensor:
    whole: Tensor = aten.slice.Tensor(x, dimension) if x.ndim else x
    return whole.unfold(dimension, size, step)


def _retarget(graph: Graph, node: Any, function: Any, args: tuple[Any, ...]) -> None:
    with graph.inserting_before(node):
        new = graph.call_function(function, args, node.kwargs)
    node.replace_all_uses_with(new, propagate_meta=True)
    graph.erase_node(node)
