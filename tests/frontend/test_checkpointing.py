"""Activation checkpointing: the backward pass must see the numbers that the forward pass drew."""

import functools

import pytest
import torch
import torch.nn.functional as F
from harness import LIBRARY_PRODUCTS, randn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from braze.explain.report import Report

SUMS = {"rtol": 1e-4, "atol": 1e-4}


@torch.compiler.nested_compile_region
def dropping_region(x):
    return F.dropout(x, 0.3)


# Each is linear in `x`, so at 1 its result is its own derivative.
NOISES = {
    "dropout": lambda x: F.dropout(F.dropout(x.t(), 0.3).t(), 0.3),
    "normal": lambda x: x * torch.randn_like(x) * torch.rand(x.shape, device=x.device),
    "region": lambda x: dropping_region(dropping_region(x)),
    "not lowered": lambda x: x * torch.poisson(torch.full_like(x, 9)),
}


@pytest.mark.parametrize("name", NOISES)
def test_both_passes_draw_the_same_numbers(native, name):
    def fn(x, y):
        return [checkpoint(NOISES[name], t, use_reentrant=False) for t in (x, y)]

    graphs = []
    compiled = native.compile(fn, graphs, dynamic=name != "region")  # Dynamo fails on that
    inputs = [torch.ones(24, 40, device=native.device, requires_grad=True) for _ in range(2)]
    first, second = compiled(*inputs), compiled(*inputs)
    torch.rand(9, device=native.device)
    for results in (first, second):
        grads = torch.autograd.grad([result.sum() for result in results], inputs)
        torch.testing.assert_close(list(grads), results)
    assert len(torch.stack([*first, *second]).flatten(0, 1).unique(dim=0)) == 4 * 24
    expected = {"aten.poisson.default"} if name == "not lowered" else set()
    assert {call.op for call in Report.of(graphs).fallbacks} == expected


def saved_elements(fn, *args):
    counts = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: counts.append(t.numel()) or t, lambda t: t
    ):
        fn(*args)
    return sum(counts)


def test_only_a_seed_is_saved_for_dropout(cpu):
    compiled = cpu.compile(lambda x: checkpoint(F.dropout, x, use_reentrant=False))
    x = randn(1000, grad=True)
    compiled(x)
    assert saved_elements(compiled, x) <= x.numel() + 1


def test_eager_random_replays_eagers_stream(native):
    def fn(x):
        return checkpoint(NOISES["normal"], x, use_reentrant=False).sin()

    (x,) = native.copies([randn(6, 7, grad=True)])
    seen = []
    for run in (fn, native.compile(fn, options={"eager_random": True})):
        torch.manual_seed(3)
        seen.append((result := run(x), *torch.autograd.grad(result.sum(), x)))
    torch.testing.assert_close(*seen)


def test_a_frozen_block_may_draw(native):
    def fn(x):
        return checkpoint(F.dropout, x, use_reentrant=False)

    (x,) = native.copies([torch.ones(1000)])
    assert native.compile(fn)(x).unique().tolist() == [0, 2]


def test_attention_without_dropout_stays_a_library_call(native):
    def fn(q):
        return checkpoint(
            lambda q: F.scaled_dot_product_attention(q, q, q).sin(), q, use_reentrant=False
        )

    native.matches_eager(fn, randn(1, 2, 16, 8, grad=True), rtol=1e-3, atol=1e-3)


@pytest.mark.gpu
def test_attention_with_dropout_replays_its_mask():
    def attend(q, v):
        return F.scaled_dot_product_attention(q, q, v, dropout_p=0.5).square()

    def fn(q, v):
        return checkpoint(attend, q, v, use_reentrant=False)

    q, v = (torch.randn(2, 2, 64, 32, device="cuda", requires_grad=True) for _ in range(2))
    result = torch.compile(fn, backend="braze", fullgraph=True)(q, v)
    (grad,) = torch.autograd.grad(result.sum(), v)
    # The result is homogeneous of degree 2 in `v`, under one and the same mask.
    torch.testing.assert_close((grad * v).sum(), 2 * result.sum(), rtol=1e-3, atol=0)


@pytest.mark.parametrize("saves_matmuls", [False, True])
def test_selective_checkpointing_follows_its_policy(native, saves_matmuls):
    def policy(context, op, *args, **kwargs):
        saves = saves_matmuls and op is torch.ops.aten.mm.default
        return CheckpointPolicy.MUST_SAVE if saves else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)

    def fn(x, w):
        block = lambda x: ((x @ w).sin() @ w).sigmoid()  # noqa: E731
        return checkpoint(block, x, use_reentrant=False, context_fn=contexts)

    args = randn(4, 8, grad=True), randn(8, 8, grad=True)
    report = native.matches_eager(fn, *args, options=LIBRARY_PRODUCTS, **SUMS)
    assert sum(call.phase == "backward" for call in report.library_calls) == (
        4 if saves_matmuls else 6
    )
