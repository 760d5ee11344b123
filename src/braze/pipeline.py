"""The compiler, pass by pass."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch.fx import GraphModule

from braze import dumps, hardware
from braze.choose.attention import choose_attention
from braze.choose.copies import share_copies
from braze.choose.freezing import freeze
from braze.choose.prefetches import place_prefetches
from braze.choose.select import Judge, by_estimate, choose_products
from braze.failures import blaming
from braze.frontend import collectives
from braze.frontend.phases import Phase
from braze.frontend.weights import marked
from braze.fuse.launches import join_launches
from braze.fuse.layouts import choose_layouts
from braze.fuse.narrowing import narrow_in_products
from braze.fuse.packing import pack
from braze.fuse.padding import pad_for_products
from braze.fuse.pieces import write_pieces_in_place
from braze.fuse.products import fuse_products
from braze.fuse.simplify import simplify
from braze.fuse.split import split_reductions
from braze.fuse.stages import fuse_stages
from braze.fuse.totals import sum_in_producers
from braze.fuse.updates import update_in_place
from braze.fuse.widening import widen_in_products
from braze.interning import collector_paused
from braze.ir.graph import Body, Graph
from braze.ir.kernel import Launch
from braze.ir.plan import Plan
from braze.ir.printing import text
from braze.ir.program import Program
from braze.ir.tile import Schedule, TileCode
from braze.ir.verify import verify
from braze.lower import new_lowering
from braze.lower.batches.order import BATCHED
from braze.lower.graph import Lowering
from braze.memory.checker import check_storage
from braze.memory.donation import donate
from braze.memory.order import lower_peak
from braze.memory.partitions import draw_seeds_first, partition
from braze.memory.placement import place
from braze.options import Options, switch
from braze.runtime.assemble import assemble
from braze.runtime.catalogue import Catalogue, Listing
from braze.targets.protocol import Target, Targets

log = logging.getLogger("braze")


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


def native_target(device: torch.device) -> Target:
    """Few programs need both, and each takes some hundredths of a second to import."""
    if device.type == "cpu":
        from braze.targets.cpu.target import CpuTarget

        return CpuTarget(hardware.host_cpu())
    from braze.targets.gpu.target import GpuTarget

    return GpuTarget(hardware.gpu(device.index))


@dataclass(frozen=True)
class _Context:
    """What a pass may ask for, by the name of a parameter."""

    targets: Targets
    options: Options
    judge: Judge
    owns_inputs: bool = False  # it may free them, as a backward graph does
    weights: Collection[int] | None = None  # under `freeze`, their positions among the inputs


def bucket_collectives(module: GraphModule, options: Options) -> None:
    if any(collectives.is_wait(node.target) for node in module.graph.nodes):
        from braze.distributed.buckets import merge_collectives

        merge_collectives(module.graph, options.bucket_bytes)


def batch_small_products(module: GraphModule, targets: Targets) -> None:
    products = (x for op in BATCHED for x in module.graph.find_nodes(op="call_function", target=op))
    if any(targets(x.meta["val"].device).traits.joins_products for x in products):
        from braze.lower.batches.grouping import batch_products

        batch_products(module.graph, targets)


def overlap_collectives(plan: Plan, options: Options, owns_inputs: bool) -> Plan:
    if not options.overlap_bytes or not any(map(collectives.waits, plan.steps)):
        return plan
    from braze.distributed.overlap import overlap

    return overlap(plan, options.overlap_bytes, owns_inputs)


def check_invariance(plan: Plan, targets: Targets, options: Options) -> Plan:
    if options.batch_invariant:
        from braze.choose.invariance import refuse_variation

        refuse_variation(plan, targets)
    return plan


def _for_invariance(
    module: GraphModule, phase: Phase, options: Options, targets: Targets
) -> tuple[Options, Targets]:
    """A backward pass keeps only braze's attention, whose statistics it is given."""
    from braze.frontend.tracing.invariant_ops import respell

    if phase is not Phase.BACKWARD:
        respell(module)
    options = replace(options, batch_invariant=phase is not Phase.BACKWARD)
    return options, lambda device: targets(device).batch_invariant()


PASSES: tuple[Callable[..., Graph | Plan], ...] = (
    # Graph -> Graph
    choose_attention,  # braze's kernels, with the readers that they take in, or the library
    write_pieces_in_place,  # the producers of a concatenation write straight into it
    sum_in_producers,  # attention's kernels sum their results, for the gradient of a bias
    update_in_place,  # a change to part of an input touches only that part
    simplify,  # drop what is dead, and inline what is not worth storing
    # Graph -> Plan
    fuse_stages,  # which stages share a loop nest
    # Plan -> Plan
    pad_for_products,  # aligned rows for the temporaries of products
    choose_layouts,  # loop orders, and strides for the values that reach memory
    widen_in_products,  # a thin float32 product reads 16-bit factors as they are
    narrow_in_products,  # and one of few terms stores 16 bits, if those are all that is read
    fuse_products,  # chains, epilogues and prologues
    split_reductions,  # partial results, where the rows are too few
    choose_products,  # a template or the library, for each product
    check_invariance,  # under `batch_invariant`, no sum's order may depend on the sizes
    share_copies,  # neighbouring products share their equal copies of an operand
    freeze,  # what depends on the weights alone becomes a plan of its own
    draw_seeds_first,  # so that they split no CUDA graph
    lower_peak,  # steps that take much memory wait
    join_launches,  # templates share a launch with their siblings, reader and norm
    pack,  # independent kernels of one form share a launch
    overlap_collectives,  # other work runs between a collective and its wait
    place_prefetches,  # a product that starts early asks for its weights while it waits
    donate,  # the saved tensors that a backward pass may write over
    place,  # in-place writes, arenas and frees
    check_storage,  # each read finds the value that it expects
    partition,  # the runs of steps that CUDA graphs may record
)


