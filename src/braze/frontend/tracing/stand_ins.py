"""Has AOTAutograd trace one of several equal layers, and copies its ATen nodes for the others.

Each other layer is one opaque op in the forward pass, and one in the backward. The *model* layer is
traced in its place, between such ops that mark its ends. The copies then replace all of these ops,
so that the joint graph is the one that tracing every layer gives.
"""

from __future__ import annotations

import functools
import logging
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from braze.frontend import nodes, private, switches
from braze.frontend.corrections import earlier_results
from braze.frontend.inputs import held
from braze.frontend.nodes import example_value
from braze.frontend.tensors import storage_address
from braze.frontend.tracing.layers import Layer, Layout, repeated

log = logging.getLogger("braze")

_Result = TypeVar("_Result")
_LazyGraphModule = private.find("torch.fx._lazy_graph_module._LazyGraphModule", GraphModule)
_without_modes = private.find("torch.utils._python_dispatch._disable_current_modes")
_STACKS = ("nn_module_stack", "fwd_nn_module_stack")


class Unequal(Exception):
    """Tracing has shown the layers to differ, as in the strides of their gradients."""


@dataclass(eq=False)
class _Group:
    layers: Sequence[Layer]
    gradients: list[Layout | None] | None = None  # of the model's inputs, once they are traced
    wholes: dict[int, Node] = field(default_factory=dict)  # all of each of its outputs' gradients

    @property
    def model(self) -> Layer:
        """The last, so that its backward pass is traced first."""
        return self.layers[-1]


class _Place(NamedTuple):
    """Where an op stands: at the start of a layer's pass, at its end, or for all of it."""

    group: _Group
    layer: Layer
    starts: bool
    ends: bool


@dataclass(frozen=True)
class _Call:
    place: _Place
    is_backward: bool
    given: list[Layout | None]  # None is a gradient that does not exist
    results: list[Layout | None]


@dataclass
class _Table:
    """An op's arguments must be plain, so they are positions in here. Dynamo's lock guards it."""

    results: Sequence[Any]  # of Dynamo's graph
    places: list[_Place] = field(default_factory=list)
    calls: list[_Call] = field(default_factory=list)
    lacks_gradient: bool = False
    is_expanded: bool = False


_tables: list[_Table] = []
_LIBRARY = torch.library.Library("braze_tracing", "DEF")  # type: ignore[no-untyped-call]
_LIBRARY.define("stand_in(Tensor[] given, int call) -> Tensor[]", tags=[torch.Tag.flexible_layout])  # type: ignore[no-untyped-call]
_STAND_IN: Any = torch.fx.node.has_side_effect(torch.ops.braze_tracing.stand_in.default)


def _results(given: list[Tensor], call: int) -> list[Tensor]:
    def new(x: Layout) -> Tensor:
        whole = torch.empty(x.storage_bytes // x.dtype.itemsize, dtype=x.dtype, device=x.device)
        return whole.as_strided(x.shape, x.strides, x.offset)

    return [new(layout) for layout in _tables[-1].calls[call].results if layout]


@functools.cache
def _register() -> None:
    """Only on demand, since torch then searches all modules for the source of the call."""
    torch.library.register_fake(_STAND_IN, _results, lib=_LIBRARY)


def _layouts(tensors: Sequence[Tensor | None]) -> list[Layout | None]:
    return [None if x is None else Layout.of(x) for x in tensors]


def _traced(call: _Call, given: Sequence[Tensor | None]) -> list[Any]:
    (calls := _tables[-1].calls).append(call)
    if not any(call.given):
        raise Unequal("a layer has no input")
    results = iter(_STAND_IN([x for x in given if x is not None], len(calls) - 1))
    return [layout and next(results) for layout in call.results]


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, place: _Place, *given: Tensor) -> tuple[Tensor, ...]:
        like = (
            [example_value(x) for x in place.layer.outputs] if place.starts == place.ends else given
        )
        results = _traced(_Call(place, False, _layouts(given), _layouts(like)), given)
        pairs = zip(results, like, strict=True)
        ctx.mark_non_differentiable(*(result for result, x in pairs if not x.requires_grad))
        ctx.set_materialize_grads(False)
        ctx.place = place._replace(starts=place.ends, ends=place.starts)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        place, layouts = ctx.place, _layouts(given)
        if place.ends and not place.starts:
            place.group.gradients = layouts
        if (results := place.group.gradients if place.ends else layouts) is None or not any(
            layouts
        ):
            _tables[-1].lacks_gradient = True  # autograd would warn of an exception
            return (None,) * len(ctx.needs_input_grad)
        return None, *_traced(_Call(place, True, layouts, results), given)


