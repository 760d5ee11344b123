"""Calls a graph past AOTAutograd's wrappers, where they would do next to nothing.

A graph that is trained keeps AOTAutograd's autograd Function, and what that saves. So a backward
pass that is at all unusual, or that compiled autograd takes over, is still torch's to make.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from braze.frontend import private
from braze.frontend.phases import Run
from braze.frontend.tensors import increment_version, is_autocasting

_C: Any = torch._C
_set_grad_enabled = private.find("torch._C._set_grad_enabled", torch.set_grad_enabled)

# Tells a later graph which sizes of a result vary. torch 2.11 has the second name.
_MARKERS = ("mark_dynamo_propagated_dynamic_indices", "maybe_mark_dynamic_helper")


def for_inference(entry: Any) -> Callable[..., Sequence[Any]] | None:
    """`entry` is AOTAutograd's description of its wrappers."""
    with private.optional("the shortcut past AOTAutograd's wrappers"):
        if entry and entry.compiled_bw is None and _is_plain(entry) and not is_autocasting():
            run, metadata = entry.compiled_fw.result.run, entry.runtime_metadata
            if any(info.requires_grad for info in metadata.input_info):
                run = functools.partial(_with_gradients, False, run)
            return _direct(run, metadata)
    return None


def for_training(entry: Any, functions: Sequence[Any]) -> Callable[..., Sequence[Any]] | None:
    """`functions` are the autograd Functions that were defined for `entry`."""
    with private.optional("the shortcut past AOTAutograd's wrappers"):
        if entry and len(functions) == 1 and _is_plain(entry) and _trains_plainly(entry):
            (function,) = functions
            apply = function.apply
            run = functools.partial(_with_gradients, True, lambda inputs: apply(*inputs))
            call = _direct(run, entry.runtime_metadata)
            function.backward = staticmethod(_quick_backward(function))
            return call
    return None


def _direct(run: Run, metadata: Any) -> Callable[..., Sequence[Any]]:
    mutated = metadata.mutated_graph_handled_indices_seen_by_autograd
    outputs = enumerate(metadata.output_info)
    dynamic = [(k, info.dynamic_dims) for k, info in outputs if info.dynamic_dims]
    run = marking_dynamic(run, dynamic)

    def call(*args: Any) -> Sequence[Any]:
        if mutated:
            increment_version([args[k] for k in mutated])
        return run(list(args))

    return call


def marking_dynamic(run: Run, dynamic: Sequence[tuple[int, set[int]]]) -> Run:
    """`dynamic` has the position of each result with sizes that vary, and their dimensions."""
    if not dynamic:
        return run
    wrappers = torch._functorch._aot_autograd.runtime_wrappers
    mark_dynamic = getattr(wrappers, _MARKERS[0], None) or getattr(wrappers, _MARKERS[1])

    def run_and_mark(inputs: list[Any]) -> Sequence[Any]:
        results = run(inputs)
        for position, dims in dynamic:
            mark_dynamic(results[position], dims)
        return results

    return run_and_mark


def _with_gradients(enabled: bool, run: Run, inputs: list[Any]) -> Sequence[Any]:
    if is_grad_enabled() == enabled:
        return run(inputs)
    _set_grad_enabled(enabled)
    try:
        return run(inputs)
    finally:
        _set_grad_enabled(not enabled)


def _quick_backward(function: Any) -> Callable[..., Any]:
    """The backward graph takes the saved numbers, the saved tensors, and then the tangents."""
    torchs, run, metadata = function.backward, function.compiled_bw, function.metadata
    outputs = enumerate(metadata.output_info)
    positions = [k for k, x in outputs if getattr(x, "requires_grad_for_backward", x.requires_grad)]
    formats = [meta.memory_format for meta in metadata.subclass_tangent_meta]
    if run is None or None in formats or len(formats) != len(positions):
        return torchs  # type: ignore[no-any-return]
    coerce = torch._functorch._aot_autograd.runtime_wrappers.coerce_to_expected_memory_format
    wanted = list(zip(positions, formats, strict=True))
    is_boxed = getattr(function, "boxed_grads_call", False)  # the tangents come as one list
    unusual = (
        is_grad_enabled,
        _C._functorch.peek_interpreter_stack,
        *[_C._get_deterministic_algorithms] * (not metadata.deterministic),
    )
    has_state, get_state = _C._is_key_in_tls, _C._get_obj_in_tls

    def backward(ctx: Any, *arguments: Any) -> Any:
        tangents: Any = arguments[0] if is_boxed else arguments
        if (
            any([check() for check in unusual])  # noqa: C419  # a generator is slower
            or [k for k in positions if type(tangents[k]) not in (Tensor, NoneType)]
            or ctx._tensors_no_vc_check
            or ctx.opaque_objects
        ):
            return torchs(ctx, *arguments)
        inputs = [*ctx.symints, *ctx.saved_tensors]
        inputs += [None if tangents[k] is None else coerce(tangents[k], x) for k, x in wanted]
        if is_boxed:
            tangents.clear()
        ctx.maybe_clear_saved_tensors()
        # Autograd's own threads see the caller's context variables.
        context = has_state("context") and get_state("context")
        return tuple(context.copy().run(run, inputs) if context else run(inputs))

    return torch.compiler.disable(backward)  # type: ignore[no-untyped-call, no-any-return]


def _is_plain(entry: Any) -> bool:
    metadata = entry.runtime_metadata
    tasks = (
        entry.maybe_subclass_meta is not None,
        any(getattr(wrapper, "needs_post_compile", True) for wrapper in entry.dispatch_wrappers),
        metadata.num_mutated_inp_runtime_indices,
        metadata.num_outputs_aliased,
        metadata.num_intermediate_bases,
        metadata.tokens,
        metadata.is_rng_op_functionalized,
        metadata.grad_enabled_mutation is not None,
        getattr(metadata, "act_input_paths", None),  # inputs that a collective may still be filling
    )
    return not any(tasks)


def _trains_plainly(entry: Any) -> bool:
    metadata = entry.runtime_metadata
    tasks = (
        entry.compiled_bw.backward_state_indices,
        entry.indices_of_inps_to_detach,
        metadata.num_graphsafe_rng_states,
        metadata.num_backward_tokens,
        torch._functorch._aot_autograd.runtime_wrappers._should_disable_saved_tensors_hooks(),
    )
    return not any(tasks)