@functools.cache
def _needs(each: Callable[..., object]) -> list[str]:
    return list(inspect.signature(each).parameters)[1:]


class _Runner:
    """Times, dumps and verifies from outside, so that no pass has to."""

    def __init__(self, module: GraphModule) -> None:
        self.timings: dict[str, float] = {}
        self._module = module
        self._dump = dumps.PassDump() if dumps.wants_passes() else None
        self._verifies = switch("BRAZE_VERIFY")

    @contextlib.contextmanager
    def doing(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        with collector_paused(), blaming(f"the pass {name!r}", self._module):
            yield
        self.timings[name] = self.timings.get(name, 0) + time.perf_counter() - start

    def made(self, name: str, *results: Graph | Plan | TileCode[Schedule] | Program) -> None:
        if self._dump is not None:
            self._dump.write(name, "\n\n".join(map(text, results)))
        with blaming(f"the pass {name!r}", self._module):
            for ir in results if self._verifies else ():
                verify(ir)

    def through(self, ir: Graph | Plan, context: _Context, start: int = 0) -> Plan:
        for each in PASSES[start:]:
            with self.doing(each.__name__):
                before, ir = ir, each(ir, **{name: getattr(context, name) for name in _needs(each)})
            if ir is not before:
                self.made(each.__name__, ir)
        assert isinstance(ir, Plan)
        return ir


def compile_graph(
    module: GraphModule,
    phase: Phase,
    options: Options,
    targets: Targets,
    *,
    waits: bool = True,
    freezes: bool = False,
) -> Compiled:
    """Unless it `waits`, the Program has no binaries: its kernels are still being built.

    If it `freezes`, an inference graph gets a setup from the inputs that are marked as weights.
    """
    if options.batch_invariant:
        options, targets = _for_invariance(module, phase, options, targets)
    run, is_inference = _Runner(module), phase is Phase.INFERENCE
    lowering = functools.partial(new_lowering, options, targets, inference=is_inference)
    inner, tuner = _Context(targets, options, by_estimate), None
    if options.autotune:
        from braze.tune import products, schedules

        timing = functools.partial(products.by_timing, targets=targets, options=options)
        inner, tuner = replace(inner, judge=timing), schedules.fastest
    weights = list(marked(module)) if freezes and is_inference else None
    outer = replace(inner, owns_inputs=phase is Phase.BACKWARD, weights=weights)

    def generated(plan: Plan, bodies: dict[Body, Plan]) -> Compiled:
        catalogue = Catalogue(targets, options, tuner)
        with run.doing("generate"):
            program, listings = assemble(plan, bodies, catalogue, owns_inputs=outer.owns_inputs)
        run.made("tile", *{each.first: each.code for each in listings.values()}.values())
        run.made("assemble", program)
        if waits:
            with run.doing("build"):
                program = replace(program, kernels=catalogue.built())
        timings = run.timings
        return Compiled(
            module, phase, plan, bodies, program, catalogue, listings, timings, lowering
        )

    with run.doing("lower"):
        bucket_collectives(module, options)
        if weights is None and options.matmul_provider is None:  # those take products singly
            batch_small_products(module, targets)
        graph = lowering().run(module)
    run.made("lower", graph)
    plan = run.through(graph, outer)
    bodies = {body: run.through(body.graph, inner) for body in dict.fromkeys(graph.bodies)}
    compiled = generated(plan, bodies)
    if plan.setup is not None:
        once = replace(inner, options=replace(options, cuda_graphs=False))
        setup = run.through(plan.setup.plan, once, start=PASSES.index(freeze) + 1)
        compiled = replace(compiled, setup=generated(setup, {}), weights=plan.setup.positions)
    seconds = sum(run.timings.values())
    log.info("%s graph: %d steps in %.2f s", phase.value, len(plan.steps), seconds)
    _log_partitions(compiled.plans)
    return compiled


def _log_partitions(plans: Sequence[Plan]) -> None:
    count, gaps = sum(len(p.partitions) for p in plans), [gap for p in plans for gap in p.gaps]
    if count or gaps:
        log.info("partitions for CUDA graphs: %d", count)
    for gap in dict.fromkeys(f"{gap.origin}, because {gap.reason}" for gap in gaps):
        log.info("split at %s", gap)
