"""The compiler, pass by pass."""

from __future__ import annotations

import contextlib
import functools
import gc
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import GraphModule

from braze import hardware
from braze.build.toolchain import Toolchain
from braze.cpu.toolchain import CToolchain
from braze.failures import blaming
from braze.frontend.phases import Phase
from braze.frontend.weights import marked
from braze.fuse.constants import Setup, constant_values, split_setup
from braze.fuse.contract import fuse
from braze.fuse.layouts import choose_layouts
from braze.fuse.padding import pad_for_products
from braze.fuse.pieces import write_pieces_in_place
from braze.fuse.simplify import simplify
from braze.fuse.split import split_reductions
from braze.fuse.totals import sum_in_producers
from braze.fuse.updates import update_in_place
from braze.gpu.overlap import place_prefetches
from braze.gpu.toolchain import TritonToolchain
from braze.hardware import Targets
from braze.ir.graph import Body
from braze.ir.kernel import Launch, Plan
from braze.ir.program import Program
from braze.lower import new_lowering
from braze.lower.attention import ATTENTION
from braze.lower.graph import Lowering
from braze.matmul.chains import join_chains, stores_scores
from braze.matmul.copies import share_copies
from braze.matmul.gathering import gather_products
from braze.matmul.panels import pack_panels
from braze.matmul.select import by_estimate, choose_products
from braze.matmul.trials import Timing
from braze.matmul.weights import merge_weights
from braze.memory.checker import check_storage
from braze.memory.order import lower_peak
from braze.memory.partitions import partition
from braze.memory.placement import place
from braze.options import Options
from braze.runtime.assemble import assemble
from braze.runtime.catalogue import Catalogue, Listing
from braze.tile.packing import pack

log = logging.getLogger("braze")

Toolchains = Callable[[torch.device], Toolchain]
Passes = Mapping[str, Callable[[Any], Any]]


@dataclass(frozen=True)
class Compiled:
    module: GraphModule
    phase: Phase
    plan: Plan
    bodies: dict[Body, Plan]  # of its branches, loops and regions
    program: Program
    catalogue: Catalogue
    listings: dict[Launch, Listing]
    timings: dict[str, float]  # seconds, by pass
    lowering: Callable[[], Lowering]  # makes one that gives the values of `plan` again
    setup: Compiled | None = None  # from the inputs at `weights`, to more inputs that go last
    weights: tuple[int, ...] = ()

    @property
    def plans(self) -> tuple[Plan, ...]:
        return (self.plan, *self.bodies.values())


