"""From an ATen graph to stages and calls, a node at a time."""

from __future__ import annotations

import functools
import operator
from collections import ChainMap
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import torch
from torch.fx import GraphModule, Node

from braze import sizes
from braze.frontend import nodes, origins, overrides, storage
from braze.frontend.assertions import Assertions
from braze.frontend.constraints import pack_operands
from braze.frontend.corrections.in_place import sole_source
from braze.frontend.corrections.opaque import mark_opaque
from braze.frontend.symbols import Symbolic, Symbols
from braze.frontend.wrappers import unwrap
from braze.ir.expr import Value
from braze.ir.graph import Body, Call, Fact, Graph, Interface, Number, Opaque, Port, Window
from braze.ir.host import Evaluate, Formula, map_leaves
from braze.ir.origin import Origin
from braze.ir.types import FORMATS, LOADABLE
from braze.lower.builder import Builder, Like, Rule, Unsupported
from braze.lower.calls import LIBRARY, add_call, add_check, as_port
from braze.lower.dtypes import eager_may_refuse
from braze.lower.layouts import VIEWS, TracedLayouts
from braze.lower.stages import Stages, compared, is_strided, require_lowerable

aten = torch.ops.aten

Form: TypeAlias = Callable[..., Any]
"""Lowers a node that is more than a formula. It takes the `Lowering`, the node, and the node's
arguments with tensors as windows, and may raise `Unsupported` as a rule does."""


