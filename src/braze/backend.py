"""What `torch.compile(backend="braze")` calls."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import GraphModule

from braze import dumps, warm
from braze.build import bundles, jobs
from braze.errors import Unreadable, Unstorable
from braze.frontend import hints, overheads, private
from braze.frontend.caching import ahead
from braze.frontend.corrections import opaque, overlap, precision, streams
from braze.frontend.phases import Executable
from braze.frontend.tracing.traced import Traced
from braze.interning import collector_paused
from braze.options import Options, resolve
from braze.runtime.meanwhile import uncompiled_until_built
from braze.runtime.preconditions import OVERLAP, checked, uncompiled
from braze.targets.gpu.compiler import warm_up

if TYPE_CHECKING:
    from braze.pipeline import Compiled
    from braze.targets.protocol import Targets

log = logging.getLogger("braze")

Fetched = tuple[Traced, warm.CacheEntry | None]
"""A graph, and its entry if the cache has it now."""


@dataclass(eq=False)  # not frozen: Dynamo tags a backend when it registers it
class Backend:
    """An `observer` sees each graph once it is built, and may give what is to run instead.

    With one, or with `targets`, no graph is cached. `braze.compile` says what `background` is.
    """

    targets: Targets | None = None
    observer: Callable[[Compiled], Executable | None] | None = None
    background: bool = False

    def __call__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Options | Mapping[str, object] | None = None,
    ) -> Callable[..., Any]:
        chosen = resolve(mode, options)
        overheads.note_frame()
        opaque.skip_if_misread(module)
        bundles.adopt_loaded()
        if streams.are_used(module):
            return self._by_stream(module, inputs, chosen)
        if ahead.is_aot_compile():
            traced = self._compile(module, inputs, replace(chosen, build_ahead=True), storable=True)
            return ahead.Serializable(checked(traced, module), warm.restorer(traced, module))
        try:
            traced, entry = self._fetch(module, inputs, chosen)
        except AssertionError as error:
            if not overlap.is_refusal(error):
                raise
            return functools.partial(uncompiled, module, OVERLAP)
        if ahead.is_precompile(module):
            with _unless_unstorable():
                warm.check_precompilable(module)
                check = functools.partial(_check_precompiled, warm.stamp(chosen))
                ahead.offer_to_precompile(module, warm.restorer(traced, module), check)
        function = checked(traced, module)
        if self.background and not chosen.batch_invariant:
            function = uncompiled_until_built(function, traced, module)
        setattr(function, warm.ENTRY, entry)
        return function

    def _by_stream(
        self, module: GraphModule, inputs: Sequence[Any], options: Options
    ) -> Callable[..., Any]:
        refusal = Unstorable("it uses streams or events of this process")
        if ahead.is_aot_compile():
            raise refusal
        log.info("this graph is not cached: %s", refusal.problem)

        def compile_subgraph(subgraph: GraphModule, fakes: Sequence[Any]) -> Callable[..., Any]:
            return checked(self._compile(subgraph, fakes, options, storable=False), subgraph)

        hints.note(module, inputs)
        return streams.compile_by_stream(module, inputs, compile_subgraph)

    @collector_paused()
    def _fetch(self, module: GraphModule, inputs: Sequence[Any], options: Options) -> Fetched:
        entry = None
        if self.targets is None and self.observer is None and not dumps.wants_passes():
            with _unless_unstorable():
                entry = warm.CacheEntry(module, inputs, options)
        if entry is not None and (traced := entry.take()) is not None:
            return traced, entry
        storable = entry is not None or ahead.is_precompile(module)
        traced = self._compile(module, inputs, options, storable=storable)
        if entry is not None:
            with _unless_unstorable():
                entry.put(traced)
                return traced, entry
        return traced, None

    @collector_paused()
    def _compile(
        self, module: GraphModule, inputs: Sequence[Any], options: Options, *, storable: bool
    ) -> Traced:
        if any(isinstance(x, torch.Tensor) and x.is_cuda for x in inputs):
            warm_up()  # Triton is imported there while braze is here
        from braze.cold import compile_module  # most of braze, which a warm start never imports

        with jobs.stopping_on_interrupt():
            return compile_module(
                module, inputs, options, self.targets, self.observer, storable=storable
            )


def _check_precompiled(stamp: str, backend: object, settings: Mapping[str, Any]) -> None:
    """`settings` are the mode and the options that `torch.compile` has now been given."""
    if (
        not isinstance(backend, Backend)
        or warm.stamp(resolve(settings.get("mode"), settings.get("options"))) != stamp
    ):
        raise Unreadable("This function was precompiled with another backend, options or torch.")


@contextlib.contextmanager
def _unless_unstorable() -> Iterator[None]:
    try:
        with private.optional("caching this graph"):
            yield
    except Unstorable as refusal:
        log.info("this graph is not cached: %s", f"{refusal.problem} {refusal.where}".strip())


braze = Backend()
precision.keep_inherited()
overheads.leave_guards_untimed()
overheads.leave_inductor_unimported()
bundles.offer_to_torch()
