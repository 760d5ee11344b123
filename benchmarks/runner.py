"""Runs worker processes in batches: a batch compiles together, and is then timed one by one.

While one process is timed, all others wait on a pipe, so neither the device nor the cores are
shared.
"""

import compileall
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.starts import DEPTH

ROOT = Path(__file__).parent.parent
EVERY = sys.maxsize

# (step, how many processes take it at once). A check holds a wide copy of a model in memory.
COLD_STEPS = (("prepare", EVERY), ("cold", EVERY))
CALL_STEPS = (("settle", EVERY), ("check", 1), ("time", 1))
GPU_STEPS = (("start_profiler", EVERY), ("profile", 1))
WARM_STEPS = (("prepare", EVERY), ("warm", 1))
UNCACHED = ("eager", "aot_eager")  # their second start is like their first

CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "BRAZE_CACHE_DIR", "TMPDIR")
LOG_LINES = 25


class Process:
    """One worker. What it answers is added to `result`, and so is the way in which it fails."""

    def __init__(self, result, folder, settings):
        self.result, self.timeout, self.log = result, settings.timeout, folder / "log"
        caches = {name: folder / str(k) for k, name in enumerate(CACHES)}
        for cache in caches.values():
            cache.mkdir(parents=True, exist_ok=True)
        args = (result["workload"], result["engine"], result["device"], str(settings.seconds))
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.worker", *args],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                cwd=ROOT,
                env=os.environ | caches,
                start_new_session=True,  # so that its compilers can be ended with it
            )

    def take(self, step):
        timer = threading.Timer(self.timeout, self.kill)
        timer.start()
        with contextlib.suppress(BrokenPipeError):
            print(step, file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        late = timer.finished.is_set()
        timer.cancel()
        if answer:
            self.result |= json.loads(answer)
            return
        self.kill()
        status = self.process.wait()
        how = f"took over {self.timeout:g} s" if late else f"ended with status {status}"
        tail = self.log.read_text(errors="replace").splitlines()[-LOG_LINES:]
        self.result["error"] = "\n".join([f"the step {step!r} {how}", *tail])

    def kill(self):
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)


def run(workloads, settings, save):
    """Measure every workload under every engine. `save` sees a result after each of its steps."""
    compileall.compile_dir(ROOT / "src", quiet=2)  # as pip does, and has done for Inductor
    results = [
        {"workload": workload, "engine": engine, "device": settings.device, "jobs": settings.jobs}
        for workload in reversed(workloads)  # those that compile slowly are last, and share a batch
        for engine in (["braze"] if workload == DEPTH else settings.engines)
    ]
    steps = COLD_STEPS
    if not settings.starts:
        steps += CALL_STEPS + (GPU_STEPS if settings.device == "cuda" else ())
    for start in range(0, len(results), settings.jobs):
        batch = results[start : start + settings.jobs]
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            _run_batch(batch, steps, Path(scratch), settings, save)
            if settings.warm:
                cached = [r for r in batch if r["engine"] not in UNCACHED and "cold_s" in r]
                _run_batch(cached, WARM_STEPS, Path(scratch), settings, save)


def _run_batch(results, steps, scratch, settings, save):
    processes = [Process(r, scratch / f"{r['workload']}-{r['engine']}", settings) for r in results]

    def take(process, step):
        if "error" not in process.result:
            if step == "cold" and process.result["workload"] == DEPTH:
                step = "depth"
            process.take(step)
            save(process.result, step)

    try:
        for step, at_once in steps:
            pool = ThreadPoolExecutor(min(at_once, settings.jobs))
            try:
                list(pool.map(take, processes, [step] * len(processes)))
            finally:
                pool.shutdown(wait=False, cancel_futures=True)
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.process.wait()