class Lowering:
    """Lowers one graph. In `env`, a tensor is a `Window` with its traced strides."""

    def __init__(
        self,
        rules: Mapping[Any, Rule],
        forms: MutableMapping[Any, Form],
        builder: Builder,
        outer: Lowering | None = None,
    ) -> None:
        self.b = builder
        self.symbols: Symbols = (outer.symbols.nested if outer else Symbols)(self._evaluate)
        self.layouts = TracedLayouts(builder, self.symbols)
        self.env: dict[Node, Any] = {}
        self.given: set[Value] = set()  # the inputs, and their later values
        self.mutated: set[Value] = set()
        self.regions: dict[Hashable, Body] = dict(outer.regions) if outer else {}
        self._override: Any = outer._override if outer else functools.cache(overrides.on_device)
        self._rules = rules
        self._forms = forms
        self._stages = Stages(builder, self.layouts, self.symbols)
        self._constants: dict[Port, object] = {}
        self._facts: list[Fact] = []
        self._borrowed: set[Value] = set()

    def run(self, module: GraphModule) -> Graph:
        mark_opaque(module)
        self.b.origin = Origin("input", "input")
        inputs = self._inputs(module.graph.find_nodes(op="placeholder"))
        results = self._walk(module, self._forms)
        sources = nodes.leaves(module.graph.output_node().args[0])
        return self.finish(inputs, self._told_apart(sources, results))

    def nested(self) -> Lowering:
        """For a body of the node being lowered."""
        return Lowering(self._rules, self._forms, self.b.nested(), self)

    def receive(self, operand: Any) -> Any:
        """An operand of the graph around this body, as the body sees it."""
        if not isinstance(operand, Window):
            return operand
        window = self.layouts.external(f"operand.{self.b.serial()}", Like.of(operand))
        self.given.add(window.value)
        return window

    def inline(
        self, module: GraphModule, operands: Sequence[Any], forms: Mapping[Any, Form] = {}
    ) -> Any:
        """What `module` returns for `operands`. Its steps become steps of this graph."""
        pairs = list(zip(module.graph.find_nodes(op="placeholder"), operands, strict=True))
        origin, mutated = self.b.origin, storage.mutated_inputs(module.graph)
        with self.symbols.scope():
            for node, operand in pairs:
                self._assume(node.meta.get("val"), operand)
            for node, operand in pairs:
                self.env[node] = self._as_traced(node.meta.get("val"), operand)
                if node in mutated and self.env[node].value is not operand.value:
                    raise Unsupported("its subgraph mutates an operand that has another layout")
            try:
                return self._walk(module, ChainMap(dict(forms), self._forms))
            finally:
                self.b.origin = origin

    def finish(self, inputs: Sequence[Port], results: Sequence[Any]) -> Graph:
        outputs = tuple(map(self._output, results))
        interface = Interface(
            tuple(inputs),
            outputs,
            self._constants,
            tuple(self._facts),
            frozenset(self.mutated),
            self.symbols.hints,
            frozenset(self._borrowed),
        )
        return Graph(interface, tuple(self.b.steps), self.b.strides)

    def _told_apart(self, sources: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        """Two nodes may give one window, as chunks of an expanded tensor do. Autograd would take
        them for one result. Other views that it saves stay the output itself, to share its version.
        """
        makers: dict[Window, list[Node | None]] = {}
        apart = list(results)
        for k, (node, result) in enumerate(zip(sources, results, strict=True)):
            if isinstance(result, Window):
                is_own = self.b.inference or node.target in (operator.getitem, aten.detach.default)
                alike = makers.setdefault(result, [])
                alike.append(maker := node if is_own else None)
                apart[k] = replace(result, twin=alike.index(maker))
        return apart

    def _assume(self, example: Any, operand: Any) -> None:
        if isinstance(operand, Window):
            for extent, given in zip(example.shape, operand.shape, strict=True):
                self.symbols.assume(extent, given)
        elif isinstance(example, Symbolic):
            self.symbols.assume(example, operand)

    def _as_traced(self, example: Any, operand: Any) -> Any:
        if not isinstance(operand, Window):
            return operand
        for stride, given in zip(example.stride(), operand.strides, strict=True):
            if not self.symbols.is_known(stride):
                self.symbols.assume(stride, given)
        return self.layouts.laid_out(operand, self.layouts.like(example))

    def _walk(self, module: GraphModule, forms: Mapping[Any, Form]) -> Any:
        unwrap(module, inference=self.b.inference)
        pack_operands(module.graph)
        self._stages.returned |= _returned_storage(module)
        self._stages.compared |= compared(module.graph)
        assertions = Assertions(module.graph, self.symbols)
        self._check(assertions)
        for node in module.graph.nodes:
            if node.op == "get_attr":
                self.env[node] = self._constant(module, node)
            elif node.op == "call_function" and not assertions.covers(node):
                custom = nodes.is_op(node.target) and not nodes.is_builtin(node.target)
                if custom or node.target is aten._local_scalar_dense.default:
                    self.symbols.complete_bindings(node)
                self.env[node] = self._call_function(node, forms)
                if node.meta.get("unbacked_bindings"):
                    self._check(assertions)
        return map_leaves(self._argument, module.graph.output_node().args[0])

    def _check(self, assertions: Assertions) -> None:
        if (check := assertions.due()) is not None:
            add_check(self.b, check.verify, check.operands, check.pairs)

    def _inputs(self, placeholders: Sequence[Node]) -> tuple[Port, ...]:
        examples = {node: node.meta.get("val") for node in placeholders}
        ports: dict[Node, Port] = {
            node: self.symbols.bind(example)
            for node, example in examples.items()
            if isinstance(example, Symbolic)
        }
        for node, example in examples.items():
            if node not in ports:
                ports[node] = self.env[node] = self._input(node.name, example)
            if isinstance(port := ports[node], Window) and node.meta.get(nodes.BORROWED):
                self._borrowed.add(port.value)
            if isinstance(example, int | float):
                self.env[node] = example
        return tuple(ports[node] for node in placeholders)

    def _input(self, name: str, example: Any) -> Port:
        if not is_strided(example):
            return Opaque(name)
        learned = [
            (self.symbols.bind(extent).size, dim, is_stride)
            for is_stride, extents in ((False, example.shape), (True, example.stride()))
            for dim, extent in enumerate(extents)
            if not self.symbols.is_known(extent)
        ]
        window = self.layouts.external(name, self.layouts.like(example))
        for symbol, dim, is_stride in learned:
            assert isinstance(symbol, sizes.Symbol)
            self._facts.append(Fact(symbol, window.value, dim, is_stride))
        self.given.add(window.value)
        return window

    def _constant(self, module: GraphModule, node: Node) -> Any:
        constant = operator.attrgetter(str(node.target))(module)
        if not is_strided(constant):
            return constant
        window = self.layouts.external(
            f"{node.name}.{self.b.serial()}", self.layouts.like(constant)
        )
        self._constants[window] = constant
        return window

    def _output(self, item: Any) -> Port:
        if isinstance(item, Window):
            return self.layouts.in_memory(item)
        if isinstance(item, sizes.Poly):
            return Number(item)
        if isinstance(item, Number | Opaque):
            return item
        port = Opaque(repr(item))
        self._constants[port] = item
        return port

    def _argument(self, item: Any, for_kernels: bool = False) -> Any:
        """Numbers are converted only when used, since some cost a step to compute."""
        example = item.meta.get("val") if isinstance(item, Node) else item
        if isinstance(example, Symbolic):
            return self.symbols.number(example, for_kernels=for_kernels)
        return self.env[item] if isinstance(item, Node) else item

    def _evaluate(self, formula: Formula, operands: Sequence[Number], result: Number) -> None:
        origin = replace(self.b.origin, op="arithmetic on sizes")
        run, reason = Evaluate(formula, result.kind, str(origin)), "it is not a polynomial"
        self.b.steps.append(Call(run, tuple(operands), (result,), (origin,), reason, barrier=True))

    def _call_function(self, node: Node, forms: Mapping[Any, Form]) -> Any:
        example, learns = node.meta.get("val"), node.meta.get("unbacked_bindings")
        if isinstance(example, Symbolic | int | float) and not learns and _is_arithmetic(node):
            return example
        self.b.origin = origins.origin(node)
        if node.target is operator.getitem:
            return operator.getitem(*map(self._argument, node.args))
        reason = (
            "eager may refuse its dtypes" if eager_may_refuse(node) else self._why_overridden(node)
        )
        if reason is None:
            try:
                return self._lower(node, forms.get(node.target) or forms.get(self.b.origin.op))
            except Unsupported as refusal:
                reason = None if is_library_call(node) else str(refusal)
        args, kwargs = map_leaves(self._argument, (node.args, node.kwargs))
        return self.call(node, node.target, args, kwargs, reason)

    def _why_overridden(self, node: Node) -> str | None:
        """Eager runs a kernel that was registered over torch's own, so braze must call it too."""
        for each in (node, *node.all_input_nodes):
            example = each.meta.get("val")
            if isinstance(example, torch.Tensor) and (
                found := self._override(node.target, example.device.type)
            ):
                return f"its kernel for {found.key} is overridden"
        return None

    def _lower(self, node: Node, form: Form | None) -> Any:
        if node.target is aten._assert_tensor_metadata.default:
            return None  # tracing checked it, and Dynamo guards what it depends on
        if node.meta.get(nodes.UNFILLED) and is_strided(node.meta["val"]):
            return self.layouts.allocate(self.layouts.like(node.meta["val"]))
        if (source := sole_source(node)) and (window := self._relaid(source, node)):
            return window
        if form is not None:
            if nodes.is_builtin(node.target) and node.target not in LIBRARY:
                takes_fp8 = node.target in VIEWS or node.target is aten._scaled_grouped_mm.default
                require_lowerable(node, LOADABLE if takes_fp8 else FORMATS)
            args, kwargs = map_leaves(self._argument, (node.args, node.kwargs))
            return form(self, node, *args, **kwargs)
        if node.meta.get("unbacked_bindings"):
            raise Unsupported("its result decides a size")
        if (rule := self._rules.get(node.target) or self._rules.get(self.b.origin.op)) is None:
            raise Unsupported("braze has no lowering for it")
        args, kwargs = map_leaves(lambda x: self._argument(x, True), (node.args, node.kwargs))
        return self._stages.apply(rule, node, args, kwargs)

    def _relaid(self, source: Node, copy: Node) -> Window | None:
        """A value whose strides are still free takes those of its copy, which is then not made."""
        window, example = self.env[source], copy.meta["val"]
        if not isinstance(window, Window) or not is_strided(example):
            return None
        value, like = window.value, self.layouts.like(example)
        is_free = value not in self.b.strides and value.device == like.device
        return self.layouts.computed(value, like) if is_free and like.fits(value) else None

    def call(self, node: Node, target: Any, args: Any, kwargs: Any, reason: str | None) -> Any:
        """The result of `node`, from calling `target`. Without a `reason` it is a library call."""
        example = node.meta.get("val")
        args, kwargs = self.in_memory((args, kwargs))
        learned = self.symbols.learned_by(node)
        result = map_leaves(lambda leaf: self.result(node, leaf), example)
        leaves = [] if example is None else nodes.leaves(result)
        add_call(self.b, target, args, kwargs, leaves, reason=reason, learned=learned)
        return result

    def in_memory(self, tree: Any) -> Any:
        return map_leaves(lambda x: self.layouts.in_memory(x) if isinstance(x, Window) else x, tree)

    def result(self, node: Node, example: Any) -> Any:
        """The port for one result of a call. A number needs none: its expression describes it."""
        if example is None or isinstance(example, Symbolic | int | float):
            return example
        name = f"{node.name}.{self.b.serial()}"
        return (
            self.layouts.external(name, self.layouts.like(example))
            if is_strided(example)
            else Opaque(name)
        )

    def learn(self, node: Node, result: Any) -> None:
        """Define the symbols that `node` binds, from the sizes and numbers in its `result`."""
        found = [
            Number(x) if isinstance(x, int) else as_port(x)
            for x in self.symbols.measure(node, result)
        ]
        if learned := [number for number, _ in self.symbols.learned_by(node)]:
            self.b.steps.append(Call(None, (*found,), (*learned,), (self.b.origin,), barrier=True))


def is_library_call(node: Node) -> bool:
    """Later passes take the operands of such a call to be windows."""
    operands = nodes.leaves([source.meta.get("val") for source in node.all_input_nodes])
    tensors = (x for x in operands if isinstance(x, torch.Tensor))
    return node.target in LIBRARY and all(map(is_strided, tensors))


def _is_arithmetic(node: Node) -> bool:
    """Whether `node` gives a number that its symbolic expression fully describes."""
    return nodes.is_pure(node.target) or not nodes.is_op(node.target)


def _returned_storage(module: GraphModule) -> set[Node]:
    """The nodes whose results, or views of them, the graph returns."""
    found = set(module.graph.output_node().all_input_nodes)
    for node in reversed(module.graph.nodes):
        if node in found and (node.target in VIEWS or node.target is operator.getitem):
            found.add(node.all_input_nodes[0])
    return found
