"""Times calls on a device, for tuning."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Sequence

import torch

FLUSHED_BYTES = 128 << 20  # before each timing on a GPU; this also hides the cost of launching


def stopwatch(device: torch.device, runs: Sequence[Callable[[], object]]) -> list[float]:
    """The seconds that each takes. On a GPU that is its kernels' time, from a cold cache."""
    if device.type == "cpu":
        marks = [time.perf_counter()]
        for run in runs:
            run()
            marks.append(time.perf_counter())
        return [end - start for start, end in itertools.pairwise(marks)]
    stream = torch.cuda.current_stream(device)
    flushed = torch.empty(FLUSHED_BYTES // 4, device=device)
    pairs = [[torch.Event(device, enable_timing=True) for _ in range(2)] for _ in runs]
    for run, (start, end) in zip(runs, pairs, strict=True):
        flushed.sum()
        flushed.sum()
        start.record(stream)
        run()
        end.record(stream)
    stream.synchronize()
    return [start.elapsed_time(end) / 1000 for start, end in pairs]
