"""Compares compiled functions with eager on one engine: C, Triton's interpreter, or a real GPU."""

import functools
from dataclasses import dataclass, replace
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from braze.backend import Backend
from braze.explain.report import Report
from braze.hardware import H100, X86_LEVELS, Cpu, host_cpu
from braze.matmul import Vendor
from braze.package.archs import CPUS
from braze.targets.cpu.target import CpuTarget

HALVES = (torch.float16, torch.bfloat16)
LIBRARY_PRODUCTS = {"matmul_provider": lambda *_: [Vendor()]}  # options, for tests that count calls
LEVELS = [*(Cpu(width, features, 2) for width, features in X86_LEVELS), Cpu(16, (), 2)]
# Each architecture that a package can have, if this machine runs it.
ARCHS = {
    name: replace(cpu, cores=2)
    for name, cpu in CPUS.items()
    if set(cpu.features) <= set(host_cpu().features)
}
# Inputs then stand for large activations, which are saved without a copy.
as_if_large = mock.patch("braze.frontend.tracing.recompute.ACTIVATION", 0)


def randn(*shape, dtype=torch.float32, grad=False):
    return torch.randn(shape).to(dtype).requires_grad_(grad)


def sample(dtype, *shape):
    """Random numbers of both signs that suit `dtype`."""
    if dtype.is_floating_point:
        return (torch.randn(shape) * 2).to(dtype)
    if dtype is torch.bool:
        return torch.rand(shape) < 0.5
    return torch.randint(-100, 100, shape).to(dtype)


@dataclass(frozen=True)
class Engine:
    name: str

    @property
    def device(self):
        return "cuda" if self.name == "cuda" else "cpu"

    def backend(self, observer=None):
        if self.name != "interpreter":
            return Backend(observer=observer)
        from interpreter import InterpreterTarget

        return Backend(lambda device: InterpreterTarget(), observer)

    def compile(self, fn, graphs=None, **settings):
        """`graphs` is a list that receives each compiled graph."""
        backend = self.backend(None if graphs is None else graphs.append)
        return torch.compile(fn, backend=backend, **{"fullgraph": True, **settings})

    def copies(self, args):
        """`args` on this engine's device, with their strides, offsets and shared storage."""
        storages = {}

        @functools.cache
        def copy(x):
            old = x.untyped_storage()
            if old._cdata not in storages:
                content = x.new_empty(0, dtype=torch.uint8).set_(old)
                storages[old._cdata] = content.to(self.device, copy=True)
            new = torch.empty(0, dtype=x.dtype, device=self.device)
            new.set_(
                storages[old._cdata].untyped_storage(), x.storage_offset(), x.shape, x.stride()
            )
            return new.requires_grad_(x.requires_grad)

        return tree_map_only(torch.Tensor, copy, args)

    def agree(self, compiled, reference, args, rtol=None, atol=None):
        want, got = (observe(f, self.copies(args)) for f in (reference, compiled))
        _compare(got, want, rtol, atol)

    def matches_eager(self, fn, *args, then=(), fallbacks=(), rtol=None, atol=None, **settings):
        """Assert that `fn(*args)`, and then each call in `then`, does what it does in eager.

        That covers outputs, their strides and aliasing, mutated inputs, and the gradients of the
        inputs that require them. Only the ops named in `fallbacks` may run in ATen, apart from
        library calls. Returns the report.
        """
        graphs = []
        torch._dynamo.reset()
        compiled = self.compile(fn, graphs, **settings)
        for call in (args, *then):
            self.agree(compiled, fn, call, rtol=rtol, atol=atol)
        report = Report.of(graphs)
        assert graphs, "nothing was compiled"
        if fallbacks is not None:
            assert {call.op for call in report.fallbacks} <= set(fallbacks), report.details()
        return report


@dataclass(frozen=True)
class Level(Engine):
    """The C engine on one instruction set."""

    target: Cpu

    def backend(self, observer=None):
        return Backend(lambda device: CpuTarget(self.target), observer)


class InterpretedHopper(Engine):
    """The interpreter, with the shared memory of an H100."""

    def backend(self, observer=None):
        from interpreter import SMALL_GPU, InterpreterTarget

        card = replace(SMALL_GPU, shared_bytes=H100.shared_bytes)
        return Backend(lambda device: InterpreterTarget(card), observer)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def observe(fn, args):
    leaves = [t for t in _tensors(args) if t.requires_grad]  # a mutation may make others need one
    seen = {"output": fn(*args), "input": args}
    roots = [t for t in _tensors(seen["output"]) if t.requires_grad]
    if roots and leaves:
        generator = torch.Generator().manual_seed(1)
        weights = [torch.randn(t.shape, generator=generator).to(t) for t in roots]
        seen["gradient"] = torch.autograd.grad(roots, leaves, weights, materialize_grads=True)
    return seen


def layout(t, inputs):
    strides = [step for n, step in zip(t.shape, t.stride(), strict=True) if n > 1 and t.numel()]
    storage = t.untyped_storage().data_ptr()
    aliases = [
        k for k, x in enumerate(_tensors(inputs)) if x.untyped_storage().data_ptr() == storage
    ]
    return strides, aliases if t.numel() else []


def _compare(got, want, rtol, atol):
    assert got.keys() == want.keys()
    for kind in want:
        pairs = zip(tree_leaves(got[kind]), tree_leaves(want[kind]), strict=True)
        for k, (g, w) in enumerate(pairs):
            if not isinstance(w, torch.Tensor):
                assert (type(g), g) == (type(w), w)
                continue
            limits = {}
            if (rtol, atol) != (None, None) and w.is_floating_point():
                limits = {"rtol": rtol or 0.0, "atol": atol or 0.0}
            torch.testing.assert_close(
                g, w, equal_nan=True, msg=lambda text, at=f"{kind} {k}": f"{at}: {text}", **limits
            )
            if kind == "output":
                assert layout(g, got["input"]) == layout(w, want["input"]), f"output {k}"


@dataclass
class Picker:
    """Stands in for the tuner, to take each schedule in turn."""

    position: int = 0
    most: int = 1

    def __call__(self, races, activity):
        self.most = max(self.most, *(len(race.candidates) for race in races))
        return [self.position % len(race.candidates) for race in races]
