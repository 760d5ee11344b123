"""Facts about real tensors that torch has no public name for."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator, Sequence

import torch

is_autocasting = torch._C._is_any_autocast_enabled
without_autocast = torch._C._DisableAutocast


@contextlib.contextmanager
def outside_tracing() -> Iterator[None]:
    """Within this, tensors are real and no mode sees them."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield


def profiler_range(name: str) -> contextlib.AbstractContextManager[object]:
    """A named span for `torch.profiler`, several times cheaper than `record_function`."""
    return torch._C._profiler._RecordFunctionFast(name)


def holds_its_handle_first() -> bool:
    """Whether a tensor's C handle lies right after its Python header, as the executor assumes."""
    with outside_tracing():
        probe = torch.empty(1, device="cpu")
        first_word = ctypes.c_void_p.from_address(id(probe) + object.__basicsize__)
        return first_word.value == probe._cdata


def versions(tensors: Sequence[torch.Tensor]) -> list[tuple[int, int]]:
    """Each changes with new storage, and with a write that autograd would notice."""
    return [(x.data_ptr(), 0 if x.is_inference() else x._version) for x in tensors]
