"""A GPU's attention kernels: for torch's own op, and for attention that is written out."""

import math

import pytest
import torch
import torch.nn.functional as F
from attending import BF16, additive, banded, biased, heads, library, with_mask
from harness import Engine, observe, randn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention import flex_attention as flex

from benchmarks.accuracy import mismatches
from braze.explain.report import Report


def exact(op, q, k, v, bias=None, is_causal=False):
    bias = None if bias is None else bias.double()
    wide = [x.double() for x in (q, k, v)]
    with sdpa_kernel(SDPBackend.MATH):
        found = F.scaled_dot_product_attention(*wide, bias, is_causal=is_causal, enable_gqa=True)
    return found.to(q.dtype)


def check(engine, fn, *calls, **settings):
    """`fn` takes the attention to use. Rounded weights move a result by its last place."""
    graphs = []
    compiled = engine.compile(lambda *args: fn(library, *args), graphs, **settings)
    for call in calls:
        with torch.set_grad_enabled(call[0].requires_grad):
            got = observe(compiled, engine.copies(call))
            want = observe(lambda *args: fn(exact, *args), engine.copies(call))
        torch.testing.assert_close(got, want, rtol=2**-6, atol=2**-6)
    report = Report.of(graphs)
    assert not report.library_calls and not report.fallbacks, report.details()
    return report


def fused(report):
    return [kernel for kernel in report.kernels if kernel.schedule.startswith("attention")]


@pytest.mark.parametrize("op", ["cudnn", "efficient", "flash"])
def test_short_sequences_are_one_kernel(gpu, op):
    def fn(attend, q, k, v):
        return attend(op, q, k, v, is_causal=True)

    assert len(check(gpu, fn, [heads(2, 2, 150, 24) for _ in "qkv"]).kernels) == 1


@pytest.mark.parametrize(
    ("op", "queries", "keys", "case"),
    [
        ("flash", 197, 197, "plain"),
        ("cudnn", 77, 77, "causal"),
        ("efficient", 130, 96, "biased"),
        ("cudnn", 5, 250, "plain"),
        ("flash", 1, 1, "plain"),
    ],
)
def test_short_sequences_train_in_three_kernels(gpu, op, queries, keys, case):
    def fn(attend, q, k, v, bias):
        return attend(op, q, k, v, bias, is_causal=case == "causal")

    qkv = [heads(2, 4, n, 24, grad=True) for n in (queries, keys, keys)]
    bias = randn(1, 4, queries, keys, dtype=BF16) if case == "biased" else None
    assert len(fused(check(gpu, fn, [*qkv, bias]))) == 3


@pytest.mark.parametrize(
    ("shape", "keys"),
    [
        ((1, 2, 40, 72), 72),
        pytest.param((2, 2, 1, 72), 72, marks=pytest.mark.slow_on_cpu),
        pytest.param((2, 1, 40, 336), 336, marks=pytest.mark.slow_on_cpu),
    ],
)
def test_a_bias_gets_its_gradient(gpu, shape, keys):
    """The last one is searched, and the tiles that it hides get zeros."""
    bias = randn(*shape, dtype=BF16) + additive(torch.arange(keys) < 150)
    args = [*(heads(2, 2, n, 16, grad=True) for n in (40, keys, keys)), bias.requires_grad_()]
    assert len(fused(check(gpu, lambda attend, *x: attend("efficient", *x), args))) == 3


@pytest.mark.slow_on_cpu
def test_the_gradient_of_a_bias_follows_a_dynamic_length(gpu):
    def fn(attend, *args):
        for x in args[:3]:
            torch._dynamo.mark_static(x, 3)
        return attend("efficient", *args)

    def call(n):
        return [*(heads(1, 2, n, 16, grad=True) for _ in "qkv"), randn(n, n, dtype=BF16, grad=True)]

    assert len(fused(check(gpu, fn, call(40), call(88), dynamic=True))) == 3


@pytest.mark.slow_on_cpu
def test_the_widest_heads_get_the_gradients_of_keys_and_values_apart(hopper):
    args = [*(heads(1, 1, 270, 256, grad=True) for _ in "qkv"), additive(banded(270, 270))[:1]]
    assert len(fused(check(hopper, lambda attend, *x: attend("efficient", *x), args))) == 4


