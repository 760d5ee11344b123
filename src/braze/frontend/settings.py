"""The settings of torch's that decide what a library call runs, and whether torch accepts it.

CUDA graphs, the cache of graphs, tuned choices and the process that times them all read this table.
Inductor's settings are read here too, for the options that stand for them.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from braze.frontend import private

_C: Any = torch._C


class _Setting(NamedTuple):
    get: Callable[[], Any]
    set: Callable[..., object]


def _switches(*names: str) -> Iterator[_Setting]:
    """Those that this version of torch has."""
    for name in names:
        if hasattr(_C, f"_get_{name}") and hasattr(_C, f"_set_{name}"):
            yield _Setting(getattr(_C, f"_get_{name}"), getattr(_C, f"_set_{name}"))


def _precision(library: Any, *names: str) -> _Setting:
    """torch's private getter, which knows the library by `names`, takes a tenth of the time."""
    get, set = (functools.partial(f, library, "fp32_precision") for f in (getattr, setattr))
    quick = getattr(_C, "_get_fp32_precision_getter", None)
    return _Setting(functools.partial(quick, *names) if quick else get, set)


def _set_warn_only(warns: bool) -> None:
    torch.use_deterministic_algorithms(
        torch.are_deterministic_algorithms_enabled(), warn_only=warns
    )


_backends: Any = torch.backends
_OF_GPU = (
    _precision(_backends.cuda.matmul, "cuda", "matmul"),
    _precision(_backends.cudnn.conv, "cuda", "conv"),
    _Setting(torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    _Setting(torch.is_deterministic_algorithms_warn_only_enabled, _set_warn_only),
    *_switches(
        "blas_preferred_backend",
        "cublas_allow_bf16_reduced_precision_reduction",
        "cublas_allow_fp16_accumulation",
        "cublas_allow_fp16_reduced_precision_reduction",
        "cublaslt_prefer_grouped_gemm",
        "cudnn_benchmark",
        "cudnn_depthwise_kernel",
        "cudnn_deterministic",
        "cudnn_enabled",
        "miopen_immediate",
        "sm_carveout_experimental",
    ),
)
_ALL = (
    *_OF_GPU,
    _precision(_backends.mkldnn.matmul, "mkldnn", "matmul"),
    _precision(_backends.mkldnn.conv, "mkldnn", "conv"),
    _Setting(torch.get_num_threads, torch.set_num_threads),
    *_switches("mkldnn_deterministic", "mkldnn_enabled", "nnpack_enabled"),
)


_GPU_GETTERS = [setting.get for setting in _OF_GPU]


def of_gpu() -> tuple[object, ...]:
    """The values of those that a GPU's libraries obey. Each call with a CUDA graph reads them."""
    return tuple([get() for get in _GPU_GETTERS])


def current() -> tuple[object, ...]:
    return tuple([get() for get, _ in _ALL])


def adopt(values: Sequence[object]) -> None:
    """Take over the `current` settings of another process. Only braze's own workers may do that.

    It cannot be undone: torch tells which precision is in force, but not whether it is inherited.
    """
    for setting, value in zip(_ALL, values, strict=True):
        if setting.get() != value:
            setting.set(*(value if isinstance(value, tuple) else [value]))


def keeping_unused_draws(keeps: bool) -> AbstractContextManager[object]:
    """FX drops a random op whose result is not used, unless this setting of Inductor's is on."""
    config = sys.modules.get("torch._inductor.config")
    return private.patched(config, {"fallback_random": True} if keeps and config else {})


def inductor_names() -> Collection[str]:
    """Of all its settings. This imports its configuration, which Dynamo does in any case."""
    with private.optional("knowing Inductor's options"):
        return list(private.find("torch._inductor.config._config").keys())
    return ()


def of_inductor(name: str, unless_assigned: object = None) -> object:
    """The value of one of its settings, or None. It imports nothing.

    `unless_assigned`, if not None, counts instead unless the program has assigned the setting.
    """
    config = sys.modules.get("torch._inductor.config")
    if config is not None and hasattr(config, name):
        with private.optional("telling whether a setting of Inductor's was assigned"):
            if unless_assigned is not None and config._is_default(name):
                return unless_assigned
        return getattr(config, name)
    return unless_assigned
