"""Runs the user's graph passes, and brings what they change back into the form that tracing gives.

A pass need only edit nodes. Afterwards each new call is traced into ATen ops, each value has the
example that lowering reads, and an old node gets its operands in the layouts that it had before.
"""

from __future__ import annotations

import contextlib
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch._guards import TracingContext
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from braze.errors import OptionError
from braze.frontend import nodes
from braze.frontend.tensors import without_autocast
from braze.frontend.tracing import fragments
from braze.frontend.tracing.fakes import enable_python_dispatcher

aten = torch.ops.aten

Pass = Callable[..., object]


class UserPasses(NamedTuple):
    pre_grad: Sequence[Pass] = ()
    joint: Sequence[Pass] = ()
    post_grad: Sequence[Pass] = ()

    def before_tracing(self, module: GraphModule, *, is_inference: bool) -> None:
        for each in self.pre_grad:
            _call(each, module, is_inference)
            module.recompile()

    def on_joint(self, module: GraphModule) -> None:
        _run(self.joint, module, is_inference=False)

    def on_forward_or_backward(self, module: GraphModule) -> None:
        _run(self.post_grad, module, is_inference=False)

    def on_inference(self, module: GraphModule) -> None:
        _run((*self.joint, *self.post_grad), module, is_inference=True)


NONE = UserPasses()


class _Call(NamedTuple):
    """A node as it was traced, with examples in place of its operands."""

    target: Any
    operands: list[Any]

    @staticmethod
    def of(node: Node) -> _Call:
        operands: list[Any] = []
        map_aggregate((node.args, node.kwargs), lambda x: operands.append(_traced(x)))
        return _Call(node.target, operands)


def _run(passes: Sequence[Pass], module: GraphModule, *, is_inference: bool) -> None:
    for each in passes:
        with _fake_mode_of(module) as mode:
            for inner in reversed(nodes.graph_modules(module)):
                before = {node: _Call.of(node) for node in inner.graph.nodes}
                _call(each, inner, is_inference)
                for node in inner.graph.nodes:
                    with _blaming(each, f"braze cannot compile its node {node.name}"):
                        _settle(node, before.get(node), mode)
                inner.graph.eliminate_dead_code()
                inner.recompile()


@contextlib.contextmanager
def _fake_mode_of(module: GraphModule) -> Iterator[Any]:
    """A graph that was traced in one pass has Dynamo's own mode, and not that of the context."""
    context = TracingContext.get()
    examples = (node.meta.get("val") for node in module.graph.nodes)
    mode = next((x.fake_mode for x in examples if hasattr(x, "fake_mode")), context.fake_mode)
    with mock.patch.object(context, "fake_mode", mode):
        yield mode


def _call(each: Pass, module: GraphModule, is_inference: bool) -> None:
    graph = module.graph
    inputs = graph.find_nodes(op="placeholder")
    asks = "is_inference" in inspect.signature(each).parameters
    result = each(graph, is_inference=is_inference) if asks else each(graph)
    with _blaming(each, "its graph is not valid"):
        if isinstance(result, Graph | GraphModule) and result not in (graph, module):
            raise OptionError("it returns a new graph, and must edit the one that it is given")
        if graph.find_nodes(op="placeholder") != inputs:
            raise OptionError("it has other inputs than before")
        graph.lint()


@contextlib.contextmanager
def _blaming(each: Pass, problem: str) -> Iterator[None]:
    """Dynamo would answer some of tracing's own errors by running the function uncompiled."""
    try:
        yield
    except Exception as error:
        name = getattr(each, "__name__", type(each).__name__)
        raise OptionError(f"After the graph pass {name}, {problem}: {error}") from error


def _settle(node: Node, old: _Call | None, mode: Any) -> None:
    """All nodes before this one are settled."""
    if old is None or old.target != node.target:
        _introduce(node, mode)
        return
    operands = _Call.of(node).operands
    if (spelled := _spelled(old.operands)) == _spelled(operands):
        return
    if len(old.operands) == len(operands):
        examples = iter(old.operands)
        node.args, node.kwargs = map_aggregate(
            (node.args, node.kwargs), lambda x: _laid_out(x, next(examples), node, mode)
        )
    if spelled == (now := _spelled(_Call.of(node).operands)):
        return
    if node.op == "output":
        raise OptionError(f"the results were {spelled}, and are now {now}")
    if not node.meta.get("unbacked_bindings"):  # running it again would make other symbols
        _evaluate(node, mode)


def _introduce(node: Node, mode: Any) -> None:
    for key, item in nodes.source(node.next).items():
        node.meta.setdefault(key, item)
    if node.op == "get_attr":
        if isinstance(constant := _attribute(node), Tensor):
            node.meta["val"] = mode.from_tensor(constant, static_shapes=True)
    elif node.target is operator.getitem or nodes.higher_order_name(node.target):
        _evaluate(node, mode)
    elif node.op != "output":
        inputs = node.all_input_nodes

        def call(*values: Any) -> Any:
            return _called(node, dict(zip(inputs, values, strict=True)).__getitem__)

        fragments.inline(node, fragments.trace(call, list(map(_example, inputs)), mode))


def _evaluate(node: Node, mode: Any) -> None:
    with torch.no_grad(), without_autocast(), enable_python_dispatcher(), mode:
        node.meta["val"] = _called(node, _example)


def _called(node: Node, value_of: Callable[[Node], Any]) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), value_of)
    if node.op == "call_method":
        return getattr(args[0], str(node.target))(*args[1:], **kwargs)
    function: Any = _attribute(node) if node.op == "call_module" else node.target
    return function(*args, **kwargs)


def _laid_out(operand: Any, old: Any, user: Node, mode: Any) -> Any:
    """`operand`, or a copy whose dimensions lie in memory in the order of `old`'s."""
    new = _traced(operand)
    if not (isinstance(old, Tensor) and isinstance(new, Tensor)):
        return operand
    if str(old.shape) != str(new.shape) or _spelled(old) == _spelled(new):
        return operand
    steps = [n if isinstance(n, int) else n.node.hint or 0 for n in old.stride()]
    order = sorted(range(old.ndim), key=lambda dim: -steps[dim])
    back = [order.index(dim) for dim in range(old.ndim)]
    for op, args, kwargs in (
        (aten.permute.default, [order], {}),
        (aten.clone.default, [], {"memory_format": torch.contiguous_format}),
        (aten.permute.default, [back], {}),
    ):
        operand = nodes.insert(user, op, [operand, *args], None, kwargs)
        _evaluate(operand, mode)
    return operand


def _spelled(item: Any) -> str:
    """As text, since comparing symbolic sizes would add guards."""
    if isinstance(item, tuple | list):
        return f"[{', '.join(map(_spelled, item))}]"
    if not isinstance(item, Tensor) or item.layout is not torch.strided:
        return repr(item)
    steps = [0 if nodes.is_constant(item.size(d), 1) else n for d, n in enumerate(item.stride())]
    kind = f"{item.dtype}{list(item.shape)} on {item.device}"
    return f"{kind} with strides {steps} and offset {item.storage_offset()}"


def _traced(operand: Any) -> Any:
    return operand.meta.get("val") if isinstance(operand, Node) else operand


def _example(node: Node) -> Any:
    return node.meta["val"] if "val" in node.meta else _attribute(node)


def _attribute(node: Node) -> Any:
    return operator.attrgetter(str(node.target))(node.graph.owning_module)
