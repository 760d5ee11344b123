"""What a compiled graph assumes of each call, though Dynamo does not guard on it.

A call that breaks an assumption runs Dynamo's own graph instead, and warns.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from braze.errors import BrazeError
from braze.frontend import overrides
from braze.frontend.corrections import dispatch
from braze.frontend.corrections.overlap import parts
from braze.frontend.inputs import held
from braze.frontend.tracing.traced import Load, Traced
from braze.runtime import loader

OVERLAP = (
    "A compiled function mutates an input, and its inputs overlap in memory in a way that it was "
    "not compiled for.",
    "Pass the tensor that they are views of, and take the views inside the function.",
)
TANGENT = (
    "A compiled function is called during forward-mode differentiation, and would lose a tangent.",
    "Compile a function that calls `torch.func.jvp` itself.",
)
OVERRIDE = (
    "The kernel of one of torch's ops has been replaced since a function was compiled.",
    "Register the kernel before compiling, or call `torch.compiler.reset()` afterwards.",
)


def checked(
    traced: Traced,
    module: GraphModule | None,
    load_module: Load = lambda: None,
) -> Callable[..., Any]:
    """A function that was compiled ahead of time has no `module` to run instead, or loads it."""
    load_module = functools.cache(load_module)
    compiled, sharing = traced.function(module, load_module), traced.sharing
    own = () if module is None else tuple(held(module).values())
    find_overlaps = loader.overlap_finder(sharing.mutated if sharing else b"")
    makes_duals = module is not None and dispatch.makes_duals(module)
    is_overridden = overrides.watch()

    @functools.wraps(compiled)
    def run(*args: Any) -> Any:
        if is_overridden():
            return uncompiled(module or load_module(), OVERRIDE, *args)
        if dispatch.is_in_dual_level() and (makes_duals or dispatch.has_tangent(own + args)):
            return uncompiled(module or load_module(), TANGENT, *args)
        if sharing is not None:
            inputs = own + args if sharing.is_flat else tuple(parts(own + args))
            pairs = find_overlaps(inputs)
            if (pairs or sharing.views) and not sharing.allows(inputs, pairs):
                return uncompiled(module or load_module(), OVERLAP, *args)
        return compiled(*args)

    return run


def uncompiled(module: GraphModule | None, reason: tuple[str, str], *args: Any) -> Any:
    problem, remedy = reason
    if module is None:
        raise BrazeError(f"{problem} {remedy}")
    warnings.warn(f"{problem} This call runs uncompiled. {remedy}", stacklevel=1)
    return module(*args)
