"""Cuts a graph that uses streams into subgraphs that each run on one, and runs them as eager would.

Dynamo only annotates a node with its stream, and AOTAutograd would move mutations and drop waits.
So each subgraph is compiled apart, and Python switches the streams and handles the events between
them. Autograd then runs each backward on its forward's stream, and synchronises them itself.
"""

from __future__ import annotations

import contextlib
import itertools
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._guards import TracingContext
from torch.fx import Graph, GraphModule, Interpreter, Node

from braze.frontend import nodes, private

Function = Callable[..., Any]
Compile = Callable[[GraphModule, Sequence[Any]], Function]

# Before each call, Dynamo puts the streams and events in a table that all threads and graphs share.
_look_up = private.find("torch._dynamo.graph_bytecode_inputs.get_external_object_by_index")
_OPS: Mapping[str, Function] = {  # torch's own take positions in that table
    "streams.record_event": lambda event, stream: event.record(stream),
    "streams.wait_event": lambda event, stream: event.wait(stream),
    "streams.wait_stream": lambda waiting, other: waiting.wait_stream(other),
    "streams.synchronize_event": lambda event: event.synchronize(),
    "streams.synchronize_stream": lambda stream: stream.synchronize(),
    "streams.record_stream": lambda tensor, stream: tensor.record_stream(stream),
}
_SYNCHRONISING = re.compile(r"synchronize|set_?stream", re.IGNORECASE)  # among torch's functions
_TRANSFORM = re.compile(r"increment_nesting|enter_dual_level")
_TRACED = (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


def are_used(module: GraphModule) -> bool:
    return any(_stream(node) is not None or _synchronises(node) for node in nodes.within(module))


def compile_by_stream(module: GraphModule, inputs: Sequence[Any], compile: Compile) -> Function:
    """`compile` gets each subgraph with fake inputs. Its function is first called with those."""
    if (obstacle := _obstacle(module)) is not None:
        warnings.warn(
            f"A compiled function uses a stream {obstacle}. It runs uncompiled, but the functions "
            "that it calls are compiled. Enter the stream outside that to have all of it compiled.",
            stacklevel=1,
        )
        raise torch._dynamo.exc.SkipFrame(f"it uses a stream {obstacle}")
    outer, context = GraphModule(module, _cut(module)), TracingContext.get()
    fakes = [_fake(x, context) for x in inputs]
    awaits_fakes = context.fakify_first_call  # as DDP does, for one of its buckets
    with mock.patch.object(context, "fakify_first_call", True):
        results = [_Compiling(outer, compile).run(*fakes)] * awaits_fakes
    positions = {k for node in outer.graph.nodes for k in _positions(node)}

    def run(*args: Any) -> Any:
        if results:
            return results.pop()
        return _Running(outer, {k: _as_in_eager(_look_up(k)) for k in positions}).run(*args)

    return run


@dataclass(eq=False)
class _Subgraph:
    """A node's target. Once it is compiled, `function` is what runs."""

    function: Function
    stream: int | None  # a position in Dynamo's table; None for the current stream
    __name__ = "subgraph"

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)


class _Compiling(Interpreter):
    """Runs on fake tensors, so that each subgraph sees its real layouts, modes and aliases."""

    def __init__(self, module: GraphModule, compile: Compile) -> None:
        super().__init__(module)
        self._compile, self._context = compile, TracingContext.get()
        self.extra_traceback = False

    def run_node(self, n: Node) -> Any:
        if _synchronises(n) or _is_stream_or_event(n):
            return nodes.example_value(n)
        if not isinstance(subgraph := n.target, _Subgraph):
            return _fake(super().run_node(n), self._context)
        args, _ = self.fetch_args_kwargs_from_env(n)
        assert isinstance(subgraph.function, GraphModule) and self._context.fake_mode
        subgraph.function = self._compile(subgraph.function, args)
        with self._context.fake_mode:
            return subgraph(*args)


class _Running(Interpreter):
    def __init__(self, module: GraphModule, objects: Mapping[int, Any]) -> None:
        super().__init__(module)
        self._objects = objects
        self.extra_traceback = False

    def run_node(self, n: Node) -> Any:
        args, kwargs = self.fetch_args_kwargs_from_env(n)
        if isinstance(n.target, _Subgraph):
            with self._on(n.target.stream):
                _record_stream(args)
                return n.target(*args)
        if n.target is _look_up:
            return self._objects[args[0]]
        if (op := _OPS.get(_op_name(n))) is not None:
            return op(*(self._objects[x] if isinstance(x, int) else x for x in args))
        with self._on(_stream(n) if _synchronises(n) else None):
            return getattr(self, n.op)(n.target, args, kwargs)

    def _on(self, position: int | None) -> Any:
        if position is None:
            return contextlib.nullcontext()
        stream = self._objects[position]
        return torch.get_device_module(stream.device).stream(stream)


def _as_in_eager(item: Any) -> Any:
    """Dynamo holds a plain `torch.Stream`, whose wait for a `torch.cuda.Event` does nothing."""
    if type(item) is not torch.Stream or item.device.type != "cuda":
        return item
    stream: Any = torch.cuda.Stream
    return stream(
        stream_id=item.stream_id, device_index=item.device_index, device_type=item.device_type
    )


