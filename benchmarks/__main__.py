"""Measure workloads under each engine, each in a fresh process with empty caches.

"call" is the median wall time of a call in a loop, and "kernels" the GPU's time within it. The
floor is the time that the fewest possible bytes take at the measured copy rate. "cold" and "warm"
are the first call with empty and with filled caches. The command fails if any result is wrong.
"""

import argparse
import json
import sys
import threading
import time
from pathlib import Path

import torch

from benchmarks import runner, table
from benchmarks.calls import ENGINES
from benchmarks.models import WORKLOADS
from benchmarks.starts import DEPTH
from benchmarks.targets import STARTS
from benchmarks.workloads import GPU_ONLY


def parse():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help=f"by default all: {', '.join(WORKLOADS)}")
    add("--device", choices=("cuda", "cpu"), help="by default the GPU, if there is one")
    add("--engines", help=f"from {', '.join(ENGINES)}")
    add(
        "--starts", action="store_true", help=f"only first calls; by default of {', '.join(STARTS)}"
    )
    add("--jobs", type=int, default=1, help="processes that compile at once; one is timed at once")
    add("--no-warm", dest="warm", action="store_false", help="skip the warm first call")
    add("--seconds", type=float, help="to spend timing; by default 0.4 on a GPU and 2 on a CPU")
    add("--timeout", type=float, default=600, help="seconds for one step of one process")
    add("--profile", action="store_true", help="save and print the time of each GPU kernel")
    add("--json", type=Path, metavar="FILE", help="append results to this file of JSON lines")
    add("--show", type=Path, metavar="FILE", nargs="+", help="print saved results; run nothing")
    settings = parser.parse_args()
    engines = settings.engines or f"{'aot_eager' if settings.starts else 'eager'},inductor,braze"
    settings.engines = list(dict.fromkeys(engines.split(",")))
    workloads = [DEPTH, *WORKLOADS] if settings.starts or settings.show else list(WORKLOADS)
    for given, known in ((settings.names, workloads), (settings.engines, ENGINES)):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"{unknown[0]!r} is not one of {', '.join(known)}")
    if settings.jobs < 1:
        parser.error("--jobs must be at least 1")
    if settings.device == "cuda" and not settings.show and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device")
    settings.device = settings.device or ("cuda" if torch.cuda.is_available() else "cpu")
    settings.seconds = settings.seconds or (0.4 if settings.device == "cuda" else 2.0)
    usual = [
        w for w in workloads if w not in GPU_ONLY or settings.device == "cuda" or settings.show
    ]
    wanted = settings.names or ((DEPTH, *STARTS) if settings.starts else usual)
    settings.names = [name for name in workloads if name in wanted]
    return settings


def measure(settings):
    """Each state that a result went through. They are saved at once, so that none can be lost."""
    states, lock, start = [], threading.Lock(), time.monotonic()

    def save(result, step):
        state = {k: v for k, v in result.items() if k != "kernels" or settings.profile}
        with lock:
            states.append(state)
            if settings.json:
                with settings.json.open("a") as file:
                    print(json.dumps(state), file=file)
            if step in ("cold", "depth", "time", "warm") or "error" in state:
                outcome = "failed" if table.problems(state) else "done"
                what = f"{state['workload']}, {state['engine']}: {step} {outcome}"
                print(f"{time.monotonic() - start:5.0f} s  {what}", file=sys.stderr)

    if settings.json:
        settings.json.touch()  # a bad path should fail before the work, not after it
    runner.run(settings.names, settings, save)
    return states


def main():
    settings = parse()
    if settings.show:
        states = [json.loads(s) for file in settings.show for s in file.read_text().splitlines()]
    else:
        states = measure(settings)
    latest = {(state["device"], state["workload"], state["engine"]): state for state in states}
    failed = False
    for device in sorted({device for device, _, _ in latest}):
        results = {
            (workload, engine): state if settings.profile else state | {"kernels": []}
            for workload in settings.names
            for engine in ENGINES
            if (state := latest.get((device, workload, engine)))
        }
        print(table.report(results, device))
        failed |= any(map(table.problems, results.values()))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
