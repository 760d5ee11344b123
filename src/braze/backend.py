"""What `torch.compile(backend="braze")` calls."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule

from braze.frontend.autograd import Phase, Run, trace
from braze.options import Options, resolve
from braze.pipeline import Compiled, Toolchains, compile_graph, native_toolchain
from braze.runtime.loader import load


@dataclass(eq=False)  # not frozen: Dynamo tags a backend when it registers it
class Backend:
    """An `observer` sees each graph once it is compiled, a backward one along with its forward."""

    toolchains: Toolchains = native_toolchain
    observer: Callable[[Compiled], None] | None = None

    def __call__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Options | Mapping[str, object] | None = None,
    ) -> Callable[..., Any]:
        chosen = resolve(mode, options)

        def compile_phase(graph: GraphModule, phase: Phase) -> Run:
            compiled = compile_graph(graph, phase, chosen, self.toolchains)
            if self.observer is not None:
                self.observer(compiled)
            return load(compiled.program)

        lazy = self.observer is None and not chosen.build_ahead
        return trace(
            module, inputs, compile_phase, lazy_backward=lazy, eager_random=chosen.eager_random
        )


braze = Backend()
