"""What the forward pass saves, and what the backward pass computes again."""

import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from harness import Engine, as_if_large, randn

from braze.frontend.tracing.mincut import SOURCE, Network
from braze.frontend.tracing.operands import MAX_POOL_BACKWARDS

SUMS = {"rtol": 1e-4, "atol": 1e-4}
HALF = {"rtol": 2e-2, "atol": 5e-2}


@as_if_large
def saved_by(engine, fn, *args, limits=SUMS, **settings):
    """The bytes of each storage that is saved and is no input, once `fn` agrees with eager."""
    compiled, saved = engine.compile(fn, **settings), []
    engine.agree(compiled, fn, args, **limits)
    args = engine.copies(args)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        compiled(*args)
    storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in saved}
    return sorted(n for at, n in storages.items() if all(at != x.data_ptr() for x in args))


def test_the_cut_is_the_cheapest_of_all():
    def cost(edges, side):
        return sum(n for (tail, head), n in edges.items() if tail not in side and head in side)

    rng = random.Random(0)
    for _ in range(200):
        pairs = itertools.permutations(range(7), 2)
        edges = {p: rng.choice([1, 2, 5, math.inf]) for p in pairs if rng.random() < 0.25}
        edges |= {(SOURCE, k): rng.randint(0, 6) for k in range(7)}
        network = Network()
        for (tail, head), capacity in edges.items():
            network.connect(tail, head, capacity)
        sides = [{5, 6, *c} for n in range(6) for c in itertools.combinations(range(5), n)]
        assert network.cut([5, 6]) == min(sides, key=lambda side: cost(edges, side))


NORMS = {
    "batch": lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
    "instance": lambda x, w, b: F.instance_norm(x),
    "group": lambda x, w, b: F.group_norm(x, 2, w, b),
    "layer": lambda x, w, b: F.layer_norm(x, (8,), w, b),
}


@pytest.mark.parametrize("name", NORMS)
def test_what_lies_between_a_norm_and_its_activation_is_not_saved(native, name):
    def fn(x, w, b):
        return F.silu(NORMS[name](x, w, b))

    x, w, b = randn(4, 8, 6, 8, grad=True), randn(8, grad=True), randn(8, grad=True)
    assert sum(saved_by(native, fn, x, w, b, dynamic=name == "group")) <= x.nbytes / 4


@pytest.mark.parametrize("name", ["batch", "group", "layer"])
def test_a_recomputed_norm_equals_the_first_bit_for_bit(native, name):
    def fn(x, w, b, gate):
        return NORMS[name](x, w, b) * gate

    x = randn(4, 8, 6, 8)
    x = x.contiguous(memory_format=torch.channels_last) if name != "layer" else x
    args = native.copies((x, randn(8), randn(8), torch.ones_like(x).requires_grad_()))
    result = native.compile(fn)(*args)
    assert torch.equal(*torch.autograd.grad(result, args[3], torch.ones_like(result)), result)


def test_gathered_rows_are_gathered_again(native):
    def messages(features, weights, source, target):
        sent = features.index_select(0, source) * weights
        return torch.zeros_like(features).index_add(0, target, sent)

    edges = torch.randint(50, (600,)), torch.randint(50, (600,))
    assert not saved_by(
        native, messages, randn(50, 32, grad=True), randn(600, 1, grad=True), *edges
    )


def test_a_wide_softmax_saves_its_narrow_scores(native):
    def fn(scores):
        return scores.softmax(-1, dtype=torch.float32).to(scores.dtype)

    scores = randn(16, 200, dtype=torch.bfloat16, grad=True)
    assert saved_by(native, fn, scores, limits=HALF) == [16 * 4] * 2