def stand_in(place: int, given: Sequence[Tensor], entered: Sequence[Tensor] = ()) -> Any:
    """What Dynamo's graph calls. `entered` are the model's inputs, when it has run."""
    checks = torch._functorch._aot_autograd.functional_utils
    if any(x._version or checks.has_data_mutation(x) for x in entered):
        raise Unequal("a layer mutates an input")
    here, mode = _tables[-1].places[place], get_proxy_mode()

    def note(position: int, gradient: Tensor | None) -> None:
        if gradient is not None and mode is not None:
            here.group.wholes[position] = earlier_results.node_of(gradient, mode.tracer)

    for position, x in enumerate(given if entered else ()):
        if x.requires_grad:
            x.register_hook(functools.partial(note, position))  # type: ignore[no-untyped-call]
    return _StandIn.apply(here, *given)


def traced_once(
    trace: Callable[[GraphModule], _Result], module: GraphModule, equal: Sequence[Sequence[Layer]]
) -> _Result:
    """`trace` runs AOTAutograd, and must `expand` the first ATen graph that it gets."""
    _tables.append(table := _Table(nodes.leaves(module.graph.output_node().args[0])))
    restore = switches.restorer()
    try:
        # The very last layer gets its gradient from elsewhere, often with other strides.
        if groups := [_Group(layers[:-1]) for layers in equal]:
            log.debug("%d layers are copies of others", sum(len(g.layers) - 1 for g in groups))
            _register()
            return trace(_with_stand_ins(module, groups))
    except Exception as error:  # if it is the user's, the whole graph will raise it too
        if table.is_expanded:
            raise
        log.info("each layer is traced, since %s", str(error).partition("\n")[0])
        restore()
    finally:
        _tables.pop()
    return trace(module)


def equal_layers(module: GraphModule) -> list[list[Layer]]:
    """Those that can be traced once."""
    with private.optional("tracing equal layers once"):
        env, is_watched = nodes.shape_env(), bool(torch._functorch.config.joint_custom_pass)
        if env is not None and not (env.var_to_range or is_watched or held(module)):
            return repeated(module) if switches.can_be_restored(module) else []
    return []


def _with_stand_ins(module: GraphModule, groups: Sequence[_Group]) -> GraphModule:
    graph, copies, places = Graph(), dict[Node, Node](), _tables[-1].places

    def call(place: _Place, given: Sequence[Node], results: Sequence[Node], *more: Any) -> None:
        places.append(place)
        node = graph.call_function(stand_in, (len(places) - 1, [copies[x] for x in given], *more))
        for k, x in enumerate(results):
            copies[x] = graph.call_function(operator.getitem, (node, k))

    def copy(node: Node) -> None:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        if hasattr(node, "_dynamo_source"):
            copies[node]._dynamo_source = node._dynamo_source

    owners = {node: (g, layer) for g in groups for layer in g.layers for node in layer.body}
    for node in module.graph.nodes:
        if node not in owners:
            copy(node)
            continue
        group, layer = owners[node]
        if node is layer.body[0] and layer is not group.model:
            call(_Place(group, layer, True, True), layer.inputs, layer.outputs)
        elif node is layer.body[0]:
            outside = {x: copies[x] for x in layer.inputs}
            call(_Place(group, layer, True, False), layer.inputs, layer.inputs)
            for inner in layer.body:
                copy(inner)
            entered = [copies[x] for x in layer.inputs]
            call(_Place(group, layer, False, True), layer.outputs, layer.outputs, entered)
            copies.update(outside)
    smaller: GraphModule = _LazyGraphModule(module, graph)
    for name, child in module.named_children():
        smaller.add_module(name, child)
    vars(smaller).update({k: x for k, x in vars(module).items() if k not in vars(smaller)})
    smaller.meta = module.meta
    return smaller


