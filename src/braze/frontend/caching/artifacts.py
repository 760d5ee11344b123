"""braze's place among the artifacts of `torch.compiler.save_cache_artifacts`.

torch refuses all artifacts if it does not know the type of one, and a program may load them before
anything has imported braze. So braze's have AOTAutograd's type, under a key that torch never looks
up. Loading writes each of them to a file in that key's folder.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from braze.frontend import private

_KEY = "braze"


def supply(contents: Callable[[], Iterable[bytes]]) -> None:
    """Has each later save hold the `contents` of that moment. Call this once."""
    with private.optional("save_cache_artifacts"):
        manager: Any = torch.compiler._cache.CacheArtifactManager
        serialize, of_process = manager.serialize, manager._serializer

        @functools.wraps(serialize)
        def record_and_serialize() -> Any:
            if manager._serializer is of_process:  # Inductor swaps it to save one graph of its own
                with private.optional("save_cache_artifacts"):
                    kind = _autograd_cache().AOTAutogradCacheArtifact.type()
                    for content in contents():
                        manager.record_artifact(kind, _KEY, content)
            return serialize()

        manager.serialize = staticmethod(record_and_serialize)


def loaded() -> list[Path]:
    """The files that `load_cache_artifacts` has finished writing."""
    with private.optional("load_cache_artifacts"):
        return list(
            Path(_autograd_cache().AOTAutogradCache._get_tmp_dir_for_key(_KEY)).glob("[!.]*")
        )
    return []


def _autograd_cache() -> Any:
    return torch._functorch._aot_autograd.autograd_cache
