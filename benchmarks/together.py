"""Runs a sweep in several processes: all compile at once, and then they time one at a time."""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch

from benchmarks.worker import device_events


def measure(points, compiled, timed, jobs, path, device="cuda"):
    """Saves the rows that `timed(*point, compiled(*point))` gives, as lines of JSON."""
    path.write_text("")
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(jobs, context) as pool:
        shared = compiled, timed, manager.Barrier(jobs), manager.Lock(), path, device
        futures = [pool.submit(_work, points[k::jobs], *shared) for k in range(jobs)]
        for future in futures:
            future.result()


def _work(points, compiled, timed, barrier, turn, path, device):
    torch._dynamo.config.automatic_dynamic_shapes = False
    try:
        fns = [compiled(*point) for point in points]
        if device == "cuda":
            device_events(lambda: torch.ones(1, device=device))  # the profiler's first use is slow
    except BaseException:
        barrier.abort()
        raise
    barrier.wait()
    with turn, path.open("a", buffering=1) as file:
        for point, own in zip(points, fns, strict=True):
            file.writelines(f"{json.dumps(row)}\n" for row in timed(*point, own))
        torch.cuda.empty_cache()


def unshared(fn):
    """A copy of `fn` that Dynamo has not seen, so that it starts with static shapes."""
    return type(fn)(fn.__code__.replace(), fn.__globals__, None, fn.__defaults__, fn.__closure__)