def expand(graph: Graph, noted: list[earlier_results.Noted]) -> None:
    """Raises `Unequal` if a copy would not be what tracing gives. The graph is then spoilt."""
    if not (found := graph.find_nodes(op="call_function", target=_STAND_IN)):
        return
    if _tables[-1].lacks_gradient:
        raise Unequal("a layer has no gradient")
    calls = {node: _tables[-1].calls[node.args[1]] for node in found}
    starts: dict[object, Node] = {}
    bodies: dict[object, list[Node]] = {}  # each with the ops at its two ends
    for node, call in calls.items():
        key = call.place.group, call.is_backward
        if call.place.starts != call.place.ends and starts.setdefault(key, node) is not node:
            bodies[key] = list(_between(starts[key], node))
    copies: dict[Layer, _Copy] = {}
    for node, call in calls.items():
        place = call.place
        if (body := bodies.get((place.group, call.is_backward))) is None:
            raise Unequal("no gradient leaves the traced layer")
        if place.ends:
            first, start, end = node if place.starts else body[0], calls[body[0]], calls[body[-1]]
            if (calls[first].given, call.results) != (start.given, end.results):
                raise Unequal("their tensors have other strides")
            if place.layer not in copies:
                copies[place.layer] = _Copy(place)
            with _without_modes(), graph.inserting_before(node):
                copies[place.layer].add(body, first, node)
    results = list(enumerate(_tables[-1].results))
    wholes = (pair for copy in reversed(copies.values()) for pair in copy.wholes())
    earlier_results.amend(noted, graph, {k: g for x, g in wholes for k, y in results if x is y})
    models = {node for body in bodies.values() for node in body}
    for node in reversed(graph.nodes):
        if (
            node in models
            or node in calls
            or (node.target is operator.getitem and node.args[0] in calls)
        ):
            if node.users:
                raise Unequal("the traced layer is not closed")
            graph.erase_node(node)
    graph.eliminate_dead_code()
    _tables[-1].is_expanded = True


def _between(first: Node, last: Node) -> Iterator[Node]:
    while first is not last:
        yield first
        first = first.next
    yield last


class _Copy:
    """Of the model's nodes for one layer. Each has a traced value in storage of its own."""

    def __init__(self, place: _Place) -> None:
        self._place = place
        self._nodes: dict[Node, Node] = {}
        self._storages: dict[int, Any] = {}
        pairs = zip(place.group.model.body, place.layer.body, strict=True)
        self._stacks = {_call_of(x.meta[_STACKS[0]]): y.meta[_STACKS[0]] for x, y in pairs}

    def add(self, body: Sequence[Node], first: Node, last: Node) -> None:
        """One pass, from what `first` is given to what is taken from `last`."""
        start, *inner, end = body
        given, results = (nodes.leaves(node.args[0]) for node in (first, end))
        for theirs, ours in (
            *zip(start.meta["val"], (x.meta["val"] for x in given), strict=True),
            *zip((x.meta["val"] for x in results), last.meta["val"], strict=True),
        ):
            if self._storages.setdefault(storage_address(theirs), ours) is not ours:
                raise Unequal("a layer's result shares memory with another tensor")
        for node in inner:
            if node.args and node.args[0] is start:
                self._nodes[node] = given[_index(node)]
                continue
            if not self._nodes.keys() >= set(node.all_input_nodes) or _notes(node):
                raise Unequal("the traced layer reads more than its inputs, or has notes")
            self._nodes[node] = copy = node.graph.node_copy(node, self._nodes.__getitem__)
            if "val" in node.meta:
                copy.meta["val"] = self._value(node.meta["val"])
            for key in _STACKS & node.meta.keys():
                copy.meta[key] = self._stacks.get(_call_of(node.meta[key]), node.meta[key])
        for item in list(last.users):
            if _notes(item) - _notes(last):
                raise Unequal("a layer's result has notes")
            item.replace_all_uses_with(self._nodes[results[_index(item)]])

    def wholes(self) -> list[tuple[Node, Node]]:
        """Outputs in Dynamo's graph, the last first, with the nodes of their whole gradients."""
        found = sorted(self._place.group.wholes.items(), reverse=True)
        return [(self._place.layer.outputs[k], self._nodes[node]) for k, node in found]

    def _value(self, x: Any) -> Any:
        if isinstance(x, tuple | list):
            return type(x)(map(self._value, x))
        if not isinstance(x, torch._subclasses.FakeTensor):
            return x
        if x.layout is not torch.strided or x.is_conj() or x.is_neg():
            raise Unequal("a layer has a tensor that is not plain")
        owner = self._storages.get(storage_address(x))
        new = torch.UntypedStorage(x.untyped_storage().nbytes(), device="meta")  # type: ignore[no-untyped-call]
        storage = new if owner is None else owner.untyped_storage()
        bare = torch.empty(0, dtype=x.dtype, device="meta")
        bare.set_(storage, x.storage_offset(), x.shape, x.stride())
        made = torch._subclasses.FakeTensor(x.fake_mode, bare, x.fake_device, x.constant)
        self._storages.setdefault(storage_address(x), made)
        return made


def _notes(node: Node) -> set[str]:
    """What braze's corrections have noted of it while tracing, which may not hold for a copy."""
    return {key for key in node.meta if key.startswith("braze")}


def _index(item: Node) -> int:
    return int(item.args[1])  # type: ignore[arg-type]


def _call_of(stack: Any) -> object:
    return next(reversed(stack or ()), None)
