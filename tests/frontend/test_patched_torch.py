"""A graph that was traced under a change to torch is never served without it, nor the reverse."""

import contextlib
import functools
import os
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import randn
from torch._C import DispatchKey
from torch._dynamo.precompile_context import PrecompileContext
from torch._subclasses import fake_impls
from torch.library import _scoped_library

from braze.backend import Backend, braze
from braze.frontend.caching import keys

aten = torch.ops.aten
HIT = "graph taken from the cache"


def doubled(x, *args, **kwargs):
    return x * 2


@contextlib.contextmanager
def kernel(op, key, function=doubled, **settings):
    with _scoped_library("aten", "IMPL") as library:
        library.impl(op, function, key, **settings)
        yield


@contextlib.contextmanager
def autocast_rule():
    with _scoped_library("aten", "FRAGMENT") as library:
        torch.library.register_autocast("aten::hardswish", "cpu", torch.bfloat16, lib=library)
        yield


def norm(x):
    return F.layer_norm(x, (8,))


def hardswish(x):
    return F.hardswish(x)


def under_autocast(x):
    with torch.autocast("cpu"):
        return F.hardswish(x)


patch = functools.partial(functools.partial, mock.patch.object)
CHANGES = {
    "an inner function": (norm, patch(torch, "layer_norm", doubled)),
    "a wrapper that bears its name": (
        norm,
        patch(torch, "layer_norm", functools.wraps(torch.layer_norm)(lambda x, *args: x * 2)),
    ),
    "within torch's decorator": (norm, patch(torch, "layer_norm", torch.enable_grad()(doubled))),
    "another of torch's": (hardswish, patch(torch._C._nn, "hardswish", torch.sin)),
    "a partial": (hardswish, patch(torch._C._nn, "hardswish", functools.partial(torch.mul, 3))),
    "an inner method": (lambda x: F.normalize(x), patch(torch.Tensor, "clamp_min", doubled)),
    "at autograd's key": (hardswish, functools.partial(kernel, "hardswish", "AutogradCPU")),
    "of a composite": (norm, functools.partial(kernel, "layer_norm", "CompositeImplicitAutograd")),
    "at a device's key": (hardswish, functools.partial(kernel, "hardswish", "CPU")),
    "an autocast rule": (under_autocast, autocast_rule),
}


@pytest.mark.filterwarnings("ignore:.*[Oo]verrid")
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_obeyed_while_it_lasts_and_no_longer(log, name):
    fn, change = CHANGES[name]
    x = randn(4, 8, grad=True)

    def start():
        torch._dynamo.reset()
        got = torch.compile(fn, backend=braze, fullgraph=True)(x)
        torch.testing.assert_close(got, fn(x), atol=1e-5, rtol=1e-2)
        return got.detach().float()

    with torch.compiler.config.patch(cache_key_tag=name):
        before = start()
        with change():
            assert not torch.equal(start(), before)
        assert HIT not in log.getvalue()
        assert torch.equal(start(), before) and HIT in log.getvalue()


@contextlib.contextmanager
def fake_kernel():
    with _scoped_library("aten", "FRAGMENT") as library:
        torch.library.register_fake("aten::hardswish", doubled, lib=library, allow_override=True)
        yield


def entry(table, key):
    return functools.partial(mock.patch.dict, table, {key: doubled})


RULES = {
    "py_impl": entry(aten.hardswish.default.py_kernels, DispatchKey.Autograd),
    "py_impl of a higher-order op": entry(torch.ops.higher_order.cond.py_kernels, DispatchKey.CPU),
    "decomposition": entry(torch._decomp.decomposition_table, aten.hardswish.default),
    "meta function": entry(torch._decomp.meta_table, aten.hardswish.default),
    "fake implementation": entry(fake_impls.op_implementations_dict, aten.hardswish.default),
    "fake kernel": fake_kernel,
    "reference": patch(torch._refs, "sin", doubled),
    "op": patch(aten, "hardswish", doubled),
    "op for another": patch(aten, "hardswish", aten.sin),
    "overload": patch(aten.hardswish, "default", aten.sin.default),
    "mock": patch(torch._VF, "dropout", mock.Mock()),
    "property": patch(torch.Tensor, "mT", property(doubled)),
}


@pytest.mark.filterwarnings("ignore:.*[Oo]verrid")
@pytest.mark.parametrize("name", RULES)
def test_whatever_tracing_may_run_is_watched(name):
    before = keys.torch_itself()
    with RULES[name](), pytest.raises(keys.Unstorable):
        keys.torch_itself()
    assert keys.torch_itself() == before


def test_methods_that_every_object_has_are_not_taken_for_ops():
    def fn(x):
        return x.__eq__(x.flip(0)) + x.__ne__(1) * x.__lt__(0) + x.__ge__(0)

    x = randn(5)
    assert torch.equal(torch.compile(fn, backend="braze", fullgraph=True)(x), fn(x))


def test_what_no_trace_depends_on_may_be_replaced():
    before = keys.torch_itself()
    with mock.patch.object(torch, "load", doubled), kernel("sin", "PrivateUse1"):
        assert keys.torch_itself() == before