@pytest.mark.parametrize(
    "length", [197, *(pytest.param(n, marks=pytest.mark.slow_on_cpu) for n in (129, 256))]
)
def test_causal_attention_visits_no_tile_beyond_the_diagonal(gpu, length):
    def fn(attend, q, k, v):
        return attend("flash", q, k, v, is_causal=True)

    qkv = [heads(1, 1, length, 16, grad=True) for _ in "qkv"]
    check(gpu, fn, qkv)
    qkv[2].detach()[:, :, 128:] = math.nan  # which a weight of 0 would spread
    out = gpu.compile(lambda *x: fn(library, *x))(*gpu.copies(qkv))
    assert out[:, :, :128].isfinite().all()


def test_a_bounded_length_trains_whether_or_not_it_fills_its_last_tile(gpu):
    def fn(attend, *qkv):
        for x in qkv:
            torch._dynamo.mark_static(x, 3)
            torch._check(x.shape[2] <= 200)
        return attend("flash", *qkv)

    calls = ([heads(1, 1, n, 16, grad=True) for _ in "qkv"] for n in (100, 128, 20))
    assert len(fused(check(gpu, fn, *calls, dynamic=True))) == 3


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_a_row_that_is_masked_whole_gives_zeros(gpu, dtype):
    seen = torch.rand(2, 1, 20, 40) < 0.7
    seen[0, 0, 3] = False
    qkv = [heads(2, 3, n, width, dtype) for n, width in ((20, 16), (40, 16), (40, 72))]
    check(gpu, lambda attend, *x: attend("efficient", *x), [*qkv, additive(seen).to(dtype)])


@pytest.mark.parametrize(("queries", "keys", "grad"), [(20, 40, True), (2, 700, False)])
def test_a_row_of_the_lowest_bfloat16_is_masked_whole_as_in_the_libraries(gpu, queries, keys, grad):
    def fn(attend, q, k, v, seen):
        hidden = torch.finfo(BF16).min if attend is library else -math.inf
        return attend("efficient", q, k, v, torch.where(seen, 0, hidden).to(BF16))

    seen = torch.rand(1, 1, queries, keys) < 0.7
    seen[0, 0, 1] = False
    check(gpu, fn, [*(heads(1, 1, n, grad=grad) for n in (queries, keys, keys)), seen])


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["CUDNN_ATTENTION", "EFFICIENT_ATTENTION"])
@pytest.mark.parametrize("hidden", [-math.inf, torch.finfo(BF16).min, -1e4])
@pytest.mark.parametrize("length", [128, 384])
def test_rows_that_see_nothing_train_as_in_eager(backend, hidden, length):
    seen = torch.rand(2, 1, length, length) < 0.7
    seen[0, 0, :9] = False
    args = [*(heads(2, 4, length, 64, grad=True) for _ in "qkv"), additive(seen, hidden)]
    with sdpa_kernel(getattr(SDPBackend, backend)):
        report = Engine("cuda").matches_eager(
            lambda *x: F.scaled_dot_product_attention(*x), *args, rtol=2**-6, atol=2**-6
        )
    assert len(fused(report)) == 3


@pytest.mark.parametrize(("queries", "keys", "count"), [(1, 1, 1), (1, 1, 4), (3, 9, 4)])
def test_the_fewest_queries_and_keys(gpu, queries, keys, count):
    qkv = heads(2, count, queries), heads(2, 1, keys), heads(2, 1, keys)
    check(gpu, lambda attend, *x: attend("flash", *x), qkv)


def test_decoding_splits_the_keys_and_reads_a_shared_cache_in_place(gpu):
    def step(attend, q, k, v, keys, values, position):
        keys.index_copy_(2, position, k)
        values.index_copy_(2, position, v)
        seen = torch.arange(keys.shape[2], device=q.device) <= position
        bias = torch.where(seen, 0, -math.inf).to(q.dtype)
        shared = (x[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2) for x in (keys, values))
        return attend("efficient", q, *shared, bias)

    tensors = heads(1, 3, 1), heads(1, 1, 1), heads(1, 1, 1), heads(1, 1, 700), heads(1, 1, 700)
    report = check(gpu, step, *([*tensors, torch.tensor([n])] for n in (0, 300, 699)))
    assert len(fused(report)) == 1 and fused(report)[0] is not report.kernels[-1]
    assert sum(each.bytes for each in report.kernels) < 1.2 * 2 * tensors[-1].nbytes