def test_attention_that_is_written_out_stays_one_kernel_and_saves_no_score(gpu):
    def fn(q, k, v):
        return (q @ k.mT).softmax(-1, dtype=torch.float32).to(v.dtype) @ v

    q, k, v = ((randn(2, 3, 49, 32) / 2).half().requires_grad_() for _ in range(3))
    result, statistic = 2 * 3 * 49 * 32 * 2, 2 * 3 * 49 * 4
    graphs = []
    saved = saved_by(gpu, fn, q, k, v, limits=HALF, graphs=graphs)
    assert saved == [statistic, statistic, result]
    assert len(graphs[0].listings) == 1


def test_a_cpus_attention_stores_the_scores_that_are_wanted(cpu):
    def fn(q, k, v):
        scores = q @ k.mT
        return scores.softmax(-1) @ v, scores

    report = cpu.matches_eager(fn, *(randn(2, 3, 49, 32) for _ in range(3)), **SUMS)
    assert len(report.kernels) == 1 and not report.library_calls


def test_padding_and_widening_are_not_saved(native):
    def fn(x, y):
        return F.pad(x.float(), (1, 3)) * F.pad(y.float().flip(0), (2, 2))

    args = [randn(16, 60, dtype=torch.bfloat16, grad=True) for _ in range(2)]
    assert not saved_by(native, fn, *args, limits=HALF)


@pytest.mark.parametrize("dynamic", [False, True])
def test_what_a_gradient_needs_only_the_shape_of_is_not_saved(native, dynamic):
    def fn(x, w):
        return F.avg_pool2d(F.pad(x @ w, (1, 1, 1, 1), mode="reflect"), 2)

    assert not saved_by(native, fn, randn(2, 3, 8, 6, grad=True), randn(6, 6), dynamic=dynamic)


