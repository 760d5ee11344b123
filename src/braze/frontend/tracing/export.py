"""From an exported program to a functional ATen graph, and the signature to call it by."""

from __future__ import annotations

import contextlib
import copy
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch._subclasses import FakeTensorMode
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.fx import GraphModule, Node
from torch.fx.experimental import _config as shapes_config
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from braze.errors import Unstorable
from braze.frontend import hints, storage
from braze.frontend.tracing import recording, trees
from braze.frontend.tracing.autograd import trace
from braze.frontend.tracing.ranges import Ranges
from braze.frontend.tracing.user_passes import UserPasses
from braze.frontend.wrappers import unwrap
from braze.ir.signature import Operand, Signature, Tree

aten = torch.ops.aten

_CPU = torch.device("cpu")
_IN_STATE_DICT = (InputKind.PARAMETER, InputKind.BUFFER)
_CONVOLUTIONS = frozenset(
    [
        *(getattr(aten, f"conv{kind}{n}d") for kind in ("", "_transpose") for n in (1, 2, 3)),
        aten.convolution,
    ]
)


@dataclass(frozen=True)
class Traced:
    module: GraphModule
    signature: Signature
    weights: tuple[Tensor, ...]


@contextlib.contextmanager
def retraced(program: ExportedProgram, passes: UserPasses, most_points: int) -> Iterator[Traced]:
    """The graph can be lowered within this. `program`'s own is left as it is.

    `most_points` is how many combinations of sizes a product may be tuned for.
    """
    flat = _Flattened(program)
    traced = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")]
    mode: Any = detect_fake_mode(traced) or FakeTensorMode(shape_env=ShapeEnv())
    specs = zip(program.graph_signature.input_specs, traced, strict=True)
    given = [example for spec, example in specs if spec.kind is InputKind.USER_INPUT]
    _recover_from_saving(program, given, mode.shape_env)
    _read_example(program, given)
    ranges = Ranges(mode.shape_env, program.range_constraints)
    names = [name for name, _ in (*flat.weights.values(), *flat.inputs)]
    examples = [node.meta["val"] for node in flat.placeholders]
    with tracing(TracingContext(mode)):
        with mode:
            fakes = [_packed(x) if isinstance(x, Tensor) else x for x in examples]
        module, mutated = _functionalize(flat.module(mode.shape_env), fakes, passes)
        operands = list(map(_operand, names, examples, ranges.describe(names, fakes)))
        operands = [replace(x, mutated=k in mutated) for k, x in enumerate(operands)]
        ranges.spread_hints(most_points)
        results = module.graph.output_node().args[0]
        signature = Signature(
            ranges.declared,
            tuple(operands[: len(flat.weights)]),
            tuple(operands[len(flat.weights) :]),
            flat.state,
            flat.arguments,
            flat.results,
            tuple(map(ranges.spell, results)),  # type: ignore[arg-type]
        )
        with ranges.applied_to(module.graph):
            yield Traced(module, signature, tuple(flat.tensors))


def _recover_from_saving(program: ExportedProgram, examples: Sequence[Any], env: Any) -> None:
    """A program that was saved and loaded has hints for whole expressions, which tracing trips
    over. And it has its guards only as code: running that on the examples records them again."""
    for expr in [expr for expr in env.backed_var_to_val if not expr.is_Symbol]:
        del env.backed_var_to_val[expr]
    is_in_code = program._guards_code and not env.guards
    if is_in_code and (check := getattr(program.module(), "_guards_fn", None)):
        check(*examples)


def _read_example(program: ExportedProgram, examples: Sequence[Any]) -> None:
    if program.example_inputs is None:
        return
    inputs = program.call_spec.in_spec.flatten_up_to(program.example_inputs)
    hints.note_examples(examples, inputs)
    tensors = [id(x) for x in inputs if isinstance(x, Tensor)]
    if len(set(tensors)) < len(tensors):
        warnings.warn(
            "The example gave one tensor as two inputs, so the exported program may read one of "
            "them in place of the other. Export it with distinct tensors.",
            stacklevel=1,
        )


