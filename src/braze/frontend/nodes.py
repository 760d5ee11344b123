"""Questions about FX nodes and the ops that they call."""

from __future__ import annotations

import operator
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._guards import TracingContext
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves

# Keys of a node's `meta`.
BORROWED = "braze_borrowed"  # an input of the backward that the caller holds too
RECOMPUTED = "braze_recomputed"  # both the forward and the backward compute this node
STANDS_FOR = "braze_stands_for"  # the op that the node wraps, which is the one to report
TWINS = "braze_twins"  # the sources of the equal nodes that it replaced
UNFILLED = "braze_unfilled"  # an empty tensor that a mutating op fills

_KERNEL = re.compile(r"^(?:CPU|CUDA|Composite)\S*: registered at (.+?):\d+", re.MULTILINE)
TORCH_FOLDER = torch.__file__.removesuffix("__init__.py")


def op_name(target: Any) -> str:
    return str(target if isinstance(target, OpOverload) else getattr(target, "__name__", target))


def higher_order_name(target: Any) -> str | None:
    """By name, since each version of torch has other such ops and loads them on demand."""
    return op_name(target) if isinstance(target, HigherOrderOperator) else None


def is_op(target: Any) -> bool:
    return isinstance(target, OpOverload | HigherOrderOperator)


def is_overload(target: Any) -> bool:
    return isinstance(target, OpOverload)


def shape_env() -> Any:
    context = TracingContext.try_get()
    return context and context.fake_mode and context.fake_mode.shape_env


def has_sizes_from_data() -> bool:
    """Whether Dynamo has met any, in the graph at hand."""
    env = shape_env()
    return not env.var_to_range.keys() <= env.backed_var_to_val.keys()


def example_value(node: Node) -> Any:
    """What Dynamo traced for `node`, or None if it has no value."""
    return node.meta.get("example_value")


def example(like: Any, shape: Sequence[Any], strides: Any = None, **changes: Any) -> Any:
    """A traced tensor on the device of `like`. It is contiguous unless `strides` are given."""
    with like.fake_mode:
        if strides is None:
            return like.new_empty(shape, **changes)
        return like.new_empty_strided(shape, strides, **changes)


def insert(
    before: Node, target: Any, args: Sequence[Any], result: Any, kwargs: Mapping[str, Any] = {}
) -> Node:
    """A new node, which comes from the same line of the user's as `before`."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, tuple(args), dict(kwargs))
    node.meta.update(source(before), val=result)
    return node


def source(node: Node) -> dict[str, Any]:
    """The part of its `meta` that says where in the user's program it comes from."""
    keys = ("stack_trace", "nn_module_stack", "fwd_nn_module_stack", "source_fn_stack")
    called = {"source_fn_stack": [(node.name, node.target)]}  # an exported graph does not say
    return called | {key: node.meta[key] for key in keys if key in node.meta}


def leaves(result: Any) -> list[Any]:
    return tree_leaves(result)


def is_constant(size: int | torch.SymInt, number: int) -> bool:
    """Unlike `==`, this adds no guard."""
    return isinstance(size, int) and size == number


def is_ragged(size: Any) -> bool:
    """Whether `size` is that of a jagged tensor's ragged dimension, and so is no number."""
    return isinstance(size, torch.SymInt) and bool(size.node.is_nested_int())


def is_builtin(target: Any) -> bool:
    return isinstance(target, OpOverload) and target.namespace in ("aten", "prims")


def overload(name: str) -> Any:
    """ATen's op with a name such as "add.Tensor" or "view"."""
    packet, _, variant = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), variant or "default")


def overloads(names: str) -> frozenset[Any]:
    """ATen's ops with these names, which spaces separate."""
    return frozenset(map(overload, names.split()))


def may_be_random(target: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())


def is_random(target: Any, args: Any, kwargs: Any) -> bool:
    """Whether this call draws. Attention and dropout have the tag even where they do not."""
    if not (may_be_random(target) and is_builtin(target)):
        return may_be_random(target)
    given = named(target, args, kwargs)
    is_off = any(given.get(name) is False for name in ("train", "training"))
    return not is_off and given.get("dropout_p") != 0


def is_pointwise(target: Any) -> bool:
    return torch.Tag.pointwise in getattr(target, "tags", ())


def is_pure(target: Any) -> bool:
    """Whether calling `target` does nothing but compute results from its arguments."""
    return is_functional(target) and not may_be_random(target)


