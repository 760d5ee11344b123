"""braze's own calls of `torch.compile`: for `braze.compile`, and those that leave no mark."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch._functorch.partitioners  # registers `prims.fma`
from torch._dynamo import config

from braze.frontend import private

# What Dynamo turns `addcmul_`, `addcdiv_` and `add_` with a factor into.
MULTIPLY_ADDS = [torch.ops.prims.fma.default] if hasattr(torch.ops.prims, "fma") else []

# What a backend must let pass, since Dynamo may answer by tracing again.
SIGNALS = (private.find("torch._dynamo.exc.TorchDynamoException"),)


_OPTIONS = "_braze_options"


def compile_around(model: Any, convert: Callable[..., Any], note: Any, **settings: Any) -> Any:
    """`convert` is given each frame, and Dynamo's way to convert it. `noted` gives the `note`."""
    is_module = isinstance(model, torch.nn.Module)
    compiled = torch.compile(_entry_of(model) if is_module else model, **settings)
    # With `disable`, torch gives the function itself back.
    if (callback := _callback_of(compiled)) is not None and not settings.get("disable"):
        callback._torchdynamo_orig_backend = _Around(callback._torchdynamo_orig_backend, convert)
        setattr(compiled, _OPTIONS, note)
    if is_module:
        model._compiled_call_impl = compiled
    return model if is_module else compiled


def noted(model: Any) -> Any:
    """None unless `compile_around` has compiled it."""
    return getattr(getattr(model, "_compiled_call_impl", model), _OPTIONS, None)


def _entry_of(module: Any) -> Any:
    """Dynamo skips the frames of torch's own modules, unless it is within another already."""
    if torch._dynamo.trace_rules.check(module.forward):
        return torch._dynamo.external_utils.wrap_inline(module._call_impl)
    return module._call_impl


def _callback_of(compiled: Any) -> Any:
    with private.optional("skipping Dynamo"):
        if hasattr(compiled, "get_compiler_config") and inspect.isfunction(compiled):
            cells = dict(
                zip(compiled.__code__.co_freevars, compiled.__closure__ or (), strict=True)
            )
            callback = cells["callback"].cell_contents if "callback" in cells else None
            if isinstance(callback, torch._dynamo.convert_frame.CatchErrorsWrapper):
                return callback
    return None


class _Around:
    """Takes the place of Dynamo's converter, and has its attributes."""

    def __init__(self, converter: Any, convert: Callable[..., Any]) -> None:
        self._converter, self._convert = converter, convert
        self._torchdynamo_orig_backend = converter._torchdynamo_orig_backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self._converter, name)

    def __call__(self, frame: Any, *rest: Any, skip: int = 0) -> Any:
        from braze.frontend.caching.frames import Call

        trace = functools.partial(self._converter, frame, *rest, skip=skip + 2)
        with private.optional("skipping Dynamo"):
            limit = getattr(self._converter, "_recompile_limit", None) or config.recompile_limit
            versions = torch._dynamo.eval_frame._debug_get_cache_entry_list(frame.f_code)
            if len(versions) < limit and torch._dynamo.convert_frame.has_tensor_in_frame(frame):
                trace = functools.partial(self._convert, Call(frame, *rest), trace)
        return trace()


@contextlib.contextmanager
def _uncompiled(model: Any) -> Iterator[None]:
    """A module that is compiled in place would go on using its own backend."""
    if (own := getattr(model, "_compiled_call_impl", None)) is None:
        yield
        return
    model._compiled_call_impl = None
    try:
        yield
    finally:
        model._compiled_call_impl = own


def call_compiled_once(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    backend: Any,
    options: Any,
) -> Any:
    """What Dynamo compiles here is dropped afterwards, so that it counts against no limit."""
    compiled = torch.compile(fn, backend=functools.partial(backend, options=options), dynamic=False)
    limits = dict.fromkeys(("recompile_limit", "accumulated_recompile_limit"), sys.maxsize)
    try:
        with private.patched(config, limits), _uncompiled(fn):
            return compiled(*args, **kwargs)
    finally:
        with contextlib.suppress(RuntimeError), private.optional("dropping what Dynamo compiled"):
            code = fn.forward if isinstance(fn, torch.nn.Module) else fn
            torch._dynamo.eval_frame.remove_from_cache(code)