def _record_stream(args: Sequence[Any]) -> None:
    """A graph frees a tensor after its last use, where eager's variable may outlast a wait."""
    for x in args:
        if type(x) is Tensor and x.is_cuda and x.layout is torch.strided:
            x.record_stream(torch.cuda.current_stream(x.device))


def _cut(module: GraphModule) -> Graph:
    """Each run of computing nodes on one stream becomes a call of a `_Subgraph`."""
    outer, copies = Graph(), dict[Node, Node]()
    for node in module.graph.nodes:
        if node.op == "placeholder" or (node.op == "get_attr" and not _is_shared(node, module)):
            copies[node] = outer.node_copy(node)
    symbols = [node for node in copies if isinstance(nodes.example_value(node), torch.SymInt)]
    rest = [n for n in module.graph.nodes if n not in copies and not _is_shared(n, module)]
    for (computes, stream), group in itertools.groupby(rest, lambda n: (_computes(n), _stream(n))):
        run = list(group)
        if not computes:
            for node in run:
                copies[node] = outer.node_copy(node, copies.__getitem__)
            continue
        inside = set(run)
        used = (x for node in run for x in node.all_input_nodes if x not in inside)
        operands = [x for x in dict.fromkeys([*symbols, *used]) if not _is_shared(x, module)]
        results = [node for node in run if not inside.issuperset(node.users)]
        subgraph = _Subgraph(_extract(module, run, operands, results), stream)
        call = outer.call_function(subgraph, tuple(copies[x] for x in operands))
        for k, node in enumerate(results):
            copies[node] = outer.call_method("__getitem__", (call, k))
    return outer


def _extract(
    module: GraphModule, run: Sequence[Node], operands: Sequence[Node], results: Sequence[Node]
) -> GraphModule:
    graph, copies = Graph(), dict[Node, Node]()
    for operand in operands:
        copies[operand] = graph.placeholder(operand.name)
        copies[operand].meta["example_value"] = nodes.example_value(operand)
    for node in run:
        for shared in node.all_input_nodes:
            if shared not in copies:
                copies[shared] = graph.node_copy(shared)
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in results))
    extracted = GraphModule(module, graph)
    for node in (node for node in nodes.within(extracted) if "custom" in node.meta):
        node.meta["custom"] = {k: x for k, x in node.meta["custom"].items() if k != "stream"}
    return extracted


def _obstacle(module: GraphModule) -> str | None:
    """Where the graph would have to be cut, but cannot."""
    for node in module.graph.nodes:
        if node.op == "call_function" and _TRANSFORM.search(nodes.op_name(node.target)):
            return "beside a function transform, such as `vmap`"
        bodies = (_body(x, module) for x in node.all_input_nodes)
        for inner in (x for body in bodies if body is not None for x in nodes.within(body)):
            if _synchronises(inner) or _stream(inner) not in (None, _stream(node)):
                return f"inside {nodes.op_name(node.target)}"
    return None


def _body(node: Node, module: GraphModule) -> GraphModule | None:
    found = getattr(module, str(node.target), None) if node.op == "get_attr" else None
    return found if isinstance(found, GraphModule) else None


def _is_shared(node: Node, module: GraphModule) -> bool:
    """Whether each subgraph that needs `node` gets a copy, since it cannot be an input."""
    is_object = node.target is _look_up and not _is_stream_or_event(node)
    return is_object or _body(node, module) is not None


def _computes(node: Node) -> bool:
    """The other nodes handle streams, or change a mode that may outlast a subgraph."""
    if node.op == "output" or _synchronises(node) or _is_stream_or_event(node):
        return False
    examples = nodes.leaves([nodes.example_value(x) for x in (node, *node.all_input_nodes)])
    is_op = nodes.is_op(node.target) or hasattr(node.target, "overloads")
    return is_op or any(isinstance(example, _TRACED) for example in examples)


def _stream(node: Node) -> int | None:
    position: int | None = node.meta.get("custom", {}).get("stream")
    return position


def _positions(node: Node) -> list[int]:
    """Those in Dynamo's table that a node of the outer graph needs."""
    takes_them = node.target is _look_up or _op_name(node) in _OPS
    stream = node.target.stream if isinstance(node.target, _Subgraph) else _stream(node)
    return [k for k in (stream, *(node.args if takes_them else ())) if isinstance(k, int)]


def _is_stream_or_event(node: Node) -> bool:
    return isinstance(nodes.example_value(node), torch.Stream | torch.Event)


def _synchronises(node: Node) -> bool:
    if node.op not in ("call_function", "call_method"):
        return False
    is_torchs = str(getattr(node.target, "__module__", "")).startswith("torch")
    if is_torchs and _SYNCHRONISING.search(nodes.op_name(node.target)):
        return True
    return _op_name(node).startswith("streams.") or any(
        map(_is_stream_or_event, node.all_input_nodes)
    )


def _op_name(node: Node) -> str:
    """With its namespace and without its overload; empty for anything but an op."""
    packet = getattr(node.target, "overloadpacket", node.target)
    return str(packet) if hasattr(packet, "overloads") else ""


def _fake(item: Any, context: TracingContext) -> Any:
    if not isinstance(item, Tensor) or torch._subclasses.fake_tensor.is_fake(item):
        return item
    assert context.fake_mode is not None
    return torch._dynamo.utils.to_fake_tensor(item, context.fake_mode)
