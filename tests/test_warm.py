"""Starts from the cache, and from what Dynamo saves."""

import logging
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from harness import randn
from torch.utils.checkpoint import checkpoint

from braze import BrazeError, cold, hardware, warm
from braze.backend import braze
from braze.frontend.tracing import autograd, recording


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """The graphs that were not taken from the cache, which starts empty."""
    monkeypatch.setenv("BRAZE_CACHE_DIR", str(tmp_path / "cache"))
    seen, original = [], cold.compile_module
    monkeypatch.setattr(cold, "compile_module", lambda *a, **k: seen.append(1) or original(*a, **k))
    return seen


def start(engine, fn, *calls, **settings):
    torch._dynamo.reset()
    compiled = engine.compile(fn, **settings)
    for args in calls:
        engine.agree(compiled, fn, args)


def layer(x, w):
    return F.layer_norm(F.gelu(x @ w), (6,)) * torch.tensor([1.0, 2, 3, 4, 5, 6]).to(x.device)


def mutating(x, w):
    x[1:] += 1
    return x[0], x @ w


def branching(x, w):
    return torch.cond(x.sum() > 0, lambda: (x @ w).sin(), lambda: (x @ w).cos())


CASES = {
    "inference": (layer, False, {}),
    "training": (layer, True, {}),
    "dynamic training": (layer, True, {"dynamic": True}),
    "returned view": (lambda x, w: (x @ w, w[x.shape[0] // 2 :]), True, {"dynamic": True}),
    "mutation": (mutating, False, {}),
    "control flow": (branching, True, {}),
    "checkpoint": (lambda x, w: checkpoint(F.linear, x.sin(), w, use_reentrant=False), True, {}),
    "built ahead": (layer, False, {"options": {"build_ahead": True}}),
}


@pytest.mark.parametrize("name", CASES)
def test_a_second_start_compiles_nothing(native, compiles, name):
    fn, grad, settings = CASES[name]
    start(native, fn, (randn(4, 6), randn(6, 6, grad=grad)), **settings)
    rows = (5, 9) if "dynamic" in settings else (4, 4)
    start(native, fn, *((randn(n, 6), randn(6, 6, grad=grad)) for n in rows), **settings)
    assert len(compiles) == 1


@pytest.mark.parametrize("plain", [True, False])
def test_an_optimizer_steps_its_own_tensors(native, compiles, monkeypatch, plain):
    def refuse(*args):
        raise recording.NotPlain

    def stepped(wrap, seed):
        torch.manual_seed(seed)
        torch._dynamo.reset()
        params = [torch.nn.Parameter(randn(n, 3).to(native.device)) for n in (2, 2, 5)]
        step = wrap(torch.optim.AdamW(params, foreach=True).step)
        for _ in range(2):
            for param in params:
                param.grad = randn(*param.shape).to(native.device)
            step()
        return params

    if plain:
        monkeypatch.setattr(autograd, "trace", lambda *args, **kwargs: pytest.fail("not plain"))
    else:
        monkeypatch.setattr(recording, "record", refuse)
    for seed in (0, 1):
        got = stepped(lambda step: native.compile(step, fullgraph=False), seed)
        torch.testing.assert_close(got, stepped(lambda step: step, seed))
    assert len(compiles) == 1


def test_a_guard_from_tracing_is_added_again_and_checked(cpu, compiles, monkeypatch):
    def by_size(x):
        """Only tracing sees this decomposition, whose result shows which way it went."""
        return x.clamp(min=0) + (1 if x.shape[0] > 5 else 0)

    table = {**recording.WITH_EAGERS_STRIDES, torch.ops.aten.relu.default: by_size}
    monkeypatch.setattr(recording, "WITH_EAGERS_STRIDES", table)

    def sums(*sizes):
        torch._dynamo.reset()
        compiled = cpu.compile(lambda x: x.relu(), dynamic=True)
        return [compiled(torch.zeros(n)).sum().item() for n in sizes]

    assert (sums(7), len(compiles)) == ([7], 1)
    assert (sums(6), len(compiles)) == ([6], 1)
    assert (sums(6, 4), len(compiles)) == ([6, 0], 2)  # a hit, whose guard then fails
    assert (sums(7), len(compiles)) == ([7], 3)  # the entry is now the one for 4


def test_overlap_is_still_watched(cpu, compiles):
    def fn(x, y):
        x.add_(1)
        return y * 2

    start(cpu, fn, (randn(4), randn(4)))
    whole = randn(5)
    with pytest.warns(UserWarning, match="overlap"):
        start(cpu, fn, (randn(4), randn(4)), (whole[:4], whole[1:]))
    assert len(compiles) == 1


UNSTORABLE = {
    "effect": lambda x, y: (torch.ops.aten._print("hello"), x * 2)[1],
    "share memory": lambda x, y: x.add_(1) + y,
    "shape": lambda x, y: torch.ops.aten.t_.default(x) + 1,
}


@pytest.mark.parametrize("reason", UNSTORABLE)
def test_what_cannot_be_stored_is_compiled_and_the_log_says_why(cpu, compiles, monkeypatch, reason):
    said = []
    monkeypatch.setattr(logging.getLogger("braze"), "info", lambda *words: said.append(words))
    for _ in range(2):
        x = randn(4, 4)
        start(cpu, UNSTORABLE[reason], (x, x[0] if "share" in reason else x[0] + 1))
    assert len(compiles) == 2
    assert any("not cached" in words[0] and reason in words[1] for words in said)


def test_a_truncated_graph_is_compiled_again(cpu, compiles, tmp_path):
    args = randn(4, 6), randn(6, 6)
    start(cpu, layer, args)
    (entry,) = tmp_path.rglob("*.graph")
    entry.write_bytes(entry.read_bytes()[:-9])
    start(cpu, layer, args)
    start(cpu, layer, args)
    assert len(compiles) == 2


def saved(path, fn, *args):
    with torch._dynamo.config.patch(enable_aot_compile=True):
        compiled = torch.compile(fn, backend=braze, fullgraph=True).aot_compile((args, {}))
        compiled.save_compiled_function(path)
    return compiled


def loaded(path):
    with open(path, "rb") as file:
        return torch.compiler.load_compiled_function(file)


def product(x, w):
    return (x @ w).softmax(-1) * x


@pytest.mark.parametrize("grad", [False, True])
def test_aot_compile_needs_no_cache_and_no_compiler(native, tmp_path, monkeypatch, grad):
    args = randn(4, 6), randn(6, 6, grad=grad)
    native.agree(saved(tmp_path / "saved", product, *native.copies(args)), product, args)
    monkeypatch.setattr("braze.build.jobs.start", lambda *args: pytest.fail("it built a kernel"))
    misaligned = randn(25)[1:].view(4, 6)
    for x in (args[0], misaligned):
        native.agree(loaded(tmp_path / "saved"), product, (x, args[1]))


def exact(x):
    with torch.autocast("cpu", enabled=False):
        return torch.addbmm(x[0], x, x), x[0]


@pytest.mark.skipif(torch.__version__ < "2.14", reason="Dynamo's own guards refuse the call")
@pytest.mark.parametrize("grad", [False, True])
def test_a_function_saved_under_autocast_may_be_loaded_outside_it(cpu, tmp_path, grad):
    x = randn(2, 4, 4, grad=grad)
    with torch.autocast("cpu"):
        saved(tmp_path / "saved", exact, x)
    compiled = loaded(tmp_path / "saved")
    with torch.autocast("cpu"):
        torch.testing.assert_close(compiled(x), exact(x))


def test_aot_compile_refuses_another_braze_or_a_lesser_processor(tmp_path, monkeypatch):
    saved(tmp_path / "saved", product, randn(4, 6), randn(6, 6))
    with monkeypatch.context() as patch, pytest.raises(BrazeError, match="another braze"):
        patch.setattr(warm, "SOURCE", "another")
        loaded(tmp_path / "saved")
    if hardware.host_cpu().features:
        monkeypatch.setattr(hardware, "host_cpu", lambda: hardware.Cpu(16, (), 2))
        with pytest.raises(BrazeError, match="compiled for avx2"):
            loaded(tmp_path / "saved")


# One function through braze's cache, and one through Dynamo's. The second run may compile nothing.
PROGRAM = """
import sys, torch
from torch._dynamo.precompile_context import PrecompileContext
from braze.backend import braze
from braze.build import cache

def cached(x, w):
    return (x @ w).softmax(-1).square().sum()

def precompiled(x, w):
    return (x @ w).tanh().sum()

def check(fn):
    x, w = (torch.randn(6, 6, device=sys.argv[1], requires_grad=True) for _ in range(2))
    got, want = torch.compile(fn, backend=braze)(x, w), fn(x, w)
    torch.testing.assert_close(*((y, torch.autograd.grad(y, (x, w))) for y in (got, want)))

if sys.argv[2] == "warm":
    cache.Cache.write = None
check(cached)
torch._dynamo.config.caching_precompile = True
if sys.argv[2] == "warm":
    torch.compiler.set_stance("fail_on_recompile")
check(precompiled)
PrecompileContext.save_to_dynamo_cache()
print(*sys.modules)
"""


def test_another_process_starts_from_a_copy_of_the_cache(native, tmp_path):
    def modules_after(run):
        caches = {"BRAZE_CACHE_DIR": tmp_path / run, "TORCHINDUCTOR_CACHE_DIR": tmp_path / "dynamo"}
        caches |= {"PATH": ""} if run == "warm" else {}
        command = (sys.executable, tmp_path / "program.py", native.device, run)
        done = subprocess.run(command, env=os.environ | caches, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return set(done.stdout.split())

    (tmp_path / "program.py").write_text(PROGRAM)
    compiler = {"braze.pipeline", "braze.lower", "braze.fuse", "braze.tile", "braze.ir.expr"}
    assert compiler <= modules_after("cold")
    (tmp_path / "cold").rename(tmp_path / "warm")
    assert not compiler & modules_after("warm")
