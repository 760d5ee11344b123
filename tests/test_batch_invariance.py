"""Under `batch_invariant`, a row's result has the same bits in any batch."""

import math
from dataclasses import replace
from fractions import Fraction

import pytest
import torch
import torch.nn.functional as F
from attending import library
from harness import LEVELS, Level, randn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils._pytree import tree_leaves

import braze
from braze.errors import OptionError

INVARIANT = {"batch_invariant": True}
BATCHES = (1, 2, 7, 64)
slow = pytest.mark.slow_on_cpu


def assert_same_bits(got, want):
    for a, b in zip(tree_leaves(got), tree_leaves(want), strict=True):
        bits = (x.detach().reshape(-1).contiguous().view(torch.uint8) for x in (a, b))
        assert torch.equal(*bits), f"{(a != b).sum()} of {a.numel()} differ"


def assert_invariant(engine, fn, *batched, shared=(), sizes=BATCHES, dynamic=True, **limits):
    """Each static batch is other rows in another order. Then one graph takes all the sizes."""
    batched, shared = engine.copies((batched, shared))

    def run(compiled, rows):
        operands = [x[rows] for x in batched]
        for x in (x for x in operands if x.ndim == 4):
            torch._dynamo.mark_static(x, (1, 3))  # attention's kernels need to know their heads
        return tree_leaves(compiled(*operands, *shared))

    with torch.no_grad():
        every = torch.arange(count := len(batched[0]))
        whole = run(static := engine.compile(fn, dynamic=False, options=INVARIANT), every)
        for size in (size for size in sizes if size < count):
            rows = torch.randperm(count)[:size]
            assert_same_bits(run(static, rows), [x[rows] for x in whole])
        torch._dynamo.reset()
        symbolic = engine.compile(fn, dynamic=True, options=INVARIANT)
        for size in (size for size in sizes if dynamic and size > 1):
            rows = torch.randperm(count)[:size]
            assert_same_bits(run(symbolic, rows), [x[rows] for x in whole])
        torch.testing.assert_close(whole, run(fn, every), equal_nan=True, **limits)


def limits(dtype):
    return dict.fromkeys(("rtol", "atol"), 1e-4 if dtype is torch.float32 else 4e-2)


def statistics(x):
    spread = F.layer_norm(x, x.shape[1:]), x.softmax(1), x.log_softmax(1), x.var(1)
    return *spread, x.sum(1), x[:, :5].mean(1), x.abs().cumsum(1)


def test_norms_and_reductions(engine):
    assert_invariant(engine, statistics, randn(7, 70), sizes=(1, 3))


@slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("length", [1001, 150_000])
def test_rows_that_a_small_batch_splits(native, dtype, length):
    x = randn(64, length, dtype=dtype)
    close = {"rtol": 1e-3 if dtype is torch.float32 else 0.3, "atol": 1e-2}  # eager's cumsum drifts
    assert_invariant(native, statistics, x, sizes=(1, 7), **close)


def test_sums_across_memory(native):
    def fn(x):
        return x.sum(1), F.group_norm(x, 2)

    assert_invariant(native, fn, randn(9, 40, 33), sizes=(1,), dynamic=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_sum_is_rounded_once(engine, dtype):
    x, facts = torch.randn(7, 40, dtype=dtype), torch.finfo(dtype)
    x[0] *= facts.max / 64
    x[1] *= facts.tiny / 16
    x[2, :2] = torch.tensor([64, -64])
    x[3] = -0.0
    x[4, 3] = x[5, 3] = math.inf
    x[5, 9], x[6, 9] = -math.inf, math.nan
    compiled = engine.compile(lambda x: (x.sum(1), x.cumsum(1)), options=INVARIANT)
    total, running = (y.cpu() for y in compiled(x.to(engine.device)))
    exact = [float(sum(map(Fraction, row))) for row in x[:4].tolist()]
    want = torch.tensor([*exact, math.inf, math.nan, math.nan], dtype=dtype)
    rtol = 0 if dtype is torch.float32 else 1e-15
    torch.testing.assert_close(total, want, rtol=rtol, atol=0, equal_nan=True)
    assert not total[3].signbit()
    torch.testing.assert_close(running[2:], x[2:].cumsum(1), equal_nan=True)


def layers(x, w, bias):
    """The last token is contiguous only in a batch of one, and torch then picks another op."""
    return F.gelu(F.linear(x, w, bias)), F.linear(x[:, -1:], w, bias), x[:, 0] @ w[0]


@pytest.mark.parametrize("dtype", [pytest.param(torch.float32, marks=slow), torch.bfloat16])
def test_products(native, dtype):
    w, bias = randn(80, 600, dtype=dtype) / 32, randn(80, dtype=dtype)
    x = randn(64, 3, 600, dtype=dtype)
    assert_invariant(native, layers, x, shared=(w, bias), sizes=(1, 7), **limits(dtype))


def test_products_on_the_matrix_units(gpu):
    x, w, bias = (randn(*shape, dtype=torch.half) for shape in ((3, 2, 96), (24, 96), (24,)))
    assert_invariant(gpu, layers, x, shared=(w, bias), sizes=(1,), dynamic=False, **limits(x.dtype))


@slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("k", "n"), [(2048, 2048), (16384, 40), (1001, 333), (64, 4096)])
def test_products_whose_templates_follow_the_batch(native, dtype, k, n):
    x, w = randn(2048, k, dtype=dtype), randn(n, k, dtype=dtype) / math.sqrt(k)
    assert_invariant(
        native, F.linear, x, shared=(w, w[:, 0].clone()), sizes=(1, 300), **limits(dtype)
    )