def test_a_growing_cache_needs_one_compile(gpu):
    calls = [(heads(1, 4, 1), heads(1, 1, n), heads(1, 1, n)) for n in (5, 130, 600)]

    def fn(attend, q, k, v):
        for x in (q, k, v):
            torch._dynamo.mark_static(x, 1)
            torch._dynamo.mark_static(x, 3)
        return attend("flash", q, k, v)

    assert len(fused(check(gpu, fn, *calls, dynamic=True))) == 1


@pytest.mark.parametrize(("op", "hidden"), [("cudnn", -65504), ("efficient", -math.inf)])
@pytest.mark.slow_on_cpu
def test_a_long_mask_skips_tiles_in_both_passes(gpu, op, hidden):
    qkv = [heads(2, 2, n, 16, grad=True) for n in (300, 330, 330)]
    report = check(
        gpu, lambda attend, *x: attend(op, *x), [*qkv, additive(banded(300, 330), hidden)]
    )
    assert len(fused(report)) == 3


@pytest.mark.parametrize("leading", [(), (1,)])
def test_a_mask_of_fewer_dimensions_skips_tiles_too(gpu, leading):
    def fn(attend, q, k, v, mask):
        if attend is library:
            return torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, mask, True)[0]
        return attend("cudnn", q, k, v, mask)

    qkv = [heads(2, 1, n, 16, grad=True) for n in (270, 270, 270)]
    mask = additive(banded(270, 270))[0, 0].view(*leading, 270, 270)
    assert len(fused(check(gpu, fn, [*qkv, mask]))) == 3


@pytest.mark.gpu
def test_a_boolean_mask_of_two_dimensions_needs_no_library():
    args = [*(heads(2, 4, 512, 64, grad=True) for _ in "qkv"), banded(512, 512)[0, 0]]
    report = Engine("cuda").matches_eager(
        lambda *x: F.scaled_dot_product_attention(*x), *args, rtol=2**-6, atol=2**-6
    )
    assert len(fused(report)) == 3


@pytest.mark.parametrize("is_stacked", [False, True])
@pytest.mark.slow_on_cpu
def test_gradients_are_written_straight_into_their_places(gpu, is_stacked):
    def fn(attend, x, bias):
        parts = x.unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4).unbind()
        if not is_stacked:
            parts = (part.unflatten(2, (2, 16)).transpose(1, 2) for part in x.split(32, 2))
        return attend("cudnn", *parts, bias)

    x = randn(2, 272, 96, dtype=BF16, grad=True)
    report = check(gpu, fn, [x, additive(banded(272, 272))])
    assert report.kernels[-1] is fused(report)[-1]


def share_read_for_biases(engine, attend, *calls, **settings):
    """Confirms that each bias's gradient is the sum of its projection's. Gives the bytes of the
    kernels that only sum, over those of the projections."""
    graphs = []
    compiled = engine.compile(lambda *args: biased(attend, *args), graphs, **settings)
    for mask, shapes, bias_shapes in calls:
        tensors = [randn(*shape, dtype=BF16, grad=True) for shape in (*shapes, *bias_shapes)]
        grads = observe(compiled, engine.copies([mask, *tensors]))["gradient"]
        for whole, total in zip(grads[: len(shapes)], grads[len(shapes) :], strict=True):
            want = whole.double().sum_to_size(total.shape)
            torch.testing.assert_close(total.double(), want, rtol=2**-8, atol=1e-4)
    assert len(graphs) == 2
    sums = (kernel for kernel in Report.of(graphs).kernels if kernel.name == "braze_sum")
    return sum(kernel.bytes for kernel in sums) / sum(2 * math.prod(x) for x in calls[0][1])


@pytest.mark.parametrize(
    ("shapes", "bias_shapes"),
    [
        ([(1, 272, 96)], [(96,)]),
        ([(2, 320, 96)], [(96,)]),
        ([(2, 272, 96)], [(2, 1, 96)]),
        ([(2, 300, 32), (2, 330, 32), (2, 330, 32)], [(32,), (), (32,)]),
    ],
)
def test_the_backward_pass_sums_the_gradients_of_biases(gpu, shapes, bias_shapes):
    mask = additive(banded(shapes[0][1], shapes[-1][1]))[: shapes[0][0]]
    assert 0 < share_read_for_biases(gpu, with_mask, (mask, shapes, bias_shapes)) < 0.1


