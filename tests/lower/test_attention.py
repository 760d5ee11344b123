"""On a CPU, attention is one kernel however it is written, and never stores all its scores."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from harness import randn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from braze.hardware import host_cpu

pytestmark = pytest.mark.skipif(not host_cpu().features, reason="only x86 has these kernels")

LIMITS = {"rtol": 1e-5, "atol": 1e-5}


def heads(batch, count, length, width=24, grad=False):
    """Laid out as a projection leaves them."""
    return randn(batch, length, count, width).transpose(1, 2).requires_grad_(grad)


def by_hand(q, k, v, mask):
    scores = torch.tanh(q @ k.mT / math.sqrt(q.shape[-1]) / 5) * 5
    return (scores.masked_fill(mask, -math.inf).softmax(-1) @ v).transpose(1, 2).flatten(2)


def math_path(q, k, v, mask):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, k, v, ~mask)


def is_fused(report, kernels=1):
    return not report.library_calls and len(report.kernels) == kernels


def masks(batch, queries, keys):
    mask = torch.rand(batch, 1, queries, keys) < 0.3
    mask[0, 0, 1] = True  # which is NaN by hand, and zero in torch's own attention
    return mask


def test_attention_written_by_hand(cpu):
    args = heads(2, 3, 53), heads(2, 3, 301), heads(2, 3, 301, 70), masks(2, 53, 301)
    assert is_fused(cpu.matches_eager(by_hand, *args, **LIMITS))


def test_the_math_path_scales_its_operands_first(cpu):
    args = heads(2, 3, 13), heads(2, 3, 19), heads(2, 3, 19), masks(2, 13, 19)
    assert is_fused(cpu.matches_eager(math_path, *args, **LIMITS), kernels=3)


def test_the_math_path_in_bfloat16_widens_its_operands_first(cpu):
    qkv = (heads(2, 3, n).bfloat16() for n in (13, 19, 19))
    assert not cpu.matches_eager(
        math_path, *qkv, masks(2, 13, 19), rtol=2**-7, atol=1e-4
    ).library_calls


def test_any_sizes_need_one_compile(cpu):
    def args(batch, queries, keys, width):
        qkv = (heads(batch, 3, n, width) for n in (queries, keys, keys))
        return *qkv, masks(batch, queries, keys)

    calls = [args(2, 20, 40, 16), args(5, 310, 2, 7), args(4, 2, 700, 300)]
    assert is_fused(cpu.matches_eager(by_hand, *calls[0], then=calls[1:], dynamic=True, **LIMITS))


@pytest.mark.parametrize("is_causal", [False, True])
def test_grouped_heads_with_gradients(cpu, is_causal):
    def fn(q, k, v, mask):
        mask = None if is_causal else ~mask
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, enable_gqa=True)

    qkv = heads(2, 4, 37, grad=True), heads(2, 2, 45, grad=True), heads(2, 2, 45, grad=True)
    report = cpu.matches_eager(fn, *qkv, masks(2, 37, 45), **LIMITS)
    assert not report.library_calls


def test_one_query_against_a_cache_that_is_written_first(cpu):
    def step(q, k, v, keys, values, position):
        keys.index_copy_(2, position, k)
        values.index_copy_(2, position, v)
        seen = torch.arange(keys.shape[2]) <= position
        shared = (x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (keys, values))
        return F.scaled_dot_product_attention(q, *shared, seen[None])

    args = heads(3, 4, 1), heads(3, 2, 1), heads(3, 2, 1), randn(3, 2, 40, 24), randn(3, 2, 40, 24)
    report = cpu.matches_eager(step, *args, torch.tensor([17]), **LIMITS)
    assert not report.library_calls
    assert not any("clone" in k.name and "multiply" not in k.source for k in report.kernels)


def test_weights_that_are_wanted_too_are_stored(cpu):
    def fn(q, k, v, bias):
        weights = torch.addmm(bias, q, k.t(), alpha=0.3).softmax(-1)
        return (weights @ v).relu(), weights

    args = randn(30, 8), randn(33, 8), randn(33, 5), randn(33)
    assert is_fused(cpu.matches_eager(fn, *args, **LIMITS))


def test_no_product_moves_past_a_write_to_its_operand(cpu):
    def fn(q, k, v):
        scores = q @ k.t()
        k.mul_(2)
        weights = scores.softmax(-1)
        return torch.addmm(weights.amax(-1, keepdim=True), weights, v + k)

    cpu.matches_eager(fn, randn(30, 8), randn(33, 8), randn(33, 8), **LIMITS)


def test_a_row_statistic_does_not_overwrite_what_the_second_product_reads(cpu):
    def fn(q, k, v, x):
        gate, scores = x @ x[:1].t(), q @ k.t()
        return scores.softmax(-1) @ v * gate, scores.amax(-1, keepdim=True) + gate

    cpu.matches_eager(fn, randn(30, 8), randn(33, 8), randn(33, 20), randn(30, 3), **LIMITS)


def test_two_attentions_over_the_same_scores_store_none(cpu):
    def fn(x, v):
        return F.scaled_dot_product_attention(x, x, x) - F.scaled_dot_product_attention(x, x, v)

    report = cpu.matches_eager(fn, heads(1, 1, 2100, 8), heads(1, 1, 2100, 8))
    assert not report.library_calls and len(report.kernels) == 3
    assert max(kernel.bytes for kernel in report.kernels) < 2100 * 2100


def test_a_softmax_along_the_queries_is_no_chain(cpu):
    args = randn(2, 32, 8), randn(2, 32, 8), randn(2, 32, 8)
    cpu.matches_eager(lambda q, k, v: (q @ k.mT).softmax(1) @ v, *args, **LIMITS)
    cpu.matches_eager(lambda q, k, v: (q @ k.mT).softmax(2).mT @ v, *args, **LIMITS)


def test_fewer_values_than_keys_are_left_to_the_library(cpu):
    def fn(q, k):
        return F.scaled_dot_product_attention(q, k, k[:, :, :20].neg())

    assert len(cpu.matches_eager(fn, heads(1, 2, 30), heads(1, 2, 40)).library_calls) == 1


@pytest.mark.parametrize(
    "mask",
    [
        lambda seen, slopes: seen,
        lambda seen, slopes: slopes * (torch.arange(40) - torch.arange(40)[:, None]).abs(),
        lambda seen, slopes: torch.where(seen, slopes, -1e4),
    ],
    ids=["boolean", "alibi", "both"],
)
def test_a_computed_mask_is_never_stored(cpu, mask):
    def fn(q, seen, slopes):
        return F.scaled_dot_product_attention(q, q, q, mask(seen, slopes))

    args = heads(2, 3, 40, 8), torch.rand(2, 3, 40, 40) < 0.7, -torch.rand(1, 3, 1, 1)
    assert len(cpu.matches_eager(fn, *args, **LIMITS).kernels) == 1


def test_a_mask_is_read_before_its_source_changes(cpu):
    def fn(q, bias):
        mask = bias * 2
        bias.add_(q[0, 0, :, :1])
        return F.scaled_dot_product_attention(q, q, q, mask)

    cpu.matches_eager(fn, heads(1, 2, 20, 8), randn(20, 20), **LIMITS)


def test_only_the_log_sum_exp_may_be_used(cpu):
    op = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    cpu.matches_eager(lambda q: op(q, q, q)[1] * 2, heads(1, 2, 20, 8), **LIMITS)


@pytest.mark.parametrize(("width", "mask"), [(4, None), (16, None), (8, (20, 7))])
def test_operands_whose_sizes_do_not_fit_raise_as_in_eager(cpu, width, mask):
    def fn(q, k, mask):
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, k, attn_mask=mask)

    args = heads(1, 2, 20, width), heads(1, 2, 20, 8), mask and randn(*mask)
    with pytest.raises(RuntimeError) as eagers:
        fn(*args)
    with pytest.raises(RuntimeError, match=re.escape(str(eagers.value)[:30])):
        cpu.compile(fn)(*args)


def test_products_of_different_dtypes_are_not_chained(cpu):
    def fn(q, v):
        return (q @ q.t()).softmax(-1).double() @ v

    cpu.matches_eager(fn, randn(30, 8), randn(30, 8, dtype=torch.float64), **LIMITS)


BANDS = {
    "window": lambda b, i, j: (i >= j) & (i - j < 70),
    "padding": lambda b, i, j: (j < 130 + 150 * b) & (i >= 0),
    "documents": lambda b, i, j: (i + 40 * b) // 110 == j // 110,
    "masked rows": lambda b, i, j: (j > 200) & (i > 170) & (b >= 0),
}


@pytest.mark.parametrize(("name", "dynamic"), [*((x, False) for x in BANDS), ("documents", True)])
def test_a_mask_hides_whole_stretches_of_keys(cpu, name, dynamic):
    def args(queries, keys):
        return heads(2, 4, queries), heads(2, 2, keys)

    def fn(q, k):
        grid = torch.meshgrid(*map(torch.arange, (2, q.shape[2], k.shape[2])), indexing="ij")
        return F.scaled_dot_product_attention(
            q, k, -k, BANDS[name](*grid)[:, None], enable_gqa=True
        )

    later = [args(515, 500), args(9, 7)] * dynamic
    report = cpu.matches_eager(fn, *args(330, 333), then=later, **LIMITS)
    assert not report.library_calls


@pytest.mark.parametrize("form", ["causal", "mask", "flex"])
def test_hidden_keys_are_never_read(cpu, form):
    """So NaN in the last of them reaches only the last rows."""
    q, k, v = (heads(1, 2, 1030) for _ in range(3))
    blocks = create_block_mask(lambda b, h, i, j: i >= j, None, None, 1030, 1030, device="cpu")
    forms = {
        "causal": lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True),
        "mask": lambda *qkv: F.scaled_dot_product_attention(
            *qkv, torch.ones(1030, 1030).tril() > 0
        ),
        "flex": lambda *qkv: flex_attention(*qkv, block_mask=blocks),
    }
    compiled, want = cpu.compile(forms[form]), forms["causal"](q, k, v)
    torch.testing.assert_close(compiled(q, k, v), want, **LIMITS)
    v[:, :, -1] = math.nan
    torch.testing.assert_close(compiled(q, k, v)[:, :, :700], want[:, :, :700], **LIMITS)


@pytest.mark.parametrize(
    ("name", "dynamic"),
    [
        ("documents", False),
        *(pytest.param(x, False, marks=pytest.mark.slow) for x in ("padding", "masked rows")),
        *(pytest.param(x, True, marks=pytest.mark.slow) for x in ("window", "causal")),
    ],
)
def test_each_gradient_of_long_attention_is_a_chain(cpu, untuned_library, name, dynamic):
    def args(queries, keys):
        grid = torch.meshgrid(*map(torch.arange, (2, queries, keys)), indexing="ij")
        mask = None if name == "causal" else BANDS[name](*grid)[:, None]
        qk = heads(2, 4, queries, grad=True), heads(2, 2, keys, grad=True)
        return *qk, mask[:, :, :1] if name == "padding" else mask

    def fn(q, k, mask):
        return F.scaled_dot_product_attention(
            q, k, k.cos(), mask, is_causal=mask is None, enable_gqa=True
        )

    later = [args(610, 530), args(9, 20), args(40, 700)] * dynamic
    assert not cpu.matches_eager(fn, *args(301, 555), then=later, **LIMITS).library_calls


@pytest.mark.parametrize("form", ["causal", pytest.param("mask", marks=pytest.mark.slow)])
def test_the_backward_pass_never_reads_what_is_hidden(cpu, untuned_library, form):
    """A NaN in the first query's gradient reaches no late key, nor one in the last value an early
    query."""

    def fn(q, k, v):
        mask = torch.ones(1030, 1030).tril() > 0 if form == "mask" else None
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)

    qkv, upstream = [heads(1, 1, 1030, grad=True) for _ in "qkv"], heads(1, 1, 1030)
    want = torch.autograd.grad(fn(*qkv), qkv, upstream)
    compiled, spoilt = cpu.compile(fn), upstream.index_fill(2, torch.tensor(0), math.nan)
    for got, wanted in zip(torch.autograd.grad(compiled(*qkv), qkv, spoilt), want, strict=True):
        torch.testing.assert_close(got[:, :, 400:], wanted[:, :, 400:], **LIMITS)
    qkv[2].detach()[:, :, -1] = math.nan
    (got,) = torch.autograd.grad(compiled(*qkv), qkv[0], upstream)
    torch.testing.assert_close(got[:, :, :700], want[0][:, :, :700], **LIMITS)


def test_a_tuned_library_keeps_the_gradient_of_long_causal_attention(cpu, monkeypatch):
    def fn(x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=True)

    monkeypatch.setattr("braze.lower.attention.blocked_gradients.has_tuned_library", lambda _: True)
    (call,) = cpu.matches_eager(fn, heads(1, 1, 600, 8, grad=True), **LIMITS).library_calls
    assert "backward" in call.op
