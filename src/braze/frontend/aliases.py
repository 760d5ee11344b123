"""Outputs that are views of a mutated input.

The graph returns them as views of the input's new value, which is a tensor of its own. AOTAutograd
then puts their strides and offsets on the input, which is wrong unless the two are laid out alike.
So the same views are taken of the input instead. That also saves storing the new value twice.
"""

from __future__ import annotations

from typing import Any

import torch
from torch._functorch._aot_autograd.schemas import OutputType
from torch.fx import Graph, Node, map_arg

from braze.frontend import nodes, storage

aten = torch.ops.aten


def take_views_of_inputs(graph: Graph, metadata: Any) -> None:
    """`graph` is a forward or an inference graph, and `metadata` is AOTAutograd's."""
    if metadata is None:
        return
    output, tokens = graph.output_node(), len(metadata.tokens)
    inputs = graph.find_nodes(op="placeholder")[tokens:]
    results = nodes.leaves(output.args[0])
    written_later = metadata.mutated_inp_runtime_indices
    new_values = dict(zip((inputs[k] for k in written_later), results[tokens:], strict=False))
    for copy in graph.find_nodes(op="call_function", target=aten.copy_.default):
        new_values[copy.args[0]] = copy.args[1]
    replaced = []
    for position, info in enumerate(metadata.output_info, tokens + len(written_later)):
        if info.output_type is not OutputType.alias_of_input:
            continue
        base = inputs[info.base_idx]
        if views := _views_between(new_values.get(base), results[position]):
            results[position] = _replayed(views, base, output)
            replaced += views
    output.update_arg(0, tuple(results))
    for view in sorted(set(replaced), reverse=True):
        if not view.users:
            graph.erase_node(view)


def _views_between(base: Node | None, view: Node | None) -> list[Node]:
    """The steps from `base` to `view`; none if it is no view of that."""
    steps: list[Node] = []
    while view is not None and view is not base:
        steps.append(view)
        view = storage.viewed(view)
    return [] if view is None else steps[::-1]


def _replayed(views: list[Node], base: Node, before: Node) -> Node:
    mode = base.meta["val"].fake_mode
    for view in views:
        op: Any = view.target
        args = (base, *view.args[1:])
        examples, options = map_arg((args, view.kwargs), lambda node: node.meta["val"])
        with mode:
            base = nodes.insert(before, op, args, op(*examples, **options), view.kwargs)
    return base
