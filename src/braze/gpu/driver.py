"""The little of CUDA's driver that loading a kernel takes. Launching is the executor's job."""

from __future__ import annotations

import ctypes
import functools

from braze.errors import MissingTool

_MAX_DYNAMIC_SHARED_BYTES = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_SHARED_BYTES_BY_DEFAULT = 48 << 10


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise MissingTool("braze launches GPU kernels through CUDA's driver only.") from None


def describe(status: int) -> str:
    text = ctypes.c_char_p()
    _library().cuGetErrorString(status, ctypes.byref(text))
    return f"CUDA error: {text.value.decode() if text.value else status}"


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise RuntimeError(f"{describe(status)} (in {name})")


def load(binary: bytes, name: str, shared_bytes: int, device: int) -> int:
    """The handle of the function `name`, in the context that torch uses for `device`."""
    context, module, function = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
    _call("cuInit", 0)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    _call("cuCtxPushCurrent_v2", context)
    try:
        _call("cuModuleLoadData", ctypes.byref(module), binary)
        _call("cuModuleGetFunction", ctypes.byref(function), module, name.encode())
        if shared_bytes > _SHARED_BYTES_BY_DEFAULT:
            _call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes)
    finally:
        _call("cuCtxPopCurrent_v2", ctypes.byref(context))
    return function.value or 0
