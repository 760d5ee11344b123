"""A kernel that needs more than a card has gives way to another schedule, under the same launch."""

import math
import re
from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F
from attending import additive, banded, biased, heads, library, with_mask
from harness import Engine, Picker, observe, randn
from multiplying import whole
from offline import Compiled
from torch.nn.attention import flex_attention as flex

from braze import Report, hardware
from braze.backend import Backend
from braze.hardware import Gpu
from braze.matmul import Template
from braze.targets.gpu import templates
from braze.targets.gpu.fallback import fallback, retiled
from braze.targets.gpu.target import GpuTarget
from braze.tune import schedules, timer

BF16 = torch.bfloat16


def card(arch, kilobytes):
    return Gpu("cuda", arch, 32, cores=2, l2_bytes=4 << 20, shared_bytes=kilobytes << 10)


def forced(template):
    return {"options": {"matmul_provider": lambda *_: [template]}}


def product(a, b):
    return (a @ b).relu()


def windowed(q, k, v):
    blocks = flex.create_block_mask(
        lambda b, h, i, j: (i >= j) & (i - j < 70), None, None, 100, 100, q.device, 64
    )
    return flex.flex_attention(q, k, v, block_mask=blocks)


def with_bias(x, bias, mask):
    return biased(with_mask, mask, x, bias)


def kinds():
    """For each kind of kernel: a function, its arguments and the settings to compile it with."""
    mask = additive(banded(70, 270))[:1]
    return {
        "transposed": (lambda x, y: x + y.t(), [randn(70, 130), randn(130, 70)], {}),
        "odd rows": (lambda x: (x.softmax(1), x.cumsum(1)), [randn(5, 1001)], {"dynamic": True}),
        "columns": (lambda x: x.sum(0), [randn(3000, 70)], {}),
        "mix-order": (
            lambda x, w: F.layer_norm(x, (64,), w),
            [randn(600, 64, grad=True), randn(64, grad=True)],
            {},
        ),
        "pack": (
            lambda *xs: torch._foreach_mul(xs, 2),
            [randn(n) for n in (3000, 10, 1024, 2500)],
            {},
        ),
        "product": (product, [whole(70, 131), whole(131, 90)], forced(Template(64, 64, 64))),
        "persistent": (
            product,
            [whole(40, 64), whole(64, 136)],
            {**forced(Template(32, 32, 32, tma=True, splits=2)), "dynamic": True},
        ),
        "vector": (product, [whole(1, 700), whole(40, 700).t()], forced(Template(1, 4, 512))),
        "words": (
            lambda x, q: x @ torch.stack([q & 1, q >> 7], -1).flatten(1).to(BF16).t(),
            [whole(20, 192), whole(40, 96, dtype=torch.int8)],
            forced(Template(32, 32, 64)),
        ),
        "written out": (
            lambda q, k, v: (q @ k.mT / 8).softmax(-1) @ v,
            [heads(1, 1, 50, 16) for _ in "qkv"],
            {},
        ),
        "masked": (
            lambda *x: library("cudnn", *x),
            [*(heads(1, 1, n, 16, grad=True) for n in (70, 270, 270)), mask],
            {},
        ),
        "totals": (
            with_bias,
            [randn(1, 100, 96, dtype=BF16, grad=True), randn(96, dtype=BF16, grad=True), None],
            {},
        ),
        "decoding": (
            lambda *x: library("efficient", *x),
            [*(heads(1, 1, n, 16) for n in (1, 600, 600)), additive(torch.arange(600) < 530)],
            {},
        ),
        "flex": (windowed, [randn(1, 1, 100, 16, grad=True) for _ in "qkv"], {}),
    }


@dataclass(frozen=True)
class Cramped(Engine):
    """Schedules for a card with two cores, and then runs the fallbacks for one with 4 KB."""

    shrunk: list

    def backend(self, observer=None):
        from interpreter import InterpreterTarget

        on_gpu, shrunk = self.name == "cuda", self.shrunk

        class Shrinking(GpuTarget if on_gpu else InterpreterTarget):
            def request(self, code, variant):
                second = fallback(code.schedule, replace(self.hardware, shared_bytes=4 << 10))
                shrunk.append(second is not None and second.spans != code.schedule.spans)
                return super().request(retiled(code, second) if second else code, variant)

        target = Shrinking(replace(hardware.gpu(0), cores=2)) if on_gpu else Shrinking()
        return Backend(lambda device: target, observer)


@pytest.mark.parametrize("kind", list(kinds()))
@pytest.mark.slow_on_cpu
def test_a_fallback_gives_the_same_results_under_the_same_launch(gpu, kind, monkeypatch):
    monkeypatch.setattr(flex, "_validate_device", lambda *tensors: None)  # it refuses the CPU
    (fn, args, settings), cramped = kinds()[kind], Cramped(gpu.name, [])
    limit = 2**-5 if args[0].dtype is BF16 else 1e-4
    first, second = (each.compile(fn, **settings) for each in (gpu, cramped))
    if kind == "totals":  # terms that are rounded apart cancel in these sums
        x, bias, mask = gpu.copies(args)
        of_x, of_bias = torch.autograd.grad(second(x, bias, mask).sum(), (x, bias))
        torch.testing.assert_close(of_bias, of_x.float().sum((0, 1)).to(BF16))
        args = [args[0], args[1].detach(), mask]
    gpu.agree(second, first, args, rtol=limit, atol=limit)
    assert any(cramped.shrunk)


