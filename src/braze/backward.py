"""A backward graph, of which each part that a backward pass needs alone is compiled again.

A warm start imports this, so the compiler is imported only when one more part is met.
"""

from __future__ import annotations

import contextlib
import copy
import logging
import pickle
import threading
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Graph, GraphModule

from braze import warm
from braze.build import cache
from braze.errors import Unstorable
from braze.frontend import nodes
from braze.frontend.caching.triton_kernels import Launch
from braze.frontend.corrections import detours, earlier_results, fake_kernels, unused_results
from braze.frontend.phases import Executable, Phase
from braze.options import Options

log = logging.getLogger("braze")

_Compiler = Callable[[GraphModule], Executable]


class _Part(NamedTuple):
    missing: tuple[int, ...]  # the positions of the tangents that are None
    given: detours.Given
    wanted: int | None  # the result whose gradient it gives, in place of the inputs'


class Backward:
    def __init__(
        self,
        whole: Executable,
        tangents: tuple[int, ...],
        results: int,
        source: _Traced | _Stored | None,
    ) -> None:
        """A graph that has no parts needs no `source`."""
        self._whole, self.tangents, self._results, self._source = whole, tangents, results, source
        self._parts: dict[_Part, Executable] = {}
        self._compiling = threading.Lock()

    @staticmethod
    def of(module: GraphModule, options: Options, compiler: _Compiler) -> Backward:
        tangents = unused_results.tangents_of(module.graph)
        has_parts = len(tangents) > 1 or earlier_results.is_marked(module.graph)
        source = _Traced(module, options, compiler) if has_parts else None
        results: Any = module.graph.output_node().args[0]
        return Backward(compiler(module), tangents, len(results), source)

    def run(self, inputs: list[Any]) -> Sequence[Any]:
        detour = detours.take()
        return self.run_part(inputs) if detour is None else detour(self, inputs)

    def run_part(
        self, inputs: list[Any], given: detours.Given = (), wanted: int | None = None
    ) -> Sequence[Any]:
        missing = tuple([k for k in self.tangents if inputs[k] is None])
        if not missing and not given and wanted is None:
            return self._whole.run(inputs)
        if missing == self.tangents or self._source is None:
            return [None] * (self._results if wanted is None else 1)
        for k in reversed(missing):
            del inputs[k]
        if (part := _Part(missing, given, wanted)) not in self._parts:
            with self._compiling:
                self._parts[part] = self._parts.get(part) or self._fetch(part, inputs)
        return self._parts[part].run(inputs)

    def _fetch(self, part: _Part, inputs: Sequence[Any]) -> Executable:
        assert self._source is not None
        devices = dict.fromkeys(x.device for x in inputs if isinstance(x, Tensor))
        key = self._source.name, *part, warm.machine(devices)
        if self._source.name and (content := cache.current().read(key, warm.SUFFIX)) is not None:
            return pickle.loads(content)  # type: ignore[no-any-return]
        log.info("compiling part of a backward graph, without %d tangents", len(part.missing))
        executable = self._source.compiled(part)
        if self._source.name:
            with contextlib.suppress(Unstorable):
                cache.current().write(key, warm.SUFFIX, pickle.dumps(executable))
        return executable

    def __reduce__(self) -> tuple[Any, ...]:
        source = self._source and self._source.stored()
        return Backward, (self._whole, self.tangents, self._results, source)


class _Traced:
    """The graph as tracing gave it. It gets a `name` in the cache once it is stored."""

    def __init__(self, module: GraphModule, options: Options, compiler: _Compiler) -> None:
        self._module, self._options, self._compiler = module, options, compiler
        self._graph = copy.deepcopy(module.graph)  # since compiling rewrites it
        unused_results.mark_reached(self._graph)
        self.name = ""

    def compiled(self, part: _Part) -> Executable:
        return _pruned(self._module, self._graph, part, self._compiler)

    def stored(self) -> _Stored:
        from braze.debug import repro
        from braze.frontend.tracing.fakes import has_sizes_from_data

        if has_sizes_from_data(self._graph):  # the text lacks what tracing knows of them
            raise Unstorable("its backward pass has several tangents, and sizes from data")
        module = GraphModule(self._module, self._graph)
        text = repro.script(module, Phase.BACKWARD, self._options, {}, preamble=["import torch"])
        notes = {
            node.name: {
                k: x for k, x in node.meta.items() if k.startswith("braze") and isinstance(x, int)
            }
            for node in self._graph.nodes
        }
        launches = [launch for launch in map(Launch.of, nodes.within(module)) if launch]
        self.name = self.name or uuid.uuid4().hex
        return _Stored(self.name, text, repro.constants(module), notes, launches)


@dataclass(frozen=True)
class _Stored:
    """The graph as the text of a repro, with what braze had noted of each node."""

    name: str
    text: str
    constants: Mapping[str, Tensor]
    notes: Mapping[str, Mapping[str, int]]
    launches: Sequence[Launch]  # of users' Triton kernels, which the text has wrong

    def compiled(self, part: _Part) -> Executable:
        from braze.debug.case import Case
        from braze.debug.repro import Repro
        from braze.pipeline import compile_graph, native_target

        with fake_kernels.corrected():
            case = Case(Repro(self.text, self.constants))
        for node in case.module.graph.nodes:
            node.meta.update(self.notes.get(node.name, {}))
        calls = filter(Launch.of, nodes.within(case.module))
        for node, launch in zip(calls, self.launches, strict=True):
            node.kwargs = {**node.kwargs, **launch._asdict()}

        def compiler(module: GraphModule) -> Executable:
            return warm.Loaded(
                compile_graph(module, case.phase, case.options, native_target).program
            )

        return _pruned(case.module, case.module.graph, part, compiler)

    def stored(self) -> _Stored:
        return self


def _pruned(module: GraphModule, graph: Graph, part: _Part, compiler: _Compiler) -> Executable:
    from braze.frontend.tracing.fakes import resumed

    with resumed(graph):
        pruned = Graph()
        pruned.output(pruned.graph_copy(graph, {}))
        earlier_results.cut(pruned, part.given, part.wanted)
        unused_results.drop_tangents(pruned, part.missing)
        return compiler(GraphModule(module, pruned))