@pytest.mark.parametrize(("columns", "width"), [(126, 1), (128, 2)])
def test_a_pool_saves_only_the_bits_that_tell_the_pixels_of_a_window_apart(engine, columns, width):
    x, w = randn(2, 10, columns, grad=True), randn(columns, columns) / 8
    saved = saved_by(engine, lambda x, w: F.max_pool2d(x @ w, 3, 2, 1), x, w)
    assert saved == [x.numel() // 4 * width]


@pytest.mark.parametrize("rank", [2, 3])
def test_aten_gives_the_same_gradient_from_those_bits(rank):
    x, settings = randn(2, 2, *(41, 8, 7)[:rank], grad=True), ([2], [3], [1], [2], False)
    pool = getattr(torch.ops.aten, f"max_pool{rank}d_with_indices")
    y, indices = pool(x, *settings)
    got = MAX_POOL_BACKWARDS[rank](y, x, *settings, indices.to(torch.uint8))
    assert indices.max() > 255 and torch.equal(got, *torch.autograd.grad(y, x, y))


def test_a_relu_saves_its_signs_unless_a_product_needs_its_result(native):
    x, w = randn(24, 16, grad=True), randn(16, 16, grad=True)
    assert saved_by(native, lambda x, w: (x @ w).relu().sum(0), x, w) == [x.numel()]
    assert saved_by(native, lambda x, w: (x @ w).relu() @ w, x, w) == [x.nbytes]


def test_a_batch_norm_in_training_saves_no_running_statistics(cpu):
    def fn(x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True)

    assert saved_by(cpu, fn, randn(6, 8, grad=True), randn(8), randn(8).abs()) == [8 * 4] * 2


def test_no_kernel_runs_only_to_recompute_the_operand_of_a_product(cpu):
    x, w = randn(64, 32, grad=True), randn(32, 32, grad=True)
    assert saved_by(cpu, lambda x, w: F.gelu(x) @ w, x, w) == [x.nbytes]


def test_a_residual_stream_is_not_summed_anew_from_every_layer(cpu):
    def fn(x, w, scale):
        for _ in range(6):
            x = x + scale * (F.layer_norm(x, (32,)) @ w)
        return x

    x, w, scale = randn(64, 32, grad=True), randn(32, 32) / 8, randn(32, grad=True)
    assert saved_by(cpu, fn, x, w, scale).count(x.nbytes) == 6 + 5  # the products, and the stream


def test_a_mutated_input_is_not_copied_whole_to_recompute_from_a_part(cpu):
    def fn(cache, w):
        result = cache[:4].exp() * w
        cache.add_(1)
        return result

    assert saved_by(cpu, fn, randn(400, 8), randn(8, grad=True)) == [4 * 8 * 4]


@pytest.mark.gpu
def test_attention_saves_shared_keys_once_and_no_mask():
    def fn(q, k, v, lengths):
        k, v = (x[:, :, None].expand(2, 2, 4, 512, 64).reshape(q.shape) for x in (k, v))
        at = torch.arange(512, device=q.device)
        mask = (at[:, None] >= at) & (at < lengths[:, None, None, None])
        return F.scaled_dot_product_attention(q, k, v, attn_mask=mask)

    q, k, v = (randn(2, heads, 512, 64, dtype=torch.bfloat16, grad=True) for heads in (8, 2, 2))
    limits = {"rtol": 5e-2, "atol": 2e-1}
    saved = saved_by(Engine("cuda"), fn, q, k, v, torch.tensor([512, 300]), limits=limits)
    assert saved[-1] == q.nbytes  # the result
    assert sum(saved[:-1]) < k.nbytes


def distilled(student, teacher, centre):
    return ((teacher - centre) / 0.04).softmax(-1) * student.log_softmax(-1)


UNSAVED = {  # eager does not save the last argument
    "labels": lambda x, y, ids: F.cross_entropy(x, ids.clone()),
    "ids": lambda x, y, ids: F.embedding(ids.clone(), x).sin(),
    "centre": lambda x, y, ids: distilled(x, y, ids / 8),
}


@pytest.mark.parametrize("name", UNSAVED)
def test_an_input_that_eager_does_not_save_may_change_before_the_backward(cpu, name):
    def gradient(fn):
        ids = torch.arange(8)
        loss = fn(x, y, ids).sum()
        ids.copy_(ids.flip(0))
        return torch.autograd.grad(loss, x)

    x, y = randn(8, 8, grad=True), randn(8, 8)
    torch.testing.assert_close(
        gradient(cpu.compile(UNSAVED[name])), gradient(UNSAVED[name]), **SUMS
    )


@pytest.mark.parametrize("rows", [8, 1024])  # a small tensor, and a large parameter
def test_so_may_a_weight_even_through_its_data(cpu, rows):
    def gradient(fn):
        torch.manual_seed(0)
        w = randn(rows, 512, grad=True) if rows == 8 else torch.nn.Parameter(randn(rows, 512))
        loss = fn(w).sum()
        w.data.clamp_(-0.1, 0.1)
        return torch.autograd.grad(loss, w)

    def fn(w):
        return (w * 2).sin()

    torch.testing.assert_close(gradient(cpu.compile(fn)), gradient(fn), **SUMS)


def test_a_softmax_along_a_size_from_data_may_be_empty(cpu):
    def fn(x, keep):
        return (x[keep].softmax(0) * x[keep]).sum()

    x, keep = randn(40, 8, grad=True), torch.arange(40) < 9
    cpu.matches_eager(fn, x, keep, then=[(x, keep & False)], fallbacks=None, **SUMS)


def test_an_input_whose_storage_is_read_is_not_copied(cpu):
    def fn(x, table):
        return x * (table.as_strided((40, 40), (0, 1), 5) + 1)

    cpu.matches_eager(fn, randn(40, 40, grad=True), randn(200)[3:100], fallbacks=None)


def test_an_input_may_change_before_the_backward_beside_an_effect(cpu):
    def fn(x, scale):
        torch.ops.aten._print("")
        return x * (scale + 1)

    x, scale = randn(40, 64, grad=True), randn(40, 64)
    loss, want = cpu.compile(fn)(x, scale).sum(), scale + 1
    scale.mul_(2)
    torch.testing.assert_close(torch.autograd.grad(loss, x)[0], want)
