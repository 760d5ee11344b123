"""Write down the plan of each workload, for sm_90 and for a CPU, with no need of either.

`git diff benchmarks/plans` then shows what a change to the compiler does to the kernels and the
library calls of real models. The plans come from ATen graphs that `--trace` saved on each device.
"""

import argparse
import collections
import functools
import hashlib
import importlib
import multiprocessing
import os
import re
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import torch

from benchmarks.calls import ENGINES, Call
from benchmarks.field import WORKLOADS
from benchmarks.starts import LLAMAS
from benchmarks.workloads import GPU_ONLY
from braze import Options, hardware
from braze.backward import Backward
from braze.choose.attention import fuses_attention
from braze.debug import repro
from braze.debug.case import Case
from braze.frontend import checkpoints, nodes
from braze.frontend.phases import Phase
from braze.frontend.tracing import autograd, recording
from braze.ir.kernel import Launch
from braze.lower import RULES
from braze.memory.footprint import live_bytes
from braze.pipeline import compile_graph, native_target
from braze.targets.cpu.target import CpuTarget
from braze.targets.gpu.target import GpuTarget

FOLDER = Path(__file__).with_name("plans")
CPU = hardware.Cpu(*hardware.X86_LEVELS[0], cores=2)
UNBUILT = SimpleNamespace(build=lambda: None)


@dataclass(frozen=True)
class UnbuiltTriton(GpuTarget):
    def request(self, *args):
        return UNBUILT


@dataclass(frozen=True)
class UnbuiltC(CpuTarget):
    def request(self, *args):
        return UNBUILT


def trace(name, device):
    """The text of each ATen graph of one call. They run in ATen, so no kernel is built."""
    texts = {}

    def interpreted(graph, phase):
        text = repro.script(graph, phase, Options(), {})

        def run(inputs):
            texts[graph] = re.sub(r"(?<=# File: )\S*/", "", text)  # the folders are this machine's
            return torch.fx.Interpreter(graph).run(*inputs)

        return SimpleNamespace(run=run)

    def keep(graph, phase):
        compiler = functools.partial(interpreted, phase=phase)
        is_backward = phase is Phase.BACKWARD  # which does without the tangents of unused results
        return Backward.of(graph, Options(), compiler) if is_backward else compiler(graph)

    def backend(module, inputs):
        try:
            return recording.trace(module, inputs, keep).function(module)
        except recording.NotPlain:
            fuses = functools.partial(fuses_attention, native_target, Options())
            return autograd.trace(module, inputs, keep, RULES, fuses=fuses).function(module)

    call = Call(name, device)
    ENGINES["tracing"] = functools.partial(torch.compile, backend=backend)
    call.use("tracing")
    with call.grad_mode():
        call()
    return list(texts.values())


def describe(text, sources):
    """Each distinct step, with its count. A kernel is known by a digest of its source."""
    case = Case(repro.Repro(text))
    targets = {"cpu": UnbuiltC(CPU), "cuda": UnbuiltTriton(hardware.H100)}
    with case.fakes.context():
        compiled = compile_graph(
            case.module, case.phase, case.options, lambda d: targets[d.type], waits=False
        )

    def line(step):
        if not isinstance(step, Launch):
            target = getattr(step.run, "target", step.origins[-1].op)
            return step.run and f"call   {nodes.op_name(target)}"
        listing = compiled.listings[step]
        source = listing.source.replace(listing.code.name, "kernel")
        sources[digest := hashlib.sha256(source.encode()).hexdigest()[:8]] = source
        ops = dict.fromkeys(origin.short_op for origin in step.origins)
        return f"kernel {digest} {' '.join(list(ops)[-4:])}"

    steps = (step for plan in compiled.plans for step in plan.all_steps)
    counts = collections.Counter(filter(None, map(line, steps)))
    recorded = sum(len(each.steps) for plan in compiled.plans for each in plan.partitions)
    peak = max(live_bytes(compiled.plan, case.phase is Phase.BACKWARD), default=0) >> 20
    head = f"{case.phase.value}: {counts.total()} steps, {recorded} in CUDA graphs, {peak} MB"
    return [head, *(f"{count:5} {line}" for line, count in sorted(counts.items(), key=_by_ops))]


def _by_ops(item):
    kind, first, *ops = item[0].split()
    return kind, ops, first


def write_plan(name, device, folder):
    sources = {}
    checkpoints._generator = lambda device: torch.default_generator  # there may be no GPU to ask
    with zipfile.ZipFile(FOLDER / f"{device}.zip") as archive:
        texts = [archive.read(x).decode() for x in archive.namelist() if x.startswith(f"{name}/")]
    if any("torch.ops.transformers" in text for text in texts):
        importlib.import_module("transformers.integrations.moe")  # which defines that op
    lines = [line for text in texts for line in describe(text, sources)]
    (FOLDER / device).mkdir(exist_ok=True)
    (FOLDER / device / f"{name}.txt").write_text("\n".join([*lines, ""]))
    for digest, source in sources.items() if folder else ():
        (folder / digest).write_text(source)


def save_graphs(device, graphs):
    """Those of the other workloads stay."""
    path, kept = FOLDER / f"{device}.zip", {}
    if path.exists():
        with zipfile.ZipFile(path) as old:
            kept = {x: old.read(x) for x in old.namelist() if x.partition("/")[0] not in graphs}
    new = {f"{name}/{k:02}.py": x for name, texts in graphs.items() for k, x in enumerate(texts)}
    FOLDER.mkdir(exist_ok=True)
    with zipfile.ZipFile(draft := path.with_suffix(".part"), "w") as archive:
        for entry, text in sorted((kept | new).items()):
            archive.writestr(zipfile.ZipInfo(entry), text, zipfile.ZIP_LZMA)
    draft.replace(path)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.plans", description=__doc__)
    parser.add_argument("names", nargs="*", help="workloads; by default all")
    parser.add_argument("--device", choices=("cuda", "cpu"), help="by default both")
    parser.add_argument("--trace", action="store_true", help="save the graphs of --device anew")
    parser.add_argument("--sources", type=Path, help="a folder for each kernel's source, by digest")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    settings = parser.parse_args()
    os.environ["BRAZE_VERIFY"] = "1"
    if settings.trace and not settings.device:
        parser.error("--trace needs --device")
    if unknown := set(settings.names) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    if settings.sources:
        settings.sources.mkdir(parents=True, exist_ok=True)
    pairs = [
        (name, device)
        for device in ([settings.device] if settings.device else ["cuda", "cpu"])
        for name in settings.names or [x for x in WORKLOADS if x not in LLAMAS]
        if device == "cuda" or name not in GPU_ONLY
    ]
    failures = []
    with multiprocessing.get_context("fork").Pool(settings.jobs, maxtasksperchild=1) as pool:
        if settings.trace:
            for (name, device), job in [(pair, pool.apply_async(trace, pair)) for pair in pairs]:
                try:
                    save_graphs(device, {name: job.get()})
                except Exception as error:  # the others' graphs are still worth saving
                    failures.append(f"{name} could not be traced: {error}")
        else:
            pool.starmap(write_plan, [(*pair, settings.sources) for pair in pairs], chunksize=1)
    return "\n".join(failures) or 0


if __name__ == "__main__":
    sys.exit(main())