@pytest.mark.filterwarnings("ignore:.*[Oo]verrid")
@pytest.mark.parametrize(
    ("op", "fn", "shape"),
    [
        ("sin", lambda x: x.cos().sin() + 1, (4, 4)),
        ("mm", lambda x: (x @ x).relu(), (64, 64)),
        ("_log_softmax", lambda x: x.log_softmax(1), (4, 4)),
    ],
)
@pytest.mark.parametrize("grad", [False, True])
def test_a_devices_overridden_kernel_runs_as_in_eager(native, op, fn, shape, grad):
    with kernel(op, native.device.upper()):
        report = native.matches_eager(
            fn, randn(*shape, grad=grad), fallbacks=[f"aten.{op}.default"]
        )
    assert any("overridden" in fallback.reason for fallback in report.fallbacks)


@pytest.mark.filterwarnings("ignore:.*[Oo]verrid")
@pytest.mark.parametrize("grad", [False, True])
def test_an_op_that_is_overridden_only_in_place_is_refused(cpu, grad):
    def fn(x):
        return F.relu(x + 1, inplace=True)

    x = randn(4, grad=grad)
    with kernel("relu_", "CPU", lambda x: x.mul_(2)):
        with pytest.raises(Exception, match="overrides aten::relu_ for CPU"):
            cpu.compile(fn)(x)
        with kernel("relu", "CPU"):
            torch.testing.assert_close(cpu.compile(fn)(x), (x + 1) * 2)


@pytest.mark.filterwarnings("ignore:.*[Oo]verrid")
def test_an_op_that_is_overridden_only_with_out_is_refused(cpu):
    compiled = cpu.compile(lambda x: torch.cosh(x, out=torch.empty(4)))
    overriding = kernel("cosh.out", "CPU", lambda x, out: out.copy_(x))
    with overriding, pytest.raises(Exception, match=r"overrides aten::cosh\.out for CPU"):
        compiled(randn(4))


@pytest.mark.filterwarnings("ignore:.*[Oo]verrid")
def test_an_op_may_be_overridden_after_compiling(cpu):
    def fn(x):
        return x.cosh() + 1

    compiled, x = cpu.compile(fn), randn(4)
    before = compiled(x)
    with kernel("cosh", "CPU"), pytest.warns(UserWarning, match="torch.compiler.reset"):
        torch.testing.assert_close(compiled(x), fn(x))
    with warnings.catch_warnings(action="error"):
        torch.testing.assert_close(compiled(x), before)

    torch.compiler.reset()
    with kernel("cosh", "AutogradCPU"):
        torch.testing.assert_close(compiled(x), fn(x))
    with pytest.warns(UserWarning, match="torch.compiler.reset"):
        torch.testing.assert_close(compiled(x), before)


EXTENSION = """
#include <torch/csrc/stable/library.h>

void same(StableIValue *stack, uint64_t arguments, uint64_t results) {}

STABLE_TORCH_LIBRARY_IMPL(aten, AutogradCPU, m) { m.impl("abs", &same); }
"""

PROGRAM = """
import logging, sys, torch
exec(sys.argv[1])
from braze.backend import Backend, braze

def fn(x):
    return torch.nn.functional.softsign(torch.nn.functional.layer_norm(x, (8,)))

logging.basicConfig(stream=sys.stdout, format="%(message)s")
logging.getLogger("braze").setLevel(logging.INFO)
x = torch.linspace(-0.1, 0.5, 8).square()
torch.testing.assert_close(torch.compile(fn, backend=braze)(x), fn(x))
"""


def is_warm(folder, preamble):
    command, variables = (sys.executable, "-c", PROGRAM, preamble), {"BRAZE_CACHE_DIR": folder}
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return HIT in done.stdout


@pytest.mark.slow
def test_the_usual_libraries_leave_starts_warm(tmp_path):
    imports = "import timm, torchvision; from transformers import BertModel, LlamaForCausalLM"
    assert [is_warm(tmp_path, imports) for _ in range(2)] == [False, True]


@pytest.mark.slow
def test_a_change_from_before_brazes_import_or_from_cpp_is_seen(tmp_path):
    (tmp_path / "same.cpp").write_text(EXTENSION)
    home, library = Path(torch.__file__).parent, tmp_path / "same.so"
    flags = ("-std=c++20", "-shared", "-fPIC", f"-I{home}/include", f"-L{home}/lib", "-ltorch_cpu")
    subprocess.run(["c++", tmp_path / "same.cpp", *flags, "-o", library], check=True)
    changes = ("torch.layer_norm = lambda x, *_: x", f"torch.ops.load_library('{library}')")
    starts = [is_warm(tmp_path, each) for each in (*changes, "", *changes, "")]
    assert starts == [False] * 5 + [True]


def noise(x):
    return torch.rand_like(x) + x


@pytest.mark.parametrize(
    "settings",
    [{"backend": braze, "options": {"eager_random": True}}, {"backend": "eager"}],
    ids=["options", "backend"],
)
def test_a_precompiled_function_is_not_served_under_other_settings(monkeypatch, tmp_path, settings):
    def drawn(fn):
        torch.manual_seed(0)
        return fn(torch.zeros(64))

    def start(**settings):
        PrecompileContext.clear()
        return drawn(torch.compile(noise, **settings))

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    with torch._dynamo.config.patch(caching_precompile=True):
        first = start(backend=braze)
        PrecompileContext.save_to_dynamo_cache()
        torch._dynamo.reset()
        with monkeypatch.context() as changed:
            changed.setattr(Backend, "__call__", lambda *_: pytest.fail("it was compiled again"))
            assert torch.equal(start(backend=braze), first)
        assert torch.equal(start(**settings), drawn(noise)) and not torch.equal(first, drawn(noise))
    PrecompileContext.clear()
