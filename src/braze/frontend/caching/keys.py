"""A description of a Dynamo graph that holds all that tracing it depends on.

Whatever is not known to be fully described by its name or its `repr` is refused, so a new feature
of torch's costs a warm start and never an answer.
"""

from __future__ import annotations

import enum
import functools
import struct
import sys
import types
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._guards import TracingContext
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.fx import GraphModule, Node

from braze.errors import Unstorable
from braze.frontend import nodes, overrides, settings
from braze.frontend.caching import buckets, custom_ops, patches, subclasses
from braze.frontend.caching.triton_kernels import INDICES, Launch
from braze.frontend.corrections.overlap import parts
from braze.frontend.inputs import held, real_and_fake
from braze.frontend.tensors import storage_address

_SPELLED = {
    *(type(None), type(...), bool, int, str, range),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
}
_MODULES = {  # whose functions do what their arguments say, and consult no table of the process's
    *("builtins", "math", "_operator", "torch", "torch._C", "torch._tensor", "torch.functional"),
    *("torch._C._nn", "torch._C._fft", "torch._C._linalg", "torch._C._special", "torch._refs"),
    *("torch.nn.functional", "torch.nn.attention", "torch.amp.autocast_mode"),
    *("torch.autograd.grad_mode", "torch.autograd.function"),
    *("torch._C._functorch", "torch._functorch.predispatch"),
}
_HIGHER_ORDER = {  # all that they run is in their subgraphs
    *("cond", "while_loop", "scan", "map_impl", "associative_scan", "flex_attention"),
    *("invoke_subgraph", "tag_activation_checkpoint", "autograd_function_apply"),
    "triton_kernel_wrapper_mutation",  # or else in the graph's `Reach`
}
_DIAGNOSTIC = {  # the keys of a `meta` that only messages use, or that follow from the rest
    *("stack_trace", "source_fn_stack", "nn_module_stack", "creation_timestamp", "grapharg"),
    *("example_value", "unbacked_bindings", "mutation_region_id", "seq_nr"),
    *("dynamo_flat_name_to_original_fqn", "dynamo_compile_id", "backend_id"),
}
_POLICY = "_checkpoint_context_fn"  # the key in the `meta` of a checkpoint's subgraph
_SWITCHES = (  # of `torch._C`, beyond the state that Dynamo guards on
    *("is_inference_mode_enabled", "_get_deterministic_fill_uninitialized_memory"),
    *("_get_flash_sdp_enabled", "_get_mem_efficient_sdp_enabled", "_get_math_sdp_enabled"),
    *("_get_cudnn_sdp_enabled", "_get_overrideable_sdp_enabled", "_get_sdp_priority_order"),
    *("_get_math_sdp_allow_fp16_bf16_reduction", "_get_default_device"),
    *("_get_cudnn_enabled", "_get_mkldnn_enabled", "_get_nnpack_enabled"),
)


def describe(module: GraphModule, inputs: Sequence[Any]) -> list[object]:
    """With that of its `Reach`, it is whole. Raises `Unstorable` if there is none."""
    if TracingContext.try_get() is None:
        raise Unstorable("it does not come straight from Dynamo")
    return [*surroundings(), *_inputs(module, inputs), *_symbols(), *_lines(module, held(module))]


@dataclass(frozen=True)
class Reach:
    """Names the code that tracing a graph runs, and that can change while the graph does not."""

    calls: frozenset[str]
    ops: list[Any]  # custom ops and collectives
    policies: list[Any]  # of checkpoints
    launches: list[Any]  # Triton kernels, each with its constant arguments
    desugared: list[str]  # what its tensor subclasses do

    @staticmethod
    def of(module: GraphModule) -> Reach:
        calls = [node for node in nodes.within(module) if node.op.startswith("call")]
        desugared, inner_ops = subclasses.probe(module)
        targets = dict.fromkeys([*(node.target for node in calls), *inner_ops])
        ops = list(filter(custom_ops.is_one, targets))
        for node in calls if ops else ():
            if custom_ops.is_one(node.target) or isinstance(node.target, HigherOrderOperator):
                examples = (nodes.example_value(x) for x in node.all_input_nodes)
                if any(getattr(x, "constant", None) is not None for x in examples):
                    raise Unstorable(f"tracing may run the kernel of {node.target} on a constant")
        policies = [inner.meta.get(_POLICY) for inner in nodes.graph_modules(module)]
        launches = [launch.contents() for launch in map(Launch.of, calls) if launch]
        return Reach(frozenset(map(nodes.op_name, targets)), ops, policies, launches, desugared)

    def describe(self) -> list[object]:
        """That code, as it is now. Raises `Unstorable` if there is no such description."""
        if not self.ops and not any(self.policies) and not self.launches:
            return [self.desugared, *torch_itself(self.calls)]
        from braze.frontend.caching import functions  # which most starts do without

        rules = functions.describe((self.ops, self.policies, self.launches))
        return [rules, self.desugared, *torch_itself(self.calls, custom_ops.MODULES)]


