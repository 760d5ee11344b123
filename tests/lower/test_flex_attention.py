"""`flex_attention`, against attention written out in full."""

import pytest
import torch
from harness import Engine, observe, randn
from torch.nn.attention import flex_attention as flex

from braze.explain.report import Report

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(autouse=True)
def differentiable_on_the_cpu(monkeypatch):
    """torch refuses, for want of a kernel of its own."""
    monkeypatch.setattr(flex, "_validate_device", lambda *tensors: None)


def written_out(q, k, v, score_mod, mask_mod):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = (q.float() @ k.float().mT) / q.shape[-1] ** 0.5
    places = torch.meshgrid(
        *(torch.arange(n, device=q.device) for n in scores.shape), indexing="ij"
    )
    seen = mask_mod(*places)
    any_seen = seen.any(-1, keepdim=True)
    scores = score_mod(scores, *places).masked_fill(~seen & any_seen, -torch.inf)
    logs = scores.logsumexp(-1).masked_fill(~any_seen[..., 0], -torch.inf)
    return (scores.softmax(-1) * any_seen).to(q.dtype) @ v, logs


def check(engine, mods, calls, *, tolerances=CLOSE, fallbacks=(), block=128, **settings):
    """`mods` makes the score and mask functions from the arguments after q, k and v."""

    def fn(q, k, v, blocks, *captured):
        out, extra = flex.flex_attention(
            q,
            k,
            v,
            mods(*captured)[0],
            blocks,
            enable_gqa=True,
            return_aux=flex.AuxRequest(lse=True),
        )
        return out, extra.lse

    def compiled_with_blocks(q, k, v, *captured):
        shape = (q.shape[0], None, q.shape[2], k.shape[2])
        blocks = flex.create_block_mask(
            mods(*captured)[1], *shape, device=q.device, BLOCK_SIZE=block
        )
        return compiled(q, k, v, blocks, *captured)

    graphs = []
    compiled = engine.compile(fn, graphs, **settings)
    for call in calls:
        engine.agree(
            compiled_with_blocks,
            lambda q, k, v, *rest: written_out(q, k, v, *mods(*rest)),
            call,
            **tolerances,
        )
    report = Report.of(graphs)
    assert {call.op for call in report.fallbacks} == set(fallbacks), report.details()
    return report


def qkv(batch, heads, queries, keys, *, shared_heads=None, shared_batch=None, **settings):
    kv = (shared_batch or batch, shared_heads or heads, keys)
    return [
        randn(*shape, **settings) for shape in [(batch, heads, queries, 16), (*kv, 16), (*kv, 32)]
    ]


def capped_and_causal():
    return (
        lambda s, b, h, i, j: (s / 3).tanh() * 3 - (i - j) * (h + 1) / 8
    ), lambda b, h, i, j: i >= j


def test_score_and_mask_functions_are_fused_into_kernels(engine):
    report = check(engine, capped_and_causal, [qkv(2, 2, 9, 9)])
    assert any("tanh" in kernel.source for kernel in report.kernels)


def test_grouped_heads_and_any_length_in_both_passes(native):
    calls = [qkv(2, 4, m, n, shared_heads=2, grad=True) for m, n in [(9, 12), (21, 7)]]
    check(native, capped_and_causal, calls, dynamic=True)


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_captured_tensors_get_gradients_and_rows_may_be_empty(engine, is_deterministic):
    def mods(bias, scale, lengths):
        return (
            lambda s, b, h, i, j: s * scale + bias[h, i - j]
        ), lambda b, h, i, j: j < lengths[b] - i

    captured = randn(2, 12, grad=True), torch.tensor(0.7), torch.tensor([3, 20])
    torch.use_deterministic_algorithms(is_deterministic, warn_only=True)
    try:
        report = check(engine, mods, [[*qkv(2, 2, 6, 10, shared_batch=1, grad=True), *captured]])
    finally:
        torch.use_deterministic_algorithms(False)
    assert engine.name == "c" or not report.library_calls


@pytest.mark.slow_on_cpu
def test_gradients_of_captured_tensors_repeat_whatever_their_indices(gpu):
    def mods(by_head, by_query, by_key, dense, table):
        def score(s, b, h, i, j):
            return s * by_head[h] * by_query[i] + by_key[b, j] + dense[h, i, j] + table[i - j]

        return score, lambda b, h, i, j: i >= j

    shapes = (2,), (70,), (2, 90), (2, 70, 90), (160,)
    call = [*qkv(2, 2, 70, 90, grad=True), *(randn(*x, grad=True) for x in shapes)]
    check(gpu, mods, [call], block=32, tolerances={"rtol": 1e-4, "atol": 1e-3})
    if gpu.name == "cuda":
        compiled = gpu.compile(lambda *x: flex.flex_attention(*x[:3], mods(*x[3:])[0]))
        first, *others = (observe(compiled, gpu.copies(call))["gradient"] for _ in range(5))
        torch.testing.assert_close(others, [first] * 4, rtol=0, atol=0)


