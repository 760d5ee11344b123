"""Runs jobs in processes that may crash, and logs each result, so that a sweep can be resumed."""

import contextlib
import gc
import importlib
import json
import multiprocessing
import os
import signal
import time
from collections import deque
from multiprocessing.connection import wait

PATIENCE = 300  # seconds of processor time, after which a job counts as stuck


@contextlib.contextmanager
def started(module, count):
    """Workers that are importing `module`, whose `work` they run, while the caller does too."""
    os.environ["PYTHONWARNINGS"] = "ignore"
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    cores = sorted(os.sched_getaffinity(0))
    # Each keeps to its share of the cores, or it would start a compiler for every one.
    workers = [_Worker(module, cores[k % len(cores) :: count]) for k in range(count)]
    try:
        yield workers
    finally:
        for process in [worker.stop() for worker in workers]:
            process.join()


def run(workers, jobs, log, deadline=None):
    """Yields the records in `log`, and then a new one for each job that had none.

    A job that ends its process gets a record with `crash`. One that `deadline` cuts off gets none.
    """
    records = list(map(json.loads, log.read_text().splitlines())) if log.exists() else []
    done = {json.dumps(record["job"]) for record in records}
    waiting = deque(job for job in jobs if json.dumps(job) not in done)
    busy = {worker.begin(waiting.popleft()): worker for worker in workers if waiting}
    yield from records
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("a") as file:
        while busy and (deadline is None or time.monotonic() < deadline):
            for pipe in wait(busy, deadline and deadline - time.monotonic()):
                worker = busy.pop(pipe)
                record = worker.finish()
                print(json.dumps(record), file=file, flush=True)
                if waiting:
                    busy[worker.begin(waiting.popleft())] = worker
                yield record


class _Worker:
    def __init__(self, *arguments):
        self._arguments, self._job = arguments, None
        self._start()

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, *self._arguments))
        self._process.start()
        far_end.close()

    def begin(self, job):
        """Returns the pipe that becomes readable when `job` ends."""
        if self._pipe.closed:
            self._start()
        self._job = job
        self._pipe.send(job)
        return self._pipe

    def finish(self):
        job, self._job = self._job, None
        try:
            result, spent = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            result, spent = {"crash": f"exit status {self._process.exitcode}"}, True
        if spent:
            self.stop().join()
        return {"job": job, **result}

    def stop(self):
        """Returns the process, which is about to end."""
        self._pipe.close()
        if self._job is not None:
            self._process.kill()
        return self._process


def _serve(pipe, module, cores):
    os.sched_setaffinity(0, cores)
    import torch

    from sweeps.verdicts import gpu_is_lost

    torch.set_num_threads(2)
    torch.backends.cudnn.allow_tf32 = False
    work = importlib.import_module(module).work
    gc.freeze()
    with contextlib.suppress(EOFError):
        while True:
            job = pipe.recv()
            signal.setitimer(signal.ITIMER_PROF, PATIENCE)
            start = time.monotonic()
            result = {**work(**job), "seconds": round(time.monotonic() - start, 2)}
            pipe.send((result, gpu_is_lost()))
