"""`braze.explain`: what the compiler made of a function, and why."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from braze.explain.report import Report
from braze.options import Options, resolve

if TYPE_CHECKING:
    from braze.pipeline import Compiled


def explain(
    fn: Callable[..., Any],
    /,
    *args: Any,
    options: Options | Mapping[str, object] | None = None,
    **kwargs: Any,
) -> Report:
    """Compile `fn` for these arguments, call it once, and report on every graph in it.

    If gradients are required, the backward graphs are compiled and reported too, but not run.
    """
    from braze.backend import Backend  # these import Dynamo, which a loaded package does not need
    from braze.frontend.dynamo import call_compiled_once

    graphs: list[Compiled] = []
    call_compiled_once(fn, args, kwargs, Backend(observer=graphs.append), resolve(None, options))
    return Report.of(graphs)
