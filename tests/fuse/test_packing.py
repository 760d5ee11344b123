"""Foreach ops and other independent kernels share launches; a cat is written by its producers."""

import copy

import pytest
import torch
import torch.nn.functional as F
from harness import LIBRARY_PRODUCTS, randn

from braze.explain.report import Report
from braze.fuse import packing

SHAPES = [(3,), (5, 7), (64,), (33, 40), (2, 3, 4), (1100,), (9,), (16, 16)]


def tensors(count=None):
    return [randn(*SHAPES[k % len(SHAPES)]) for k in range(count or len(SHAPES))]


@pytest.mark.parametrize("dynamic", [False, True])
def test_foreach_ops_fuse_with_their_neighbours_in_one_launch(engine, dynamic):
    def fn(xs, ys):
        return [z.tanh() for z in torch._foreach_add([x * 2 for x in xs], ys, alpha=0.5)]

    report = engine.matches_eager(fn, tensors(), tensors(), dynamic=dynamic)
    assert len(report.kernels) == 1


def test_members_may_differ_in_their_constants(engine):
    factors = [0.5, -3.0, 1e30, float("inf"), 2.5, -0.0, 7.0, 1.5]
    report = engine.matches_eager(lambda xs: torch._foreach_mul(xs, factors), tensors())
    assert len(report.kernels) == 1


def test_members_may_be_unaligned_and_updated_in_place(engine):
    flat = randn(400)
    views = [flat[start : start + n] for start, n in ((1, 30), (33, 64), (100, 7), (113, 200))]
    compiled = engine.compile(lambda xs: torch._foreach_add_(xs, 2.0))
    compiled(engine.copies([view.clone() for view in views]))
    moved = engine.copies([flat, *views])
    compiled(moved[1:])
    torch._foreach_add_(views, 2.0)
    torch.testing.assert_close(moved[0].cpu(), flat)


def test_a_consumer_of_several_members(engine):
    def fn(xs):
        ys = torch._foreach_exp(xs)
        return ys, ys[0] + ys[1].t(), ys[2] * ys[3].sum(), ys[4] - ys[5]

    engine.matches_eager(fn, [randn(12, 12) for _ in range(8)], rtol=1e-5, atol=1e-4)


def test_kernels_that_depend_on_each_other_are_not_packed(engine):
    def fn(x):
        found = [x]
        for _ in range(6):
            found.append(found[-1].t().softmax(1))
        return found[1:]

    assert len(engine.matches_eager(fn, randn(12, 12)).kernels) == 6


def test_the_casts_of_all_layers_biases_share_a_launch(engine):
    def fn(x, weights, biases):
        for weight, bias in zip(weights, biases, strict=True):
            x = F.linear(x, weight.float(), bias.float())
        return x

    weights = [randn(512, 512, dtype=torch.float64) / 23 for _ in range(5)]
    biases = [randn(512, dtype=torch.float64) for _ in weights]
    settings = {"options": LIBRARY_PRODUCTS, "rtol": 1e-4, "atol": 1e-4}
    report = engine.matches_eager(fn, randn(4, 512), weights, biases, **settings)
    assert len(report.kernels) == len(weights) + 1


def test_a_bad_index_in_any_member_is_reported(cpu):
    compiled = cpu.compile(lambda xs: [x // (x - 3) for x in xs])
    xs = [torch.arange(4, 9 + k) for k in range(6)]
    compiled(xs)
    xs[4][2] = 3
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(xs)


def test_clipping_gradients(engine):
    def clip(grads):
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads)))
        torch._foreach_mul_(grads, (1 / (norm + 1e-6)).clamp(max=1))
        return norm

    assert len(engine.matches_eager(clip, tensors(32)).kernels) == 4


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW"])
def test_an_optimizer_step_is_a_few_launches(native, name):
    ours = [torch.nn.Parameter(x) for x in native.copies(tensors(16))]
    theirs = copy.deepcopy(ours)
    settings = {"lr": 0.1, "foreach": True} | ({"momentum": 0.9} if name == "SGD" else {})
    first, second = (getattr(torch.optim, name)(p, **settings) for p in (ours, theirs))
    graphs = []
    step = native.compile(first.step, graphs, fullgraph=False)
    for _ in range(3):
        for a, b in zip(ours, theirs, strict=True):
            b.grad = torch.randn_like(b)
            a.grad = b.grad.clone()
        step()
        second.step()
    torch.testing.assert_close(ours, theirs)
    assert len(Report.of(graphs[-1:]).kernels) <= 3


@pytest.mark.parametrize("dynamic", [False, True])
def test_reductions_write_their_pieces_of_a_cat(engine, dynamic):
    def fn(x, y):
        return torch.cat([x.softmax(1), F.layer_norm(y, y.shape[1:])], 1)

    report = engine.matches_eager(fn, randn(6, 20), randn(6, 33), dynamic=dynamic)
    assert len(report.kernels) == 2


def test_a_cat_of_many_pieces_feeds_any_reader(engine):
    def fn(xs, w, rows):
        joined = torch.cat([x.sin() for x in xs])
        return joined @ w, joined.t().cos(), torch.cat(xs).index_fill(0, rows, 2.0)

    args = [randn(2 + k, 10) for k in range(12)], randn(10, 4), torch.tensor([0, 40])
    engine.matches_eager(fn, *args, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW"])
def test_a_thousand_tensors_are_clipped_and_stepped_in_a_handful_of_launches(native, name):
    sizes = [9 + k * 37 % 5000 if k % 100 else 300_000 + k for k in range(1000)]
    ours = [torch.nn.Parameter(x) for x in native.copies([randn(n) for n in sizes])]
    theirs, graphs = copy.deepcopy(ours), []
    for a, b in zip(ours, theirs, strict=True):
        a.grad = torch.randn_like(a)
        b.grad = a.grad.clone()
    first, second = (getattr(torch.optim, name)(p, lr=0.1, foreach=True) for p in (ours, theirs))
    native.compile(torch.nn.utils.clip_grad_norm_, graphs, fullgraph=False)(ours, 1.0)
    torch.nn.utils.clip_grad_norm_(theirs, 1.0)
    native.compile(first.step, graphs, fullgraph=False)()
    second.step()
    torch.testing.assert_close(ours, theirs)
    assert 3 <= len(Report.of(graphs).kernels) <= 8


def test_large_kernels_are_packed_only_with_those_of_a_like_width(cpu, monkeypatch):
    monkeypatch.setattr(packing, "ANY_WIDTH_BYTES", 1000)
    pairs = [(randn(50, width), randn(width)) for width in (20, 24, 28, 32, 700)]
    report = cpu.matches_eager(lambda pairs: [x * w for x, w in pairs], pairs)
    assert len(report.kernels) == 2
