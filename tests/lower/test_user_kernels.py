"""Users' own Triton kernels. Without a GPU, Triton's interpreter stands in for its launcher."""

import importlib.util
import itertools
import sys
import types

import pytest
import torch
import triton
import triton.language as tl
from harness import randn
from torch._higher_order_ops import triton_kernel_wrap
from triton.backends.compiler import GPUTarget
from triton.runtime.interpreter import InterpretedFunction

import braze

written = []  # the address of `out` in each interpreted launch


@triton.jit
def add_scaled(x, out, scale, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(out + i, mask=i < n) + tl.load(x + i, mask=i < n) * scale
    tl.store(out + i, total, mask=i < n)


CONFIGS = [triton.Config({"BLOCK": block}) for block in (16, 64)]
tuned = triton.autotune(CONFIGS, key=[], restore_value=["out"])(add_scaled)


@pytest.fixture(autouse=True)
def interpreted_on_the_cpu(native, monkeypatch):
    if native.device == "cuda":
        return

    def run(self, *args, grid, warmup, **kwargs):
        named = dict(zip(self.arg_names, args, strict=False)) | kwargs
        written.append(named["out"].data_ptr())
        InterpretedFunction(self.fn).run(*args, grid=grid, warmup=False, **kwargs)

    def time_once(call, **settings):
        call()
        return [-len(written)] * 3  # the last configuration wins

    monkeypatch.setattr(triton.runtime.JITFunction, "run", run)
    monkeypatch.setitem(vars(tuned), "do_bench", time_once)
    monkeypatch.setattr(tuned, "cache", {})
    # torch asks the driver only for a target, to see which arguments a kernel writes.
    driver = types.SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 90, 32))
    monkeypatch.setattr(triton.runtime, "driver", types.SimpleNamespace(active=driver))
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda: True)
    monkeypatch.setattr("torch._dynamo.variables.builder.has_triton", lambda: True, raising=False)


def accumulate(kernel, x, out, scale, **settings):
    n = x.numel()
    kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, out, scale, n, **settings)


@pytest.mark.parametrize("autotuned", [False, True])
def test_a_kernel_runs_between_brazes_own_at_any_size(native, autotuned):
    kernel, settings = (tuned, {}) if autotuned else (add_scaled, {"BLOCK": 32})

    def fn(x, total):
        out = x.cos()
        accumulate(kernel, x.sin(), out, 2.0, **settings)
        accumulate(kernel, out, total, 0.5, **settings)
        return out * total

    calls = [(randn(n), randn(n)) for n in (100, 37)]
    report = native.matches_eager(
        fn, *calls[0], then=calls[1:], dynamic=True, fallbacks=["triton.add_scaled"]
    )
    assert len(report.kernels) == 2  # none of them copies


def test_a_triton_op_is_differentiated(native):
    @torch.library.triton_op(f"kernel_tests::tripled_{native.name}", mutates_args=())
    def tripled(x: torch.Tensor) -> torch.Tensor:
        out = torch.zeros_like(x)
        accumulate(torch.library.wrap_triton(add_scaled), x, out, 3.0, BLOCK=16)
        return out

    tripled.register_autograd(lambda ctx, grad: tripled(grad.contiguous()))
    native.matches_eager(
        lambda x: tripled(x.sin()).cos(), randn(5, 9, grad=True), fallbacks=["triton.add_scaled"]
    )


PROGRAM = """
import torch, triton, triton.language as tl, settings
OUTER = tl.constexpr({outer})

@triton.jit
def twice(x):
    return x * {helper}

@triton.jit
def kernel(x, out, n, BLOCK: tl.constexpr, INNER: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    y = twice(tl.load(x + i, mask=i < n).to(tl.float32))
    tl.store(out + i, y, mask=i < n)
    if {source} or OUTER or INNER or settings.WRITES:
        tl.store(x + i, y, mask=i < n)

tuned = triton.autotune([triton.Config(dict(BLOCK={block}))], key=[])(kernel)

def launch(x: torch.Tensor) -> torch.Tensor:
    x, out, n = x.sin(), torch.zeros_like(x), x.numel()
    wrap(kernel)[(triton.cdiv(n, 16),)](x, out, n, 16, {inner}, num_warps=2)
    wrap(tuned)[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](out.cos(), out, n, INNER=False)
    return out + x

if {is_op}:
    wrap = torch.library.wrap_triton
    call = torch.library.triton_op("kernel_tests::edited", launch, mutates_args=())
    call.register_autograd(lambda ctx, grad: call(grad.contiguous()))
else:
    wrap = lambda kernel: kernel
    class Function(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: launch(x))
        backward = staticmethod(lambda ctx, grad: launch(grad.contiguous()))
    call = Function.apply

def model(x):
    return call(x), x.exp()
"""
FIRST = {"source": 0, "outer": 0, "inner": 0, "attribute": 0, "helper": 2, "block": 16}
HITS = ("graph taken from the cache", "with no tracing")


@pytest.fixture
def hits(native, tmp_path, monkeypatch, log):
    """Runs the program anew, compares it with eager, and says whether it came from the cache."""
    monkeypatch.setenv("BRAZE_CACHE_DIR", str(tmp_path))
    numbers = itertools.count()

    def hits(used=1, **changes):
        values = FIRST | changes
        monkeypatch.setitem(sys.modules, "settings", settings := types.ModuleType("settings"))
        settings.WRITES = tl.constexpr(values["attribute"])
        # Triton's own key leaves out the attribute.
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / f"triton{values['attribute']}"))
        (path := tmp_path / f"program{next(numbers)}.py").write_text(PROGRAM.format(**values))
        spec = importlib.util.spec_from_file_location("program", path)
        monkeypatch.setitem(
            sys.modules, "program", program := importlib.util.module_from_spec(spec)
        )
        spec.loader.exec_module(program)
        torch._dynamo.reset()
        triton_kernel_wrap.kernel_side_table.add_constant_args({})  # which moves all later ones
        before, x = len(log.getvalue()), randn(40).to(native.device).requires_grad_()
        results = braze.compile(program.model, fullgraph=True)(x), program.model(x)
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(sum(y[:used]).sum(), x) for y in results))
        return any(hit in log.getvalue()[before:] for hit in HITS)

    def call(self, *args):
        return InterpretedFunction(self.fn)(*args)

    if native.device == "cpu":
        monkeypatch.setattr(triton.runtime.JITFunction, "__call__", call)
    return hits


@pytest.mark.slow_on_cpu
@pytest.mark.parametrize("is_op", [False, True])
def test_a_graph_is_cached_until_one_of_its_kernels_changes(hits, log, is_op):
    assert [hits(used, is_op=is_op) for used in (2, 1, 1)] == [False, True, True], log.getvalue()
    assert log.getvalue().count("compiling part of a backward graph") == 1
    for name, value in FIRST.items():
        assert not hits(is_op=is_op, **{name: value * 2 or 1}), name
    assert hits(2, is_op=is_op)