@pytest.mark.slow_on_cpu
def test_the_sums_for_biases_follow_a_dynamic_length(gpu):
    calls = [(additive(banded(n, n)), [(2, n, 96)], [(96,)]) for n in (272, 390, 320)]
    sources = r"L\['args'\]\[[01]\]"
    with torch.compiler.config.patch(dynamic_sources=sources):
        assert 0 < share_read_for_biases(gpu, with_mask, *calls) < 0.1


def test_one_tile_holds_all_of_a_sum_for_a_bias(gpu, monkeypatch):
    monkeypatch.setattr(flex, "_validate_device", lambda *tensors: None)  # it refuses the CPU

    def attend(q, k, v, _):
        return flex.flex_attention(q, k, v)

    assert 0 < share_read_for_biases(gpu, attend, (None, [(1, 40, 96)], [(96,)])) < 0.2


@pytest.mark.parametrize("bias_shape", [(272, 96), (272, 1), ()])
@pytest.mark.slow_on_cpu
def test_a_sum_that_no_tile_has_a_part_of_reads_the_whole_gradient(gpu, bias_shape):
    call = additive(banded(272, 272)), [(2, 272, 96)], [bias_shape]
    assert share_read_for_biases(gpu, with_mask, call) >= 1


def test_sums_for_biases_where_the_gradient_is_the_same_in_every_column(gpu):
    def attend(*operands):
        return with_mask(*operands).sum(3)

    share = share_read_for_biases(gpu, attend, (None, [(2, 100, 96)], [(96,)]))
    assert 1 / 3 < share < 1 / 2  # the forward pass's own sum reads a third


def test_a_result_that_is_stacked_twice_reaches_both_places(gpu):
    def fn(attend, q, k):
        one, other = attend("flash", q, k, k), attend("flash", q, k, -k)
        return torch.stack([one, other, one])

    check(gpu, fn, [heads(2, 2, 20), heads(2, 2, 30)])


def test_a_result_that_is_also_read_elsewhere_is_copied_into_a_cat(gpu):
    def fn(attend, q, k):
        one, other = attend("flash", q, k, k), attend("flash", q, k, -k)
        return torch.cat([one, other], 1), torch.cat([one, one], 3), other * 2

    check(gpu, fn, [heads(2, 2, 20), heads(2, 2, 30)])


def test_the_last_tile_of_a_mask_of_zeros_ends_with_the_keys(gpu):
    qkv = [heads(1, 1, 330, 16, grad=True) for _ in "qkv"]
    check(gpu, lambda attend, *x: attend("cudnn", *x), [*qkv, torch.zeros(330, 330, dtype=BF16)])


@pytest.mark.parametrize(
    ("queries", "hidden"),
    [(70, -math.inf), (70, -65504), (70, torch.finfo(BF16).min), (1, torch.finfo(BF16).min)],
)
def test_hidden_tiles_are_not_read(gpu, queries, hidden):
    q, k, v = (heads(1, 1, n, 16) for n in (queries, 384, 384))
    bias = additive(torch.arange(384) < 100, hidden)
    attend = gpu.compile(lambda *args: library("efficient", *args))
    clean = attend(*gpu.copies((q, k, v, bias)))
    v[:, :, 256:] = math.nan
    assert torch.equal(attend(*gpu.copies((q, k, v, bias))), clean)


def outweighing(queries, dtype=BF16, grad=False):
    """In the second head, the last keys' scores are 131,072 above the others'."""
    q, k, v = (heads(1, 2, n, 16, dtype) for n in (queries, 384, 384))
    q[..., 0], k[..., 0], k[:, 1, 320:] = 512, 0, 0
    k[:, 1, 320:, 0] = 1024
    return [x.requires_grad_(grad) for x in (q, k, v)]


@pytest.mark.parametrize(
    ("queries", "dtype", "hidden"),
    [(70, BF16, -65536), (70, torch.float16, -65504), (2, torch.float16, -65504), (1, BF16, -1e5)],
)
def test_scores_may_outweigh_a_finite_mask(gpu, queries, dtype, hidden):
    mask = torch.where(torch.arange(384) < 128, 0, hidden).to(dtype)
    check(gpu, lambda attend, *x: attend("efficient", *x), [*outweighing(queries, dtype), mask])


