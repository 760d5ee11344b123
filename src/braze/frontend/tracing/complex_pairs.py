"""Computes complex tensors as pairs of real ones, so that their ops fuse.

A result is packed into a complex tensor again only if something else reads it, such as an FFT.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from braze.frontend import nodes, overrides, private, storage
from braze.frontend.tensors import without_autocast
from braze.frontend.tracing import inserting
from braze.frontend.tracing.complex_formulas import ARITHMETIC, LINEAR, RESHAPES, Pair

aten = torch.ops.aten

_PARTS = {torch.complex64: torch.float32, torch.complex128: torch.float64}
_CONVERSIONS = (aten._to_copy.default, aten.view_as_complex.default, aten.view_as_real.default)
_dispatch = private.Module("torch._dispatch.python")


def split_complex(module: GraphModule) -> None:
    graph = module.graph
    original, splitter = list(graph.nodes), _Splitter(nodes.escaping(graph))
    untouched = set(original)
    with private.optional("fusing complex ops"), _dispatch.enable_python_dispatcher():
        for node in filter(splitter.accepts, original):
            with torch.no_grad(), without_autocast(), node.meta["val"].fake_mode:
                splitter.split(node)
            untouched.remove(node)
    for node in reversed(graph.nodes):
        if node not in untouched and not node.users and nodes.is_pure(node.target):
            graph.erase_node(node)


def _is_complex(node: Node) -> bool:
    return isinstance(example := node.meta.get("val"), Tensor) and example.is_complex()


class _Splitter:
    def __init__(self, escaping: set[Node]) -> None:
        self._escaping = escaping
        self._fresh: set[Node] = set()  # packed from a pair
        self._writer = inserting.Inserting()
        self._pairs: dict[Node, tuple[Node, Node]] = {}

    def accepts(self, node: Node) -> bool:
        op, everything = node.target, (node, *node.all_input_nodes)
        if not (op in ARITHMETIC or op in LINEAR or op in _CONVERSIONS):
            return False
        tensors = [x for each in everything if isinstance(x := each.meta.get("val"), Tensor)]
        device, unknown = node.meta["val"].device, set(node.all_input_nodes) - self._pairs.keys()
        return (
            any(map(_is_complex, everything))
            and len(tensors) > 1
            and all(_is_plain(x) and x.device == device for x in tensors)
            and not any(_is_complex(x) and x.meta["val"].is_conj() for x in unknown)
            and not node.meta.get("unbacked_bindings")
            and not overrides.on_device(op, device.type)
            and self._gains(node)
        )

    def _gains(self, node: Node) -> bool:
        if node.target is aten.view_as_real.default:  # a copy would end an alias that is seen
            (source,) = node.all_input_nodes
            is_sole = len(source.users) == 1 and source in self._fresh
            return source in self._pairs and (is_sole or node not in self._escaping)
        if node.target is aten._to_copy.default:
            return _is_complex(node)
        if node.target in LINEAR:  # it must not promote a real operand, though it may index by one
            others = (x.meta["val"] for x in node.all_input_nodes if not _is_complex(x))
            is_mixed = any(isinstance(x, Tensor) and _may_be_data(node, x) for x in others)
            return _is_complex(node) and node.kwargs.get("dtype") is None and not is_mixed
        return True

    def split(self, node: Node) -> None:
        writer, traced = self._writer, node.meta["val"]
        writer.place = node
        with writer:
            found = self._computed(node)
            if not isinstance(found, Pair):
                whole = inserting.laid_out(found, traced)
            else:
                self._pairs[node] = parts = (writer.node(found.real), writer.node(found.imag))
                if nodes.may_alias(node.target):
                    return
                whole = _joined(found, traced)
                if node in self._escaping:  # autograd would forbid updating a view
                    whole = aten._unsafe_view(whole, writer.shape(whole))
        if storage.same_layout(whole, traced):
            node.replace_all_uses_with(new := writer.node(whole))
            if node in self._escaping:
                self._escaping.add(new)
            if isinstance(found, Pair):
                self._pairs[new] = parts
                self._fresh.add(new)

    def _computed(self, node: Node) -> Pair | Tensor:
        op: Any = node.target
        traced, first = node.meta["val"], node.all_input_nodes[0]
        like = traced if traced.is_complex() else first.meta["val"]
        if op is aten.view_as_complex.default:
            return Pair(*self._writer.example(first).unbind(-1))
        if op is aten.view_as_real.default:
            return torch.stack(self._pair(first, like), -1)
        if op is aten._to_copy.default:
            return self._pair(first, like)
        if op in ARITHMETIC:
            given = nodes.positional(op, node.args, node.kwargs)
            return ARITHMETIC[op](*(self._pair(x, like) for x in given))
        return Pair(*(self._part(node, k) for k in (0, 1)))

    def _part(self, node: Node, k: int) -> Any:
        """One of a linear op's result."""
        op: Any = node.target

        def operand(x: Node) -> Any:
            if not _is_complex(x):
                return self._writer.example(x)
            part = self._pair(x, node.meta["val"])[k]
            return inserting.packed(part, range(part.ndim)) if op in RESHAPES else part

        return op(*map_arg(node.args, operand), **map_arg(node.kwargs, operand))

    def _pair(self, x: Any, like: Tensor) -> Pair:
        """An operand, in the precision of the complex tensor `like`."""
        writer, dtype = self._writer, _PARTS[like.dtype]
        given = writer.example(x) if isinstance(x, Node) else x
        if not isinstance(given, Tensor):
            numbers = (given.real, given.imag) if isinstance(given, complex) else (given, 0)
            return Pair(*(aten.scalar_tensor(n, dtype=dtype, device=like.device) for n in numbers))
        if not given.is_complex():
            return Pair(real := given.to(dtype), torch.zeros_like(real))
        if x not in self._pairs:
            writer.add(aten.resolve_conj.default, (x,), {}, given)  # a tangent may come conjugated
            real, imag = torch.view_as_real(given).unbind(-1)
            self._pairs[x] = writer.node(real), writer.node(imag)
        return Pair(*(writer.example(part).to(dtype) for part in self._pairs[x]))


def _may_be_data(node: Node, x: Tensor) -> bool:
    if node.target is aten.where.self:
        return x is not node.all_input_nodes[0].meta["val"]
    return node.target not in (aten.gather.default, aten.index.Tensor, aten.index_select.default)


def _is_plain(x: Tensor) -> bool:
    is_empty = any(nodes.is_constant(n, 0) for n in x.shape)
    has_parts = x.dtype in _PARTS or not x.is_complex()
    return x.layout is torch.strided and has_parts and not (x.is_nested or x.is_neg() or is_empty)


def _joined(pair: Pair, like: Tensor) -> Tensor:
    order = inserting.stride_order(like)
    both = inserting.packed(torch.stack(pair, -1), [*order, like.ndim])
    return inserting.permuted(torch.view_as_complex(both), inserting.inverse(order))