@pytest.mark.slow
@pytest.mark.parametrize("level", LEVELS[1:], ids=lambda cpu: str(cpu.vector_bytes))
def test_every_instruction_set(level):
    def fn(x, w):
        return statistics(F.linear(x, w))

    engine, w = Level("c", replace(level, cores=16)), randn(80, 300) / 16
    assert_invariant(engine, fn, randn(64, 300), shared=(w,), **limits(w.dtype))


@slow
def test_convolutions(native):
    def fn(x, w, depthwise):
        return F.conv2d(F.conv2d(x, w).relu(), depthwise, padding=1, groups=32).mean((2, 3))

    dtype = torch.float32 if native.device == "cpu" else torch.bfloat16
    x, w = randn(16, 16, 12, 12, dtype=dtype), randn(32, 16, 3, 3, dtype=dtype) / 12
    shared = (w, randn(32, 1, 3, 3, dtype=dtype))
    assert_invariant(native, fn, x, shared=shared, sizes=(1, 7), dynamic=False, **limits(dtype))


def test_ties_are_broken_by_position(native):
    x = torch.randint(0, 9, (4, 300)).float().to(native.device)
    compiled = native.compile(lambda x: (x.topk(40), x.sort(0)), options=INVARIANT)
    best = [y[:, :40] for y in x.sort(descending=True, stable=True)]
    assert_same_bits(compiled(x), (best, x.sort(dim=0, stable=True)))


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def padded(q, k, v, first):
    seen = torch.arange(k.shape[2], device=k.device) >= first.view(-1, 1, 1, 1)
    return F.scaled_dot_product_attention(q, k, v, attn_mask=seen.expand(-1, 1, q.shape[2], -1))


def written_out(q, k, v):
    return (q @ k.mT / 8).softmax(-1) @ v


@slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("fn", "queries", "keys"),
    [
        (causal, 330, 330),
        (causal, 9, 9),
        (padded, 1, 1504),
        (padded, 70, 608),
        (written_out, 40, 300),
    ],
)
def test_attention(native, dtype, fn, queries, keys):
    operands = [
        randn(64, 2, n, 128 if keys < 64 else 64, dtype=dtype) for n in (queries, keys, keys)
    ]
    operands += [torch.randint(0, keys, (64,))] * (fn is padded)
    assert_invariant(native, fn, *operands, sizes=(1, 7), **limits(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_ignores_the_keys_after_a_row(engine, dtype):
    """So padding on the right changes nothing, and decoding gives what a prefill does."""

    def attend(q, k, v, is_causal):
        if engine.name == "interpreter":
            return library("efficient", q, k, v, is_causal=is_causal)
        return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal)

    q, k, v = engine.copies([randn(2, 1, 150, 32, dtype=dtype) for _ in range(3)])
    compiled = engine.compile(attend, dynamic=False, options=INVARIANT)
    whole = compiled(q, k, v, True)
    torch.testing.assert_close(whole, causal(q, k, v), **limits(q.dtype))
    step = compiled(q[1:, :, 139:140], k[1:, :, :140], v[1:, :, :140], False)
    assert_same_bits(step, whole[1:, :, 139])


@slow
def test_flex_attention(native):
    mask = create_block_mask(
        lambda b, h, i, j: (i - j).abs() < 99, None, None, 512, 512, native.device
    )

    def fn(q, k, v):
        return flex_attention(q, k, v, lambda score, *_: score.tanh(), mask)

    dtype = torch.float32 if native.device == "cpu" else torch.bfloat16
    operands = [randn(7, 2, 512, 64, dtype=dtype) for _ in range(3)]
    assert_invariant(native, fn, *operands, sizes=(1, 2), dynamic=False, **limits(dtype))


def llama(device, dtype, attention="sdpa"):
    from transformers import LlamaConfig, LlamaForCausalLM

    widths = {"hidden_size": 256, "intermediate_size": 704, "vocab_size": 1000}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "attn_implementation": attention}
    config = LlamaConfig(**widths, **heads, num_hidden_layers=2, use_cache=False)
    return LlamaForCausalLM(config).to(device, dtype).eval()