def test_scores_outweigh_a_finite_mask_in_the_backward_pass_too(gpu):
    def gradients(mask):
        args = gpu.copies([*outweighing(70, grad=True), mask])
        return observe(compiled, args)["gradient"]

    compiled = gpu.compile(lambda *args: library("cudnn", *args))
    values = gradients(additive(torch.arange(384) < 128, -65536))[2]
    assert not values[:, 0, 128:].any() and not values[:, 1, :320].any()
    assert values[:, 1, 320:].abs().sum(-1).all()


def test_a_nan_among_the_keys_under_a_finite_mask_spreads(gpu):
    q, k, v = (heads(1, 2, n, 16) for n in (70, 384, 384))
    k[0, 1, 380, 3] = math.nan
    attend = gpu.compile(lambda *args: library("efficient", *args))
    found = attend(*gpu.copies((q, k, v, additive(torch.arange(384) < 100, -65504))))
    assert found[0, 0].isfinite().all() and found[0, 1].isnan().all()


@torch.compiler.allow_in_graph
def scaled_dot_product_attention(q, k, v, seen):
    """What torch's own function of this name does with a boolean mask for cuDNN."""
    return library("cudnn", q, k, v, torch.where(seen, 0.0, q.new_full((), -65504)))


@pytest.mark.parametrize(("queries", "grad"), [(70, True), (2, False)])
def test_no_score_outweighs_a_boolean_mask_and_none_is_bounded(gpu, queries, grad):
    def fn(attend, q, k, v, seen):
        if attend is exact:
            return exact(None, q, k, v, torch.where(seen, 0, -math.inf))
        own = F.scaled_dot_product_attention if q.is_cuda else scaled_dot_product_attention
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return own(q, k, v, seen)

    q, k, v = outweighing(queries)
    q[..., 0], k[:, 1, 320:, 0] = 2, 2**18
    seen = (torch.arange(384) < 128) | (torch.arange(384) == 319)
    seen = seen.roll(10).expand(1, 1, queries, 384).clone()
    k[:, 1, 329, 0] = 0  # so its tile is partly seen
    report = check(gpu, fn, [*(x.requires_grad_(grad) for x in (q, k, v)), seen])
    assert not any("sqrt" in kernel.source for kernel in report.kernels)


def test_a_mask_is_searched_once_for_all_layers(gpu):
    def layers(count):
        def fn(attend, x, bias):
            for _ in range(count):
                x = attend("cudnn", x, x, x, bias)
            return x

        return len(check(gpu, fn, [heads(2, 1, 272, 16), additive(banded(272, 272))]).kernels)

    assert layers(2) <= layers(1) + 3  # attention, and the two that bound its scores


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "case"),
    [
        ("FLASH_ATTENTION", "decoding"),
        ("CUDNN_ATTENTION", "short"),
        *((f"{name}_ATTENTION", "many") for name in ("CUDNN", "EFFICIENT", "FLASH")),
        ("CUDNN_ATTENTION", "masked"),
        ("EFFICIENT_ATTENTION", "masked"),
        ("EFFICIENT_ATTENTION", "learned"),
    ],
)
def test_torchs_own_op_is_as_accurate_as_in_eager(backend, case):
    """With many short sequences, only the backward pass beats cuDNN's and flash attention's."""
    engine, trains = Engine("cuda"), case not in ("decoding", "short")
    lengths = {"decoding": (1, 1500), "short": (100, 100), "many": (197, 197)}
    (queries, keys), batch = lengths.get(case, (300, 336)), 70 if case == "many" else 2
    args = [heads(batch, 4, n, 64, grad=trains) for n in (queries, keys, keys)]
    if case not in lengths:
        seen = banded(queries, keys) | (torch.arange(keys) == 0)
        args.append(seen if case == "masked" else additive(seen).requires_grad_())
    wide = [x.detach().double().requires_grad_(trains) if x.dtype is BF16 else x for x in args]

    def results(fn, operands, name):
        with sdpa_kernel(getattr(SDPBackend, name)), torch.set_grad_enabled(trains):
            seen = observe(fn, engine.copies(operands))
        return dict(enumerate((seen["output"], *seen.get("gradient", ()))))

    def attend(*operands):
        return F.scaled_dot_product_attention(*operands)

    compiled = engine.compile(attend, graphs := [], options={"check": not trains})
    got, eager = (results(fn, args, backend) for fn in (compiled, attend))
    assert not list(mismatches(got, eager, results(attend, wide, "MATH"), BF16))
    is_all = case == "masked" or backend == "EFFICIENT_ATTENTION"
    assert len(fused(Report.of(graphs))) == (3 if is_all else 1 + trains)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("count", "width", "dynamic"), [(2, 64, None), (4, 96, None), (4, 64, True)]
)
def test_the_library_trains_grouped_or_wide_heads_and_lengths_that_may_grow(count, width, dynamic):
    def fn(q, k, v):
        torch._dynamo.mark_static(q, 3)
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    qkv = [heads(2, n, 100, width, grad=True) for n in (4, count, count)]
    close = {"rtol": 2**-6, "atol": 2**-6}
    assert not fused(Engine("cuda").matches_eager(fn, *qkv, dynamic=dynamic, **close))


