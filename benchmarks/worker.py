"""The process that measures one workload under one engine.

It reads the name of a step from stdin, takes that step and answers with a line of JSON, so the
runner decides which processes may use the device at once.
"""

import contextlib
import gc
import json
import math
import os
import statistics
import sys
import time
from collections import defaultdict

import torch
import torch._dynamo  # every compiling engine needs it, so it is not part of a first call

from benchmarks import starts
from benchmarks.accuracy import error_over_eagers, mismatches
from benchmarks.calls import Call

ROUNDS = 9
CHECKED_CALL = 8  # engines that record and replay have settled by then
PROFILED_CALLS = 3
COPY_BYTES = 1 << 29  # beyond any cache


class Steps:
    def __init__(self, workload, engine, device, seconds):
        self.workload, self.engine, self.device = workload, engine, device
        self.seconds = float(seconds)
        self.gpu = device == "cuda"
        self.wait = torch.cuda.synchronize if self.gpu else lambda: None

    def prepare(self):
        machine = torch.cuda.get_device_name() if self.gpu else f"{torch.get_num_threads()} threads"
        if self.workload != starts.DEPTH:
            self.call = Call(self.workload, self.device)
        self._release()
        return {"machine": f"{machine}, torch {torch.__version__}"}

    def cold(self):
        return self._first_call("cold")

    def warm(self):
        return self._first_call("warm")

    def depth(self):
        return starts.growth(self.device)

    def settle(self):
        self.got = self.call.results(CHECKED_CALL - 1)
        self._release()
        return {}

    def check(self):
        before = torch.cuda.memory_allocated()
        found = {"mismatches": []} if self.engine == "eager" else self._compared()
        self._release()
        # The references leave cuBLAS's workspaces behind, even if the engine never calls it.
        self.left_over = torch.cuda.memory_allocated() - before
        del self.got
        self._release()
        return found

    def time(self):
        with self.call.grad_mode():
            found = {"call_us": self._median_us(self.call, self.seconds)}
            if self.gpu:
                torch.cuda.reset_peak_memory_stats()
                self.call()
                found["peak_mb"] = (torch.cuda.max_memory_allocated() - self.left_over) / 2**20
        if self.call.work.tokens:
            found["tokens_per_s"] = self.call.work.tokens / found["call_us"] * 1e6
        if self.call.work.bytes:
            source = torch.ones(COPY_BYTES // 4, device=self.device)
            target = torch.zeros_like(source)
            copy_us = self._median_us(lambda: target.copy_(source), self.seconds / 20)
            found["floor_us"] = copy_us * self.call.work.bytes / (2 * COPY_BYTES)
            del source, target
        self.wait()
        if self.gpu:
            torch.cuda.empty_cache()
        return found

    def start_profiler(self):
        """The first use is slow, and slows later launches: it comes after `time`, in parallel."""
        device_events(lambda: torch.ones(1, device=self.device))
        return {}

    def profile(self):
        with self.call.grad_mode():
            self.call()
            events = device_events(self.call)
        torch.cuda.empty_cache()
        times = defaultdict(list)
        for event, us in own_times(events):
            times[event.name].append(us)
        kernels = [
            {"name": name, "us": sum(us) / PROFILED_CALLS, "launches": len(us) / PROFILED_CALLS}
            for name, us in times.items()
        ]
        return {
            "kernel_us": sum(kernel["us"] for kernel in kernels),
            "launches": len(events) / PROFILED_CALLS,
            "kernels": sorted(kernels, key=lambda kernel: -kernel["us"]),
        }

    def _first_call(self, kind):
        """The norms of its output and gradients let a warm call be checked against a cold one."""
        is_braze = self.engine.startswith("braze")
        start = time.perf_counter()
        with starts.inside_braze() if is_braze else contextlib.nullcontext() as inside:
            self.call.use(self.engine)
            with self.call.grad_mode():
                output = self.call()
        self.wait()
        found = {f"{kind}_s": time.perf_counter() - start}
        gradients = [leaf.grad for leaf in self.call.leaves if leaf.grad is not None]
        found[f"{kind}_norms"] = [_norm([output]), _norm(gradients)]
        return found | ({f"{kind}_inside_s": inside.seconds} if is_braze else {})

    def _compared(self):
        calls = CHECKED_CALL if self.call.work.updates else 1
        eager = Call(self.workload, self.device).results(calls)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            exact = Call(self.workload, self.device, wide=True).results(calls)
        if wrong := list(mismatches(self.got, eager, exact, self.call.dtype)):
            return {"mismatches": wrong}
        return {"mismatches": [], **error_over_eagers(self.got, eager, exact)}

    def _release(self):
        """Leave the device idle and its memory free for the other processes."""
        gc.collect()
        self.wait()
        if self.gpu:
            torch.cuda.empty_cache()

    def _median_us(self, call, seconds):
        def each(count):
            self.wait()
            start = time.perf_counter()
            for _ in range(count):
                call()
            self.wait()
            return (time.perf_counter() - start) / count

        each(2)  # refills the allocator's cache
        count = 1
        for _ in range(2):  # these also bring the clocks up
            count = max(1, round(seconds / ROUNDS / each(count)))
        return statistics.median(each(count) for _ in range(ROUNDS)) * 1e6


def _norm(tensors):
    return math.hypot(*(t.detach().norm(dtype=torch.float32).item() for t in tensors))


def device_events(call):
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(PROFILED_CALLS):
            call()
        torch.cuda.synchronize()
    on_device = torch.autograd.DeviceType.CUDA
    return [e for e in profile.events() if e.device_type == on_device and not e.is_user_annotation]


def own_times(events):
    """Each event with the microseconds that it adds. A kernel may start early and then wait."""
    busy_until = -math.inf
    for event in sorted(events, key=lambda event: event.time_range.start):
        start, end = max(event.time_range.start, busy_until), event.time_range.end
        yield event, max(end - start, 0)
        busy_until = max(busy_until, end)


def main():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints goes to the log
    steps = Steps(*sys.argv[1:])
    for line in sys.stdin:
        print(json.dumps(getattr(steps, line.strip())()), file=answers, flush=True)


if __name__ == "__main__":
    main()