def native_toolchain(device: torch.device) -> Toolchain:
    if device.type == "cpu":
        return CToolchain(hardware.host_cpu())
    return TritonToolchain(hardware.gpu(device.index))


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Compiling allocates many small nodes, and a collection would walk all of torch's objects."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def compile_graph(
    module: GraphModule,
    phase: Phase,
    options: Options,
    toolchains: Toolchains,
    *,
    waits: bool = True,
    freezes: bool = False,
) -> Compiled:
    """Unless it `waits`, the Program has no binaries: its kernels are still being built.

    If it `freezes`, an inference graph gets a setup from the inputs that are marked as weights.
    """

    def targets(device: torch.device) -> hardware.Target:
        return toolchains(device).target

    timings: dict[str, float] = {}

    def timed(name: str, run: Callable[..., Any], *operands: Any, **settings: Any) -> Any:
        start = time.perf_counter()
        with collector_paused(), blaming(f"the pass {name!r}", module):
            result = run(*operands, **settings)
        timings[name] = timings.get(name, 0) + time.perf_counter() - start
        return result

    judge = Timing(toolchains, options) if options.autotune else by_estimate
    kernel_passes: Passes = {
        # Graph -> Graph: which concatenations their producers write in place
        "pieces": write_pieces_in_place,
        # Graph -> Graph: attention's kernels sum their results for the gradient of a bias
        "totals": sum_in_producers,
        # Graph -> Graph: a change to part of an input touches only that part
        "updates": update_in_place,
        # Graph -> Graph: drop what is dead, inline what is not worth storing
        "simplify": simplify,
        # Graph -> Plan: which stages share a loop nest
        "fuse": functools.partial(fuse, targets=targets),
        # Plan -> Plan: aligned rows for the temporaries of matrix products
        "pad": functools.partial(pad_for_products, targets=targets),
        # Plan -> Plan: loop orders, and strides for the values that reach memory
        "layouts": choose_layouts,
        # Plan -> Plan: partial results where rows are too few, or a reduction crosses them
        "split": functools.partial(split_reductions, targets=targets),
        # Plan -> Plan: attention's two products and the softmax between them become one kernel
        "chains": functools.partial(join_chains, targets=targets, options=options),
    }
    product_passes: Passes = {
        # Plan -> Plan: the vendor's call or braze's own kernels, for each matrix product
        "products": functools.partial(
            choose_products, targets=targets, options=options, judge=judge
        ),
        # Plan -> Plan: neighbouring products share their equal copies of an operand
        "copies": share_copies,
    }
    storage_passes: Passes = {
        # Plan -> Plan: a GPU's products share launches with their siblings, readers and norm
        "gather": functools.partial(gather_products, targets=targets),
        # Plan -> Plan: independent kernels of one form share a launch
        "pack": pack,
        # Plan -> Plan: a product that starts early asks for its weights while it waits
        "prefetch": functools.partial(place_prefetches, targets=targets),
        # Plan -> Plan: in-place writes, arenas and frees
        "place": place,
        "check": check_storage,
    }

    def through(passes: Passes, graph: Any) -> Plan:
        for name, run in passes.items():
            graph = timed(name, run, graph)
        assert isinstance(graph, Plan)
        return graph

    def placed(plan: Plan, owns_inputs: bool = False) -> Plan:
        # Plan -> Plan: steps that take much memory wait, if that lowers the peak
        plan = through(storage_passes, timed("order", lower_peak, plan, owns_inputs))
        if options.cuda_graphs:
            # Plan -> Plan: the runs of steps that CUDA graphs may record
            plan = timed("partition", partition, plan, targets, owns_inputs)
        return plan

    def generated(plan: Plan, bodies: dict[Body, Plan]) -> Compiled:
        catalogue = Catalogue(toolchains, options)
        program, listings = timed(
            "generate", assemble, plan, bodies, catalogue, owns_inputs=phase is Phase.BACKWARD
        )
        if waits:
            program = replace(program, kernels=timed("build", catalogue.built))
        return Compiled(
            module, phase, plan, bodies, program, catalogue, listings, timings, lowering
        )

    def fused(lowering: Callable[[], Lowering]) -> tuple[Plan, dict[Body, Plan]]:
        # FX -> Graph: one stage per op; views become coordinate maps
        graph = timed("lower", lowering().run, module)
        bodies = dict.fromkeys(graph.bodies)
        return through(kernel_passes, graph), {b: through(kernel_passes, b.graph) for b in bodies}

    lowering = functools.partial(new_lowering, options, targets, inference=phase is Phase.INFERENCE)
    plan, bodies = fused(lowering)
    if any(map(stores_scores, (plan, *bodies.values()))):
        plan, bodies = fused(lowering := functools.partial(lowering, whole=[ATTENTION]))
    plan, setup = through(product_passes, plan), None
    if freezes and phase is Phase.INFERENCE:
        # Plan -> two Plans: what depends on the weights alone, and the rest
        setup, plan = timed("freeze", _frozen, plan, list(marked(module)), targets)
    plan = placed(plan, owns_inputs=phase is Phase.BACKWARD)
    bodies = {b: placed(through(product_passes, own)) for b, own in bodies.items()}
    compiled = generated(plan, bodies)
    if setup is not None:
        once = generated(through(storage_passes, setup.plan), {})
        compiled = replace(compiled, setup=once, weights=setup.positions)
    log.info("%s graph: %d steps in %.2f s", phase.value, len(plan.steps), sum(timings.values()))
    _log_partitions([plan, *bodies.values()])
    return compiled


def _frozen(plan: Plan, weights: Sequence[int], targets: Targets) -> tuple[Setup | None, Plan]:
    plan = merge_weights(plan, constant_values(plan, weights), targets)
    return split_setup(pack_panels(plan, constant_values(plan, weights), targets), weights)


def _log_partitions(plans: list[Plan]) -> None:
    count, gaps = sum(len(p.partitions) for p in plans), [gap for p in plans for gap in p.gaps]
    if count or gaps:
        log.info("partitions for CUDA graphs: %d", count)
    for gap in dict.fromkeys(f"{gap.origin}, because {gap.reason}" for gap in gaps):
        log.info("split at %s", gap)
