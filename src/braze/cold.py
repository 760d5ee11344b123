"""Tracing and compiling a Dynamo graph that the cache does not hold."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule

from braze import dumps
from braze.backward import Backward
from braze.choose.attention import fuses_attention
from braze.debug.failing import saving_repro
from braze.frontend import hints, overrides, settings, weights
from braze.frontend.corrections import self_overlap
from braze.frontend.inputs import trains
from braze.frontend.phases import Executable, Phase
from braze.frontend.tracing import recording
from braze.frontend.tracing.passes import keeping_logits_whole
from braze.frontend.tracing.traced import Traced
from braze.frontend.tracing.user_passes import UserPasses
from braze.lower import RULES
from braze.options import Options, graph_passes
from braze.pipeline import Compiled, compile_graph, native_target
from braze.progress import waiting
from braze.runtime.frozen import Frozen
from braze.targets.protocol import Targets
from braze.warm import Loaded

log = logging.getLogger("braze")


@waiting("tracing")
@overrides.obeyed()
def compile_module(
    module: GraphModule,
    inputs: Sequence[Any],
    options: Options,
    targets: Targets | None,
    observer: Callable[[Compiled], Executable | None] | None,
    *,
    storable: bool,
) -> Traced:
    """Kernels go on building after this returns, while Dynamo makes its guards."""
    if options.autotune and any(isinstance(x, torch.Tensor) and x.is_cuda for x in inputs):
        from braze.tune.tuner import WORKERS

        WORKERS.warm_up()
    self_overlap.refuse(module)
    hints.note(module, inputs)
    waits = options.build_ahead or observer is not None or targets is not None
    targets = targets or native_target
    if options.check:
        options, waits = replace(options, eager_random=True, freeze=False), True

    frozen = set(weights.among_inputs(module, inputs) if options.freeze else ())

    def compile_aten(graph: GraphModule, phase: Phase, waits: bool) -> Compiled:
        activity = f"compiling the {phase.value} graph, of {len(graph.graph.nodes):,} nodes"
        if options.freeze:
            weights.mark(graph, module, frozen)
        with saving_repro(graph, phase, options), waiting(activity):
            return compile_graph(
                graph, phase, options, targets, waits=waits, freezes=options.freeze
            )

    def compile_phase(graph: GraphModule, phase: Phase) -> Executable:
        if phase is Phase.BACKWARD:
            return Backward.of(graph, options, functools.partial(compile_whole, phase=phase))
        return compile_whole(graph, phase)

    def compile_whole(graph: GraphModule, phase: Phase) -> Executable:
        compiled = compile_aten(graph, phase, waits)
        main = executable(compiled, functools.partial(compile_aten, graph, phase, waits=True))
        if compiled.setup is None:
            return main
        return Frozen(Loaded(compiled.setup.program), compiled.weights, main)

    def executable(compiled: Compiled, diagnose: Callable[[], object]) -> Executable:
        provenance = {}
        if dumps.wants_provenance():
            from braze.debug.provenance import documents

            dumps.write_provenance(provenance := documents(compiled, options))
        if observer is not None and (stand_in := observer(compiled)) is not None:
            return stand_in
        if options.check:
            from braze.debug.check import Checked

            return Checked(compiled, options)
        return Loaded(compiled.program, provenance, diagnose)

    passes = UserPasses(*graph_passes(options))
    passes.before_tracing(module, is_inference=not trains(inputs))
    with (
        settings.keeping_unused_draws(options.eager_random),
        keeping_logits_whole(options.exact_rounding),
    ):
        try:
            return recording.trace(module, inputs, compile_phase, passes)
        except recording.NotPlain as reason:
            log.debug("AOTAutograd traces this graph, since %s", reason)
        from braze.frontend.tracing import autograd

        return autograd.trace(
            module,
            inputs,
            compile_phase,
            RULES,
            eager_random=options.eager_random,
            fuses=functools.partial(fuses_attention, targets, options),
            storable=storable,
            passes=passes,
        )
