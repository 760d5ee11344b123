"""Saves tensors in the layout that kernels want them in, where that is not the traced one.

Both graphs get a `contiguous`, so each still means what it did and compiles by itself. That op
copies nothing where the elements already lie as it asks.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from braze.frontend import nodes, storage

aten = torch.ops.aten

SHORTEST_PADDED = 2048  # bytes of a row; the gradient's rows are then padded to whole lines too
VECTOR_BYTES, LINE_BYTES = 16, 128

_MATRIX_PRODUCTS = (aten.addmm.default, aten.mm.default)
_ALONG_ROWS = (aten._to_copy.default, aten.amax.default, aten.sum.dim_IntList)


def save_channels_last(forward: GraphModule, backward: GraphModule) -> None:
    """The tensors around convolutions, which would otherwise be copied in each pass.

    Leaves alone an input, a view, and a tensor whose storage is returned twice.
    """
    if not forward.graph.find_nodes(op="call_function", target=aten.convolution.default):
        return
    output, roots, turned = forward.graph.output_node(), storage.Roots(), dict[Node, Node]()
    returned = Counter(roots[x] for x in nodes.leaves(output.args) if isinstance(x, Node))
    received = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    start = next(node for node in backward.graph.nodes if node.op != "placeholder")
    for node in _around_convolutions(forward):
        if node.op != "call_function" or returned[node] != 1 or node.name not in received:
            continue
        if (example := _channels_last(node.meta["val"])) is None:
            continue
        turned[node] = _contiguous(output, node, torch.channels_last, example)
        _relay(received[node.name], example, start)
    output.update_arg(0, map_arg(output.args[0], lambda node: turned.get(node, node)))
    forward.recompile()
    backward.recompile()


def save_aligned_rows(forward: GraphModule, backward: GraphModule) -> None:
    """A GPU's product with odd rows, such as logits over 30,522 words, if only kernels read it.

    Its gradient's rows are padded for the products that read them, and can then take its place.
    """
    output, roots = forward.graph.output_node(), storage.Roots()
    returned = Counter(roots[x] for x in nodes.leaves(output.args) if isinstance(x, Node))
    start = next(node for node in backward.graph.nodes if node.op != "placeholder")
    received = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    for node in output.all_input_nodes:
        saved = received.get(node.name)
        if node.target not in _MATRIX_PRODUCTS or returned[node] != 1 or saved is None:
            continue
        example = _with_aligned_rows(node.meta["val"])
        if example is not None and _is_read_by_kernels(node) and _is_read_by_kernels(saved):
            output.replace_input_with(_relay(node, example, node.next), node)
            _relay(saved, example, start)


def _relay(x: Node, example: Any, before: Node) -> Node:
    """Gives `x` the layout of `example`. Its readers get a node that has the traced one."""
    restored = _contiguous(before, x, torch.contiguous_format, x.meta["val"])
    x.replace_all_uses_with(restored)
    restored.update_arg(0, x)
    x.meta["val"] = example
    return restored


def _with_aligned_rows(traced: Any) -> Any:
    length, width = traced.shape[1], traced.dtype.itemsize
    if not (traced.is_cuda and traced.layout is torch.strided and isinstance(length, int)):
        return None
    if length * width < SHORTEST_PADDED or length * width % VECTOR_BYTES == 0:
        return None
    return nodes.example(traced, traced.shape, (length + -length % (LINE_BYTES // width), 1))


def _is_read_by_kernels(node: Node) -> bool:
    """A library would need a copy with the traced strides."""

    def is_kernel(user: Node) -> bool:
        if storage.viewed(user) is node:
            return user.target is not aten.as_strided.default and _is_read_by_kernels(user)
        return user.op == "output" or nodes.is_pointwise(user.target) or user.target in _ALONG_ROWS

    return all(map(is_kernel, node.users))


def _around_convolutions(forward: GraphModule) -> list[Node]:
    """The images that they read, their results, and the images that are computed from those."""
    images: dict[Node, None] = {}
    following: set[Node] = set()
    for node in forward.graph.nodes:
        example = next(iter(nodes.leaves(node.meta.get("val"))), None)
        if not isinstance(example, Tensor) or example.ndim != 4 or storage.viewed(node):
            continue
        convolves = node.target is aten.convolution.default and example.dtype is not torch.float64
        if convolves:
            images[node.all_input_nodes[0]] = None
        if convolves or not following.isdisjoint(node.all_input_nodes):
            following.add(node)
            images[node] = None
    return list(images)


def _channels_last(traced: Any) -> Any:
    """An example in that layout, if `traced` is a contiguous image that differs from it."""
    if not isinstance(traced, Tensor) or traced.layout is not torch.strided:
        return None
    _, channels, height, width = traced.shape
    strides = (height * width * channels, 1, width * channels, channels)
    turned, plain = (nodes.example(traced, traced.shape, each) for each in (strides, None))
    differs = storage.same_layout(traced, plain) and not storage.same_layout(traced, turned)
    return turned if differs else None


def _contiguous(before: Node, x: Node, layout: torch.memory_format, example: Any) -> Node:
    return nodes.insert(before, aten.contiguous.default, (x,), example, {"memory_format": layout})
