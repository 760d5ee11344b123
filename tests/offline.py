"""Builds a function's GPU kernels with no GPU present."""

import functools
import re
from types import SimpleNamespace

import pytest
import torch

from benchmarks.plans import UnbuiltTriton
from braze import Options, Report
from braze.backend import Backend
from braze.choose.attention import fuses_attention
from braze.frontend.phases import Phase
from braze.frontend.tracing import autograd
from braze.lower import RULES
from braze.pipeline import compile_graph
from braze.targets.gpu.target import GpuTarget


class Compiled(Exception):
    pass


def _first_graph(target, fn, args, dynamic=False, options=None):
    def stop(compiled):
        assert not Report.of([compiled]).fallbacks
        raise Compiled(compiled)

    backend = Backend(lambda device: target, stop)
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed) as caught:
        torch.compile(fn, backend=backend, dynamic=dynamic, options=options)(*args)
    if not isinstance(caught.value.inner_exception, Compiled):
        raise caught.value.inner_exception
    return caught.value.inner_exception.args[0]


def build(gpu, form, fn, *args, dynamic=False, **options):
    """The kernels of the first graph."""
    target = GpuTarget(gpu, keeps_ptx=form == "ptx")
    program = _first_graph(target, fn, args, dynamic, options).program
    return [slot.binary.ptx or slot.binary.image for slot in program.kernels if slot.binary]


def report(gpu, fn, *args):
    return Report.of([_first_graph(GpuTarget(gpu), fn, args)])


def plans(gpu, fn, *args, builds=False):
    """Both graphs of a function that trains."""

    def keep(module, phase):
        graphs.append(compile_graph(module, phase, Options(), lambda _: target, waits=builds))
        if phase is Phase.BACKWARD:
            raise Compiled
        return SimpleNamespace(run=None)

    def backend(module, inputs):
        fuses = functools.partial(fuses_attention, lambda _: target, Options())
        autograd.trace(module, inputs, keep, RULES, fuses=fuses)

    graphs, target = [], GpuTarget(gpu) if builds else UnbuiltTriton(gpu)
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed) as caught:
        torch.compile(fn, backend=backend)(*args)
    if not isinstance(caught.value.inner_exception, Compiled):
        raise caught.value.inner_exception
    return graphs


def widths(ptx):
    """The sizes in bytes of the global loads and stores."""
    found = re.findall(rb"(?:ld|st)\.global[\w.:]*?(?:\.v(\d))?\.[bfu](\d+)\s", ptx)
    return {int(lanes or 1) * int(bits) // 8 for lanes, bits in found}