def test_a_learned_bias_and_scale_over_several_tiles(engine):
    def mods(bias, scale):
        return (lambda s, b, h, i, j: s * scale + bias[h, (i - j) // 8]), sinks_and_window()[1]

    captured = randn(2, 20, grad=True), torch.tensor(0.7, requires_grad=True)
    call = [*qkv(1, 2, 150, 140, grad=True), *captured]
    check(engine, mods, [call], block=32, tolerances={"rtol": 1e-4, "atol": 1e-3})


def test_bfloat16(native):
    call = qkv(1, 2, 16, 16, dtype=torch.bfloat16, grad=True)
    check(native, capped_and_causal, [call], tolerances={"rtol": 2e-2, "atol": 3e-2})


def sinks_and_window():
    """Its blocks are not all neighbours, and some rows see nothing."""
    return capped_and_causal()[0], lambda b, h, i, j: (i >= j + b) & ((j < 20) | (i - j < 100))


@pytest.mark.parametrize(
    ("lengths", "block", "dtype"),
    [((200, 192), 128, torch.float32), ((250, 250), (64, 32), torch.bfloat16)],
)
@pytest.mark.slow_on_cpu
def test_a_gpu_keeps_the_scores_in_its_kernels_in_both_passes(gpu, lengths, block, dtype):
    call = qkv(2, 2, *lengths, shared_heads=1, shared_batch=1, dtype=dtype, grad=True)
    limits = CLOSE if dtype is torch.float32 else {"rtol": 2e-2, "atol": 6e-2}
    report = check(gpu, sinks_and_window, [call], block=block, tolerances=limits)
    assert not report.library_calls and report.peak_bytes < 2 * 2 * 200 * 192 * 4


def test_wide_float32_heads_store_their_scores_if_shared_memory_is_small():
    call = [randn(1, 1, 20, 256, grad=True) for _ in "qkv"]
    assert check(Engine("interpreter"), capped_and_causal, [call]).library_calls


def test_a_gpu_reads_no_block_that_is_not_listed(gpu):
    q, k, v = gpu.copies(qkv(1, 2, 64, 256))
    blocks = flex.create_block_mask(lambda b, h, i, j: j < 100, None, None, 64, 256, q.device)
    compiled = gpu.compile(flex.flex_attention)
    clean = compiled(q, k, v, block_mask=blocks)
    v[:, :, 128:] = torch.nan
    assert torch.equal(compiled(q, k, v, block_mask=blocks), clean)


@pytest.mark.parametrize("leading", [(), (1,)])
def test_a_block_mask_may_lack_batches_and_heads(gpu, leading):
    score_mod, mask_mod = capped_and_causal()
    counts, numbers = torch.tensor([1, 2]).int(), torch.tensor([[0, 1], [0, 1]]).int()
    lists = gpu.copies((counts.view(*leading, 2), numbers.view(*leading, 2, 2)))
    blocks = flex.BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=32, mask_mod=mask_mod)
    gpu.agree(
        gpu.compile(lambda *x: flex.flex_attention(*x, score_mod, blocks)),
        lambda *x: written_out(*x, score_mod, mask_mod)[0],
        qkv(2, 2, 64, 64),
        **CLOSE,
    )


def not_pointwise(s, b, h, i, j):
    return s + (j[..., None] + torch.arange(30, device=j.device)).amax(-1) * 0


def follows_its_lists(engine, block, score_mod=None, dtype=torch.float32):
    """One block of each row is partly seen, and another wholly, whatever the function says."""
    partial, full = torch.tensor([[0, 2, 1], [1, 0, 2]]), torch.tensor([[2, 0, 1], [0, 1, 2]])
    counts = torch.ones(1, 1, 2, dtype=torch.int32)
    lists = counts, partial.int()[None, None], counts.clone(), full.int()[None, None]
    blocks = flex.BlockMask.from_kv_blocks(
        *engine.copies(lists), block, lambda b, h, i, j: (i + j) % 2 == 0
    )
    i, j = torch.arange(2 * block)[:, None], torch.arange(3 * block)
    is_partial, is_full = (j // block == x[i // block, 0] for x in (partial, full))
    seen = (is_full | (is_partial & ((i + j) % 2 == 0))).to(engine.device)

    def fn(q, k, v, bias):
        def biased(s, b, h, i, j):
            return (score_mod(s, b, h, i, j) if score_mod else s) + bias[j]

        return flex.flex_attention(q, k, v, biased, blocks)

    def reference(q, k, v, bias):
        return (q @ k.mT / 4 + bias).masked_fill(~seen, -torch.inf).softmax(-1) @ v

    args = qkv(2, 2, 2 * block, 3 * block, dtype=dtype, grad=True)
    args.append(randn(3 * block, dtype=dtype, grad=True))
    engine.agree(engine.compile(fn, graphs := []), reference, args, **CLOSE)
    return Report.of(graphs)


@pytest.mark.parametrize(
    ("block", "dtype"),
    [(16, torch.float32), (6, torch.float32), (16, torch.float64)],
    ids=["visited", "small blocks", "stored scores"],
)
def test_the_lists_decide_where_they_disagree_with_the_function(engine, block, dtype):
    assert not follows_its_lists(engine, block, dtype=dtype).fallbacks


def test_the_lists_decide_in_torchs_own_code_too(native):
    assert follows_its_lists(native, 4, not_pointwise).fallbacks


def test_no_lists_are_read_without_a_block_mask(engine):
    compiled = engine.compile(lambda *x: flex.flex_attention(*x), graphs := [], dynamic=True)
    compiled(*engine.copies(qkv(2, 3, 70, 50)))
    assert sum("flex" in kernel.name for kernel in Report.of(graphs).kernels) == 1


def test_lists_with_no_function_leave_a_cpus_attention_one_kernel(cpu):
    lists = torch.tensor([1, 2]).int(), torch.tensor([[1, 0], [0, 1]]).int()
    blocks = flex.BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=32)

    def reference(*x):
        return written_out(*x, lambda s, *_: s, lambda b, h, i, j: (i >= 32) | (j >= 32))[0]

    compiled = cpu.compile(lambda *x: flex.flex_attention(*x, block_mask=blocks), graphs := [])
    cpu.agree(compiled, reference, qkv(2, 2, 64, 64), **CLOSE)
    assert not any(kernel.flops for kernel in Report.of(graphs).kernels[:-1])


@pytest.mark.parametrize(
    "score_mod", [lambda s, *_: s * 2, not_pointwise], ids=["fused", "torch's"]
)
def test_the_log_sum_exp_is_natural_whatever_backend_is_named(engine, score_mod):
    def fn(*x):
        settings = {"return_aux": flex.AuxRequest(lse=True), "kernel_options": {"BACKEND": "FLASH"}}
        out, extra = flex.flex_attention(*x, score_mod, **settings)
        return out, extra.lse

    def reference(*x):
        return written_out(*x, score_mod, lambda b, h, i, j: i >= 0)

    engine.agree(engine.compile(fn), reference, qkv(1, 2, 20, 24, grad=True), **CLOSE)


def test_decoding_with_a_changing_length(gpu):
    def mods():
        return capped_and_causal()[0], lambda b, h, i, j: (j < 20) | (j > 300 + i)

    calls = [qkv(1, 4, 2, n, shared_heads=1) for n in (700, 400, 7)]
    assert not check(gpu, mods, calls).library_calls


def test_no_block_mask_and_an_index_from_data(gpu):
    def fn(q, k, v, table, ids):
        return flex.flex_attention(q, k, v, lambda s, b, h, i, j: s + table[ids[j]])

    def reference(q, k, v, table, ids):
        return (q @ k.mT / 4 + table[ids]).softmax(-1) @ v

    args = *qkv(1, 2, 70, 90, grad=True), randn(5), torch.randint(5, (90,))
    gpu.agree(gpu.compile(fn), reference, args, **CLOSE)


@pytest.mark.parametrize(
    "score_mod",
    [lambda s, b, h, i, j: (j - i) / 8, lambda s, b, h, i, j: torch.where(j < 100, j / 8, s)],
    ids=["always", "at these lengths"],
)
def test_a_score_function_may_ignore_the_product(gpu, score_mod):
    check(gpu, lambda: (score_mod, lambda b, h, i, j: i >= j), [qkv(1, 2, 70, 90)])


def test_checking_knows_that_weights_are_rounded(gpu):
    call = gpu.copies(qkv(2, 4, 3, 600, dtype=torch.bfloat16))
    found = gpu.compile(flex.flex_attention, options={"check": True})(*call)
    torch.testing.assert_close(found, flex.flex_attention(*call), rtol=2e-2, atol=2e-2)


def test_a_function_that_is_not_pointwise_runs_in_torch_and_is_reported(cpu):
    def mods(table):
        return (lambda s, b, h, i, j: s + table[j].amax(-1)), lambda b, h, i, j: i >= j

    check(cpu, mods, [[*qkv(1, 2, 5, 5), randn(5, 30)]], fallbacks=["flex_attention"])