def by_hand(q, k, v, mask):
    scores = torch.tanh(q @ k.mT / math.sqrt(q.shape[-1]) / 5) * 5
    weights = scores.masked_fill(mask, -math.inf).softmax(-1, dtype=torch.float32).to(q.dtype)
    return (weights @ v).transpose(1, 2).flatten(2)


def math_path(q, k, v, mask):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, k, v, ~mask)


def squared(q, k, v, mask):
    """No softmax, so it takes two sweeps."""
    weights = (q @ k.mT).masked_fill(mask, 0) ** 2
    return weights / weights.sum(-1, keepdim=True) @ v


@pytest.mark.parametrize("keys", [48, 200])
@pytest.mark.parametrize("fn", [by_hand, math_path, squared])
def test_attention_that_is_written_out_is_one_kernel(gpu, fn, keys):
    mask = torch.rand(2, 1, 40, keys) < 0.3
    mask[0, 0, 1] = True  # which is NaN by hand, and zero in torch's own attention
    args = heads(2, 3, 40), heads(2, 3, keys), heads(2, 3, keys, 24), mask
    report = gpu.matches_eager(fn, *args, rtol=2**-6, atol=2**-6)
    assert len(fused(report)) == len(report.kernels) == 1 and not report.library_calls


def test_weights_need_not_be_normalised(gpu):
    def fn(q, k, v):
        scores = q @ k.mT
        return (scores - scores.amax(-1, keepdim=True)).exp() @ v

    q, k, v = heads(1, 2, 40).round(), heads(1, 2, 200).round(), heads(1, 2, 200)
    assert fused(gpu.matches_eager(fn, q, k, v, rtol=2**-6, atol=2**-6))


def test_weights_that_are_wanted_too_are_stored(gpu):
    def fn(q, k, v):
        weights = (q @ k.t()).softmax(-1)
        return (weights @ v).relu(), weights

    args = [randn(*shape, dtype=BF16) / 2 for shape in ((70, 16), (150, 16), (150, 8))]
    assert fused(gpu.matches_eager(fn, *args, rtol=2**-6, atol=2**-7))


def test_attention_is_no_sibling_even_with_the_bias_of_a_convolution(gpu):
    def fn(queries, k, v, x, weights, bias):
        images = (F.conv2d(x, w, bias, padding=1) for w in weights)
        rows = (image.permute(0, 2, 3, 1).reshape(64, 32) for image in images)
        return [(q @ k.t()).softmax(-1) @ v + y for q, y in zip(queries, rows, strict=True)]

    shapes = (2, 64, 32), (64, 32), (64, 32), (1, 8, 8, 8), (2, 32, 8, 3, 3), (32,)
    args = (randn(*shape, dtype=BF16) / 4 for shape in shapes)
    assert len(fused(gpu.matches_eager(fn, *args, rtol=2**-6, atol=2**-6))) == 2


def test_a_float32_result_is_not_computed_from_rounded_weights(gpu):
    def fn(q, k, v):
        return (q.float() @ k.float().mT).softmax(-1) @ v.float()

    assert not fused(gpu.matches_eager(fn, *(heads(1, 2, 32) for _ in "qkv"), rtol=1e-4, atol=1e-5))


def test_of_float32_weights_only_a_softmax_is_narrowed_to_float16(gpu):
    def large(q, k, v):
        scores = q.float() @ k.float().mT
        return ((scores - scores.mean(-1, keepdim=True)).exp() @ v.float() / 1e8).half()

    qkv = [heads(1, 2, n, dtype=torch.float16) for n in (40, 48, 48)]
    close = {"rtol": 2**-8, "atol": 2**-8}
    assert not fused(gpu.matches_eager(large, *qkv, **close))
    assert fused(gpu.matches_eager(math_path, *qkv, torch.rand(40, 48) < 0.3, **close))
