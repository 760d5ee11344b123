"""Compiles a case, and tells braze's faults from those of the tracing that all backends share.

passed       braze gives eager's result
invalid      eager itself raises
untraceable  braze fails, and `aot_eager` raises
mistraced    braze fails, and `aot_eager` gives a wrong result
raised       braze alone raises
wrong        braze alone gives a wrong result
crashed      braze ends the process, or its CUDA context
"""

import sys
import traceback

import torch
from torch._dynamo.backends.registry import lookup_backend
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch.fx import Graph, GraphModule
from torch.fx.experimental.symbolic_shapes import ShapeEnv

FAILURES = ("raised", "wrong", "crashed")


class Mismatch(Exception):
    """A result that is not eager's."""


def compile_for(backend, fn, tensors):
    """`fn`, which returns a flat list, compiled for tensors that are laid out as these are.

    It goes to the backend without Dynamo, which would take most of a sweep's time.
    """
    graph = Graph()
    inputs = [graph.placeholder(f"x{k}") for k in range(len(tensors))]
    graph.output(graph.call_function(fn, tuple(inputs)))
    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
    with tracing(TracingContext(mode)):
        return backend(GraphModule(torch.nn.Module(), graph), list(map(mode.from_tensor, tensors)))


def verdict_of(check, backend):
    """`check` compiles a case with the backend that it is given, and raises if that goes wrong."""
    if (error := _error(check, backend)) is None:
        return {"is": "passed"}
    if gpu_is_lost():
        return blamed("crashed", error)
    if (also := _error(check, lookup_backend("aot_eager"))) is not None:
        return blamed("mistraced" if isinstance(also, Mismatch) else "untraceable", also)
    return blamed("wrong" if isinstance(error, Mismatch) else "raised", error)


def blamed(kind, error):
    place = traceback.extract_tb(error.__traceback__)[-1]
    text = " ".join(str(error).split())[:400]
    return {"is": kind, "because": f"{type(error).__name__} in {place.name}: {text}"}


def gpu_is_lost():
    """Whether a device assertion or a bad access has ended this process's CUDA context."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


def _error(check, backend):
    errors = []
    try:
        check(backend)
    except Exception as error:
        errors.append(error)
    swallowed = getattr(sys.modules.get("interpreter"), "errors", [])
    errors[:0], swallowed[:] = swallowed, []
    return errors[0] if errors else None
