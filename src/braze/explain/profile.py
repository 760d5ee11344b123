"""Times each step of a graph where it stands, with the caches as the steps before leave them."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch

from braze.debug.probes import in_every_case, probe, probed
from braze.debug.provenance import does_work
from braze.debug.snapshot import Snapshot
from braze.frontend.cuda import keep_busy
from braze.ir.graph import Call
from braze.ir.kernel import Launch
from braze.pipeline import Compiled
from braze.runtime.loader import load
from braze.warm import Loaded

ROUNDS = 7  # after one that loads the kernels
HEAD_START = 1_000_000  # cycles that a GPU waits before each step, so that it is queued in time

Samples = dict[Launch | Call, list[float]]


class Profiled:
    """An executable whose first call is preceded by timed ones."""

    def __init__(self, compiled: Compiled, samples: Samples) -> None:
        self._compiled = compiled
        self._samples = samples
        self._run = load(compiled.program)
        self._is_timed = False
        self._started: Any = None
        self._laps: list[tuple[Launch | Call | None, torch.device, Any, Any]] = []

    def run(self, inputs: list[Any]) -> Sequence[Any]:
        if not self._is_timed:
            self._is_timed = True
            self._measure(Snapshot(self._compiled.module, inputs))
        return self._run(inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        """It can be cached if what it stands in for can."""
        return Loaded(self._compiled.program).__reduce__()

    def _measure(self, start: Snapshot) -> None:
        """Each step follows an empty lap, which shows what timing itself costs."""
        run = probed(self._compiled, lambda step: in_every_case(step, self._expand))
        for turn in range(1 + ROUNDS):
            with start.restored() as inputs:
                run(inputs)
            if turn == 0:
                self._laps.clear()
        for gpu in start.gpus:
            torch.cuda.synchronize(gpu)
        laps = [(step, device, _seconds(a, b)) for step, device, a, b in self._laps]
        costs = {
            device: statistics.median(t for step, d, t in laps if step is None and d == device)
            for device in {device for _, device, _ in laps}
        }
        for step, device, seconds in laps:
            if step is not None:
                own = max(seconds - costs[device], seconds / 10)
                self._samples.setdefault(step, []).append(own)
        self._laps.clear()

    def _expand(self, step: Launch | Call) -> Sequence[Launch | Call]:
        if not does_work(step):
            return [step]
        gpus = (v.device for v in (*step.writes, *step.reads) if v.device.type == "cuda")
        device = next(gpus, torch.device("cpu"))
        begin = probe(functools.partial(self._begin, device))
        empty, own = (probe(functools.partial(self._end, x, device)) for x in (None, step))
        return [begin, empty, begin, step, own]

    def _begin(self, device: torch.device) -> None:
        if device.type == "cuda":
            keep_busy(device, HEAD_START)
        self._started = _now(device)

    def _end(self, step: Launch | Call | None, device: torch.device) -> None:
        self._laps.append((step, device, self._started, _now(device)))


def _now(device: torch.device) -> Any:
    if device.type == "cpu":
        return time.perf_counter()
    event = torch.Event(device, enable_timing=True)
    event.record(torch.cuda.current_stream(device))
    return event


def _seconds(start: Any, end: Any) -> float:
    return float(end - start if isinstance(start, float) else start.elapsed_time(end) / 1000)
