"""Saves a repro when compiling fails. Its writer is imported only then."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch.fx import GraphModule

from braze.failures import Failure
from braze.frontend.phases import Phase
from braze.options import Options


@contextlib.contextmanager
def saving_repro(
    module: GraphModule, phase: Phase, options: Options, inputs: Sequence[Any] | None = None
) -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        from braze.debug.repro import save

        try:
            path = save(module, phase, options, inputs, failure.problem)
            advice = f"To repeat it: python {path}\nTo shrink it: python -m braze minify {path}"
        except Exception as error:  # the first failure matters more
            advice = f"No repro could be saved: {error}"
        failure.args = (f"{failure}\n{advice}",)
        raise
