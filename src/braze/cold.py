"""Tracing and compiling a Dynamo graph that the cache does not hold."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from braze.frontend import autograd, hints, recording
from braze.frontend.phases import Phase
from braze.frontend.traced import Traced
from braze.gpu.compiler import WORKERS
from braze.matmul import trials
from braze.options import Options
from braze.pipeline import Compiled, Toolchains, collector_paused, compile_graph, native_toolchain
from braze.warm import Loaded

log = logging.getLogger("braze")


@collector_paused()
def compile_module(
    module: GraphModule,
    inputs: Sequence[Any],
    options: Options,
    toolchains: Toolchains | None,
    observer: Callable[[Compiled], None] | None,
    *,
    storable: bool,
) -> Traced:
    """Kernels go on building after this returns, while Dynamo makes its guards."""
    if any(isinstance(x, torch.Tensor) and x.is_cuda for x in inputs):
        WORKERS.warm_up()
        if options.autotune:
            trials.WORKERS.warm_up()
    hints.note(module, inputs)
    waits = options.build_ahead or observer is not None or toolchains is not None

    def compile_phase(graph: GraphModule, phase: Phase) -> Loaded:
        compiled = compile_graph(graph, phase, options, toolchains or native_toolchain, waits=waits)
        if observer is not None:
            observer(compiled)
        return Loaded(compiled.program)

    try:
        return recording.trace(module, inputs, compile_phase)
    except recording.NotPlain as reason:
        log.debug("AOTAutograd traces this graph, since %s", reason)
    return autograd.trace(
        module, inputs, compile_phase, eager_random=options.eager_random, storable=storable
    )
