"""Worker processes, and how they share a machine: while one is timed, all others are stopped."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

from benchmarks.calls import BASE

ROOT = Path(__file__).parent.parent
COMPILING = ("prepare", "cold", "settle", "warm", "depth")  # the other steps get less time
WALL_TIMES = ("cold_s", "cold_inside_s")  # of steps that may be stopped meanwhile
CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "BRAZE_CACHE_DIR", "TMPDIR")
LOG_LINES = 25
QUIET_POLLS = 30  # of a tenth of a second


class Machine:
    def __init__(self):
        self._processes, self._turn = set(), threading.Lock()

    @contextlib.contextmanager
    def running(self, groups, scratch, settings, save):
        """A worker for each group of results."""
        with self._turn:
            own = [Process(group, scratch, settings, save) for group in groups]
            self._processes.update(own)
        try:
            yield own
        finally:
            for process in own:
                process.kill()
                process.popen.wait()

    @contextlib.contextmanager
    def left_to(self, own):
        """Stops the other workers, and the compilers that they have started."""
        with self._turn:
            others = [p for p in self._processes - set(own) if p.popen.poll() is None]
            stopped = _signal(others, signal.SIGSTOP)
            for process in others:
                process.clock.stop()
            try:
                _wait_for_quiet()
                yield
            finally:
                _send(stopped, signal.SIGCONT)
                for process in others:
                    process.clock.go_on()

    def end(self):
        _signal([p for p in set(self._processes) if p.popen.poll() is None], signal.SIGKILL)


class _Clock:
    """Seconds in which a process was not stopped."""

    def __init__(self):
        self._lost, self._stopped_at = 0.0, None

    def now(self):
        return (self._stopped_at or time.monotonic()) - self._lost

    def stop(self):
        self._stopped_at = time.monotonic()

    def go_on(self):
        self._lost, self._stopped_at = self._lost + time.monotonic() - self._stopped_at, None


class Process:
    """One worker. What it answers for an engine, or how it fails, is added to that one's result."""

    def __init__(self, results, scratch, settings, save):
        workload, first = results[0]["workload"], results[0]["engine"]
        self.results, self.clock, self._save = results, _Clock(), save
        self._timeout, self._log = settings.timeout, scratch / first / "log"
        caches = {name: scratch / first / str(k) for k, name in enumerate(CACHES)}
        for cache in caches.values():
            cache.mkdir(parents=True, exist_ok=True)
        environment = os.environ | caches
        if settings.device == "cuda":  # spinning threads would slow the others' compiling
            environment["OMP_NUM_THREADS"] = "1"
        if first == BASE:
            paths = [str(settings.against.resolve()), os.environ.get("PYTHONPATH")]
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        # The time inside braze is found through its internals, which another tree may not have.
        inside = settings.starts and first.startswith("braze") and not settings.against
        self.is_checked = settings.check and len(results) == 1 and first != "eager"
        args = (workload, settings.device, settings.seconds, inside, self.is_checked)
        with self._log.open("w") as log:
            self.popen = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.worker", *map(str, args)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                cwd=ROOT,
                env=environment,
                start_new_session=True,  # so that its compilers can be ended with it
            )

    def take(self, *steps):
        """Under each engine. Gives the steps that are left, if the worker lacks memory for one."""
        for result in self.results:
            for k, step in enumerate(steps):
                if "error" in result:
                    break
                if (answer := self._ask(result["engine"], step)) is None:
                    return steps[k:]
                result.update(answer)
                self._save(result, step)
        return ()

    def _ask(self, engine, step):
        limit = self._timeout if step in COMPILING else self._timeout / 4
        start, wall = self.clock.now(), time.monotonic()
        with contextlib.suppress(BrokenPipeError):
            print(engine, step, file=self.popen.stdin, flush=True)
        while not select.select([self.popen.stdout], [], [], 1)[0]:
            if self.clock.now() - start > limit:
                return self._failure(f"the step {step!r} took over {limit:g} s")
        if not (line := self.popen.stdout.readline()):
            return self._failure(f"the step {step!r} ended with status {self.popen.wait()}")
        answer, share = json.loads(line), (self.clock.now() - start) / (time.monotonic() - wall)
        return answer and answer | {k: answer[k] * share for k in WALL_TIMES if k in answer}

    def _failure(self, how):
        self.kill()
        tail = self._log.read_text(errors="replace").splitlines()[-LOG_LINES:]
        return {"error": "\n".join([how, *tail])}

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            if self.popen.returncode is None:
                os.killpg(self.popen.pid, signal.SIGKILL)


def _signal(processes, number):
    """Sends it to each worker and all its descendants, and gives their ids."""
    children = {}
    for each in psutil.process_iter(["ppid"]):
        children.setdefault(each.info["ppid"], []).append(each.pid)
    ids = [process.popen.pid for process in processes]
    for parent in ids:
        ids += children.get(parent, ())
    _send(ids, number)
    return ids


def _send(ids, number):
    for each in ids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(each, number)


def _wait_for_quiet():
    """An engine may still be building, in the background, kernels that no call has needed."""
    if not any(sum(psutil.cpu_percent(0.1, percpu=True)) < 60 for _ in range(QUIET_POLLS)):
        print("The host is busy, so the times may be too long.", file=sys.stderr)
