"""A wait that has failed in torch's C shim. Repeated in Python, it would seem to succeed."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Sequence
from typing import NoReturn

import torch

from braze.frontend import collectives
from braze.ir.host import HostCall, Invoke
from braze.ir.program import Program, Step, steps_of

_WAIT = collectives.IN_SHIM["_c10d_functional::wait_tensor"]


def twins(program: Program, addresses: Sequence[int]) -> set[int]:
    """The callbacks that run only after such a failure. `addresses` are those of its functions."""
    if _WAIT not in program.functions or not addresses[wait := program.functions.index(_WAIT)]:
        return set()
    pairs = itertools.pairwise(steps_of(program.code))
    return {twin[0] for (step, own), (_, twin) in pairs if step is Step.NATIVE and own[0] == wait}


def fail(call: HostCall, library: ctypes.CDLL, *operands: object) -> NoReturn:
    assert isinstance(call, Invoke)
    cause = "torch has printed the cause."  # before 2.13, it does not keep it
    if what := getattr(library, "torch_exception_get_what_without_backtrace", None):
        what.restype = ctypes.c_char_p
        cause = what().decode(errors="replace")
    raise torch.distributed.DistBackendError(f"A collective failed, in {call.where}\n{cause}")
