"""Builds a function's GPU kernels with no GPU present."""

import re

import pytest
import torch

from braze import Report
from braze.backend import Backend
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


def widths(ptx):
    """The sizes in bytes of the global loads and stores."""
    found = re.findall(rb"(?:ld|st)\.global[\w.:]*?(?:\.v(\d))?\.[bfu](\d+)\s", ptx)
    return {int(lanes or 1) * int(bits) // 8 for lanes, bits in found}
