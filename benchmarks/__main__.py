"""Measure workloads under each engine, each in a fresh process with empty caches.

"call" is the median wall time of a call in a loop, and "kernels" the GPU's time within it. The
floor is the time that the FLOPs or the fewest bytes take at the measured peak rates. "cold" and
"warm" are the first call with empty and with filled caches. The command fails if braze does, or if
a result of braze's is wrong. docs/benchmarks.md has the method.
"""

import argparse
import math
import os
import signal
import sys
import threading
import time
from importlib.metadata import entry_points
from pathlib import Path

import torch

from benchmarks import headline, records, runner, table
from benchmarks.calls import BASE, ENGINES
from benchmarks.field import FIELD, TRAPS, WORKLOADS
from benchmarks.starts import DEPTH, LLAMAS
from benchmarks.targets import STARTS
from benchmarks.workloads import GPU_ONLY

SUITES = {
    "field": list(FIELD),
    "core": [name for name in WORKLOADS if name not in (*FIELD, *LLAMAS)],
    "starts": [DEPTH, *STARTS, *LLAMAS],
}
JOBS_PER_CORE = 1.6  # most compiles are short, and leave their cores to the long ones
LOGGED_STEPS = ("cold", "depth", "check", "warm")


def make_parser():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add, switch = parser.add_argument, argparse.BooleanOptionalAction
    add(
        "names",
        nargs="*",
        help=f"the suites field (the default), core and starts; {', '.join(WORKLOADS)}",
    )
    add("--device", choices=("cuda", "cpu"), help="by default the GPU, if there is one")
    add("--engines", help=f"from {', '.join(ENGINES)}")
    add("--against", type=Path, metavar="PATH", help="another braze: its src/, or its results")
    add("--starts", action="store_true", help="only first calls, by default of the suite starts")
    add("--jobs", type=int, help="processes that run at once; one is timed at once")
    add("--warm", action=switch, help="the warm first call; by default only with --starts")
    add("--check", action=switch, default=True, help="the accuracy check and the roofline")
    add("--turns", type=int, default=3, help="that each engine of a workload takes at being timed")
    add("--seconds", type=float, help="of one turn; by default 0.15 on a GPU and 0.7 on a CPU")
    add("--timeout", type=float, default=600, help="seconds to compile; other steps get a quarter")
    add("--stop-after", type=float, default=math.inf, metavar="S", help="start no workload then")
    add("--profile", action="store_true", help="save and print the time of each GPU kernel")
    add("--json", type=Path, metavar="FILE", help="append results to this file of JSON lines")
    add("--resume", action="store_true", help="measure only what the --json file lacks")
    add("--show", type=Path, metavar="FILE", nargs="+", help="print saved results; run nothing")
    add("--keep-peers", action="store_true", help="keep eager's and Inductor's figures for later")
    return parser


def parse(args=None):
    parser = make_parser()
    settings = parser.parse_args(args)
    settings.device = settings.device or ("cuda" if torch.cuda.is_available() else "cpu")
    gpu, against = settings.device == "cuda", settings.against
    peers = ["aot_eager", "inductor"] if settings.starts else headline.PEERS[: 3 if gpu else 2]
    ours = ["braze", *["braze.compile"] * (settings.starts and not against)]
    engines = settings.engines.split(",") if settings.engines else [*peers * (not against), *ours]
    has_tree = bool(against) and not against.is_file()
    settings.engines = list(dict.fromkeys(engines + [BASE] * has_tree))
    settings.base_results, settings.against = (None, against) if has_tree else (against, None)
    workloads = [DEPTH, *WORKLOADS] if settings.starts or settings.show else list(WORKLOADS)
    usual = workloads if settings.show else SUITES["starts"] if settings.starts else FIELD
    wanted = [name for each in settings.names for name in SUITES.get(each, [each])] or usual
    for given, known in ((wanted, workloads), (settings.engines, ENGINES)):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"{unknown[0]!r} is not one of {', '.join(known)}")
    skipped = () if gpu or settings.show else set(GPU_ONLY) - set(settings.names)
    settings.names = [name for name in workloads if name in wanted and name not in skipped]
    if settings.jobs is None:
        cores = len(os.sched_getaffinity(0))
        settings.jobs = int(cores * JOBS_PER_CORE) if gpu and not settings.starts else 1
    settings.warm = settings.starts if settings.warm is None else settings.warm
    settings.seconds = settings.seconds or (0.15 if gpu else 0.7)
    if min(settings.jobs, settings.turns) < 1:
        parser.error("--jobs and --turns must be at least 1")
    if settings.resume and not settings.json:
        parser.error("--resume needs --json")
    if BASE in settings.engines and not (has_tree and any(against.glob("braze/runtime/*.so"))):
        parser.error("--against must be a file of results, or a src/ folder after `make build`")
    if not settings.show and not entry_points(group="torch_dynamo_backends", name="braze"):
        parser.error("torch cannot find braze by its name: run `make bench`, or install braze")
    if gpu and not settings.show and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device")
    return settings


def plan(settings, saved):
    """The engines that each workload is still to be measured under."""
    found = {}
    for name in settings.names:
        engines = ["braze"] if name == DEPTH else settings.engines
        if name in TRAPS and settings.device == "cuda" and set(headline.PEERS[1:]) <= set(engines):
            engines = list(dict.fromkeys([*engines, headline.TUNED_PEER]))
        if left := [e for e in engines if not records.is_settled(saved.get((name, e), {}))]:
            found[name] = left
    return found


def measure(settings):
    """Each result is saved after each step, so that a run that is cut off loses little."""
    settings.machine = records.machine(settings.device)
    if settings.json:
        settings.json.touch()  # a bad path should fail before the work, not after it
    results = records.load(settings.json) if settings.resume else {}
    lock, start = threading.Lock(), time.monotonic()

    def save(result, step):
        state = {k: v for k, v in result.items() if k != "kernels" or settings.profile}
        with lock:
            results[records.key(state)] = state
            if settings.json:
                records.append(settings.json, state)
            if step in LOGGED_STEPS or ("error" in state and "finished" not in state):
                outcome = "failed" if table.problems(state) else "done"
                what = f"{state['workload']}, {state['engine']}: {step} {outcome}"
                print(f"{time.monotonic() - start:5.0f} s  {what}", file=sys.stderr)

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the workers are ended
    runner.run(plan(settings, records.on(settings.machine, results)), settings, save)
    return results


def main():
    settings = parse()
    saved = records.load(*settings.show) if settings.show else measure(settings)
    if settings.keep_peers:
        records.keep_peers(saved)
    if settings.base_results:
        for (machine, name, engine), result in records.load(settings.base_results).items():
            if engine == "braze":
                saved[machine, name, BASE] = result | {"engine": BASE}
    failed = False
    for machine in sorted({machine for machine, _, _ in saved}):
        results = {
            (name, engine): state if settings.profile else state | {"kernels": []}
            for name in settings.names
            for engine in ENGINES
            if (state := saved.get((machine, name, engine)))
        }
        if results:
            kept = records.on(machine, records.load(records.PEERS))
            tables = table.report(results), headline.field(results, kept), headline.changes(results)
            print(machine, *filter(None, tables), sep="\n\n")
        failed |= any(table.problems(r) for (_, e), r in results.items() if e.startswith("braze"))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
