"""The host's part in recording CUDA graphs: memory for what libraries allocate meanwhile.

A graph keeps using that memory, so it must never go back to torch. But it holds nothing between
replays, so all graphs that run on one stream share one pool.
"""

from __future__ import annotations

import functools
import itertools
import logging
import operator
from collections import defaultdict
from collections.abc import Callable

import torch

from braze.frontend import cuda, synchronization

log = logging.getLogger("braze")

SHARE = 1 / 64  # of a device's memory; once its pools have that much, nothing more is recorded

_pools: dict[int, dict[int, cuda.Pool]] = defaultdict(dict)  # by device and stream
_numbers: dict[tuple[object, ...], int] = defaultdict(itertools.count(1).__next__)


def read_settings() -> int:
    """A number for the present state of the settings that library calls obey; 0 forbids graphs."""
    return 0 if cuda.is_watched() else _numbers[cuda.library_settings()]


def open_pool(device: int, stream: int, runs_python: int) -> Callable[[], object] | None:
    """The function that closes it; None if nothing may be recorded now."""
    pools = _pools[device]
    limit = torch.cuda.get_device_properties(device).total_memory * SHARE
    if sum(map(cuda.pool_bytes, pools.values())) >= limit:
        _explain(device, "the memory set aside for them is used up")
        return None
    if stream not in pools:
        pools[stream] = cuda.new_pool()
    log.debug("recording a CUDA graph on cuda:%d", device)
    if (leave := cuda.enter_pool(device, pools[stream])) is None:
        _explain(device, "torch's allocator has no private memory for them")
        return None
    undoing = None
    try:
        undoing = synchronization.delay(lets_go=bool(runs_python))
    finally:
        if undoing is None:
            leave()
    # Like `leave`, this has no Python frame in which Ctrl-C could stop it.
    return (
        None if undoing is None else functools.partial(list, map(operator.call, [leave, *undoing]))
    )


@functools.cache
def _explain(device: int, reason: str) -> None:
    log.info("CUDA graphs are not being recorded on cuda:%d, because %s", device, reason)
