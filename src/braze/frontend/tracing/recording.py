"""Traces a plain inference graph in one quick pass, where AOTAutograd takes two slow ones.

Plain means torch's own ops, no gradients, no sizes from data, no input returned, and only whole
tensors or their slices mutated. Such a graph needs none of AOTAutograd's wrappers. Any other is
refused, with the reason.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.fx.experimental.symbolic_shapes import (
    has_free_unbacked_symbols,
    is_concrete_int,
    statically_known_true,
)
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode

from braze.frontend import nodes, private, storage
from braze.frontend.corrections import interpolation, overlap
from braze.frontend.corrections.strides import WITH_EAGERS_STRIDES
from braze.frontend.inputs import held, real_and_fake
from braze.frontend.phases import Compiler, Phase
from braze.frontend.tensors import is_autocasting, storage_address
from braze.frontend.tracing import user_passes
from braze.frontend.tracing.arithmetic import Arithmetic
from braze.frontend.tracing.encoders import ENCODERS
from braze.frontend.tracing.passes import run_passes
from braze.frontend.tracing.traced import Recorded

aten = torch.ops.aten

_DEVICE = torch.ops.prim.device.default
_SCATTERS = {
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
}
_enable_python_dispatcher = private.find("torch._dispatch.python.enable_python_dispatcher")
_LazyGraphModule = private.find("torch.fx._lazy_graph_module._LazyGraphModule", GraphModule)


class NotPlain(Exception):
    pass


def record(module: GraphModule, inputs: Sequence[Any]) -> GraphModule:
    """`module` runs on the fake tensors that Dynamo made for it, which stay as they are."""
    with _unless_torch_lacks_a_name():
        return record_on(module, _fake_inputs(module, inputs))


@contextlib.contextmanager
def _unless_torch_lacks_a_name() -> Iterator[None]:
    with private.optional("tracing in one pass"):
        yield
        return
    raise NotPlain("torch lacks a name")


@_unless_torch_lacks_a_name()
def record_on(module: GraphModule, fakes: Sequence[Any]) -> GraphModule:
    """If no symbol is among `fakes`, the result does not say how its sizes are computed."""
    tensors = [x for x in fakes if not isinstance(x, torch.SymInt)]
    if not tensors or not all(map(_is_plain, tensors)):
        raise NotPlain("not every input is a dense tensor")
    if any(module.children()) or any(nodes.higher_order_name(n.target) for n in module.graph.nodes):
        raise NotPlain("it has subgraphs or higher-order ops")
    recorder, attributes = _Recorder(fakes), dict(zip(held(module), fakes, strict=False))
    grad_mode, caches_casts = torch.is_grad_enabled(), torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.set_grad_enabled(grad_mode), _enable_python_dispatcher():
            with interpolation.as_in_eager(), tensors[0].fake_mode, recorder:
                outputs = _Runner(module, recorder, attributes).run(*fakes[len(attributes) :])
            if recorder.refusal is not None:
                raise recorder.refusal
            if torch.is_grad_enabled() != grad_mode:
                raise NotPlain("it leaves the gradient mode changed")
    finally:
        torch.set_autocast_cache_enabled(caches_casts)
    return recorder.finish(outputs)


def trace(
    module: GraphModule,
    inputs: Sequence[Any],
    compiler: Compiler,
    passes: user_passes.UserPasses = user_passes.NONE,
) -> Recorded:
    graph = record(module, inputs)
    passes.on_inference(graph)
    written = storage.mutated_inputs(graph.graph)
    mutated = [k for k, x in enumerate(graph.graph.find_nodes(op="placeholder")) if x in written]
    results = enumerate(x.meta["val"] for x in nodes.leaves(graph.graph.output_node().args[0]))
    dynamic = [(k, dims) for k, x in results if (dims := _varying(x))]
    return Recorded(
        compiler(graph, Phase.INFERENCE),
        tuple(mutated),
        overlap.sharing((*held(module).values(), *inputs), set(mutated)),
        is_autocasting(),
        dynamic,
    )


def _varying(x: Any) -> set[int]:
    return {dim for dim, n in enumerate(getattr(x, "shape", ())) if not is_concrete_int(n)}


def _fake_inputs(module: GraphModule, inputs: Sequence[Any]) -> list[Any]:
    pairs = real_and_fake(module, inputs)
    tensors = [(real, fake) for real, fake in pairs if not isinstance(fake, torch.SymInt)]
    if not all(_stands_for(fake, real) for real, fake in tensors):
        raise NotPlain("not every input is a dense tensor or a size")
    if torch.is_grad_enabled() and any(real.requires_grad for real, _ in tensors):
        raise NotPlain("it needs gradients")
    if len({id(fake) for _, fake in tensors}) < len(tensors):
        raise NotPlain("it takes an input twice")
    env = nodes.shape_env()
    if env is None or any(env.deferred_runtime_asserts.values()):
        raise NotPlain("it has conditions to check as it runs")
    if not all(x.is_integer and x in env.backed_var_to_val for x in env.var_to_range):
        raise NotPlain("it has numbers from data, or floats that vary")
    return [fake for _, fake in pairs]


def _stands_for(fake: Any, real: Any) -> bool:
    if type(real) not in (Tensor, torch.nn.Parameter) or not _is_plain(fake):
        return False
    extents = [overlap.hint(n) for n in (*fake.shape, *fake.stride())]
    return (extents, fake.dtype) == ([*real.shape, *real.stride()], real.dtype)


def _is_plain(x: Any) -> bool:
    if type(x) is not torch._subclasses.FakeTensor or x.layout is not torch.strided:
        return False
    if x._has_symbolic_sizes_strides and has_free_unbacked_symbols(x):
        return False
    return not (x.is_complex() or x.is_neg() or x.is_nested or x.is_quantized)


class _Runner(Interpreter):
    """After a refusal it still runs the nodes that hold no tensor, to leave every `with` block."""

    def __init__(
        self, module: GraphModule, recorder: _Recorder, attributes: Mapping[str, Tensor]
    ) -> None:
        super().__init__(module, garbage_collect_values=False)
        self._recorder = recorder
        self._attributes = attributes

    def fetch_attr(self, target: str) -> Any:
        return self._attributes[target]

    def run_node(self, n: Node) -> Any:
        recorder = self._recorder
        recorder.source = nodes.source(n)
        if recorder.refusal and any("example_value" in x.meta for x in (n, *n.all_input_nodes)):
            return None
        try:
            with _unless_torch_lacks_a_name():
                return getattr(self, n.op)(n.target, *self.fetch_args_kwargs_from_env(n))
        except Exception as error:  # if it is the user's, AOTAutograd will raise it too
            reason = error if isinstance(error, NotPlain) else NotPlain(f"it raises {error!r}")
            recorder.refusal = recorder.refusal or reason
            return None


class _View(NamedTuple):
    """How a tensor was taken of another."""

    op: Any
    parent: Tensor
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: Sequence[Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.source: dict[str, Any] = {}
        self.refusal: NotPlain | None = None
        self._decompositions = functools.cache(_decompositions)  # kernels may change between graphs
        self._graph = Graph()
        self._constants: dict[str, Tensor] = {}
        self._numbers: dict[Any, Node] = {}
        # By storage and then by identity. A node's example keeps both from being reused.
        self._nodes: dict[int, dict[int, Node]] = {}
        self._views: dict[int, _View] = {}
        self._inputs: dict[int, Node] = {}
        symbols = []
        for k, x in enumerate(inputs):
            (node := self._graph.placeholder(f"arg{k}")).meta["val"] = x
            if isinstance(x, Tensor):
                self._inputs[id(x)] = node
                self._define(node, x)
            else:
                symbols.append(node)
        self._given = collections.Counter(
            storage_address(x) for x in inputs if id(x) in self._inputs
        )
        self._sizes = (
            Arithmetic(symbols, functools.partial(self._node, kwargs={})) if symbols else None
        )

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """It is off already, and torch's wrapper for that is slow."""
        return False

    def finish(self, outputs: Sequence[Any]) -> GraphModule:
        for x in outputs:
            if self._sizes and isinstance(x, torch.SymInt) and x.node.expr.free_symbols:
                continue
            if not _is_plain(x) or x.requires_grad or storage_address(x) in self._given:
                raise NotPlain("an output is not a new tensor without a gradient")
        for given in self._inputs.values():
            x = given.meta["val"]
            if (latest := self._nodes[storage_address(x)][id(x)]) is not given:
                self.source = nodes.source(latest)
                self._node(aten.copy_.default, (given, latest), {}).meta["val"] = x
        self._graph.output(tuple(map(self._operand, outputs)))
        self._graph.eliminate_dead_code()
        module: GraphModule = _LazyGraphModule(self._constants, self._graph)
        run_passes(module)
        return module

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is _DEVICE:
            return args[0].fake_device
        kwargs = kwargs or {}
        for decompose in self._decompositions(func):
            with self:
                if (result := decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if func is aten.lift_fresh.default and type(args[0]) is Tensor:
            return self._constant(args[0])
        if func._schema.is_mutable:
            return self._mutate(func, args, kwargs)
        operands = map_aggregate((args, kwargs), self._operand)
        result = func(*args, **kwargs)
        if func is not aten._assert_tensor_metadata.default:
            self._define(self._node(func, *operands), result)
        if func.is_view and isinstance(result, Tensor) and result is not args[0]:
            self._views[id(result)] = _View(func, args[0], args[1:], kwargs)
        return result

    def _mutate(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if (functional := _functional(op)) is None:
            raise NotPlain(f"{op} has no functional form")
        with self:
            results = functional(*args, **kwargs)
        for target, result in zip(nodes.leaves(args[0]), nodes.leaves(results), strict=True):
            self._assign(target, result)
        return args[0] if op._schema.returns else None

    def _assign(self, target: Any, result: Tensor) -> None:
        """The tensor takes the node of a new value, or else the one that it is a slice of does.

        Views of that are taken again when they are read. Its other aliases are lost.
        """
        if target.constant is not None:
            raise NotPlain("it mutates a tensor whose value tracing follows")
        if (view := self._views.get(id(target))) and view.op in _SCATTERS:
            if result.dtype != target.dtype or not _are_equal(result.shape, target.shape):
                raise NotPlain("it would change a slice's dtype or its shape")
            with self:
                whole = _SCATTERS[view.op](view.parent, result, *view.args, **view.kwargs)
            return self._assign(view.parent, whole)
        address = storage_address(target)
        if self._given[address] > (id(target) in self._inputs):
            raise NotPlain("it mutates a view of an input")
        if result.dtype != target.dtype or not _are_equal(_layout(result), _layout(target)):
            raise NotPlain("it mutates part of a tensor, or would change its dtype")
        self._nodes[address] = {id(target): self._operand(result)}
        return None

    def _constant(self, real: Tensor) -> Any:
        name = f"_tensor_constant{len(self._constants)}"
        self._constants[name] = real
        fake = aten.lift_fresh_copy.default(real)
        constant = self._graph.create_node("get_attr", name)
        constant.meta["val"] = fake
        self._define(self._node(aten.lift_fresh_copy.default, (constant,), {}), fake)
        return fake

    def _operand(self, item: Any) -> Any:
        if isinstance(item, torch.SymInt | torch.SymFloat | torch.SymBool):
            return self._number(item)
        if not isinstance(item, Tensor):
            if isinstance(item, torch.Generator | torch.ScriptObject):
                raise NotPlain("an op takes an object")
            return item
        if item.requires_grad and torch.is_grad_enabled():
            raise NotPlain("it needs gradients")
        if id(item) not in self._nodes.get(storage_address(item), ()):
            if (view := self._views.get(id(item))) is None:
                raise NotPlain("it reads a tensor that was mutated through another view")
            operands = map_aggregate(((view.parent, *view.args), view.kwargs), self._operand)
            self._define(self._node(view.op, *operands), item)
        return self._nodes[storage_address(item)][id(item)]

    def _number(self, number: Any) -> Node | int:
        """Lowering reads only a node's expression. Checking and users' passes also run it."""
        if self._sizes is not None:
            if not isinstance(number, torch.SymInt) or not self._sizes.computes(number.node.expr):
                raise NotPlain(f"an op takes {number}")
            return self._sizes.node(number.node.expr)
        key = (type(number), number.node.expr)
        if key not in self._numbers:
            self._numbers[key] = self._node(type(number), (), {})
            self._numbers[key].meta["val"] = number
        return self._numbers[key]

    def _node(self, op: Any, args: Any, kwargs: Any) -> Node:
        name = op.__name__.partition(".")[0]
        node = self._graph.create_node("call_function", op, tuple(args), dict(kwargs), name)
        node.meta.update(self.source)
        return node

    def _define(self, node: Node, result: Any) -> None:
        node.meta["val"] = result
        if isinstance(result, tuple | list):
            for k, item in enumerate(result):
                if item is not None:
                    self._define(self._node(operator.getitem, (node, k), {}), item)
        elif _is_plain(result):
            self._nodes.setdefault(storage_address(result), {})[id(result)] = node
        else:
            raise NotPlain(f"{node.target} gives something other than dense tensors")


def _decompositions(op: Any) -> tuple[Callable[..., Any], ...]:
    """What AOTAutograd would try before it recorded `op`."""
    if not nodes.is_builtin(op) or torch.Tag.data_dependent_output in op.tags:
        raise NotPlain(f"it calls {op}")
    composite = [functools.partial(_take_apart, op)] if op._can_decompose() else []
    return (*composite, *filter(None, [WITH_EAGERS_STRIDES.get(op), ENCODERS.get(op)]))


def _take_apart(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A composite op stays whole if the device has a kernel for it, and it cannot alias."""
    may_alias = any(slot.alias_info for slot in op._schema.arguments)
    is_unsafe = may_alias or torch._decomp._should_decompose_because_unsafe_op(op)
    would_decompose = torch.utils._python_dispatch.autograd_would_have_decomposed
    if is_unsafe or would_decompose(op, nodes.leaves((args, kwargs))):
        return op.decompose(*args, **kwargs)
    return NotImplemented


@functools.cache
def _functional(op: Any) -> Any:
    """The op that returns what `op` writes into its first argument, if there is just that one."""
    _, name, overload = str(op).split(".")
    found = getattr(getattr(aten, name.removesuffix("_"), None), overload, None)
    if found is None or found._schema.is_mutable or nodes.may_alias(found):
        return None
    first, *others = nodes.argument_types(op)
    alike = (nodes.argument_types(found), nodes.result_types(found)) == ([first, *others], [first])
    writes_more = any(slot.alias_info for slot in op._schema.arguments[1:])
    return found if alike and not writes_more and torch.Tag.inplace_view not in op.tags else None


def _layout(x: Tensor) -> tuple[Any, ...]:
    return *x.shape, *x.stride(), x.storage_offset(), x.untyped_storage().nbytes()


def _are_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """It adds no guard."""
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(statically_known_true(a == b) for a, b in pairs)
