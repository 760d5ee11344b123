"""Spares a first call the work of torch's whose result nobody reads, or that has a quicker way."""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._guards import CompileContext
from torch.fx import GraphModule

from braze.frontend import private

_LazyGraphModule = private.find("torch.fx._lazy_graph_module._LazyGraphModule", GraphModule)
_frame = threading.local()  # `context` is that of the last frame that had a graph for braze


def note_frame() -> None:
    _frame.context = CompileContext.try_get()


def leave_guards_untimed() -> None:
    """Call this once. For a metric, Dynamo flushes the processor's caches after each frame.

    That takes 25 to 100 ms, and is skipped for the frames that are noted.
    """
    with private.optional("leaving guards untimed"):
        guards: Any = torch._dynamo.guards
        timed, logger = guards.profile_guard_manager, guards.guards_log

        def unless_noted(*args: Any, **kwargs: Any) -> Any:
            context = vars(_frame).pop("context", None)
            is_noted = context is not None and context is CompileContext.try_get()
            return 0.0 if is_noted and not _is_read(logger) else timed(*args, **kwargs)

        guards.profile_guard_manager = unless_noted


def leave_inductor_unimported() -> None:
    """Call this once. Dynamo asks Inductor whether its CUDA graphs own an optimizer's tensors.

    Importing Inductor for that takes most of a second, and it has no such graphs until then.
    """
    with private.optional("tracing an optimizer without Inductor"):
        optimizers: Any = torch._dynamo.variables.optimizer
        asked = optimizers._is_static_for_cudagraphs
        is_marked = torch._dynamo.utils.get_static_address_type

        def is_static(x: torch.Tensor) -> Any:
            if "torch._inductor.cudagraph_trees" in sys.modules:
                return asked(x)
            return not x.is_cuda or is_marked(x) is not None

        optimizers._is_static_for_cudagraphs = is_static


@contextlib.contextmanager
def graphs_unprinted() -> Iterator[None]:
    """AOTAutograd prints its graphs whether or not they are logged."""
    with contextlib.ExitStack() as stack:
        with private.optional("leaving graphs unprinted"):
            stages: Any = torch._functorch._aot_autograd.graph_compile
            if not any(map(_is_read, (stages.aot_graphs_log, stages.aot_joint_log))):
                stack.enter_context(replaced(stages, "_log_inference_graph", lambda *_: None))
                stack.enter_context(replaced(stages, "_log_joint_graph", lambda *_: None))
                stack.enter_context(replaced(stages, "_log_fw_bw_graphs", lambda *_: (None, None)))
        yield


def lazily_coded(make: Callable[[], tuple[GraphModule, ...]]) -> tuple[GraphModule, ...]:
    """The modules that `make` gives get their Python code only if they are called or pickled."""
    recompile, stale = GraphModule.recompile, set[GraphModule]()

    def put_off(module: GraphModule) -> Any:
        return recompile(module) if isinstance(module, _LazyGraphModule) else stale.add(module)

    with replaced(GraphModule, "recompile", put_off):
        made = make()
    for module in stale.difference(made):
        module.recompile()
    return tuple(_lazy(module) if module in stale else module for module in made)


def _lazy(module: GraphModule) -> GraphModule:
    lazy: GraphModule = _LazyGraphModule(module, module.graph)
    lazy.meta = module.meta
    return lazy


@contextlib.contextmanager
def replaced(owner: Any, name: str, function: Callable[..., Any]) -> Iterator[None]:
    """For this thread's calls alone."""
    original, thread = getattr(owner, name), threading.get_ident()

    @functools.wraps(original)
    def either(*args: Any, **kwargs: Any) -> Any:
        return (function if threading.get_ident() == thread else original)(*args, **kwargs)

    setattr(owner, name, either)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _is_read(logger: logging.Logger) -> bool:
    """Through `TORCH_LOGS`, or `TORCH_TRACE`."""
    return logger.isEnabledFor(logging.INFO) or bool(logging.getLogger("torch.__trace").handlers)
