"""One call of a function under `explain`: its graphs, and where the time went."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from braze.errors import OptionError
from braze.explain.caching import Rehearsal
from braze.explain.profile import Profiled, Samples
from braze.explain.report import GraphReport, Report
from braze.frontend import breaks, nodes
from braze.frontend.dynamo import call_compiled_once
from braze.options import Options
from braze.pipeline import Compiled


class Session:
    def __init__(self, profiles: bool) -> None:
        self._graphs: list[Compiled] = []
        self._captured: list[GraphReport] = []  # by Dynamo; each gives one or more of `_graphs`
        self._samples: Samples | None = {} if profiles else None
        self._compiling = self._running = 0.0  # seconds

    def report(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        options: Options,
    ) -> Report:
        if options.check and self._samples is not None:
            raise OptionError("explain cannot both profile and check; turn one of them off")
        start = time.perf_counter()
        with breaks.collected() as found:
            results = call_compiled_once(fn, args, kwargs, self._backend, options)
        outside = time.perf_counter() - start - self._compiling - self._running
        if self._samples is not None:
            _differentiate(results)
        report = Report.of(self._graphs, self._samples)
        tracing = self._compiling - sum(report.timings.values())
        timings = {"dynamo": outside, "trace": tracing, **report.timings}
        graphs = tuple(self._captured)
        return replace(report, graphs=graphs, breaks=tuple(found), options=options, timings=timings)

    def _backend(self, module: GraphModule, inputs: Sequence[Any], options: Options) -> Any:
        start, earlier = time.perf_counter(), len(self._graphs)
        backend = Rehearsal(observer=self._observe)
        compiled = backend(module, inputs, options=options)
        self._compiling += time.perf_counter() - start
        phases = tuple(graph.phase.value for graph in self._graphs[earlier:])
        self._captured.append(GraphReport(phases, backend.cached, backend.uncacheable))

        def call(*args: Any) -> Any:
            start = time.perf_counter()
            results = compiled(*args)
            self._running += time.perf_counter() - start
            return results

        return call

    def _observe(self, compiled: Compiled) -> Profiled | None:
        self._graphs.append(compiled)
        return None if self._samples is None else Profiled(compiled, self._samples)


def _differentiate(results: Any) -> None:
    """Runs the backward graphs, and leaves every `.grad` as it is."""
    roots = [x for x in nodes.leaves(results) if isinstance(x, Tensor) and x.grad_fn is not None]
    stack: list[Any] = [root.grad_fn for root in roots]
    seen: dict[Any, None] = {}
    while stack:
        if (function := stack.pop()) is not None and function not in seen:
            seen[function] = None
            stack += (earlier for earlier, _ in function.next_functions)
    if leaves := [function.variable for function in seen if hasattr(function, "variable")]:
        ones = list(map(torch.ones_like, roots))
        torch.autograd.grad(roots, leaves, ones, retain_graph=True, allow_unused=True)
