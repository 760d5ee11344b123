"""Which inputs of a graph are weights: parameters, and the buffers of modules."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from braze.frontend import private
from braze.frontend.inputs import held

WEIGHT = "braze_weight"  # a key of an input's `meta`


def among_inputs(module: GraphModule, inputs: Sequence[Any]) -> list[int]:
    """Of Dynamo's graph: positions among the tensors that it holds, and then its arguments.
    It holds every weight while Inductor's `freezing` is on.

    That a tensor has a fixed address, as a cache may, is not enough. A module may write to its
    buffers in another graph, which an inference tensor would not show.
    """
    if any(isinstance(x, list | tuple | dict) for x in inputs):
        return []
    own, named = held(module), getattr(module, "_param_name_to_source", {})
    arguments = module.graph.find_nodes(op="placeholder")
    sources = (*map(named.get, own), *(getattr(n, "_dynamo_source", None) for n in arguments))
    return [
        k
        for k, (x, source) in enumerate(zip((*own.values(), *inputs), sources, strict=True))
        if isinstance(x, torch.nn.Parameter) or (_is_buffer(source) and not x.is_inference())
    ]


def _is_buffer(source: object) -> bool:
    return getattr(getattr(source, "base", None), "member", None) == "_buffers"


def mark(graph: GraphModule, module: GraphModule, positions: Container[int]) -> None:
    """The inputs of an ATen `graph` that was traced from `module`. Tracing may merge and unwrap."""
    own = {name: k for k, name in enumerate(held(module))}
    with private.optional("freezing weights"):
        kinds = torch._functorch._aot_autograd.descriptors
        for k, node in enumerate(graph.graph.find_nodes(op="placeholder")):
            source = node.meta.get("desc", kinds.PlainAOTInput(k - len(own)))
            while isinstance(source, kinds.SubclassGetAttrAOTInput):
                source = source.base
            if isinstance(source, kinds.PlainAOTInput):
                node.meta[WEIGHT] = source.idx + len(own) in positions
            elif isinstance(source, kinds.ParamAOTInput | kinds.BufferAOTInput):
                node.meta[WEIGHT] = own.get(source.target) in positions


def marked(graph: GraphModule) -> dict[int, Node]:
    """By position."""
    inputs = enumerate(graph.graph.find_nodes(op="placeholder"))
    return {k: node for k, node in inputs if node.meta.get(WEIGHT)}
