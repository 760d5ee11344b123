"""The host's part in recording CUDA graphs: memory for what libraries allocate meanwhile.

A graph keeps using that memory, so it must never go back to torch. But it holds nothing between
replays, so all graphs that run on one stream share one pool.
"""

from __future__ import annotations

import functools
import itertools
import logging
from collections import defaultdict

import torch

from braze.frontend import cuda

log = logging.getLogger("braze")

SHARE = 1 / 64  # of a device's memory; once its pools have that much, nothing more is recorded

_pools: dict[int, dict[int, cuda.Pool]] = defaultdict(dict)  # by device and stream
_numbers: dict[tuple[object, ...], int] = defaultdict(itertools.count(1).__next__)


def read_settings() -> int:
    """A number for the present state of the settings that library calls obey; 0 forbids graphs."""
    return 0 if cuda.is_watched() else _numbers[cuda.library_settings()]


def open_pool(device: int, stream: int) -> bool:
    pools = _pools[device]
    limit = torch.cuda.get_device_properties(device).total_memory * SHARE
    if sum(map(cuda.pool_bytes, pools.values())) >= limit:
        return _refuse(device, "the memory set aside for them is used up")
    if stream not in pools:
        pools[stream] = cuda.new_pool()
    log.debug("recording a CUDA graph on cuda:%d", device)
    return cuda.enter_pool(device, pools[stream]) or _refuse(device, "torch gives them no memory")


def close_pool(device: int, stream: int) -> None:
    cuda.leave_pool(device, _pools[device][stream])


@functools.cache
def _refuse(device: int, reason: str) -> bool:
    log.info("no more CUDA graphs are recorded on cuda:%d, because %s", device, reason)
    return False
