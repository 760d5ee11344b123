"""Applies a rule to a node: its operands become views, and each result a value of its own."""

from __future__ import annotations

import operator
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from braze.frontend import nodes, storage
from braze.frontend.symbols import Symbols
from braze.ir import expr as ex
from braze.ir.expr import Value
from braze.ir.graph import Stage, Window
from braze.ir.host import map_leaves
from braze.ir.types import F64, FORMATS, I32, LOADABLE
from braze.lower.builder import Builder, Like, Result, Rule, Unsupported, View
from braze.lower.calls import read_bits
from braze.lower.layouts import TracedLayouts

aten = torch.ops.aten

DEVICES = ("cpu", "cuda")
MAX_RANK = 64  # as in executor.c
TAKE_EMPTY = (
    aten._embedding_bag_backward.default,
    aten.cat.default,
    aten.log_sigmoid_backward.default,
    aten.native_batch_norm_backward.default,
    aten.slice_backward.default,
)
COMPARISONS = {
    getattr(aten, x) for x in ("eq", "ne", "lt", "le", "gt", "ge", "isinf", "isposinf", "isneginf")
}
COPIES = (aten._to_copy.default, aten.clone.default, torch.ops.prims.convert_element_type.default)


def is_strided(x: object) -> bool:
    """Whether `x` is a tensor whose elements lie plainly in memory."""
    if not isinstance(x, Tensor) or x.layout != torch.strided or x.device.type not in DEVICES:
        return False
    return not (x.is_quantized or x.is_nested or x.is_neg() or x.is_conj() or x.ndim > MAX_RANK)


def require_lowerable(node: Node, dtypes: Container[torch.dtype] = FORMATS) -> None:
    examples = nodes.leaves([source.meta.get("val") for source in (node, *node.all_input_nodes)])
    for tensor in (x for x in examples if isinstance(x, Tensor)):
        if not is_strided(tensor):
            raise Unsupported("a tensor is not a plain strided one on the CPU or a GPU")
        if tensor.dtype not in dtypes:
            raise Unsupported(f"{tensor.dtype} is not lowered")


def compared(graph: Graph) -> set[Node]:
    """The nodes whose results a comparison reads, such as the one that finds a maximum's place."""
    roots = storage.Roots()
    tests = (x for x in graph.nodes if getattr(x.target, "overloadpacket", None) in COMPARISONS)
    found = (roots[operand] for test in tests for operand in test.all_input_nodes)
    return {x.all_input_nodes[0] if x.target is operator.getitem else x for x in found}


class Stages:
    def __init__(self, builder: Builder, layouts: TracedLayouts, symbols: Symbols) -> None:
        self.returned: set[Node] = set()  # the nodes whose results must get their traced strides
        self.compared: set[Node] = set()
        self._b = builder
        self._layouts = layouts
        self._symbols = symbols

    def apply(self, rule: Rule, node: Node, args: Any, kwargs: Any) -> Any:
        require_lowerable(node, LOADABLE if self._may_convert_fp8(node) else FORMATS)
        b, examples = self._b, nodes.leaves(node.meta["val"])
        likes = [self._layouts.like(x) if isinstance(x, Tensor) else None for x in examples]
        if 0 in next(like for like in likes if like is not None).shape:
            raise Unsupported("its result is empty")
        devices = {like.device for like in likes if like is not None}
        if len(devices) != 1:
            raise Unsupported("its results are not on one device")
        (device,) = devices
        first = len(b.steps)
        args, kwargs = map_leaves(lambda x: self._view(x, device, node), (args, kwargs))
        b.device, b.likes = device, likes
        found = rule(b, *args, **kwargs)
        results = found if isinstance(found, Sequence) else [found]
        unclaimed = {value for step in b.steps[first:] for value in step.writes}
        windows = [
            self._result(node, result, like, unclaimed)
            for result, like in zip(results, likes, strict=True)
        ]
        if node.meta.get(nodes.RECOMPUTED) or node in self.compared:
            self._round_always({window.value for window in windows if window}, first)
        return windows if isinstance(node.meta["val"], list | tuple) else windows[0]

    def _may_convert_fp8(self, node: Node) -> bool:
        if node.target not in COPIES:
            return False
        source, copy = (each.meta["val"] for each in (node.all_input_nodes[0], node))
        if not (is_strided(source) and is_strided(copy) and source.device == copy.device):
            return False
        self._b.device = copy.device
        return self._b.target.converts_fp8

    def _view(self, item: Any, device: torch.device, node: Node) -> Any:
        if not isinstance(item, Window):
            return item
        if 0 in item.shape and node.target not in TAKE_EMPTY:
            raise Unsupported("an operand is empty")
        if item.value.device == device:
            return self._layouts.view(item)
        if item.shape or item.value.device.type != "cpu":
            raise Unsupported("it moves data between devices")
        return self._by_value(item)

    def _by_value(self, scalar: Window) -> View:
        """A CPU scalar as a parameter of GPU kernels. The executor reads its bits."""
        b, dtype = self._b, scalar.value.dtype
        b.device = scalar.value.device
        view = self._layouts.view(scalar)
        if dtype.is_floating_point and FORMATS[dtype].is_narrow:
            view = b.compute((), view.at, torch.float32)
        bits = self._symbols.fresh()
        read_bits(b, b.strided(view, ()), bits)
        whole = ex.index(bits.size)
        if not dtype.is_floating_point:
            return View((), dtype, ex.rounded(whole, dtype))
        whole = whole if view.type is F64 else ex.cast(whole, I32)
        return View((), dtype, ex.apply(f"bits_{view.type.value}", whole))

    def _result(
        self, node: Node, result: Result, like: Like | None, unclaimed: set[Value]
    ) -> Window | None:
        """Give `result` a value of its own, so that no two results share storage."""
        if like is None:
            return None
        if result is None:
            raise Unsupported("it has a result that braze does not compute")
        value = result.whole if isinstance(result, View) else None
        if value is not None and value in unclaimed and like.fits(value):
            unclaimed.remove(value)
            window = self._layouts.computed(value, like)
        else:
            window = self._layouts.stored(result.at if isinstance(result, View) else result, like)
        if node in self.returned:
            self._b.strides.setdefault(window.value, like.strides)
        return window

    def _round_always(self, values: set[Value], first: int) -> None:
        """What is computed twice, or compared, must agree with a copy of it that is stored."""
        steps = self._b.steps
        for position in range(first, len(steps)):
            if isinstance(step := steps[position], Stage) and step.store.out in values:
                steps[position] = replace(step, rounds=True)
