"""Finds the calls of modules in Dynamo's graph that would all be traced to the same ATen ops."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from braze.errors import Unstorable
from braze.frontend import nodes
from braze.frontend.caching import custom_ops, keys
from braze.frontend.nodes import example_value
from braze.frontend.tensors import storage_address

FEWEST_LAYERS = 4  # two of them are traced in any case
FEWEST_NODES = 8  # standing in for a layer costs about as much as tracing a few


class Layout(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    storage_bytes: int

    @staticmethod
    def of(x: Tensor) -> Layout:
        size = x.untyped_storage().nbytes()
        return Layout(x.dtype, x.device, tuple(x.shape), x.stride(), int(x.storage_offset()), size)


@dataclass(frozen=True, eq=False)
class Layer:
    body: Sequence[Node]  # which follow each other in the graph
    inputs: Sequence[Node]
    outputs: Sequence[Node]

    @staticmethod
    def of(body: Sequence[Node]) -> Layer:
        own = set(body)
        inputs = dict.fromkeys(x for node in body for x in node.all_input_nodes if x not in own)
        return Layer(body, list(inputs), [node for node in body if not own.issuperset(node.users)])


def repeated(module: GraphModule) -> list[list[Layer]]:
    """Groups of equal layers, each in the graph's order. The outermost modules are preferred."""
    calls = [node for node in module.graph.nodes if node.op not in ("placeholder", "output")]
    # A node without a value, such as the start of an autocast block, may change what follows.
    changes = itertools.accumulate(example_value(node) is None for node in calls)
    states, groups = dict(zip(calls, changes, strict=True)), []
    runs, depth = [calls], 0
    while runs:
        found = collections.defaultdict(list)
        bodies = [body for run in runs for body in _by_module(run, depth)]
        lengths = collections.Counter(map(len, bodies))
        for layer in map(Layer.of, bodies):
            may_repeat = lengths[len(layer.body)] >= FEWEST_LAYERS
            found[_signature(module, layer, states) if may_repeat else None].append(layer)
        runs, depth = [], depth + 1
        for signature, layers in found.items():
            if signature is not None and len(layers) >= FEWEST_LAYERS:
                groups.append(layers)
            else:
                runs += [list(layer.body) for layer in layers]
    return groups


def _by_module(run: Sequence[Node], depth: int) -> Iterator[list[Node]]:
    def call(node: Node) -> str | None:
        return next(itertools.islice(node.meta.get("nn_module_stack", ()), depth, None), None)

    for name, group in itertools.groupby(run, call):
        if name is not None and len(body := list(group)) >= FEWEST_NODES:
            yield body


def _signature(module: GraphModule, layer: Layer, states: Mapping[Node, int]) -> Hashable:
    """None unless the layer is a pure function of tensors, of which it returns no alias."""
    if not layer.outputs or not _is_isolated(layer):
        return None
    names = {node: f"%{k}" for k, node in enumerate((*layer.inputs, *layer.body))}
    try:
        lines = tuple(keys.line(module, node, names) for node in layer.body)
    except Unstorable:  # it calls code that may do otherwise each time
        return None
    edges = [(names[x], example_value(x)) for x in (*layer.inputs, *layer.outputs)]
    return states[layer.body[0]], lines, *((k, Layout.of(x), x.requires_grad) for k, x in edges)


def _is_isolated(layer: Layer) -> bool:
    own = set(layer.body)
    inputs, outputs = ([example_value(node) for node in x] for x in (layer.inputs, layer.outputs))
    if not all(_is_plain(x) and not x._version for x in (*inputs, *outputs)):  # none is mutated
        return False
    for node in layer.body:
        is_builtin = not custom_ops.is_one(node.target) and not nodes.higher_order_name(node.target)
        if node.op == "get_attr" or not is_builtin or example_value(node) is None:
            return False
    # Gradients from within and from elsewhere would be added up in another order.
    if any(example_value(x).requires_grad and not own.issuperset(x.users) for x in layer.inputs):
        return False
    # AOTAutograd must see that a result of the graph is a view.
    if any(
        example_value(x)._is_view() and user.op == "output"
        for x in layer.outputs
        for user in x.users
    ):
        return False
    new = set(map(storage_address, outputs))
    return len(new) == len(outputs) and new.isdisjoint(map(storage_address, inputs))


def _is_plain(x: Any) -> bool:
    if type(x) is not torch._subclasses.FakeTensor or x.layout is not torch.strided:
        return False
    is_unusual = x.is_conj() or x.is_neg() or x.is_nested or x.is_quantized or x.is_inference()
    return not is_unusual and x.constant is None and not x._has_symbolic_sizes_strides
