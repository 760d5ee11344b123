"""What a Dynamo graph becomes, in a form that pickles if its executables do.

AOTAutograd can describe its wrappers in an *entry*, but does so only for its own cache, whose key
is slow and knows nothing of braze. So that cache is stood in for while a graph is traced.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias
from unittest import mock

import torch
from torch._functorch import config
from torch._guards import TracingContext
from torch.fx import GraphModule

from braze.errors import Unstorable
from braze.frontend import private
from braze.frontend.corrections import gradient_readers, replays, second_derivatives, unused_results
from braze.frontend.corrections.aliases import Histories
from braze.frontend.corrections.dispatch import refuse_tangents
from braze.frontend.corrections.earlier_results import Noted
from braze.frontend.corrections.inference_tensors import refusing_inference_tensors
from braze.frontend.corrections.overlap import Sharing
from braze.frontend.inputs import bound
from braze.frontend.phases import Executable
from braze.frontend.tensors import increment_version, is_autocasting, without_autocast
from braze.frontend.tracing import shortcut

Load: TypeAlias = Callable[[], GraphModule | None]
"""Gives Dynamo's graph to a start that did without it, if that was stored."""

_KEY = "braze"
_BUNDLING = {
    "bundled_autograd_cache": True,
    "enable_autograd_cache": True,
    "enable_remote_autograd_cache": False,
    "force_autograd_cache": True,
    "force_non_lazy_backward_lowering": True,  # or else the entry would come after the trace
}
_OutputCode = private.find("torch._inductor.output_code.OutputCode", object)


@dataclass(frozen=True)
class Recorded:
    """A graph that needs no wrapper of AOTAutograd's."""

    executable: Executable
    mutated: tuple[int, ...]  # positions among the inputs
    sharing: Sharing | None
    under_autocast: bool  # its casts are in the graph, so ops that run in ATen must add none
    dynamic: Sequence[tuple[int, set[int]]]  # its results' dimensions that vary, by position
    mutates_inputs = reshapes_inputs = False  # in no way that depends on their sharing memory

    def function(self, module: GraphModule | None, load: Load = lambda: None) -> Callable[..., Any]:
        run, mutated = refusing_inference_tensors(self.executable.run, self.mutated), self.mutated
        with private.optional("marking the sizes that vary"):
            run = shortcut.marking_dynamic(run, self.dynamic)

        def call(*args: Any) -> Any:
            if mutated:
                increment_version([args[k] for k in mutated])
            return run(list(args))

        def call_without_autocast(*args: Any) -> Any:
            with without_autocast():
                return call(*args)

        return bound(call_without_autocast if self.under_autocast else call, module)


@dataclass(frozen=True)
class Wrapped:
    """A graph within AOTAutograd's wrappers: `compiled`, or else those that `entry` describes."""

    entry: Any
    sharing: Sharing | None
    under_autocast: bool
    noted: tuple[Noted, ...]
    compiled: Callable[..., Any] | None = None
    functions: tuple[Any, ...] = ()  # the autograd Functions within `compiled`

    @property
    def mutates_inputs(self) -> bool:
        return any(info.mutates_data for info in self._inputs())

    @property
    def reshapes_inputs(self) -> bool:
        return any(i.mutates_metadata or i.mutates_storage_metadata for i in self._inputs())

    def _inputs(self) -> Sequence[Any]:
        return () if self.entry is None else self.entry.runtime_metadata.input_info

    def function(self, module: GraphModule | None, load: Load = lambda: None) -> Callable[..., Any]:
        # Wrappers turn autocast off only if it is on as they are made, and loading may come first.
        with torch.autocast("cpu", torch.bfloat16, enabled=self.under_autocast):
            if direct := shortcut.for_inference(self.entry):
                return bound(direct, module)
            compiled, functions = self.compiled, self.functions
            if compiled is None:
                rebuilt, functions = _rebuilt(self.entry)
                compiled = bound(rebuilt, module)
            for function in functions:
                unused_results.pass_none(function)
                replays.prepare(function, lambda: module or load())
            direct = shortcut.for_training(self.entry, functions)
            compiled = bound(direct, module) if direct else compiled
            for function in functions:
                compiled = gradient_readers.served(compiled, function, self.noted)
            return compiled

    def __reduce__(self) -> tuple[Any, ...]:
        if self.entry is None:
            raise Unstorable("AOTAutograd gave no description of it")
        if self.entry.runtime_metadata.tokens:
            raise Unstorable("an op in it has an effect, and AOTAutograd cannot restore its token")
        private.require(self.entry, "wrap_post_compile", "sanitized_aot_config")  # for `_rebuilt`
        private.require(torch._guards, "tracing")
        return Wrapped, (self.entry, self.sharing, self.under_autocast, self.noted)


Traced: TypeAlias = Recorded | Wrapped


class Boxed(_OutputCode):  # type: ignore[misc, valid-type]
    """An executable as AOTAutograd wants it. `updated` are the inputs of in-place ops."""

    def __init__(
        self, executable: Executable, updated: tuple[int, ...], histories: Histories | None
    ) -> None:
        self.executable = executable
        self.updated = updated
        self.histories = histories
        run = refusing_inference_tensors(executable.run, updated)
        self.run = run if histories is None else histories.around(run)
        self._boxed_call = True  # on the instance: wrappers copy only an instance's attributes

    def __call__(self, inputs: Any) -> Sequence[Any]:
        refuse_tangents(inputs, "The backward pass of a compiled function")
        if is_autocasting():  # around a backward pass; the graph holds all of its casts
            with without_autocast():
                return self.run(inputs)
        return self.run(inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Boxed, (self.executable, self.updated, self.histories)

    def post_compile(self, *args: Any, **kwargs: Any) -> None:
        pass


@contextlib.contextmanager
def collecting_entries(wanted: bool) -> Iterator[list[Any]]:
    entries: list[Any] = []
    with private.patched(config, {"force_autograd_cache": False}) as stack:
        if wanted:
            with private.optional("storing this graph"):
                stack.enter_context(_standing_in(entries))
        yield entries


@contextlib.contextmanager
def _standing_in(entries: list[Any]) -> Iterator[None]:
    """Every name is read before any is replaced, so that a missing one changes nothing."""
    autograd_cache = torch._functorch._aot_autograd.autograd_cache
    torchs = autograd_cache.AOTAutogradCache
    save = torchs.save
    private.require(torchs, "_lookup")
    private.require(autograd_cache, "autograd_cache_key")
    private.require(config, *_BUNDLING)
    private.require(torch._inductor.output_code, "OutputCode")

    def collect(key: str, entry: Any, remote: bool) -> None:
        if key != _KEY:  # a backward graph of another backend's, in another thread
            return save(key, entry, remote)
        entry.aot_joint_graph_str = entry.aot_forward_graph_str = None
        entry.aot_backward_graph_str = entry.guards_expr = None
        return entries.append(entry)

    with (
        config.patch(_BUNDLING),
        mock.patch.multiple(autograd_cache, autograd_cache_key=_key),
        mock.patch.multiple(torchs, _lookup=lambda *_: None, save=collect),
    ):
        yield


def _key(*details: Any) -> tuple[str, list[str]]:
    return _KEY, []


def _rebuilt(entry: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    context = TracingContext.try_get() or TracingContext(None)
    with second_derivatives.guarded() as functions, torch._guards.tracing(context):
        boxed = entry.wrap_post_compile([], entry.sanitized_aot_config, {})
    return lambda *args: boxed(list(args)), tuple(functions)