@pytest.mark.parametrize("kind", ["written out", "masked", "totals", "decoding", "flex"])
@pytest.mark.slow_on_cpu
def test_every_schedule_of_attention_gives_the_same_results(gpu, kind, monkeypatch):
    monkeypatch.setattr(flex, "_validate_device", lambda *tensors: None)
    monkeypatch.setattr(schedules, "winners", picker := Picker())
    fn, args, _ = kinds()[kind]
    args = [args[0], args[1].detach(), None] if kind == "totals" else args
    preferred, tuned = gpu.compile(fn), {"autotune": True}
    limit, seen = 2**-5 if args[0].dtype is BF16 else 1e-4, set()
    want = observe(preferred, gpu.copies(args))
    for picker.position in range(1, 7) if gpu.name == "cuda" else (-2, -1):
        torch._dynamo.reset()
        graphs = []
        got = observe(gpu.compile(fn, graphs, options=tuned), gpu.copies(args))
        torch.testing.assert_close(got, want, rtol=limit, atol=limit)
        seen |= {k.schedule for k in Report.of(graphs).kernels if "attention" in k.schedule}
    assert len(seen) > 1


def test_attention_is_timed_even_if_its_tiles_come_from_data(gpu, log, monkeypatch, tmp_path):
    monkeypatch.setenv("BRAZE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(timer, "FEWEST_RUNS", 1)
    args = [*(heads(1, 1, n, 16) for n in (1, 300, 300)), additive(torch.arange(300) < 130)]
    tuned = gpu.compile(lambda *x: library("efficient", *x), mode="max-autotune")
    gpu.agree(tuned, gpu.compile(lambda *x: library("efficient", *x)), args, 2**-5, 2**-5)
    assert len(set(re.findall(r"as (attention, .*): [\d.]+ us", log.getvalue()))) > 1
    assert "cannot run as attention" not in log.getvalue()


class Crowding(GpuTarget):
    """Asks for more threads than any card allows."""

    def schedules(self, binding):
        return (replace(each, warps=64) for each in super().schedules(binding))


def built(target, fn, *args, **settings):
    """The slot of the last kernel of the first graph."""

    def stop(compiled):
        raise Compiled(compiled.program)

    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed) as caught:
        torch.compile(fn, backend=Backend(lambda device: target, stop), **settings)(*args)
    if not isinstance(caught.value.inner_exception, Compiled):
        raise caught.value.inner_exception
    return [slot for slot in caught.value.inner_exception.args[0].kernels if slot.binary][-1]


def is_fallback(slot):
    second = slot.request.fallback.build()()
    return (slot.binary.threads, slot.binary.shared_bytes) == (second.threads, second.shared_bytes)


@pytest.mark.parametrize(
    ("gpu", "template"),
    [
        (card(86, 99), Template(64, 32, 1024, warps=8, stages=1)),
        pytest.param(card(120, 99), Template(64, 32, 1024, stages=1), marks=pytest.mark.slow),
        (card(100, 227), Template(256, 512, 16, warps=8, stages=1)),
    ],
    ids=["shared memory", "sm_120", "tensor memory"],
)
def test_a_template_that_is_too_large_gives_way(monkeypatch, gpu, template):
    monkeypatch.setattr(templates, "obstacle", lambda *_: None)
    args = whole(512, 2048), whole(2048, 512)
    slot = built(GpuTarget(gpu), product, *args, **forced(template))
    assert is_fallback(slot) and slot.binary.shared_bytes <= gpu.shared_bytes


def test_a_plain_kernel_with_too_many_threads_gives_way(log):
    slot = built(Crowding(card(75, 64)), torch.neg, randn(1 << 16))
    assert is_fallback(slot) and slot.binary.threads <= 1024
    assert "is built from its second schedule" in log.getvalue()


def test_a_kernel_that_fits_is_built_as_scheduled_and_most_carry_no_fallback():
    template = forced(Template(128, 256, 64, warps=8))
    args = whole(256, 256), whole(256, 256)
    slot = built(GpuTarget(hardware.H100), product, *args, **template)
    assert slot.request.fallback is not None and slot.binary.threads == 8 * 32
    assert built(GpuTarget(hardware.H100), torch.neg, randn(1 << 20)).request.fallback is None


def test_a_kernel_that_cannot_fit_says_what_it_lacks():
    target = GpuTarget(card(86, 1))
    with pytest.raises(Exception, match=r"needs \d+ bytes of shared memory, and the card has 1024"):
        built(target, lambda *x: library("flash", *x), *(heads(1, 1, 16, 128) for _ in "qkv"))


@dataclass(frozen=True)
class Overrated(GpuTarget):
    """Builds for a card with less shared memory than the one that it schedules for."""

    def request(self, code, variant):
        return GpuTarget(replace(self.hardware, shared_bytes=12 << 10)).request(code, variant)


@pytest.mark.gpu
@pytest.mark.parametrize("autotune", [False, True])
def test_kernels_run_within_less_shared_memory_than_they_were_scheduled_for(autotune):
    def fn(q, k, v, w):
        attended = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return (attended @ w).relu()

    engine, target, graphs = Engine("cuda"), Overrated(hardware.gpu(0)), []
    options = {"autotune": autotune, **forced(Template(128, 128, 64, warps=8))["options"]}
    compiled = torch.compile(
        fn, backend=Backend(lambda device: target, graphs.append), options=options
    )
    args = *(heads(8, 4, 256, 64) for _ in "qkv"), randn(256, 256, dtype=BF16) / math.sqrt(256)
    engine.agree(compiled, fn, args, rtol=2**-5, atol=2**-5)
    slots = [slot for slot in graphs[0].program.kernels if slot.binary]
    assert all(slot.binary.shared_bytes <= 12 << 10 for slot in slots)
    assert any(slot.request.fallback and is_fallback(slot) for slot in slots)