def is_functional(target: Any) -> bool:
    """Whether it is pure but for the random numbers that it may draw."""
    if not is_builtin(target):
        return target is operator.getitem
    return bool(target._schema.returns) and not target._schema.is_mutable


def is_movable(node: Node) -> bool:
    """Whether `node` may run at any time after its operands."""
    if node.op != "call_function" or node.meta.get("unbacked_bindings"):
        return False
    is_number = isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool)
    return is_pure(node.target) or is_number


def may_alias(target: Any) -> bool:
    """Whether a result may share storage with an argument. Only builtin schemas are believed."""
    if not is_builtin(target):
        return True
    declared = any(result.alias_info for result in target._schema.returns)
    return declared or "unsafe" in target.name()


def mutated_arguments(target: Any, args: Any, kwargs: Any) -> list[Any]:
    if not isinstance(target, OpOverload):
        return []
    pairs = zip(target._schema.arguments, positional(target, args, kwargs), strict=True)
    return leaves([value for slot, value in pairs if slot.alias_info and slot.alias_info.is_write])


def positional(target: Any, args: Any, kwargs: Any) -> list[Any]:
    """Every argument in schema order, with defaults filled in."""
    rest = target._schema.arguments[len(args) :]
    return [*args, *(kwargs.get(slot.name, slot.default_value) for slot in rest)]


def named(target: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Every argument by its name in the schema, with defaults filled in."""
    return dict(zip(argument_names(target), positional(target, args, kwargs), strict=True))


def argument_names(target: Any) -> list[str]:
    return [slot.name for slot in target._schema.arguments]


def argument_types(target: Any) -> list[str]:
    return [str(slot.type) for slot in target._schema.arguments]


def exact_argument_types(target: Any) -> list[str]:
    """Unlike `argument_types`, this tells a dtype, a layout and a memory format from an int."""
    return [str(slot.real_type).replace("SymInt", "int") for slot in target._schema.arguments]


def is_written_in_python(op: Any) -> bool:
    """Whether a custom op has a kernel for a device that was registered from Python."""
    kernels = re.findall(_KERNEL, torch._C._dispatch_dump(op.name()))
    return not is_builtin(op) and any(file.endswith((".py", "/dev/null")) for file in kernels)


def result_types(target: Any) -> list[str]:
    return [str(slot.type) for slot in target._schema.returns]


def share_equal_nodes(graph: Graph) -> None:
    """Merge the pure nodes that compute the same thing, short of making two outputs alias."""
    kept = escaping(graph)
    first: dict[Hashable, Node] = {}
    for node in list(graph.nodes):
        if node.op != "call_function":
            continue
        if getattr(getattr(node.target, "_schema", None), "is_mutable", False):
            first.clear()
        if not is_pure(node.target) or node in kept or "unbacked_bindings" in node.meta:
            continue
        if not node.all_input_nodes and "empty" in op_name(node.target):
            continue
        marks = (node.meta.get("recompute"), node.meta.get("partitioner_tag"))
        key = (node.target, _frozen(node.args), _frozen(sorted(node.kwargs.items())), marks)
        if (earlier := first.setdefault(key, node)) is not node:
            earlier.meta[TWINS] = (*earlier.meta.get(TWINS, ()), source(node))
            node.replace_all_uses_with(earlier)
            graph.erase_node(node)


def erase_if_unused(node: Node) -> None:
    """Erases a pure node that nothing reads, and likewise what only it read."""
    stack = [node]
    while stack:
        if not (node := stack.pop()).users and is_pure(node.target):
            operands = node.all_input_nodes
            node.graph.erase_node(node)
            stack += (x for x in operands if not x.users)


def escaping(graph: Graph) -> set[Node]:
    """The nodes whose storage an output, or an op with an effect, may get."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        passes_on = node in found and may_alias(node.target)
        has_effect = not (is_pure(node.target) or may_be_random(node.target))
        if node.op == "output" or passes_on or has_effect:
            found.update(node.all_input_nodes)
    return found


def _frozen(argument: Any) -> Hashable:
    if isinstance(argument, list | tuple):
        return tuple(map(_frozen, argument))
    return argument if isinstance(argument, Node) else repr(argument)  # 1, 1.0 and True differ


def graph_modules(module: GraphModule) -> list[GraphModule]:
    """`module` and its subgraphs, each before those within it."""
    return [inner for inner in module.modules() if isinstance(inner, GraphModule)]


def within(module: GraphModule) -> Iterator[Node]:
    """The nodes of `module` and of its subgraphs."""
    return (node for inner in graph_modules(module) for node in inner.graph.nodes)
