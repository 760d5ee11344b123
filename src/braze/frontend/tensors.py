"""Facts about real tensors that torch has no public name for."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from braze.frontend import private

_DEVICE_TYPES = ("cpu", "cuda")
_internals: Any = torch._C


@contextlib.contextmanager
def _autocast_disabled() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, _DEVICE_TYPES):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


# Each private name is several times quicker than its public substitute.
is_autocasting: Callable[[], bool] = private.find(
    "torch._C._is_any_autocast_enabled", lambda: any(map(torch.is_autocast_enabled, _DEVICE_TYPES))
)
without_autocast = private.find("torch._C._DisableAutocast", _autocast_disabled)
increment_version = private.find(
    "torch._C._increment_version", torch.autograd.graph.increment_version
)
storage_address: Callable[[torch.Tensor], int] = private.find(
    "torch._C._storage_address", lambda x: id(x.untyped_storage())
)
profiler_range: Callable[[str], contextlib.AbstractContextManager[object]] = private.find(
    "torch._C._profiler._RecordFunctionFast", torch.profiler.record_function
)
_without_dispatch_modes = private.find(
    "torch._C._DisableTorchDispatch", lambda: torch.utils._python_dispatch._disable_current_modes()
)


@contextlib.contextmanager
def outside_tracing() -> Iterator[None]:
    """Within this, tensors are real and no mode sees them."""
    with _without_dispatch_modes(), torch._C.DisableTorchFunction():
        yield


def holds_its_handle_first() -> bool:
    """Whether a tensor's C handle lies right after its Python header, as the executor assumes."""
    with outside_tracing():
        probe = torch.empty(1, device="cpu")
        first_word = ctypes.c_void_p.from_address(id(probe) + object.__basicsize__)
        return first_word.value == probe._cdata


def owns_storage(x: torch.Tensor) -> bool:
    """Whether nothing but `x` can see its memory. That of NumPy, or of a file, is not resizable."""
    with private.optional("writing over saved tensors"):
        is_alone = _internals._storage_Use_Count(_internals._storage_address(x)) == 1
        return bool(is_alone and x.storage_offset() == 0 and x.untyped_storage().resizable())
    return False


def versions(tensors: Sequence[torch.Tensor]) -> list[tuple[int, int]]:
    """Each changes with new storage, and with a write that autograd would notice."""
    return [(x.data_ptr(), 0 if x.is_inference() else x._version) for x in tensors]
