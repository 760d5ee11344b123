"""Users' Triton kernels in the cache. Tracing reads of one which of its arguments it writes.

A stored graph names each kernel by a digest of all that decides what it does. Making a graph's key
describes its kernels, which is how another process finds its own objects under those digests.
"""

from __future__ import annotations

import hashlib
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.fx import Node

from braze.errors import Unreadable, Unstorable
from braze.frontend import nodes, private

INDICES = ("kernel_idx", "constant_args_idx")  # the arguments of a launch that a process chooses

_HOME = "torch._higher_order_ops.triton_kernel_wrap"
_torchs = private.Module(_HOME)
_SOURCE = ("fn", "src", "noinline", "debug", "do_not_specialize", "do_not_specialize_on_alignment")
_TUNING = ("keys", "reset_to_zero", "restore_value", "perf_model", "early_config_prune")
# The attributes that say what an instance of each of Triton's classes does.
_KERNELS = {
    "JITFunction": (*_SOURCE, "pre_run_hooks", "launch_metadata"),
    "ConstexprFunction": ("fn",),
    "Autotuner": ("fn", "configs", "configs_top_k", *_TUNING),
    "Heuristics": ("fn", "values"),
}
_VALUES = {"constexpr": ("value",), "dtype": ("name",), "Config": ("__dict__",)}

_by_digest: dict[str, object] = {}
_digests: dict[int, tuple[str, object]] = {}  # each kernel is kept, so that its id stays its own


class Launch(NamedTuple):
    """Positions in torch's tables. Pickling gives those of the process that loads it."""

    kernel_idx: int
    constant_args_idx: int

    @staticmethod
    def of(node: Node) -> Launch | None:
        if not (nodes.higher_order_name(node.target) or "").startswith("triton_kernel_wrapper"):
            return None
        indices: Any = map(node.kwargs.get, INDICES)
        return Launch(*indices)

    def contents(self) -> tuple[Any, dict[str, Any]]:
        """The kernel, and its constant arguments."""
        table = _torchs.kernel_side_table
        return table.get_kernel(self.kernel_idx), table.get_constant_args(self.constant_args_idx)

    def __reduce__(self) -> tuple[Any, ...]:
        kernel, constants = self.contents()
        stored = {k: _Reference(x) if is_kernel(x) else x for k, x in constants.items()}
        return _entered, (_Reference(kernel), stored)


def _entered(kernel: object, constants: dict[str, Any]) -> Launch:
    table = _torchs.kernel_side_table
    return Launch(table.add_kernel(kernel), table.add_constant_args(constants))


class _Reference:
    """Is loaded as the kernel itself."""

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    def __reduce__(self) -> tuple[Any, ...]:
        if id(kernel := self._kernel) in _digests:
            return _found, (_digests[id(kernel)][0],)
        if _class_of(kernel) != "Autotuner" or any(getattr(kernel, x) for x in _TUNING):
            raise Unstorable("it launches a Triton kernel that its key does not describe")
        return _tuned, (_Reference(kernel.fn), kernel.configs)  # made by tracing, for `num_warps`


def _found(digest: str) -> object:
    if digest not in _by_digest:
        raise Unreadable("it launches a Triton kernel that this process lacks")
    return _by_digest[digest]


def _tuned(kernel: object, configs: list[Any]) -> object:
    return sys.modules["triton"].autotune(configs, key=[])(kernel)


def is_kernel(item: object) -> bool:
    return _class_of(item) in _KERNELS


def note(kernel: object, description: str) -> str:
    """Gives its digest."""
    digest = hashlib.sha256(description.encode()).hexdigest()
    _by_digest[digest], _digests[id(kernel)] = kernel, (digest, kernel)
    return digest


def has_parts(item: object) -> bool:
    return _class_of(item) in _KERNELS | _VALUES


def parts(item: object) -> Iterator[object]:
    yield sys.modules["triton"].__version__
    yield list(private.find(f"{_HOME}._KERNEL_ACCESS_OPS", {}))  # which a user may add to
    yield from (getattr(item, name) for name in (_KERNELS | _VALUES)[_class_of(item)])


def fixed_name(item: Any) -> str | None:
    """Of a function or a class of Triton's own."""
    inner = item.fn if is_kernel(item) else item
    if isinstance(inner, types.FunctionType):
        home = inner.__globals__.get("__name__")
    else:
        home = inner.__module__ if isinstance(inner, type) else None
    return f"{inner.__module__}.{inner.__qualname__}" if _is_tritons(home) else None


def _class_of(item: object) -> str:
    return type(item).__name__ if _is_tritons(type(item).__module__) else ""


def _is_tritons(module: object) -> bool:
    return str(module).partition(".")[0] == "triton"
