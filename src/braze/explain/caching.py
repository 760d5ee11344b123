"""What the cache would do with a graph under `torch.compile`. `explain` itself always compiles."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch.fx import GraphModule

from braze import dumps, warm
from braze.backend import Backend, Fetched
from braze.errors import Unstorable
from braze.frontend import private
from braze.options import Options


class Rehearsal(Backend):
    """Compiles one graph, and goes through the cache's checks without storing it."""

    cached = False
    uncacheable: str | None = "it uses streams of this process"  # only then is it not fetched

    def _fetch(self, module: GraphModule, inputs: Sequence[Any], options: Options) -> Fetched:
        entry = self.uncacheable = None
        with self._noting_refusal():
            if dumps.wants_passes():
                raise Unstorable("BRAZE_DUMP is set")
            entry = warm.CacheEntry(module, inputs, options)
            self.cached = entry.take() is not None
        traced = self._compile(module, inputs, options, storable=entry is not None)
        if entry is not None:
            with self._noting_refusal():
                entry.content(traced)
        return traced, None

    @contextlib.contextmanager
    def _noting_refusal(self) -> Iterator[None]:
        try:
            with private.optional("caching this graph"):
                yield
                return
            self.uncacheable = "this torch lacks a private name that the cache needs"
        except Unstorable as refusal:
            self.uncacheable = refusal.problem