def torch_itself(calls: Iterable[str] = (), more: Iterable[str] = ()) -> list[object]:
    """Raises `Unstorable` if code from outside has taken the place of torch's own.

    Kernels that were registered from C++ are slow to find. So the description holds only which
    extensions are loaded, and `check_extensions` must pass before anything is stored under it.
    `more` are prefixes of further modules that this graph's trace depends on.
    """
    if places := patches.foreign(more):
        raise Unstorable(f"{places[0]} comes from outside torch")
    _refuse(overrides.likely(calls))
    return [patches.bindings(), overrides.extensions()]


def check_extensions() -> None:
    _refuse(overrides.by_extensions())


def _refuse(found: Iterable[overrides.Override]) -> None:
    for op, key, file in found:
        raise Unstorable(f"{file} has registered a kernel for {op} at the key {key}")


def devices(module: GraphModule) -> list[torch.device]:
    examples = (nodes.example_value(node) for node in nodes.within(module))
    return sorted({x.device for x in examples if isinstance(x, Tensor)}, key=str)


def shares_storage(module: GraphModule, inputs: Sequence[Any]) -> bool:
    tensors = parts((*held(module).values(), *inputs))
    addresses = [storage_address(x) for x in tensors if isinstance(x, Tensor)]
    return len(set(addresses)) < len(addresses)


def surroundings() -> Iterator[object]:
    if torch.compiler.config.force_disable_caches:
        raise Unstorable("torch.compiler.config.force_disable_caches is set")
    if torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active():
        raise Unstorable("a dispatch mode or a function transform is active")
    for mode in torch.overrides._get_current_function_mode_stack():  # type: ignore[no-untyped-call]
        if type(mode).__module__ != "torch.utils._device":
            raise Unstorable(f"a {type(mode).__name__} is active")
        yield mode.device
    yield torch.__version__, torch.version.git_version, torch.compiler.config.cache_key_tag
    yield torch._C._dynamo.guards.GlobalStateGuard().__getstate__()
    yield [getattr(torch._C, name)() for name in _SWITCHES]
    yield settings.current()
    yield torch.autograd.forward_ad._current_level
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True) or ()
    if any(isinstance(hook, GraphModule) for hook in hooks):
        raise Unstorable("hooks for saved tensors are traced into it")
    einsum = torch.backends.opt_einsum
    yield einsum.is_available() and einsum.enabled and einsum.strategy
    for config in (torch._functorch.config, torch.fx.experimental._config):
        yield _spelled(config.get_config_copy(), {})


def _inputs(module: GraphModule, inputs: Sequence[Any]) -> Iterator[object]:
    ranks: dict[object, int] = {}
    pairs, is_bucket = real_and_fake(module, inputs), buckets.has_fake_call()
    plain = (Tensor, torch.nn.Parameter, *[torch._subclasses.FakeTensor] * is_bucket)
    yield is_bucket, list(held(module))
    for real, fake in pairs:  # which grow by the tensors within subclasses
        if isinstance(real, torch.SymInt | torch.SymFloat | torch.SymBool):
            yield type(real), real
            continue
        if subclasses.is_one(real) and type(fake) is type(real) and not is_bucket:
            (reals, rest), (fakes, _) = map(subclasses.flattened, (real, fake))
            pairs += zip(reals, fakes, strict=True)
            yield rest, _class(type(real))
        elif type(real) in plain and isinstance(fake, Tensor) and _is_dense(real):
            yield ranks.setdefault((storage_address(real),), len(ranks))
        else:
            raise Unstorable(f"it takes a {type(real).__name__} that is not a plain tensor")
        traced = real if is_bucket else fake
        yield isinstance(real, torch.nn.Parameter), ranks.setdefault(id(real), len(ranks))
        yield real.dtype, real.device, traced.shape, traced.stride(), traced.storage_offset()
        yield real.requires_grad, real.is_leaf, real.is_leaf and real.grad_dtype
        yield real.is_conj(), real.is_neg(), real.is_inference(), real._is_view()


def _is_dense(x: Tensor) -> bool:
    return x.layout is torch.strided and not x.is_nested and not x.is_quantized


def _class(kind: type) -> str:
    from braze.frontend.caching.values import Describer  # which most starts do without

    return Describer().digest(kind)


