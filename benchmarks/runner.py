"""Measures as many workloads at once as the machine has room for."""

import compileall
import contextlib
import math
import sys
import tempfile
import threading
import time
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from pathlib import Path

import torch

from benchmarks import roofline
from benchmarks.field import FIELD
from benchmarks.processes import ROOT, Machine
from benchmarks.starts import DEPTH

UNCACHED = ("eager", "aot_eager")  # their second start is like their first
CHECKS_AT_ONCE = 3  # each holds a wide copy of a model
CHECKS_GIGABYTES = 10  # of a GPU, that are kept free for those
USUAL_GIGABYTES = 2.5  # for one process


def groups(workload, engines, settings):
    """The engines of each process. Where no start is timed, the peers share imports and builds."""
    shares = workload in FIELD and not (settings.starts or settings.warm)
    peers = [e for e in engines if shares and e.startswith(("eager", "inductor"))]
    return [*[peers] * bool(peers), *([e] for e in engines if e not in peers)]


def admitted(waiting, running, jobs, gigabytes):
    """The first workload that has room beside those `running`. Both give numbers of processes.

    Those that compile slowly come first, so that the quick ones fill the time beside them.
    """
    order = [*FIELD, *reversed(waiting)]  # the other workloads end with whole models
    for name in sorted(waiting, key=order.index):
        counts = running | {name: waiting[name]}
        needed = sum(count * FIELD.get(each, USUAL_GIGABYTES) for each, count in counts.items())
        if not running or (sum(counts.values()) <= jobs and needed <= gigabytes):
            return name
    return None


def run(plan, settings, save):
    """Measures each workload under its engines. `save` sees a result after each of its steps."""
    start, gigabytes = time.monotonic(), math.inf
    for tree in {ROOT / "src", settings.against or ROOT / "src"}:
        compileall.compile_dir(tree, quiet=2)  # as pip does, and has done for Inductor
    shared = {"device": settings.device, "machine": settings.machine, "jobs": settings.jobs}
    if settings.check and not settings.starts:
        shared["peaks"] = roofline.peaks(settings.device)
    if settings.device == "cuda":
        torch.cuda.empty_cache()
        gigabytes = torch.cuda.mem_get_info()[0] / 2**30 - CHECKS_GIGABYTES * settings.check
    results = {
        name: [
            [{"workload": name, "engine": engine, **shared} for engine in group]
            for group in groups(name, engines, settings)
        ]
        for name, engines in plan.items()
    }
    waiting, running, bench = (
        {name: len(results[name]) for name in plan},
        {},
        _Bench(settings, save),
    )
    with ThreadPoolExecutor(len(plan) or 1) as pool, contextlib.ExitStack() as stack:
        stack.callback(bench.machine.end)
        while running or (waiting and time.monotonic() - start <= settings.stop_after):
            counts = {name: len(results[name]) for name in running.values()}
            name = admitted(waiting, counts, settings.jobs, gigabytes)
            if name and time.monotonic() - start <= settings.stop_after:
                del waiting[name]
                running[pool.submit(bench.measure, results[name])] = name
                continue
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                del running[future]
                future.result()
    if waiting:
        print("Stopped with workloads left. --resume goes on from here.", file=sys.stderr)


class _Bench:
    def __init__(self, settings, save):
        self.machine, self._settings, self._save = Machine(), settings, save
        self._checks, self._second_tries = threading.Semaphore(CHECKS_AT_ONCE), threading.Lock()

    def measure(self, groups):
        """One workload, whose engines take turns so that a drift of the machine meets them all."""
        settings, first = self._settings, "depth" if groups[0][0]["workload"] == DEPTH else "cold"
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            where = Path(scratch), settings, self._save
            with self.machine.running(groups, *where) as processes:
                self._all(processes, "prepare")
                self._all(processes, first, *["settle"] * (not settings.starts))
                if not settings.starts:
                    self._time(processes)
                    self._check(processes)
            cached = [g for g in groups if g[0]["engine"] not in UNCACHED and "cold_s" in g[0]]
            if settings.warm:
                with self.machine.running(cached, *where) as processes:
                    self._all(processes, "prepare")
                    self._alone(processes, "warm")
        for result in (result for group in groups for result in group):
            self._save(result | {"finished": True}, "finish")

    def _time(self, processes):
        is_gpu = self._settings.device == "cuda"
        self._alone(processes, *["time"] * self._settings.turns, *["memory"] * is_gpu)
        if is_gpu:
            self._all(processes, "start_profiler")
            self._alone(processes, "trace")
            self._all(processes, "profile")

    def _check(self, processes):
        """It comes last, when the references can have the engines' memory."""
        for process in processes:
            if process.is_checked:
                process.take("retire")
            else:
                process.kill()
        for process in (process for process in processes if process.is_checked):
            with self._checks:
                left = process.take("check", "count")
            while left:
                with self._second_tries:
                    left = process.take(*left)

    def _all(self, processes, *steps):
        with ThreadPoolExecutor(self._settings.jobs) as pool:
            list(pool.map(lambda process: process.take(*steps), processes))

    def _alone(self, processes, *steps):
        with self.machine.left_to(processes):
            for step in steps:
                for process in processes:
                    process.take(step)
