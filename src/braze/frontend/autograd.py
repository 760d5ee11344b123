"""Runs AOTAutograd over Dynamo's graph, and hands each ATen graph to a compiler."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config
from torch._guards import TracingContext
from torch.fx import GraphModule

from braze.frontend import nodes
from braze.frontend.aliases import take_views_of_inputs
from braze.frontend.assertions import keep_equalities
from braze.frontend.collectives import WITH_CONTIGUOUS_OPERANDS, overlap_communication
from braze.frontend.decompositions import FOR_TRAINING
from braze.frontend.overlap import watch_overlap
from braze.frontend.partition import partition
from braze.frontend.strides import WITH_EAGERS_STRIDES
from braze.frontend.windows import keep_between_windows, mark_windows


class Phase(enum.Enum):
    INFERENCE = "inference"
    FORWARD = "forward"
    BACKWARD = "backward"


Run: TypeAlias = Callable[[list[Any]], Sequence[Any]]
"""Takes the inputs in a list, and empties it so that they can be freed early."""

Compiler: TypeAlias = Callable[[GraphModule, Phase], Run]


class _Boxed:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._boxed_call = True  # on the instance: wrappers copy only an instance's attributes

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        return self._run(inputs)


def trace(
    module: GraphModule,
    inputs: Sequence[Any],
    compiler: Compiler,
    *,
    lazy_backward: bool = True,
    eager_random: bool = False,
) -> Callable[..., Any]:
    def compile_as(phase: Phase) -> Callable[[GraphModule, Any], _Boxed]:
        def compile_graph(graph: GraphModule, example_inputs: Any) -> _Boxed:
            if phase is Phase.INFERENCE:
                keep_between_windows(graph)
                nodes.share_equal_nodes(graph.graph)
            elif donated := getattr(_metadata(), "bw_donated_idxs", None):
                donated.clear()  # no saved tensor is overwritten, so `retain_graph` is allowed
            if phase is not Phase.BACKWARD:
                take_views_of_inputs(graph.graph, _metadata())
            overlap_communication(graph.graph)
            return _Boxed(compiler(graph, phase))

        return compile_graph

    keep_equalities(module)
    mark_windows(module)
    trains = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs)
    backend = aot_autograd(
        fw_compiler=compile_as(Phase.FORWARD),
        bw_compiler=compile_as(Phase.BACKWARD),
        inference_compiler=compile_as(Phase.INFERENCE),
        partition_fn=functools.partial(partition, eager_random=eager_random),
        decompositions={
            **WITH_EAGERS_STRIDES,
            **WITH_CONTIGUOUS_OPERANDS,
            **(FOR_TRAINING if trains else {}),
        },
        keep_inference_input_mutations=True,
    )
    settings = {
        "cse": False,  # torch's imports all of Inductor, which takes a second
        "graphsafe_rng_functionalization": False,  # one way to replay a generator on all devices
        "guess_tangent_strides_as_outputs": False,  # an output's may overlap, as `unfold`'s do
        "force_non_lazy_backward_lowering": config.force_non_lazy_backward_lowering
        or not lazy_backward,
    }
    with config.patch(settings):
        compiled = backend(module, inputs)
    return watch_overlap(compiled, module, inputs, _metadata())


def _metadata() -> Any:
    """What AOTAutograd has found out about the graph that it traced last."""
    context = TracingContext.try_get()
    return context and context.fw_metadata
