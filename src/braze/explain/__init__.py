"""`braze.explain`: what the compiler made of a function, and why."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from braze.explain.report import Report
from braze.options import Options, resolve


def explain(
    fn: Callable[..., Any],
    /,
    *args: Any,
    options: Options | Mapping[str, object] | None = None,
    profile: bool = False,
    **kwargs: Any,
) -> Report:
    """Compile `fn` for these arguments, call it once, and report on every graph in it.

    If gradients are required, the backward graphs are compiled and reported too. With `profile`,
    each graph also runs several times on copies of its inputs, and each of its steps is timed.
    What `braze.compile` has compiled keeps its options, unless others are given.
    """
    from braze.explain.session import Session  # it imports Dynamo, which a package does not need
    from braze.frontend.dynamo import noted

    own = noted(fn) if options is None else None
    return Session(profile).report(fn, args, kwargs, own() if own else resolve(None, options))
