"""From an ATen graph to stages and calls, a node at a time."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from braze import sizes
from braze.frontend import nodes
from braze.frontend.symbols import Symbolic, Symbols
from braze.ir import expr as ex
from braze.ir.expr import Value
from braze.ir.graph import (
    Call,
    Fact,
    Graph,
    Interface,
    Number,
    Opaque,
    Origin,
    Port,
    Stage,
    Store,
    Window,
    coordinates,
    only_axes,
)
from braze.ir.types import F64, FORMATS, I32
from braze.lower.builder import Builder, Like, Result, Rule, Unsupported, View
from braze.lower.calls import LIBRARY, add_call, map_leaves, read_bits
from braze.lower.layouts import VIEWS, TracedLayouts

aten = torch.ops.aten

DEVICES = ("cpu", "cuda")
MAX_RANK = 64  # as in executor.c
TAKE_EMPTY = (
    aten.cat.default,
    aten.log_sigmoid_backward.default,
    aten.native_batch_norm_backward.default,
)


class Lowering:
    """Lowers one graph. In `_env`, a tensor is a `Window` with its traced strides."""

    def __init__(self, module: GraphModule, rules: Mapping[Any, Rule], builder: Builder) -> None:
        self._module = module
        self._rules = rules
        self._b = builder
        self._layouts = TracedLayouts(self._b)
        self._symbols = Symbols(self._evaluate)
        self._env: dict[Node, Any] = {}
        self._constants: dict[Port, object] = {}
        self._facts: list[Fact] = []
        self._returned = _returned_storage(module)
        self._given: set[Value] = set()
        self._mutated: set[Value] = set()

    def run(self) -> Graph:
        graph = self._module.graph
        self._b.origin = Origin("input", "input")
        inputs = self._inputs(graph.find_nodes(op="placeholder"))
        for node in graph.nodes:
            if node.op == "get_attr":
                self._env[node] = self._constant(node)
            elif node.op == "call_function":
                self._env[node] = self._call_function(node)
        (returned,) = graph.output_node().args
        assert isinstance(returned, Sequence)
        outputs = tuple(self._output(self._argument(item)) for item in returned)
        interface = Interface(
            inputs, outputs, self._constants, tuple(self._facts), frozenset(self._mutated)
        )
        return Graph(interface, tuple(self._b.steps), self._b.strides)

    def _inputs(self, placeholders: Sequence[Node]) -> tuple[Port, ...]:
        examples = {node: node.meta.get("val") for node in placeholders}
        ports: dict[Node, Port] = {
            node: self._symbols.bind(example)
            for node, example in examples.items()
            if isinstance(example, Symbolic)
        }
        for node, example in examples.items():
            if node not in ports:
                ports[node] = self._env[node] = self._input(node.name, example)
            if isinstance(example, int | float):
                self._env[node] = example
        return tuple(ports[node] for node in placeholders)

    def _input(self, name: str, example: Any) -> Port:
        if not _is_strided(example):
            return Opaque(name)
        learned = [
            (self._symbols.bind(extent).size, dim, is_stride)
            for is_stride, extents in ((False, example.shape), (True, example.stride()))
            for dim, extent in enumerate(extents)
            if not self._symbols.is_known(extent)
        ]
        window = self._layouts.external(name, self._like(example))
        for symbol, dim, is_stride in learned:
            assert isinstance(symbol, sizes.Symbol)
            self._facts.append(Fact(symbol, window.value, dim, is_stride))
        self._given.add(window.value)
        return window

    def _constant(self, node: Node) -> Any:
        constant = operator.attrgetter(str(node.target))(self._module)
        if not _is_strided(constant):
            return constant
        window = self._layouts.external(node.name, self._like(constant))
        self._constants[window] = constant
        return window

    def _output(self, item: Any) -> Port:
        if isinstance(item, Window):
            return self._layouts.in_memory(item)
        if isinstance(item, sizes.Poly):
            return Number(item)
        if isinstance(item, Number | Opaque):
            return item
        port = Opaque(repr(item))
        self._constants[port] = item
        return port

    def _like(self, example: Tensor) -> Like:
        shape = tuple(map(self._symbols.size, example.shape))
        strides = tuple(map(self._symbols.stride, example.stride()))
        return Like(shape, strides, example.dtype, example.device)

    def _argument(self, item: Any, for_kernels: bool = False) -> Any:
        """Numbers are converted only when used, since some cost a step to compute."""
        example = item.meta.get("val") if isinstance(item, Node) else item
        if isinstance(example, Symbolic):
            return self._symbols.number(example, for_kernels=for_kernels)
        return self._env[item] if isinstance(item, Node) else item

    def _evaluate(
        self, function: Callable[..., Sequence[Any]], operands: Sequence[Number], result: Number
    ) -> None:
        origin = replace(self._b.origin, op="arithmetic on sizes")
        reason = "it is not a polynomial"
        self._b.steps.append(
            Call(function, tuple(operands), (result,), (origin,), reason, barrier=True)
        )

    def _call_function(self, node: Node) -> Any:
        example, learns = node.meta.get("val"), bool(node.meta.get("unbacked_bindings"))
        if isinstance(example, Symbolic | int | float) and not learns and _is_arithmetic(node):
            return example
        self._b.origin = nodes.origin(node)
        arguments = (node.args, node.kwargs)
        if node.target is operator.getitem:
            return operator.getitem(*map(self._argument, node.args))
        try:
            if learns:
                raise Unsupported("its result decides a size")
            return self._lower(node, *map_leaves(lambda x: self._argument(x, True), arguments))
        except Unsupported as refusal:
            reason = None if node.target in LIBRARY else str(refusal)
            args, kwargs = map_leaves(self._argument, arguments)
            return self._call(node, args, kwargs, reason)

    def _lower(self, node: Node, args: Any, kwargs: Any) -> Any:
        target = node.target
        if target is aten._assert_tensor_metadata.default:
            return None  # tracing checked it, and Dynamo guards what it depends on
        if target not in self._rules and target not in VIEWS and target is not aten.copy_.default:
            raise Unsupported("braze has no lowering for it")
        results = nodes.leaves(node.meta["val"])
        operands = nodes.leaves([source.meta.get("val") for source in node.all_input_nodes])
        _require_lowerable([x for x in (*results, *operands) if isinstance(x, Tensor)])
        if target in VIEWS:
            return self._views(node, args[0])
        first = next(x for x in results if isinstance(x, Tensor))
        if any(nodes.is_constant(n, 0) for n in first.shape):
            raise Unsupported("its result is empty")
        if target is aten.copy_.default:
            return self._write_back(node, *args[:2])
        return self._apply_rule(node, args, kwargs, results)

    def _views(self, node: Node, source: Window) -> Any:
        assert isinstance(node.args[0], Node)
        start = node.args[0].meta["val"].storage_offset()
        if node.target is aten.as_strided.default and (
            self._layouts.is_external(source.value) or self._symbols.size(start) != source.offset
        ):
            raise Unsupported("it addresses storage that braze did not lay out")

        def window(example: Tensor) -> Window:
            like, moved = self._like(example), self._symbols.size(example.storage_offset() - start)
            return Window(source.value, like.shape, like.strides, source.offset + moved)

        result = map_leaves(window, node.meta["val"])
        if node.target is aten.as_strided.default and not self._layouts.contains(result):
            raise Unsupported("it may reach past the end of its storage")
        return result

    def _write_back(self, node: Node, target: Window, source: Any) -> Window:
        """An input takes its new value. The store is ordered after the old value's readers."""
        if target.value not in self._given or not isinstance(source, Window):
            raise Unsupported("it writes into something other than an input")
        if source.value.device != target.value.device or source.value is target.value:
            raise Unsupported("it copies between devices, or within one tensor")
        if any(n != 1 and step == 0 for n, step in zip(target.shape, target.strides, strict=True)):
            raise Unsupported("its target is expanded")
        element = self._layouts.view(source).at(coords := coordinates(target.shape))
        self._b.device = target.value.device
        out = self._b.value(target.value.shape, target.value.dtype)
        self._b.strides[out] = (1,)
        offset = target.offset + sizes.dot(coords, target.strides)
        body = ex.rounded(element, out.dtype)
        self._b.add(Store(out, only_axes(coords), (offset,), body, over=target.value))
        self._given.add(out)
        self._mutated.add(out)
        assert isinstance(node.args[0], Node)
        updated = self._env[node.args[0]] = replace(target, value=out)
        return updated

    def _apply_rule(self, node: Node, args: Any, kwargs: Any, examples: Sequence[Any]) -> Any:
        b = self._b
        likes = [self._like(x) if isinstance(x, Tensor) else None for x in examples]
        devices = {like.device for like in likes if like is not None}
        if len(devices) != 1:
            raise Unsupported("its results are not on one device")
        (device,) = devices
        first = len(b.steps)
        args, kwargs = map_leaves(lambda x: self._view(x, device, node), (args, kwargs))
        b.device, b.likes = device, likes
        found = self._rules[node.target](b, *args, **kwargs)
        results = found if isinstance(found, Sequence) else [found]
        unclaimed = {value for step in b.steps[first:] for value in step.writes}
        windows = [
            self._result(node, result, like, unclaimed)
            for result, like in zip(results, likes, strict=True)
        ]
        if node.meta.get(nodes.RECOMPUTED):
            self._round_always({window.value for window in windows if window}, first)
        return windows if isinstance(node.meta["val"], list | tuple) else windows[0]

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
        if (
            value not in unclaimed
            or value is None
            or (value.shape, value.dtype) != (like.shape, like.dtype)
        ):
            formula = result.at if isinstance(result, View) else result
            value = self._b.compute(like.shape, formula, like.dtype).whole
            assert value is not None
        unclaimed.discard(value)
        if node in self._returned:
            self._b.strides.setdefault(value, like.strides)
        return self._layouts.computed(value, like)

    def _round_always(self, values: set[Value], first: int) -> None:
        """What both passes compute must round in both, since only one of them may store it."""
        steps = self._b.steps
        for position in range(first, len(steps)):
            if isinstance(step := steps[position], Stage) and step.store.out in values:
                steps[position] = replace(step, rounds=True)

    def _call(self, node: Node, args: Any, kwargs: Any, reason: str | None) -> Any:
        b, example = self._b, node.meta.get("val")
        args, kwargs = map_leaves(
            lambda x: self._layouts.in_memory(x) if isinstance(x, Window) else x, (args, kwargs)
        )
        learned = self._symbols.learned_by(node, nodes.shape_env())
        ports: list[Port | None] = []

        def receive(leaf: Any) -> Any:
            name = f"{node.name}.{b.serial()}"
            if leaf is None or isinstance(leaf, Symbolic | int | float):
                ports.append(None)
                return leaf
            ports.append(
                self._layouts.external(name, self._like(leaf))
                if _is_strided(leaf)
                else Opaque(name)
            )
            return ports[-1]

        result = map_leaves(receive, example)
        if reason is None and (into := LIBRARY[node.target]) is not None:
            add_call(b, into, args, kwargs, [], given=result)
        else:
            wanted = ports if example is not None else []
            add_call(b, node.target, args, kwargs, wanted, reason=reason, learned=learned)
        return result


def _is_strided(x: object) -> bool:
    """Whether `x` is a tensor whose elements lie plainly in memory."""
    if not isinstance(x, Tensor) or x.layout != torch.strided or x.device.type not in DEVICES:
        return False
    return not (x.is_quantized or x.is_nested or x.is_neg() or x.ndim > MAX_RANK)


def _require_lowerable(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        if not _is_strided(tensor):
            raise Unsupported("a tensor is not a plain strided one on the CPU or a GPU")
        if tensor.dtype not in FORMATS:
            raise Unsupported(f"{tensor.dtype} is not lowered")


def _is_arithmetic(node: Node) -> bool:
    """Whether `node` gives a number that its symbolic expression fully describes."""
    return nodes.is_pure(node.target) or not nodes.is_builtin(node.target)


def _returned_storage(module: GraphModule) -> set[Node]:
    """The nodes whose results, or views of them, the graph returns."""
    found = set(module.graph.output_node().all_input_nodes)
    for node in reversed(module.graph.nodes):
        if node in found and (node.target in VIEWS or node.target is operator.getitem):
            found.add(node.all_input_nodes[0])
    return found
