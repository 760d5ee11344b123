"""Mutations for which AOTAutograd would compute wrong gradients."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from braze.frontend import nodes, storage

aten = torch.ops.aten

_WRITTEN = "braze_written_in_backward"
MAY_CHANGE = "braze_may_change"  # a key of an input's `meta`


def mark_changeable(joint: Graph, rereading: Iterable[Node], costly: Container[Node]) -> None:
    """The caller may update an input before the backward pass, unless eager's nodes reread it.

    That is done to labels, to buffers such as a running mean, and through `.data` to weights. An
    input that needs a gradient and is `costly` to copy is left to autograd's check. So is one
    whose storage is read, which a copy would not have.
    """
    roots, output = storage.Roots(), joint.output_node()
    strided = (node for node in joint.nodes if "as_strided" in str(node.target))
    reread = {roots[x] for node in (*rereading, *strided) for x in node.all_input_nodes}
    results = zip(nodes.leaves(output.args[0]), output.meta.get("desc", ()), strict=False)
    gradients = [(x, getattr(_whole(what), "grad_of", None)) for x, what in results if x]
    trained = {owner for _, owner in gradients}
    reread.update(x for x, owner in gradients if owner)  # such as the offsets of a jagged one
    for node in joint.find_nodes(op="placeholder"):
        is_tensor = isinstance(node.meta.get("val"), Tensor) and "desc" in node.meta
        if is_tensor and node not in reread:
            node.meta[MAY_CHANGE] = node not in costly or _whole(node.meta["desc"]) not in trained


def _whole(description: Any) -> Any:
    """AOTAutograd describes each part of a tensor subclass by the whole, as its `base`."""
    while hasattr(description, "base"):
        description = description.base
    return description


def mark_written_in_backward(forward: Graph, backward: Graph) -> None:
    """Such an input must be saved itself."""
    written = {x.name for x in storage.mutated_inputs(backward)}
    for x in forward.find_nodes(op="placeholder"):
        x.meta[_WRITTEN] = x.name in written


def written_in_backward(forward: Graph, metadata: Any) -> set[int]:
    """The positions of those inputs."""
    inputs = forward.find_nodes(op="placeholder")[len(metadata.tokens) if metadata else 0 :]
    return {k for k, x in enumerate(inputs) if x.meta.get(_WRITTEN)}


def save_old_inputs(forward: Graph, metadata: Any) -> None:
    """The partitioner may have the backward read an input that is overwritten meanwhile.

    A copy is saved instead. `metadata` is AOTAutograd's.
    """
    if metadata is None:
        return
    inputs = forward.find_nodes(op="placeholder")[len(metadata.tokens) :]
    pairs = zip(inputs, metadata.input_info, strict=False)
    changing = [x for x, info in pairs if info.mutates_data]
    changing += (x for x in inputs if x.meta.get(MAY_CHANGE))
    mutated = {x for x in changing if not x.meta.get(_WRITTEN)}
    output = forward.output_node()
    outputs, roots = nodes.leaves(output.args[0]), storage.Roots()
    for position, saved in enumerate(outputs[metadata.num_forward :], metadata.num_forward):
        if roots[saved] in mutated:
            outputs[position] = _copy(saved)
    output.update_arg(0, tuple(outputs))


def _copy(node: Node) -> Node:
    example, before = node.meta["val"], node.next
    while before.op == "placeholder":
        before = before.next
    with example.fake_mode:
        return nodes.insert(before, aten.clone.default, (node,), example.clone())


def keep_history_of_views(module: GraphModule) -> None:
    """When traced, a foreach op that updates a view leaves it the history that it had before."""
    for part in nodes.graph_modules(module):
        updates = [node for node in part.graph.nodes if _updates_lists(node)]
        for node in updates:
            node.target, node.args = _through_copies, (_name(node), *node.args)
        if updates:
            part.recompile()


def _name(node: Node) -> str:
    return str(getattr(node.target, "__name__", "")).partition(".")[0]


def _updates_lists(node: Node) -> bool:
    return bool(node.args) and _name(node).startswith("_foreach_") and _name(node).endswith("_")


def _through_copies(name: str, tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
    operands = (x for x in nodes.leaves((tensors, args)) if isinstance(x, Tensor))
    records = torch.is_grad_enabled() and any(x.requires_grad for x in operands)
    stand_ins = [x.clone() if records and x._is_view() else x for x in tensors]
    getattr(torch, name)(stand_ins, *args, **kwargs)
    for x, stand_in in zip(tensors, stand_ins, strict=True):
        if stand_in is not x:
            x.copy_(stand_in)
    return tensors
