"""Runs AOTAutograd over Dynamo's graph, and hands each ATen graph to a compiler."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import torch
from torch._functorch import config
from torch._functorch.aot_autograd import aot_module_simplified
from torch._guards import TracingContext
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from braze.frontend import nodes, overheads, overrides, private, switches
from braze.frontend.assertions import keep_equalities
from braze.frontend.attention import Judge
from braze.frontend.caching import buckets
from braze.frontend.collectives import WITH_CONTIGUOUS_OPERANDS
from braze.frontend.corrections import (
    autocast,
    carries,
    earlier_results,
    fake_kernels,
    interpolation,
    regions,
    second_derivatives,
    unused_results,
)
from braze.frontend.corrections.aliases import Histories, take_views_of_inputs
from braze.frontend.corrections.gradients import (
    keep_history_of_views,
    save_old_inputs,
    written_in_backward,
)
from braze.frontend.corrections.in_place import keep_strides
from braze.frontend.corrections.inference_tensors import updated_in_place
from braze.frontend.corrections.overlap import sharing
from braze.frontend.corrections.strides import WITH_EAGERS_STRIDES
from braze.frontend.inputs import held, trains
from braze.frontend.phases import Compiler, Phase
from braze.frontend.tensors import is_autocasting
from braze.frontend.tracing import stand_ins, user_passes
from braze.frontend.tracing.decompositions import FOR_TRAINING
from braze.frontend.tracing.encoders import ENCODERS
from braze.frontend.tracing.partition import partition
from braze.frontend.tracing.passes import run_passes
from braze.frontend.tracing.tangents import follow_outputs
from braze.frontend.tracing.traced import Boxed, Wrapped, collecting_entries
from braze.frontend.windows import mark_windows

_SETTINGS = {
    "cse": False,  # torch's imports all of Inductor, which takes a second
    "graphsafe_rng_functionalization": False,  # one way to replay a generator on all devices
    "force_non_lazy_backward_lowering": True,  # so that the kernels of both graphs build at once
}
# That pass refuses a checkpoint with random ops, even in a graph that has nothing to recompute for.
_WITHOUT_BACKWARD = {"remat_using_tags_for_fwd_loss_bwd_graph": False}
_flatten_graph_inputs = private.find("torch._dynamo.utils.flatten_graph_inputs")


def trace(
    module: GraphModule,
    inputs: Sequence[Any],
    compiler: Compiler,
    lowered: Container[Any],
    *,
    eager_random: bool = False,
    fuses: Judge | None = None,
    storable: bool = False,
    passes: user_passes.UserPasses = user_passes.NONE,
) -> Wrapped:
    """`lowered` holds the ops that the compiler fuses, and so can recompute at no cost.

    Only with `storable` can the result be pickled, which takes some time to prepare.
    """
    written_later: set[int] = set()

    def compile_graph(phase: Phase, graph: GraphModule, example_inputs: Any) -> Any:
        if phase is Phase.INFERENCE:
            stand_ins.expand(graph.graph, noted)
            run_passes(graph)
            passes.on_inference(graph)
        else:
            passes.on_forward_or_backward(graph)
            if donated := getattr(_metadata(), "bw_donated_idxs", None):
                donated.clear()  # no saved tensor is overwritten, so `retain_graph` is allowed
        if phase is Phase.FORWARD:
            save_old_inputs(graph.graph, _metadata())
            written_later.update(written_in_backward(graph.graph, _metadata()))
        histories = None
        if phase is not Phase.BACKWARD:
            take_views_of_inputs(graph.graph, _metadata())
            histories = Histories.of(graph.graph, _metadata())
        updated = updated_in_place(graph.graph)  # first, since compiling rewrites the graph
        boxed = Boxed(compiler(graph, phase), updated, histories)
        if phase is Phase.BACKWARD:  # it may be called from compiled code
            return torch.compiler.disable(boxed)  # type: ignore[no-untyped-call]
        return boxed

    def cut(joint: GraphModule, *args: Any, **kwargs: Any) -> tuple[GraphModule, GraphModule]:
        stand_ins.expand(joint.graph, noted)
        passes.on_joint(joint)
        return partition(
            joint, *args, lowered=lowered, eager_random=eager_random, fuses=fuses, **kwargs
        )

    for_training = FOR_TRAINING if trains(inputs) else {}
    run_autograd: Callable[..., Any] = functools.partial(
        aot_module_simplified,
        fw_compiler=functools.partial(compile_graph, Phase.FORWARD),
        bw_compiler=functools.partial(compile_graph, Phase.BACKWARD),
        inference_compiler=functools.partial(compile_graph, Phase.INFERENCE),
        partition_fn=cut,
        decompositions={
            **WITH_EAGERS_STRIDES,
            **fake_kernels.WITH_EAGERS_DTYPES,
            **WITH_CONTIGUOUS_OPERANDS,
            **ENCODERS,
            **{op: x for op, x in for_training.items() if not _is_overridden(op)},
        },
        keep_inference_input_mutations=True,
    )
    regions.inline_partly_used(module)
    keep_equalities(module)
    mark_windows(module)
    keep_history_of_views(module)
    keep_strides(module)
    nested = any(isinstance(x, list | tuple | dict) for x in inputs)  # from compiled autograd
    is_bucket = storable and buckets.has_fake_call() and switches.can_be_restored(module)
    restore = switches.restorer()
    layers = [] if nested or _differentiates(module) else stand_ins.equal_layers(module)
    with (
        private.patched(config, _SETTINGS),
        private.patched(config, {"guess_tangent_strides_as_outputs": follow_outputs(module)}),
        private.patched(config, {} if _differentiates(module) else _WITHOUT_BACKWARD),
        autocast.forward_only(module),
        carries.differentiated(module),  # after autocast, which looks for loops
        interpolation.as_in_eager(),
        fake_kernels.corrected(),
        second_derivatives.guarded() as functions,
        _marking(module, is_bucket) as noted,
        overheads.graphs_unprinted(),
        collecting_entries(storable and not nested) as entries,
    ):
        if nested:
            compiled = _flatten_graph_inputs(module, inputs, run_autograd)
        else:
            compiled = stand_ins.traced_once(lambda x: run_autograd(x, inputs), module, layers)
    if is_bucket and not buckets.has_fake_call():
        restore()  # DDP now runs Dynamo's graph
    else:
        with private.optional("counting graphs"):  # by which DDP knows to make the fake call
            torch._dynamo.utils.counters["aot_autograd"]["total"] += 1
    everything = (*held(module).values(), *inputs)
    return Wrapped(
        None if buckets.has_fake_call() else next(iter(entries), None),
        sharing(everything, _mutated(len(everything), written_later), written_later),
        is_autocasting(),
        tuple(noted),
        compiled,
        tuple(functions),
    )


@contextlib.contextmanager
def _marking(module: GraphModule, is_bucket: bool) -> Iterator[list[earlier_results.Noted]]:
    """Ends the graph with a call that sees autograd's own graph, before its backward is traced."""
    noted: list[earlier_results.Noted] = []

    def mark(inputs: Sequence[Any], results: Sequence[Any]) -> None:
        if (mode := get_proxy_mode()) is not None:
            noted.clear()  # of a trace with stand-ins that has failed
            earlier_results.mark(noted, mode.tracer, inputs, results)
            unused_results.mark_formulas(mode.tracer.graph, (*inputs, *results))
            if is_bucket:
                buckets.plan_fake_call(module, (*inputs, *results))

    graph, output = module.graph, module.graph.output_node()
    with graph.inserting_before(output):
        arguments = graph.find_nodes(op="placeholder"), nodes.leaves(output.args[0])
        marking = graph.call_function(mark, arguments)
    try:
        yield noted
    finally:
        graph.erase_node(marking)
        module.recompile()


def _differentiates(module: GraphModule) -> bool:
    """Whether it holds a backward pass of its own, traced by Dynamo or marked by the user."""
    return any(
        node.target is torch.autograd.grad or "phase" in node.meta.get("custom", ())
        for node in nodes.within(module)
    )


def _is_overridden(op: Any) -> bool:
    return any(overrides.on_device(op, kind) for kind in ("cpu", "cuda"))


def _mutated(count: int, later: set[int]) -> set[int] | None:
    """Among that many inputs. None if any may be, since AOTAutograd merged or flattened some."""
    infos = _metadata().input_info if _metadata() else ()
    mutated = later | {k for k, info in enumerate(infos) if info.mutates_data}
    return None if mutated and len(infos) != count else mutated


def _metadata() -> Any:
    """What AOTAutograd has found out about the graph that it traced last."""
    context = TracingContext.try_get()
    return context and context.fw_metadata
