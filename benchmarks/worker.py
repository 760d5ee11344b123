"""The process that measures one workload, under one engine or several.

It reads an engine and a step from stdin, takes that step and answers with a line of JSON, so the
runner decides which processes may use the device at once.
"""

import contextlib
import copy
import functools
import gc
import importlib.util
import json
import math
import os
import re
import statistics
import sys
import time
import traceback
from collections import Counter, defaultdict

import torch
import torch._dynamo  # every compiling engine needs it, so it is not part of a first call

from benchmarks import roofline, starts, timing
from benchmarks.accuracy import error_over_eagers, mismatches
from benchmarks.calls import Call

CHECKED_CALL = 8  # engines that record and replay have settled by then
PROFILED_CALLS = 3
COSTLIEST = 5
RETRIED = ("check", "count")  # they can fail for want of the memory that others hold meanwhile


class Steps:
    has_compiled = False

    def __init__(self, engine, built, workload, device, seconds, inside, is_checked):
        """`built` holds the workload, once one of the process's engines has built it."""
        self.workload, self.engine, self.device, self.built = workload, engine, device, built
        self.seconds, self.inside = float(seconds), inside == "True"
        self.is_checked = is_checked == "True"
        self.gpu = device == "cuda"
        self.call, self.rounds = None, []

    def prepare(self):
        with starts.importing() as imports:
            if self.workload != starts.DEPTH:
                self.built[:] = self.built or [Call(self.workload, self.device)]
                self.call = copy.copy(self.built[0])
        self.collect()
        self.imports_s = imports.seconds
        return {"source": os.path.dirname(importlib.util.find_spec("braze").origin)}

    def cold(self):
        """After another engine of the process has compiled, a first call is not cold."""
        is_cold, found = not Steps.has_compiled, self._first_call("cold")
        Steps.has_compiled |= self.engine != "eager"
        return found if is_cold else {}

    def warm(self):
        return self._first_call("warm") | {"imports_s": self.imports_s}

    def depth(self):
        return starts.growth(self.device)

    def settle(self):
        if self.is_checked:
            self.got = self.call.results(CHECKED_CALL - 1, "cpu")
        else:
            with self.call.grad_mode():
                for _ in range(CHECKED_CALL - 1):
                    self.call()
        return self.collect()

    def time(self):
        """One turn. The figures are of all the turns so far."""
        if self.engine == "eager" and self.gpu and self.rounds:
            return {}  # its calls are long, and no speed is judged by them
        with self.call.grad_mode():
            self.rounds += timing.rounds_us(self.call, self.device, self.seconds)
        low, median, high = statistics.quantiles(self.rounds, method="inclusive")
        found = {"call_us": median, "spread": (high - low) / median}
        if self.call.work.tokens:
            found["tokens_per_s"] = self.call.work.tokens / median * 1e6
        return found

    def memory(self):
        self._vacate()
        held = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        with self.call.grad_mode():
            self.call()
        peak = torch.cuda.max_memory_allocated()
        self._vacate()
        return {"peak_mb": peak / 2**20, "added_mb": (peak - held) / 2**20}

    def start_profiler(self):
        """The first use is slow, and slows later launches: it comes after `time`, in parallel."""
        device_events(lambda: torch.ones(1, device=self.device))
        return {}

    def trace(self):
        with self.call.grad_mode():
            self.call()
            self.traced = traced(self.call)
        self._vacate()
        return {}

    def profile(self):
        """Reading a trace takes long, and needs no quiet."""
        events, times = events_in(self.traced), defaultdict(list)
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
            "costliest": costliest(kernels),
        }

    def retire(self):
        """Drops the engine and its weights, to make room for the references."""
        self.call, self.built[:] = None, []
        torch._dynamo.reset()
        return self.collect()

    def check(self):
        """It leaves the eager call behind, for `count`."""
        exact = Call(self.workload, self.device, wide=True)
        calls = CHECKED_CALL if exact.work.updates else 1
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            exact = exact.results(calls)
        self.collect()
        call = Call(self.workload, self.device)
        eager = call.results(calls)
        got = {name: tensor.to(self.device) for name, tensor in self.got.items()}
        self.call = call
        if wrong := list(mismatches(got, eager, exact, call.dtype)):
            return {"mismatches": wrong}
        return {"mismatches": [], **error_over_eagers(got, eager, exact)}

    def count(self):
        return {"counts": roofline.count(self.call)}

    def collect(self):
        gc.collect()
        self._vacate()
        return {}

    def _first_call(self, kind):
        """The norms of its output and gradients let a warm call be checked against a cold one."""
        with_compilers = starts.processor_seconds()
        start, processor = time.perf_counter(), time.process_time()
        with starts.inside_braze() if self.inside else contextlib.nullcontext() as inside:
            self.call.use(self.engine)
            with self.call.grad_mode():
                output = self.call()
        timing.wait(self.device)
        found = {f"{kind}_s": time.perf_counter() - start}
        found[f"{kind}_cpu_s"] = time.process_time() - processor
        found[f"{kind}_busy_s"] = starts.processor_seconds() - with_compilers
        gradients = [leaf.grad for leaf in self.call.leaves if leaf.grad is not None]
        found[f"{kind}_norms"] = [_norm([output]), _norm(gradients)]
        del output, gradients
        self._vacate()
        return found | ({f"{kind}_inside_s": inside.seconds} if inside else {})

    def _vacate(self):
        """Leaves the device idle, and its memory free for the other processes."""
        for leaf in self.call.leaves if self.call else ():
            leaf.grad = None
        timing.wait(self.device)
        if self.gpu:
            torch.cuda.empty_cache()


def _norm(tensors):
    return math.hypot(*(t.detach().norm(dtype=torch.float32).item() for t in tensors))


def device_events(call):
    return events_in(traced(call))


def traced(call):
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(PROFILED_CALLS):
            call()
        torch.cuda.synchronize()
    return profile


def events_in(profile):
    on_device = torch.autograd.DeviceType.CUDA
    return [e for e in profile.events() if e.device_type == on_device and not e.is_user_annotation]


def own_times(events):
    """Each event with the microseconds that it adds. A kernel may start early and then wait."""
    busy_until = -math.inf
    for event in sorted(events, key=lambda event: event.time_range.start):
        start, end = max(event.time_range.start, busy_until), event.time_range.end
        yield event, max(end - start, 0)
        busy_until = max(busy_until, end)


def costliest(kernels):
    """Pairs of a name and microseconds. Variants of one kernel count together, as do cuBLAS's."""
    groups = Counter()
    for kernel in kernels:
        name = kernel["name"].removeprefix("void ").replace("(anonymous namespace)", "")
        name = re.split(r"[<(]", name)[0].rpartition("::")[2].strip()
        is_cublas = name.startswith(("nvjet", "sm80_xmma_gemm", "sm90_xmma_gemm"))
        groups["cuBLAS" if is_cublas else re.sub(r"_\d+$", "", name)[:48]] += kernel["us"]
    return groups.most_common(COSTLIEST)


def main():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints goes to the log
    built, retried = [], set(RETRIED)
    steps_of = functools.cache(lambda engine: Steps(engine, built, *sys.argv[1:]))
    for engine, step in map(str.split, sys.stdin):
        try:
            answer = getattr(steps_of(engine), step)()
        except Exception:
            answer = None if step in retried else {"error": traceback.format_exc(limit=-8)}
            retried.discard(step)
        if answer is None:  # which asks for the step again
            steps_of(engine).collect()
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