def _symbols() -> Iterator[object]:
    """A hint decides only what is profitable, so its order of magnitude is enough."""
    env = nodes.shape_env()
    hints = {s: int(n).bit_length() for s, n in env.backed_var_to_val.items() if n.is_Integer}
    assumed = {
        s: [fact.expr for fact in facts] for s, facts in env.deferred_runtime_asserts.items()
    }
    yield env.settings
    for table in (
        hints,
        env.axioms,
        env.var_to_hint_override,
        env.var_to_range,
        env.replacements,
        assumed,
    ):
        yield sorted(map(str, table.items()))
    for facts in (env.divisible, env.size_like, {guard.expr for guard in env.guards}):
        yield sorted(map(str, facts))
    yield sorted((s.name, s.is_positive, s.is_nonnegative, s.is_integer) for s in env.var_to_range)


def _lines(module: GraphModule, inputs: Container[str] = ()) -> Iterator[str]:
    """`inputs` names the attributes that count as such."""
    positions: dict[Node, str] = {}
    yield _meta(module.meta, positions)
    for node in module.graph.nodes:
        yield line(module, node, positions, inputs)
        if isinstance(example := nodes.example_value(node), Tensor):
            yield str(example.device)  # an argument may say just "cuda", for the current one
        positions[node] = f"%{len(positions)}"
    for name, child in module.named_children():
        if not isinstance(child, GraphModule):
            raise Unstorable(f"it holds a {type(child).__name__}")
        yield from (name, *_lines(child), "end")


def line(
    module: GraphModule, node: Node, positions: Mapping[Node, str], inputs: Container[str] = ()
) -> str:
    """All that a node says. `positions` name its operands."""
    kwargs = {**node.kwargs, **dict.fromkeys(INDICES)} if Launch.of(node) else node.kwargs
    operands = _spelled((node.args, kwargs), positions)
    return f"{node.op} {_target(module, node, inputs)} {operands} {_meta(node.meta, positions)}"


def _target(module: GraphModule, node: Node, inputs: Container[str]) -> str:
    if node.op == "call_function":
        return str(node.target) if custom_ops.is_one(node.target) else _name(node.target)
    if node.op == "call_method" and hasattr(Tensor, str(node.target)):
        return _name(getattr(Tensor, str(node.target)))
    if node.op == "get_attr":
        attribute = getattr(module, str(node.target), None)
        if not isinstance(attribute, GraphModule) and node.target not in inputs:
            raise Unstorable(f"it holds the constant {node.target}")
    return "" if node.op == "placeholder" else str(node.target)


def _meta(meta: Mapping[str, Any], positions: Mapping[Node, str]) -> str:
    kept = {key: item for key, item in meta.items() if key not in _DIAGNOSTIC and key != _POLICY}
    return _spelled(kept, positions) if kept else ""


def _spelled(item: Any, positions: Mapping[Node, str]) -> str:
    kind = type(item)
    if kind is Node:
        return positions[item]
    if kind in _SPELLED or (isinstance(item, enum.Enum) and kind.__module__.startswith("torch")):
        return repr(item)
    if isinstance(item, tuple | list):
        return f"{kind.__name__}({','.join([_spelled(part, positions) for part in item])})"
    if isinstance(item, dict):
        return f"{{{','.join([_spelled(pair, positions) for pair in item.items()])}}}"
    if kind in (float, complex):
        return kind.__name__ + struct.pack("2d", item.real, item.imag).hex()
    if kind is slice:
        return f"slice {_spelled((item.start, item.stop, item.step), positions)}"
    if kind in (set, frozenset):
        return f"set {sorted(_spelled(part, positions) for part in item)}"
    if not (callable(item) and hasattr(item, "__name__")):
        raise Unstorable(f"it depends on a Python object, of type {kind.__qualname__}")
    return _name(item)


@functools.lru_cache(maxsize=4096)
def _name(function: Any) -> str:
    """Of an op or a function of torch's. What a user's own does can change under its name."""
    if isinstance(function, OpOverload | OpOverloadPacket):
        name = f"torch.ops.{function}"
        is_fixed = name.split(".")[2] in ("aten", "prims")
    elif isinstance(function, HigherOrderOperator):
        name = nodes.op_name(function)
        is_fixed = name in _HIGHER_ORDER
    else:
        owner = getattr(function, "__objclass__", function)
        name = f"{owner.__module__}.{getattr(function, '__qualname__', None)}.{function.__name__}"
        is_fixed = owner.__module__ in _MODULES and _is_original(function)
    if not is_fixed:
        raise Unstorable(f"it calls {function.__name__}, which is not part of torch's core")
    return name


def _is_original(function: Any) -> bool:
    """A wrapper may bear the name of what it wraps, and a closure may hold anything."""
    if not isinstance(function, types.FunctionType):
        return isinstance(function, type | types.BuiltinFunctionType | types.MethodDescriptorType)
    homes = (sys.modules[function.__module__], Tensor)
    is_named = any(getattr(home, function.__name__, None) is function for home in homes)
    return is_named and function.__code__.co_filename.startswith(nodes.TORCH_FOLDER)
