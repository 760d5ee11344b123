"""Sends to another backend the graphs that torch would give to Inductor.

Frameworks wrap `torch.compile` and keep references to it, so that function stays as it is. What
changes is the object that it makes for Inductor, and Inductor's entry in Dynamo's registry.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from braze.frontend import private

_InductorWrapper = private.find("torch._TorchCompileInductorWrapper")
_Wrapper = private.find("torch._TorchCompileWrapper")
_registry = private.Module("torch._dynamo.backends.registry")


def from_inductor(
    backend: Callable[..., Any], merged: Callable[[Any], dict[str, object]]
) -> contextlib.ExitStack:
    """Lasts until the result is closed. `merged` gives the backend's options for a caller's."""

    class StandIn:
        """For a `torch.compile` from now on. Its result keeps the backend for good."""

        def __new__(cls, mode: str | None, options: Any, dynamic: bool | None, *_: Any) -> Any:
            wrapper = _Wrapper(backend, mode, merged(options), dynamic)
            wrapper.compiler_name = "braze"
            return wrapper

    def by_name(module: Any, inputs: Any, config_patches: Any = None) -> Any:
        return backend(module, inputs, options=merged(config_patches))

    original = _InductorWrapper.__call__

    def by_earlier_wrapper(wrapper: Any, module: Any, inputs: Any, **settings: Any) -> Any:
        """For a `torch.compile` that came before, such as a decorator in an imported library.

        It has spelled its mode out, and left out that CUDA graphs are off by Inductor's default.
        """
        if type(wrapper) is not _InductorWrapper:  # AOTInductor's
            return original(wrapper, module, inputs, **settings)
        graphs = {"triton.cudagraphs": False} if wrapper.config.get("max_autotune") else {}
        return by_name(
            module, inputs, graphs | wrapper.config | (settings.get("config_patches") or {})
        )

    private.require(_InductorWrapper, "compiler_name")
    _registry.lookup_backend("inductor")  # which registers it
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(_InductorWrapper, "__call__", by_earlier_wrapper))
        stack.enter_context(mock.patch.object(torch, _InductorWrapper.__name__, StandIn))
        stack.callback(_registry._COMPILER_FNS.update, inductor=_registry._COMPILER_FNS["inductor"])
        _registry._COMPILER_FNS["inductor"] = by_name
        return stack.pop_all()
