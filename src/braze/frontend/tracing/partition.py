"""Cuts a joint graph into forward and backward, where `recompute.py` finds that cheapest."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Container
from typing import Any

import networkx
import torch
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import Graph, GraphModule

from braze.frontend import checkpoints, nodes, overheads, storage
from braze.frontend.attention import Judge, note_boolean_masks
from braze.frontend.corrections.cudnn_plans import keep_plans_apart
from braze.frontend.corrections.gradients import mark_written_in_backward
from braze.frontend.tracing.dropout import seed_attention
from braze.frontend.tracing.mincut import SOURCE, Network, Unbounded
from braze.frontend.tracing.operands import shrink_operands
from braze.frontend.tracing.passes import run_passes
from braze.frontend.tracing.recompute import has_budget, mark_recomputed
from braze.frontend.tracing.saved import save_aligned_rows, save_channels_last
from braze.frontend.tracing.statistics import restore_norms

aten = torch.ops.aten

_SOFTMAX_GRADIENT = aten._softmax_backward_data.default


def partition(
    joint: GraphModule,
    inputs: Any,
    *,
    lowered: Container[Any],
    eager_random: bool,
    fuses: Judge | None,
    **kwargs: Any,
) -> tuple[GraphModule, GraphModule]:
    _drop_detaches(joint.graph)
    run_passes(joint)
    if fuses is not None and joint.graph.find_nodes(op="call_function", target=_SOFTMAX_GRADIENT):
        from braze.frontend.tracing.written.rewriting import fuse_attention

        fuse_attention(joint, lowered, fuses)
    note_boolean_masks(joint.graph)
    keep_plans_apart(joint.graph, eager_random=eager_random)
    checkpoints.seed_recomputed_ops(joint.graph, eager_random=eager_random)
    shrink_operands(joint.graph)
    bans = not has_budget(joint.graph)
    weights = set(kwargs.get("static_lifetime_input_indices") or ())
    mark_recomputed(joint.graph, kwargs["num_fwd_outputs"], weights, lowered, bans=bans)
    if bans and not eager_random:
        seed_attention(joint.graph)
    by_torch = functools.partial(min_cut_rematerialization_partition, joint, inputs, **kwargs)
    solver = functools.partial(minimum_cut, networkx.minimum_cut)
    with overheads.replaced(networkx, "minimum_cut", solver):
        forward, backward = overheads.lazily_coded(by_torch)
    checkpoints.refuse_redrawing(backward)
    mark_written_in_backward(forward.graph, backward.graph)
    storage.mark_borrowed(forward.graph, backward.graph, kwargs["num_fwd_outputs"])
    for module in (forward, backward):
        checkpoints.finish_random_ops(module.graph)
    computed = {node.name: node for node in forward.graph.nodes if node.op == "call_function"}
    for node in backward.graph.nodes:
        if node.op == "call_function" and node.name in computed:
            node.meta[nodes.RECOMPUTED] = computed[node.name].meta[nodes.RECOMPUTED] = True
    restore_norms(forward.graph)
    save_channels_last(forward, backward)
    save_aligned_rows(forward, backward)
    return forward, backward


def minimum_cut(original: Callable[..., Any], graph: Any, source: Any, sink: Any) -> Any:
    """What the `original` of networkx gives for torch's network, in a twentieth of the time."""
    network, edges = Network(), list(graph.edges(data="capacity", default=math.inf))
    for tail, head, capacity in edges:
        network.connect(SOURCE if tail == source else tail, head, capacity)
    needed = [tail for tail, head, capacity in edges if head == sink and capacity == math.inf]
    try:
        late = network.cut([*needed, sink])
    except Unbounded:  # torch explains the original's error
        return original(graph, source, sink)
    cost = sum(capacity for tail, head, capacity in edges if head in late and tail not in late)
    return cost, (set(graph) - late, late)


def _drop_detaches(graph: Graph) -> None:
    """Autograd detaches each output that it saves, and min-cut recomputes nothing behind that."""
    for node in graph.find_nodes(op="call_function", target=aten.detach.default):
        if all(user.op != "output" for user in node.users):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