class _Flattened:
    """A copy of the program's graph that takes weights and inputs, and returns only results."""

    def __init__(self, program: ExportedProgram) -> None:
        self._root = program.graph_module
        self._graph = copy.deepcopy(program.graph)
        self.weights: dict[object, tuple[str, Node]] = {}  # tied ones occur once
        self._places: dict[object, int] = {}
        self.tensors: list[Tensor] = []
        self.inputs: list[tuple[str, Node]] = []
        self.state: dict[str, int] = {}
        self._by_target: dict[str, Node] = {}
        self.arguments = trees.of(program.call_spec.in_spec, iter(self._take_inputs(program)))
        self.results = trees.of(program.call_spec.out_spec, iter(self._take_outputs(program)))

    def _take_inputs(self, program: ExportedProgram) -> list[Tree]:
        leaves = []
        held = {**program.constants, **program.state_dict}
        placeholders = self._graph.find_nodes(op="placeholder")
        for spec, node in zip(program.graph_signature.input_specs, placeholders, strict=True):
            if isinstance(spec.arg, ConstantArgument):
                leaves.append(Tree("constant", spec.arg.value))
                node.replace_all_uses_with(spec.arg.value)
            elif spec.kind is InputKind.TOKEN:
                with self._graph.inserting_after(placeholders[-1]):
                    node.replace_all_uses_with(self._graph.call_function(torch.empty, (0,)))
            elif spec.kind is InputKind.USER_INPUT:
                _require_plain(node.name, node.meta["val"], torch.SymInt)
                leaves.append(trees.LEAF)
                self.inputs.append((node.name, node))
                self._by_target[node.name] = node
            else:
                name = str(spec.target)
                position = self._add_weight(name, node, held[name])
                if spec.kind in _IN_STATE_DICT and spec.persistent is not False:
                    self.state[name] = position
        return leaves

    def _add_weight(self, name: str, node: Node, tensor: Any) -> int:
        _require_plain(name, node.meta["val"])
        key = (tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.dtype)
        key += (tensor.shape, tensor.stride())  # type: ignore[assignment]
        if key not in self.weights:
            self.weights[key] = (name, node)
            self._places[key] = len(self.tensors)
            self.tensors.append(tensor)
        first = self._by_target[name] = self.weights[key][1]
        if first is not node:
            node.replace_all_uses_with(first)
        return self._places[key]

    def _take_outputs(self, program: ExportedProgram) -> list[Tree]:
        """A program that was decomposed returns the new values of what it mutates."""
        leaves, kept, output = [], [], self._graph.output_node()
        items: Any = output.args[0]
        for spec, item in zip(program.graph_signature.output_specs, items, strict=True):
            if spec.kind is OutputKind.USER_OUTPUT:
                leaves.append(trees.LEAF if isinstance(item, Node) else Tree("constant", item))
                kept += [item] if isinstance(item, Node) else []
            elif spec.kind.name.endswith("_MUTATION"):
                with self._graph.inserting_before(output):
                    target = self._by_target[str(spec.target)]
                    self._graph.call_function(aten.copy_.default, (target, item))
            elif spec.kind is not OutputKind.TOKEN:
                raise Unstorable("it computes gradients, and a package only runs forwards")
        output.args = (tuple(kept),)
        return leaves

    @property
    def placeholders(self) -> list[Node]:
        return [node for _, node in (*self.weights.values(), *self.inputs)]

    def module(self, env: Any) -> GraphModule:
        for node in set(self._graph.find_nodes(op="placeholder")).difference(self.placeholders):
            self._graph.erase_node(node)
        for node in self._graph.nodes:
            if getattr(node.target, "overloadpacket", None) in _CONVOLUTIONS:
                node.target = _unguarded(node.target, env)
        return GraphModule(self._root, self._graph)


def _unguarded(convolution: Any, env: Any) -> Callable[..., Any]:
    """Tracing asks which library would run it, by its sizes. That decides only the result's
    strides, which the executor checks anyway, so it must not narrow the sizes' ranges."""

    def unguarded(*args: Any, **kwargs: Any) -> Any:
        with env.suppress_guards():
            return convolution(*args, **kwargs)

    return unguarded


def _require_plain(name: str, example: Any, *others: type) -> None:
    is_plain = type(example).__name__ == "FakeTensor" and example.layout is torch.strided
    if not (is_plain or isinstance(example, others)):
        raise Unstorable(
            f"{name} is not a plain tensor. If it is a weight of a tensor subclass, package "
            "the result of `run_decompositions({})`, which takes those apart"
        )


def _order(example: Tensor) -> tuple[int, ...]:
    steps = [n if isinstance(n, int) else n.node.hint or 0 for n in example.stride()]
    dims = range(example.ndim)
    return tuple(dims if 0 in steps else sorted(dims, key=lambda dim: -steps[dim]))


def _packed(example: Tensor) -> Tensor:
    order = _order(example)
    return torch.empty_permuted(example.shape, order, dtype=example.dtype, device=example.device)


def _operand(name: str, example: Any, shape: tuple[Any, ...]) -> Operand:
    if isinstance(example, Tensor):
        return Operand(name, example.dtype, example.device, shape, _order(example))
    return Operand(name, None, _CPU, shape)


def _functionalize(
    module: GraphModule, fakes: Sequence[Any], passes: UserPasses
) -> tuple[GraphModule, set[int]]:
    """The ATen graph, and the positions of the inputs that it mutates."""
    passes.before_tracing(module, is_inference=True)
    # Where a faster path exists for some sizes, this takes the one that suits all of them.
    general = shapes_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]
    with torch.no_grad(), general:
        if not any(node.meta.get("unbacked_bindings") for node in module.graph.nodes):
            with contextlib.suppress(recording.NotPlain):
                return _record(module, fakes, passes)
        return _trace(module, fakes, passes)


def _record(
    module: GraphModule, fakes: Sequence[Any], passes: UserPasses
) -> tuple[GraphModule, set[int]]:
    recorded = recording.record_on(module, fakes)
    passes.on_inference(recorded)
    written = storage.mutated_inputs(recorded.graph)
    placeholders = recorded.graph.find_nodes(op="placeholder")
    return recorded, {k for k, node in enumerate(placeholders) if node in written}


def _trace(
    module: GraphModule, fakes: Sequence[Any], passes: UserPasses
) -> tuple[GraphModule, set[int]]:
    graphs: list[GraphModule] = []

    def keep(graph: GraphModule, phase: Any) -> Any:
        graphs.append(graph)
        return types.SimpleNamespace(run=graph)  # which is never called

    trace(module, fakes, keep, (), passes=passes)
    (graph,), facts = graphs, TracingContext.get().fw_metadata
    assert facts is not None
    if facts.num_mutated_inp_runtime_indices:
        raise Unstorable("it changes the shape or the storage of an input or a buffer")
    _drop_tokens(graph, len(facts.tokens))
    return graph, {k for k, info in enumerate(facts.input_info) if info.mutates_data}


def _drop_tokens(module: GraphModule, count: int) -> None:
    """They are the first inputs and outputs. braze orders effects without them."""
    unwrap(module, inference=True)
    output: Any = module.graph.output_node()
    output.args = (output.args[0][count:],)
    for token in module.graph.find_nodes(op="placeholder")[:count]:
        module.graph.erase_node(token)
