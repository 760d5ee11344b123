"""The engines, and what one call of a workload is."""

import contextlib
import functools

import torch

from benchmarks import runtimes
from benchmarks.starts import WORKLOADS
from benchmarks.workloads import dtype_on

WIDER = {torch.bfloat16: torch.float32, torch.float32: torch.float64}
BASE = "braze-base"  # the engine whose braze is another source tree

_braze = functools.partial(torch.compile, backend="braze")


def _braze_itself(fn):
    import braze

    return braze.compile(fn)


def _inductor_with_graphs(fn, mode="reduce-overhead"):
    compiled = torch.compile(fn, mode=mode)

    def call(*args, **kwargs):
        torch.compiler.cudagraph_mark_step_begin()
        return compiled(*args, **kwargs)

    return call


def _inductor_with_freezing(fn):
    import torch._inductor.config

    torch._inductor.config.freezing = True  # Dynamo reads it too, so `options` would come too late
    return torch.compile(fn)


ENGINES = {
    "eager": lambda fn: fn,
    "aot_eager": lambda fn: torch.compile(fn, backend="aot_eager"),
    "inductor": torch.compile,
    "inductor-reduce-overhead": _inductor_with_graphs,
    "inductor-max-autotune": lambda fn: torch.compile(fn, mode="max-autotune-no-cudagraphs"),
    "inductor-max-autotune-graphs": lambda fn: _inductor_with_graphs(fn, "max-autotune"),
    "inductor-freezing": _inductor_with_freezing,
    "braze": _braze,
    "braze.compile": _braze_itself,
    BASE: _braze,
    "braze-max-autotune": lambda fn: _braze(fn, mode="max-autotune"),
    "braze-freeze": lambda fn: _braze(fn, options={"freeze": True}),
    "onnxruntime": runtimes.onnx_runtime,
    "openvino": runtimes.openvino,
}


class Call:
    """A workload, with the same random data each time that it is built.

    For training a call is forward and backward, from a fixed upstream gradient and with no
    gradients to add to. With `wide`, the same values are held in the next wider dtype.
    """

    def __init__(self, workload, device, wide=False):
        torch.manual_seed(0)
        self.device = device
        self.work = WORKLOADS[workload](device)
        self.fn = self.work.fn
        tensors = (*self.work.args, *self.work.params)
        floats = [t for t in tensors if t.dtype in WIDER]
        self.dtype = self.work.precision or floats[0].dtype
        self.widened = self.work.widened if wide else contextlib.nullcontext
        self.leaves = [t for t in floats if t.requires_grad and self.work.train]
        self.upstream = None
        if wide:
            for tensor in floats:
                grad, tensor.grad = tensor.grad, None
                tensor.data = tensor.data.to(WIDER[tensor.dtype])
                tensor.grad = None if grad is None else grad.to(tensor.dtype)

    def use(self, engine):
        first = self.work.first and self.work.first(*self.work.args)
        for args in filter(None, (first, self.work.args)):
            for position, dimension in self.work.dynamic:
                torch._dynamo.mark_dynamic(args[position], dimension)
        self.fn = ENGINES[engine](self.work.fn)
        if first:
            output = self.fn(*first)
            output.backward(torch.ones_like(output))

    def __call__(self):
        """Grad mode is the caller's to set, by `grad_mode`, so that it is not timed."""
        for leaf in self.leaves:
            leaf.grad = None
        args, driver = self.work.args, self.work.driver
        output = driver(self.fn, *args) if driver else self.fn(*args)
        if self.work.train:
            if self.upstream is None:
                self.upstream = self._upstream_of(output)
            output.backward(self.upstream)
        return output

    def grad_mode(self):
        return torch.set_grad_enabled(self.work.train)

    def results(self, calls, device=None):
        """Copies of all that the last of so many calls returned or changed, by name."""
        with self.grad_mode(), self.work.steady(), self.widened():
            for _ in range(calls - 1):
                self()
            found = {"output": self()}
        found |= {f"gradient {k}": t.grad for k, t in enumerate(self.leaves) if t.grad is not None}
        if self.work.updates:
            found |= {f"parameter {k}": t for k, t in enumerate(self.work.params)}
        return {name: t.detach().to(device, copy=True) for name, t in found.items()}

    def _upstream_of(self, output):
        if output.ndim == 0:
            return torch.ones_like(output)
        generator = torch.Generator(self.device).manual_seed(1)
        drawn = torch.randn(output.shape, generator=generator, device=self.device)
        return drawn.to(dtype_on(self.device)).to(output.dtype)
