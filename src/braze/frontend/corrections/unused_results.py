"""Gives a result that the loss does not use no gradient at all, as eager does.

To autograd a compiled graph is one op, which gets zeros for such a result. An input that only that
result reads would then get zeros in place of None, and an infinite derivative would make NaN. So
the backward graph is given None, and what only that tangent reaches is cut out of it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from braze.frontend import nodes, private

aten = torch.ops.aten

_REACHED_BY = "braze_reached_by"  # a key of a node's `meta`: a bit for each tangent's position


def pass_none(function: Any) -> None:
    """`function` is AOTAutograd's. It cannot take apart a tensor subclass that is None."""
    with private.optional("leaving out the gradients of unused results"):
        if function.maybe_subclass_metadata is not None or function.metadata.tokens:
            return
        forward, key = function.forward, function._compiled_autograd_key

        def without_zeros(ctx: Any, *inputs: Any) -> Any:
            ctx.set_materialize_grads(False)
            return forward(ctx, *inputs)

        def with_zeros(ctx: Any) -> Any:
            """Compiled autograd asks for this before it traces the whole backward graph."""
            ctx.set_materialize_grads(True)
            return key(ctx)

        function.forward = staticmethod(without_zeros)
        function._compiled_autograd_key = staticmethod(with_zeros)


def tangents_of(graph: Graph) -> tuple[int, ...]:
    """Their positions among the inputs of a backward graph."""
    inputs = enumerate(graph.find_nodes(op="placeholder"))
    return tuple(k for k, node in inputs if node.name.startswith("tangents"))


def mark_reached(graph: Graph) -> None:
    """Eager runs all of an op's backward formula if any of its results has a gradient.

    A formula's nodes share a sequence number, but so may the sum that its result is added to.
    """
    inputs = graph.find_nodes(op="placeholder")
    formulas: dict[Node, object] = {inputs[k]: inputs[k] for k in tangents_of(graph)}
    reached = defaultdict[object, int](int, {inputs[k]: 1 << k for k in tangents_of(graph)})
    for node in graph.nodes:
        if node.op != "output" and any(x in formulas for x in node.all_input_nodes):
            is_apart = node.meta.get("is_gradient_acc") or node.meta.get("seq_nr") is None
            formulas[node] = node if is_apart else node.meta["seq_nr"]
    before = None
    while before != (before := dict(reached)):
        for node, formula in formulas.items():
            for operand in filter(formulas.__contains__, node.all_input_nodes):
                reached[formula] |= reached[formulas[operand]]
    for node, formula in formulas.items():
        node.meta[_REACHED_BY] = reached[formula]


def without_tangents(module: GraphModule, marked: Graph, missing: Collection[int]) -> GraphModule:
    """A copy of the graph that lacks those inputs, and returns None where only they had a part."""
    graph, present = Graph(), ~sum(1 << k for k in missing)
    graph.output(graph.graph_copy(marked, {}))
    dead = [node for node in graph.nodes if not node.meta.get(_REACHED_BY, -1) & present]
    gone = set(dead)
    for node in dead:
        while user := next((x for x in node.users if x not in gone), None):
            if user.op == "output":
                user.args = ([None if x is node else x for x in user.args[0]],)
            elif (other := _other_term(user, node)) is not None:
                user.replace_all_uses_with(other)
                graph.erase_node(user)
            else:
                user.replace_input_with(node, _zeros_like(node, user))
    for node in reversed(dead):
        graph.erase_node(node)
    return GraphModule(module, graph)


def _other_term(total: Node, zero: Node) -> Node | None:
    """What `total` adds to `zero`, if that could stand in for it."""
    others = [x for x in total.all_input_nodes if x is not zero]
    if total.target is not aten.add.Tensor or total.kwargs or len(others) != 1:
        return None
    return others[0] if _layout(others[0].meta["val"]) == _layout(total.meta["val"]) else None


def _layout(x: Any) -> str:
    """As text, since comparing symbolic sizes would add guards."""
    is_strided = isinstance(x, torch.Tensor) and x.layout is torch.strided
    return str((x.dtype, x.shape, x.stride(), x.storage_offset()) if is_strided else id(x))


def _zeros_like(node: Node, before: Node) -> Node:
    like = node.meta["val"]
    kind, example = {"dtype": like.dtype, "device": like.device}, nodes.example(like, like.shape)
    zeros = nodes.insert(before, aten.full.default, ([], 0), example, kind)
    zeros.update_arg(0, [*like.shape])  # FX warns of a new node with symbolic sizes
    return zeros
