"""Dropout in a GPU's attention kernels. Values that are rows of the identity reveal its mask."""

import math

import pytest
import torch
import torch.nn.functional as F
from attending import BF16, additive, heads, library
from harness import Engine, observe, randn
from torch.nn.attention import SDPBackend, sdpa_kernel

from braze.explain.report import Report

WIDTH, CHANCE = 64, 0.25


def mask_of(compiled, q, k, v, *rest):
    """Which weights the first call after seeding keeps."""
    keys, parts = k.shape[2], []
    for start in range(0, keys, WIDTH):
        rows = torch.eye(keys + WIDTH, device=v.device)[:keys, start : start + WIDTH]
        torch.manual_seed(5)
        parts.append(compiled(q, k, v.detach().clone().copy_(rows).requires_grad_(), *rest))
    return torch.cat(parts, -1)[..., :keys] != 0


@pytest.mark.parametrize(
    ("op", "queries", "keys", "form"),
    [
        ("cudnn", 70, 150, "biased"),
        ("flash", 20, 40, "plain"),
        pytest.param("efficient", 40, 24, "biased", marks=pytest.mark.slow_on_cpu),
        pytest.param("flash", 200, 200, "causal", marks=pytest.mark.slow_on_cpu),
        pytest.param("cudnn", 100, 600, "padded", marks=pytest.mark.slow_on_cpu),
    ],
)
def test_both_passes_drop_the_same_weights(gpu, op, queries, keys, form):
    qkv = [heads(1, 2, n, WIDTH, grad=True) for n in (queries, keys, keys)]
    biases = {
        "biased": randn(1, 1, queries, keys, dtype=BF16, grad=op == "efficient"),
        "padded": additive(torch.arange(keys).expand(1, 1, queries, keys) < 300),
    }
    args, is_causal = gpu.copies([*qkv, biases.get(form)]), form == "causal"
    compiled = gpu.compile(lambda *x: library(op, *x, is_causal, CHANCE), graphs := [])
    kept = mask_of(compiled, *args)

    def exact(q, k, v, bias):
        scores = q.double() @ k.double().mT / math.sqrt(WIDTH) + (0 if bias is None else bias)
        scores = scores + torch.full_like(scores, -math.inf if is_causal else 0).triu(1)
        return (scores.softmax(-1) * kept / (1 - CHANCE) @ v.double()).to(BF16)

    def seeded(*args):
        torch.manual_seed(5)
        return compiled(*args)

    got, want = (observe(fn, gpu.copies(args)) for fn in (seeded, exact))
    torch.testing.assert_close(got, want, rtol=2**-6, atol=2**-6)
    calls = Report.of(graphs).library_calls
    assert len(graphs) == 2 and not any("attention" in call.op for call in calls)


def test_weights_are_dropped_independently_in_each_layer_and_call(gpu):
    def layers(q, k, v):
        return torch.stack([library("flash", q, k, v, dropout=CHANCE) for _ in range(2)])

    q, k, v = gpu.copies([heads(2, 2, 64, WIDTH, grad=True) for _ in "qkv"])
    v.detach().copy_(torch.eye(WIDTH))
    compiled = gpu.compile(layers)
    dropped = torch.stack([compiled(q, k, v) == 0 for _ in range(2)]).double()
    unit = (dropped - CHANCE) / math.sqrt(CHANCE * (1 - CHANCE))
    bound = 6 / math.sqrt(unit.numel())
    assert abs(unit.mean()) < bound
    for dim in range(unit.ndim):
        for shift in range(1, unit.shape[dim] // 2 + 1):
            assert abs((unit * unit.roll(shift, dim)).mean()) < bound


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["CUDNN_ATTENTION", "EFFICIENT_ATTENTION", "FLASH_ATTENTION"])
@pytest.mark.parametrize(("length", "is_short"), [(128, True), (1024, False)])
def test_gradients_follow_the_mask_whether_or_not_it_is_recorded(backend, length, is_short):
    def fn(q, k, v):
        return F.scaled_dot_product_attention(q * 0.5, k, v, dropout_p=CHANCE) * 2

    engine, graphs, seen = Engine("cuda"), [], []
    q, k, v = engine.copies([heads(2, 4, length, WIDTH, grad=True) for _ in "qkv"])
    compiled, upstream = engine.compile(fn, graphs), torch.randn_like(q)
    for _ in range(8):
        with sdpa_kernel(getattr(SDPBackend, backend)):
            out = compiled(q, k, v)
        (grad,) = torch.autograd.grad(out, v, upstream)
        # The result is linear in the values, so these agree only under one mask.
        seen.append((out.float() * upstream).sum().item())
        assert (grad.float() * v).sum().item() == pytest.approx(seen[-1], abs=2)
    assert len(set(seen)) == len(seen) and max(seen) - min(seen) > 20
    report, is_own = Report.of(graphs), is_short or backend == "EFFICIENT_ATTENTION"
    calls = [call.op for call in report.library_calls if "attention" in call.op]
    splits = [split for split in report.splits if "attention" in split.op]
    assert len(calls) == (0 if is_own else 2), (calls, splits)
    assert not (is_short and splits) and (is_own or splits)
