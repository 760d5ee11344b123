"""Compiles an exported program once for each architecture, with every kernel that it can need."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from braze.choose.dispatch import MOST_POINTS
from braze.errors import InputError, Unstorable
from braze.frontend import nodes, settings
from braze.frontend.phases import Phase
from braze.frontend.tracing.export import retraced
from braze.frontend.tracing.passes import keeping_logits_whole
from braze.frontend.tracing.user_passes import UserPasses
from braze.hardware import Cpu, Gpu
from braze.ir.graph import Call
from braze.ir.host import Verify
from braze.ir.program import KernelSlot, Program
from braze.options import Options, graph_passes
from braze.package import archs
from braze.package.contents import Contents
from braze.pipeline import Compiled, compile_graph
from braze.targets.cpu.target import CpuTarget
from braze.targets.gpu.compiler import warm_up
from braze.targets.gpu.target import GpuTarget
from braze.targets.protocol import Target


def compile_program(
    program: ExportedProgram, wanted: Sequence[str] | None, options: Options, standalone: bool
) -> Contents:
    if not isinstance(program, ExportedProgram):
        kind = type(program).__name__
        raise InputError(f"braze.package takes the result of torch.export.export, not a {kind}.")
    waits = {}
    device = _device(program.graph_module)
    chosen = archs.checked(wanted, device, many=standalone)
    if device.type == "cuda":
        warm_up()
    with (
        settings.keeping_unused_draws(options.eager_random),
        keeping_logits_whole(options.exact_rounding),
        retraced(program, UserPasses(*graph_passes(options)), MOST_POINTS) as traced,
    ):
        for arch in chosen:
            compiled = _compile(traced.module, arch, device, options)
            for call in _calls(compiled) if standalone else ():
                if isinstance(call.run, Verify) and call.unless is None:
                    problem = "only Python can make its check of a floating-point number"
                    raise Unstorable(problem, str(call.origins[-1]))
            waits[arch] = _build(compiled)
    programs = {arch: wait() for arch, wait in waits.items()}
    return Contents(device, traced.signature, programs, traced.weights)


def _device(module: GraphModule) -> torch.device:
    """The GPU, if it uses one."""
    examples = nodes.leaves([node.meta.get("val") for node in module.graph.nodes])
    devices = {x.device for x in examples if isinstance(x, torch.Tensor)} - {torch.device("cpu")}
    if len(devices) > 1 or any(device.type != "cuda" or torch.version.hip for device in devices):
        names = ", ".join(sorted(map(str, devices)))
        raise InputError(f"a package runs on the CPU or on one NVIDIA GPU, and this uses {names}.")
    return devices.pop() if devices else torch.device("cpu")


def _compile(module: GraphModule, arch: str, device: torch.device, options: Options) -> Compiled:
    chip = archs.target(arch, device)
    # Beside a GPU, the little that runs on the CPU is built for any CPU.
    cpu = chip if arch in archs.CPUS else archs.target("baseline", device)
    assert isinstance(cpu, Cpu)

    def targets(on: torch.device) -> Target:
        if on.type == "cpu":
            return CpuTarget(cpu)
        assert isinstance(chip, Gpu)
        return GpuTarget(chip, keeps_ptx=archs.is_portable(arch))

    can_time = archs.runs(archs.choices([arch])[0], device)
    options = replace(options, autotune=options.autotune and can_time, build_ahead=False)
    return compile_graph(module, Phase.INFERENCE, options, targets, waits=False)


def _calls(compiled: Compiled) -> Iterator[Call]:
    plans = compiled.plans
    return (step for plan in plans for step in plan.steps if isinstance(step, Call))


def _build(compiled: Compiled) -> Callable[[], Program]:
    """Starts building the variants. The result waits, and gives the Program with no source.

    Inputs and weights are aligned when they come in. So the variants for other pointers are needed
    only if a call may return a view, and then the most general one stands in for them all.
    """
    slots = compiled.program.kernels
    makes_views = any(call.aliases or call.reason for call in _calls(compiled))
    sources = {
        k: k if slot.general is None else k + slot.general
        for k, slot in enumerate(slots)
        if slot.general is None or makes_views
    }
    requests = {k: slots[k].request for k in sources.values()}
    builds = {k: request.build() for k, request in requests.items() if request}

    def built(k: int) -> KernelSlot:
        source = sources.get(k)
        binary = builds[source]() if source in builds else slots[k].binary
        return replace(slots[k], request=None, binary=binary)

    return lambda: replace(compiled.program, kernels=tuple(map(built, range(len(slots)))))
