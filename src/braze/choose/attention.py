"""The pass that decides between braze's attention kernels and the library's."""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace

import torch

from braze.fuse.pieces import write_pieces_in_place
from braze.fuse.totals import sum_in_producers
from braze.ir.flow import live_steps
from braze.ir.graph import AnyStep, Graph
from braze.ir.kernel import Launch
from braze.ir.origin import Origin
from braze.ir.rival import Rival
from braze.lower.stages import DEVICES
from braze.options import Options
from braze.targets.protocol import Targets

log = logging.getLogger("braze")


def choose_attention(graph: Graph, targets: Targets) -> Graph:
    """The kernels are first fused with their readers, and the target weighs them as they then are.

    Where the library wins, those readers stay stages, and so may still fuse with each other.
    """
    rivals = [step for step in graph.steps if isinstance(step, Rival)]
    if not rivals:
        return graph
    absorbing = _absorbing(_with_library(graph, ()))
    winners = []
    for rival in rivals:
        origin, flash = rival.origins[0], targets(rival.contested[0].device).flash
        if not (flash and flash.beats_library(rival.problem, absorbs=origin in absorbing)):
            log.info("%s runs in the library", origin)
            winners.append(rival)
    return _with_library(graph, winners)


def fuses_attention(
    targets: Targets,
    options: Options,
    device: torch.device,
    dtype: torch.dtype,
    shape: Sequence[int],
    has_dropout: bool,
) -> bool:
    """Whether attention that is written out trains in braze's kernels. Tracing asks this."""
    keeps_products = options.exact_rounding or options.batch_invariant or options.matmul_provider
    if keeps_products or (has_dropout and options.eager_random):
        return False
    flash = targets(device).flash if device.type in DEVICES else None
    return flash is not None and flash.beats_products(dtype, shape)


def _absorbing(graph: Graph) -> set[Origin]:
    """Of the kernels that take over a reader's work: a copy, a concatenation or a sum."""

    def stores(steps: Sequence[AnyStep]) -> set[tuple[Origin, object]]:
        launches = (step for step in steps if type(step) is Launch)
        return {(step.origins[0], value) for step in launches for value in step.writes}

    fused = sum_in_producers(write_pieces_in_place(graph))
    return {origin for origin, _ in stores(fused.steps) - stores(graph.steps)}


def _with_library(graph: Graph, winners: Collection[Rival]) -> Graph:
    """Only these rivals become calls. What served just the losers on either side is dropped."""
    lost = {value for rival in winners for value in rival.contested}
    calls: dict[AnyStep, AnyStep] = {rival: rival.library for rival in winners}
    kept = (s for s in graph.steps if s in calls or not isinstance(s, Rival))
    steps = [calls.get(s, s) for s in kept if lost.isdisjoint(s.writes)]
    return replace(graph, steps=tuple(live_steps(graph.interface, steps)))
