"""`braze.compile`: `torch.compile` with braze, and with what a backend cannot reach."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, overload

from braze import precompile
from braze.backend import Backend, braze
from braze.errors import OptionError
from braze.frontend import dynamo
from braze.options import Options, resolve

_Model = TypeVar("_Model", bound=Callable[..., Any])
_IN_BACKGROUND = Backend(background=True)


@overload
def compile(model: _Model, **settings: Any) -> _Model: ...
@overload
def compile(model: None = None, **settings: Any) -> Callable[[_Model], _Model]: ...
def compile(model: Any = None, **settings: Any) -> Any:
    """Compile a module or a function, so that a later process need not even trace it.

    Args:
        model: A function, or a module. A module is compiled in place, as by its own `compile`.
            Without one, the result is a decorator.
        settings: Those of `torch.compile`, such as `fullgraph`, `dynamic`, `mode` and `options`.
            With `background=True`, calls run uncompiled until the kernels are built.

    Returns:
        The compiled function, or the module itself.
    """
    if model is None:
        return functools.partial(compile, **settings)
    if (backend := settings.pop("backend", "braze")) not in ("braze", braze):
        raise OptionError(f"braze.compile has no other backend. Give {backend!r} to torch.compile.")
    backend = _IN_BACKGROUND if settings.pop("background", False) else braze
    given: Options | Mapping[str, object] | None = settings.get("options")
    if isinstance(given, Mapping):  # torch keeps this one for itself
        given = {name: x for name, x in given.items() if name != "guard_filter_fn"}
    options = functools.partial(resolve, settings.get("mode"), given)
    options()  # so that a mistake is raised here, and not in the first call
    convert = functools.partial(
        precompile.convert, options=options, fullgraph=bool(settings.get("fullgraph"))
    )
    return dynamo.compile_around(model, convert, options, backend=backend, **settings)
