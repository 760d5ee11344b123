"""Keeps other threads from synchronizing a device during a capture, for which CUDA fails them.

The GIL keeps them from starting to, unless the capture calls an op from Python. But a thread may
already have let go of the GIL on its way to the driver.
"""

from __future__ import annotations

import functools
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

PATIENCE = 0.1  # seconds; a device may be waiting for this thread's own next launch

_C: Any = torch._C
_SYNCHRONIZERS = ("_cuda_synchronize", "_accelerator_synchronizeDevice")
_CALLERS = {torch.cuda.synchronize.__code__, torch.accelerator.synchronize.__code__}
_turn = threading.RLock()


def _delayed(synchronize: Callable[..., object], *args: object) -> object:
    with _turn:
        return synchronize(*args)


def _is_running(codes: set[Any]) -> bool:
    return any(frame.f_code in codes for frame in sys._current_frames().values())


def delay(*, lets_go: bool) -> list[Callable[[], object]] | None:
    """Until each result is called. None if a thread that is synchronizing does not finish soon.

    A capture that `lets_go` of the GIL always needs that.
    """
    if not (lets_go or _is_running({*_CALLERS, _delayed.__code__})):
        return []
    originals = {name: getattr(_C, name) for name in _SYNCHRONIZERS if hasattr(_C, name)}
    undoing: list[Callable[[], object]] = []
    deadline, is_alone = time.monotonic() + PATIENCE, False
    try:
        if _turn.acquire(timeout=PATIENCE):
            undoing += (functools.partial(setattr, _C, *pair) for pair in originals.items())
            undoing.append(_turn.release)
            vars(_C).update({x: functools.partial(_delayed, f) for x, f in originals.items()})
            while not (is_alone := not _is_running(_CALLERS)) and time.monotonic() < deadline:
                time.sleep(PATIENCE / 1000)
    finally:
        for undo in () if is_alone else undoing:
            undo()
    return undoing if is_alone else None
