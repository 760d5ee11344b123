"""torch's GPU allocator and library settings, as far as CUDA graphs depend on them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from braze.frontend import private, settings
from braze.frontend.tensors import is_autocasting, outside_tracing

Pool = tuple[int, int]

_C: Any = torch._C
_count_modes = private.find("torch._C._len_torch_dispatch_stack", lambda: 1)  # there may be one


def keep_busy(device: torch.device, cycles: int) -> None:
    """Queues a kernel that only waits."""
    with torch.cuda.device(device), private.optional("a head start for the host"):
        torch.cuda._sleep(cycles)  # type: ignore[no-untyped-call]


def library_settings() -> tuple[object, ...]:
    """All that can change which kernels a library call launches.

    Dynamo guards some of these, but not for a backward graph, and none of cuDNN's.
    """
    return settings.of_gpu(), is_autocasting()


def is_watched() -> bool:
    """Whether a dispatch mode, such as a counter of FLOPs, expects to see each library call."""
    return bool(_count_modes())


def new_pool() -> Pool:
    return torch.cuda.graph_pool_handle()


def enter_pool(device: int, pool: Pool) -> Callable[[], None] | None:
    """Make this thread allocate from `pool`, whose memory is then kept for good.

    That fails under another allocator, with caching turned off, and in a pool of the user's.
    Otherwise the result undoes it, and has no Python frame in which Ctrl-C could stop that.
    """
    with private.optional("CUDA graphs"):
        if torch.cuda.get_allocator_backend() == "native":
            return _entered(device, pool)
    return None


def _entered(device: int, pool: Pool) -> Callable[[], None] | None:
    leave, entered = functools.partial(_C._cuda_endAllocateToPool, device, pool), False
    _C._cuda_beginAllocateCurrentThreadToPool(device, pool)
    try:
        with outside_tracing():
            address = torch.empty(1, device=torch.device("cuda", device)).data_ptr()
        entered = any(0 <= address - s["address"] < s["total_size"] for s in _segments(pool))
    except torch.OutOfMemoryError:
        pass
    finally:
        if not entered:
            leave()
    return leave if entered else None


def pool_bytes(pool: Pool) -> int:
    return sum(segment["total_size"] for segment in _segments(pool))


def _segments(pool: Pool) -> Any:
    return torch.cuda.memory_snapshot(pool, include_traces=False)  # type: ignore[no-untyped-call]
