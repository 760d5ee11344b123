"""Using Dynamo without leaving a mark on the user's own compiled functions."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch._functorch.partitioners  # registers `prims.fma`
from torch._dynamo import config
from torch._dynamo.eval_frame import remove_from_cache
from torch._dynamo.exc import TorchDynamoException

# What Dynamo turns `addcmul_`, `addcdiv_` and `add_` with a factor into.
MULTIPLY_ADD = torch.ops.prims.fma.default

# What a backend must let pass, since Dynamo may answer by tracing again.
SIGNALS = (TorchDynamoException,)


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
        with config.patch(limits):
            return compiled(*args, **kwargs)
    finally:
        with contextlib.suppress(RuntimeError):
            remove_from_cache(fn.forward if isinstance(fn, torch.nn.Module) else fn)