@slow
@pytest.mark.parametrize(
    ("dtype", "attention"),
    [(torch.float32, "sdpa"), (torch.bfloat16, "sdpa"), (torch.bfloat16, "eager")],
)
def test_a_llama(native, dtype, attention):
    model, ids = llama(native.device, dtype, attention), torch.randint(0, 1000, (64, 70))
    seen = torch.arange(70) >= torch.randint(0, 60, (64, 1))

    def log_probabilities(ids, seen):
        logits = model(ids, attention_mask=seen).logits * seen[..., None]
        return logits, logits.float().log_softmax(-1)

    assert_invariant(native, log_probabilities, ids, seen, **limits(dtype))


@slow
def test_a_mixture_of_experts(native):
    """One token has fewer rows than there are experts, and 64 have more."""
    from transformers import MixtralConfig, MixtralForCausalLM

    widths = {"hidden_size": 128, "intermediate_size": 192, "vocab_size": 100, "use_cache": False}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    model = MixtralForCausalLM(MixtralConfig(**widths, **heads, num_hidden_layers=1))
    model, ids = model.to(native.device, torch.bfloat16).eval(), torch.randint(0, 100, (64, 1))
    close = {"rtol": 0, "atol": 0.2}  # rounding may pick another expert than in eager
    assert_invariant(native, lambda x: model(x).logits, ids, sizes=(1, 7), dynamic=False, **close)


def test_a_grouped_product(engine):
    x, w = randn(40, 64, dtype=torch.bfloat16), randn(3, 32, 64, dtype=torch.bfloat16)
    ends = [torch.tensor(each, dtype=torch.int32) for each in ([9, 30, 40], [0, 1, 1])]
    x, w, ends = engine.copies((x, w, ends))
    compiled = engine.compile(lambda x, ends: torch._grouped_mm(x, w.mT, ends), options=INVARIANT)
    whole = compiled(x, ends[0])
    torch.testing.assert_close(whole[9:30], x[9:30] @ w[1].T)
    assert_same_bits(compiled(x[20:21], ends[1]), whole[20])


@slow
def test_a_trainer_finds_the_samplers_probabilities(native):
    """The sampler has no gradients, one sequence, and only the tokens so far."""
    model, ids = llama(native.device, torch.bfloat16), torch.randint(0, 1000, (7, 90))

    def log_probabilities(ids):
        return model(ids).logits.float().log_softmax(-1)

    compiled = native.compile(log_probabilities, dynamic=False, options=INVARIANT)
    trained = compiled(ids := ids.to(native.device))
    with torch.no_grad():
        assert_same_bits(compiled(ids[3:4, :41]), trained[3:4, :41])
    weights = list(model.parameters())
    got, want = (
        torch.autograd.grad(y[..., 0].mean(), weights) for y in (trained, log_probabilities(ids))
    )
    for a, b in zip(got, want, strict=True):
        assert (a - b).float().norm() <= 0.05 * b.float().norm()


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: torch.linalg.matrix_exp(x), "runs in a library.*\n.*matrix_exp"),
        (lambda x: x.double() @ x.double(), "runs in a library.*\naten.mm.* at .*test_batch_inv"),
        (lambda x: x.prod(1), "order that may depend on the sizes:\naten.prod"),
    ],
)
def test_an_op_that_cannot_keep_the_promise_is_refused(cpu, fn, message):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=message):
        cpu.compile(fn, options=INVARIANT)(randn(20, 20))


def test_atomic_additions_are_refused(gpu):
    x, ids = gpu.copies((randn(20, 8), torch.randint(0, 20, (20,))))
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="index_add"):
        gpu.compile(lambda x, ids: x.index_add(0, ids, x), options=INVARIANT)(x, ids)


def test_the_options_that_it_settles():
    options = braze.Options(batch_invariant=True, autotune=True)
    assert options.exact_rounding and not options.autotune
    with pytest.raises(OptionError, match="takes no provider"):
        braze.Options(batch_invariant=True, matmul_provider=braze.matmul.standard_choices)
