"""Dynamo's two ways to start with no tracing: `aot_compile`, and its precompile cache.

Each keeps a `Restore`: a function of no arguments that pickles, and gives the compiled function.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch._dynamo.aot_compile_types import SerializableCallable
from torch._dynamo.precompile_context import BackendCacheArtifact, PrecompileContext
from torch._functorch import config
from torch.fx import GraphModule

Restore: TypeAlias = Callable[[], Callable[..., Any]]


def is_aot_compile() -> bool:
    """It announces itself only by these settings."""
    return bool(config.bundled_autograd_cache and config.bypass_autograd_cache_key)


def is_precompile(module: GraphModule) -> bool:
    return bool(torch._dynamo.config.caching_precompile and getattr(module, "_backend_id", None))


class Serializable(SerializableCallable):
    """What `aot_compile` wants from a backend."""

    def __init__(self, function: Callable[..., Any], restore: Restore) -> None:
        self._function = function
        self._restore = restore

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args)

    @classmethod
    def serialize_compile_artifacts(cls, fn: Serializable) -> bytes:
        return pickle.dumps(fn._restore)

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> Serializable:
        restore = pickle.loads(data)
        return cls(restore(), restore)


class _Artifact(BackendCacheArtifact[Any]):
    def after_deserialization(self) -> Any:
        return self.content()


def offer_to_precompile(module: GraphModule, restore: Restore) -> None:
    PrecompileContext.record_artifact(_Artifact(str(module._backend_id), restore))
