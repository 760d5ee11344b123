"""Attention that is written out, in training: both passes run in a GPU's attention kernels."""

import math
from dataclasses import replace

import offline
import pytest
import torch
import torch.nn.functional as F
from attending import BF16, aten, banded, heads
from harness import observe, randn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

from braze import Options, hardware
from braze.debug.case import Case
from braze.debug.repro import Repro, save
from braze.explain.report import Report
from braze.frontend import written_attention
from braze.lower import FORMS
from braze.lower.builder import Unsupported

slow = pytest.mark.slow_on_cpu


def fused(report):
    return [kernel for kernel in report.kernels if kernel.schedule.startswith("attention")]


def errors(engine, fn, args, compiled):
    """For each result and gradient, braze's distance from float64 and eager's."""

    def widened(x):
        return x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x

    def results(fn, args):
        outputs = [x for x in tree_leaves(fn(*args)) if x.requires_grad]
        draw = torch.Generator().manual_seed(1)
        pulls = [torch.randn(x.shape, generator=draw).to(BF16).to(x) for x in outputs]
        leaves = [x for x in tree_leaves(args) if x.requires_grad]
        return [*outputs, *torch.autograd.grad(outputs, leaves, pulls)]

    exact = results(fn, tree_map_only(torch.Tensor, widened, engine.copies(args)))
    found = [results(each, engine.copies(args)) for each in (compiled, fn)]
    assert [(x.dtype, x.shape) for x in found[0]] == [(x.dtype, x.shape) for x in found[1]]
    triples = zip(exact, *found, strict=True)
    return [[(x - want).norm().item() for x in pair] for want, *pair in triples]


def check(engine, fn, *calls, **settings):
    compiled = engine.compile(fn, graphs := [], **settings)
    for args in calls:
        for k, (own, eagers) in enumerate(errors(engine, fn, args, compiled)):
            assert own <= 1.1 * eagers, k
    report = Report.of(graphs)
    assert not report.fallbacks, report.details()
    return report


def softmax(scores, like):
    wide = torch.promote_types(scores.dtype, torch.float32)
    return scores.softmax(-1, dtype=wide).to(like.dtype)


def causal(q, k, v):
    hidden = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).triu(1)
    scores = (q @ k.mT / math.sqrt(q.shape[3])).masked_fill(hidden, -math.inf)
    return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)


def capped(q, k, v, mask):
    """As in Gemma 2, with grouped heads."""
    k, v = (x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k, v))
    return softmax(torch.tanh(q @ k.mT * 0.25 / 2) * 2 + mask, v) @ v


def relative(q, k, v, table, buckets, mask):
    """As in T5."""
    bias = F.embedding(buckets, table).permute(2, 0, 1)[None]
    return (softmax(q @ k.mT + bias + mask, v) @ v).transpose(1, 2).contiguous()


def windowed(x, bias, mask):
    """As in Swin."""
    q, k, v = x.unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4).unbind()
    scores = (q * 0.3) @ k.mT + bias
    scores = (scores.unflatten(0, (-1, 2)) + mask[None, :, None]).flatten(0, 1)
    return (softmax(scores, v) @ v).transpose(1, 2).flatten(2)


def disentangled(q, k, v, positions, places, seen):
    """As in DeBERTa, whose bias is as large as the scores."""
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    scale = torch.tensor(48.0).sqrt().to(q.dtype)
    bias = (q @ positions.mT).gather(2, places.expand(len(q), -1, -1)) / scale
    scores = (torch.bmm(q, k.mT / scale) + bias).unflatten(0, (-1, 2))
    weights = scores.masked_fill(~seen, torch.finfo(BF16).min).softmax(-1)
    return torch.bmm(weights.flatten(0, 1), v)


def tempered(q, k, v, temperature):
    """The gradient of the temperature needs the products."""
    return softmax((q @ k.mT).clamp(-9, 9) * temperature, v) @ v


def sloped(q, k, v, slopes):
    """As in BLOOM."""
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    return torch.bmm(softmax(slopes.baddbmm(q, k.mT, beta=0.5, alpha=0.25), v), v)


def qkv(queries=40, keys=72, count=2, shared=2, dtype=BF16, batch=2):
    sizes = (count, queries, 16), (shared, keys, 16), (shared, keys, 24)
    return [heads(batch, *each, dtype=dtype, grad=True) for each in sizes]


def seen(queries=40, keys=72):
    """One row sees nothing, so under a finite mask its weights are all equal."""
    found = torch.rand(2, 1, queries, keys) < 0.7
    found[0, 0, 3] = False
    return found


def lowest(seen):
    return torch.where(seen, 0, torch.finfo(torch.float32).min)


CASES = {
    causal: lambda: qkv(dtype=torch.float16),
    capped: lambda: [*qkv(shared=1), lowest(seen())],
    relative: lambda: [*qkv(), randn(9, 2, grad=True), torch.randint(9, (40, 72)), lowest(seen())],
    windowed: lambda: [
        randn(4, 49, 96, dtype=BF16, grad=True),
        randn(1, 2, 49, 49, grad=True),
        torch.where(torch.rand(2, 49, 49) < 0.7, 0, -100.0),
    ],
    disentangled: lambda: [
        *qkv(),
        randn(4, 16, 16, dtype=BF16, grad=True),
        torch.randint(16, (1, 40, 72)),
        seen(),
    ],
    sloped: lambda: [*qkv(), randn(4, 1, 72, dtype=BF16, grad=True)],
    tempered: lambda: [*qkv(), torch.rand(2, 2, 40, 1).requires_grad_()],
}


@pytest.mark.parametrize(
    "fn",
    [
        capped,
        windowed,
        *(pytest.param(x, marks=slow) for x in CASES if x not in (capped, windowed)),
    ],
    ids=lambda fn: fn.__name__,
)
def test_both_passes_are_fused_and_as_accurate_as_eager(gpu, fn):
    report = check(gpu, fn, CASES[fn]())
    assert len(fused(report)) == (3 if fn is windowed else 4)  # v is wider than k in the others


@pytest.mark.parametrize("width", [16, pytest.param(256, marks=slow)])
def test_offsets_of_the_keys_and_the_values_cost_no_accuracy(hopper, width):
    """The usual backward pass of fused attention has many times eager's error here."""
    q, k, v = (heads(1, 2, 96, width) for _ in "qkv")
    args = [x.requires_grad_() for x in (q / 50, k + 4, v + 4)]
    report = check(hopper, lambda q, k, v: softmax(q @ k.mT, v) @ v, args)
    assert len(fused(report)) == (3 if width == 16 else 5)


def dropped(q, k, v, bias):
    weights = F.dropout(softmax(q @ k.mT * 0.25 + bias, v), 0.25)
    return weights @ v


@pytest.mark.parametrize("is_checkpointed", [False, pytest.param(True, marks=slow)])
def test_dropout_needs_no_mask_and_both_passes_drop_alike(gpu, is_checkpointed):
    """Values that are rows of the identity reveal which weights are kept."""

    def fn(*args):
        return (
            checkpoint(dropped, *args, use_reentrant=False) if is_checkpointed else dropped(*args)
        )

    def seeded(*args):
        torch.manual_seed(5)
        return compiled(*args)

    def exact(q, k, v, bias):
        return softmax(q @ k.mT * 0.25 + bias, v) * kept / 0.75 @ v

    compiled = gpu.compile(fn, graphs := [])
    q, k, v, bias = args = gpu.copies([*qkv(keys=24), randn(40, 24, grad=True)])
    kept = seeded(q, k, v.detach().clone().copy_(torch.eye(24)).requires_grad_(), bias) != 0
    assert 0.7 < kept.float().mean() < 0.8
    assert all(own <= 1.1 * eagers for own, eagers in errors(gpu, exact, args, seeded))
    assert len(fused(Report.of(graphs))) >= 4 and not torch.equal(*(compiled(*args) for _ in "ab"))


def test_the_torch_code_of_both_passes_agrees_with_their_kernels(gpu, monkeypatch):
    """It runs if lowering refuses one pass, so it must drop the very same weights."""

    def refuse(*args):
        raise Unsupported("for the test")

    def run():
        torch._dynamo.reset()
        torch.manual_seed(5)
        seen = observe(gpu.compile(dropped, graphs), gpu.copies(args))
        return seen["output"], seen["gradient"]

    args, graphs = [*qkv(keys=24), randn(40, 24, grad=True)], []
    kernels = run()
    for op in (written_attention.attention, written_attention.attention_backward):
        monkeypatch.setitem(FORMS, op, refuse)
    torch.testing.assert_close(run(), kernels, rtol=2**-5, atol=2**-5)
    assert len(Report.of(graphs).fallbacks) == 2


@pytest.mark.parametrize("is_filled", [False, pytest.param(True, marks=slow)])
def test_a_long_mask_skips_tiles_in_both_passes(gpu, is_filled):
    def fn(q, k, v, seen):
        scores = q @ k.mT * 0.25
        if is_filled:
            return softmax(scores.masked_fill(~seen, torch.finfo(BF16).min), v) @ v
        return softmax(torch.tanh(scores / 5) * 5 + lowest(seen), v) @ v

    args = [*qkv(70, 330, count=1, shared=1, batch=1), banded(330, 330)[:1, :, 100:170]]
    check(gpu, fn, args)
    args[2].detach()[:, :, 256:] = math.nan  # which a weight of 0 would spread
    seen = observe(gpu.compile(fn), gpu.copies(args))
    assert seen["output"].isfinite().all() and seen["gradient"][0].isfinite().all()


@slow
@pytest.mark.parametrize("is_safe", [False, True])
def test_a_row_that_sees_nothing_is_as_in_eager(gpu, is_safe):
    def fn(q, k, v, seen):
        scores = (q @ k.mT * 0.25).masked_fill(~seen, -math.inf)
        return (aten._safe_softmax if is_safe else torch.softmax)(scores, -1) @ v

    assert fused(gpu.matches_eager(fn, *qkv(), seen(), rtol=2**-5, atol=2**-5))


@slow
def test_dynamic_sizes_need_one_compile(gpu):
    def fn(q, k, v, bias):
        for x in (q, k, v):
            torch._dynamo.mark_static(x, 3)
        return (softmax(q @ k.mT * 0.25 + bias, v) @ v).transpose(1, 2).flatten(2)

    sizes = (40, 72, 3), (90, 33, 5)
    calls = ([*qkv(m, n, batch=b), randn(m, n, grad=True)] for m, n, b in sizes)
    assert len(fused(check(gpu, fn, *calls, dynamic=True))) == 4


@slow
@pytest.mark.parametrize("frozen", ["q", "k", "v", "qv"])
def test_some_operands_need_no_gradient(gpu, frozen):
    args = [x.requires_grad_(name not in frozen) for name, x in zip("qkv", qkv(), strict=True)]
    assert fused(check(gpu, causal, args))


def test_a_projection_is_read_where_it_lies_and_gets_its_gradient_in_place():
    def fn(x, weight, bias, mask, other):
        return windowed(x @ weight, bias, mask) @ other

    shapes = (256, 49, 32), (32, 96), (32, 32)
    x, weight, other = (randn(*shape, dtype=BF16, grad=True) for shape in shapes)
    graphs = offline.plans(hardware.H100, fn, x, weight, *CASES[windowed]()[1:], other)
    ops = {origin.short_op for each in graphs for s in each.listings for origin in s.origins}
    assert "attention" in ops and ops.isdisjoint({"clone", "mul", "stack"})
    saved = [x.value.bytes for x in graphs[0].plan.interface.outputs]
    assert saved.count(2 * 256 * 49 * 32) == 3 and max(saved) == 2 * 256 * 49 * 96


def with_weights(q, k, v):
    return (weights := (q @ k.mT).softmax(-1)) @ v, weights


def with_scores(q, k, v):
    return (scores := q @ k.mT).softmax(-1) @ v, scores * 2


def along_queries(q, k, v):
    return (q @ k.mT).softmax(-2) @ v


def with_turned_scores(q, k, v):
    return (k @ q.mT).mT.softmax(-1) @ v


def with_coarse_weights(q, k, v):
    return (q @ k.mT).softmax(-1).to(torch.float8_e5m2).to(v.dtype) @ v


@pytest.mark.parametrize(
    "fn", [with_weights, with_scores, along_queries, with_turned_scores, with_coarse_weights]
)
def test_other_formulas_keep_their_products(fn):
    graphs = offline.plans(hardware.H100, fn, *qkv(40, 40))
    assert not fused(Report.of(graphs[1:]))


def test_a_users_backward_function_may_act_on_hidden_scores():
    class Nudged(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 0.25

        @staticmethod
        def backward(ctx, grad):
            return grad * 0.25 + 1

    def fn(q, k, v, mask):
        return softmax(Nudged.apply(q @ k.mT) + mask, v) @ v

    graphs = offline.plans(hardware.H100, fn, *qkv(70, 330), torch.zeros(70, 330))
    kernels = [[s.kernel for s in each.listings if s.kernel.scores] for each in graphs]
    skips = [[any(v.is_unmasked for v in k.visits) for k in each] for each in kernels]
    assert skips == [[True], [False] * 3]


@slow
def test_it_is_checked_and_repeated_and_obeys_a_budget(gpu):
    args = CASES[windowed]()
    compiled = gpu.compile(windowed, graphs := [], options={"check": True})
    observe(compiled, gpu.copies(args))
    for each in graphs:
        case = Case(Repro.read(save(each.module, each.phase, Options(), None, "")))
        assert any("attention" in str(node.target) for node in case.module.graph.nodes)
    with torch._functorch.config.patch(activation_memory_budget=0.3):
        assert fused(check(gpu, lambda *x: windowed(*x).sin(), args))


@pytest.mark.slow
@pytest.mark.parametrize("arch", [80, 90])
def test_the_kernels_build(arch, tf32):
    card = replace(hardware.H100, arch=arch, shared_bytes=99 << 10)
    for fn, args in ((relative, CASES[relative]()), (causal, qkv(dtype=torch.float32))):
        assert len(fused(Report.of(offline.plans(card, fn, *args, builds=True)))) == 4


@pytest.fixture
def tf32():
    before, torch.backends.cuda.matmul.fp32_precision = (
        torch.backends.cuda.matmul.fp32_precision,
        "tf32",
    )
    yield
    torch.backends.cuda.matmul.fp32_precision = before


def test_float32_keeps_its_products_unless_tf32_is_allowed():
    graphs = offline.plans(hardware.H100, causal, *qkv(dtype=torch.float32))
    assert not fused(Report.of(graphs))


@pytest.mark.parametrize("trains", [False, pytest.param(True, marks=slow)])
def test_tf32_rounds_each_factor(gpu, tf32, trains):
    """Cutting the bits off would make every product of these too small."""
    args = [(x.detach().abs() / 2).requires_grad_(trains) for x in qkv(dtype=torch.float32)]
    compiled = gpu.compile(causal, graphs := [])
    got = observe(compiled, gpu.copies(args))
    want = observe(lambda *x: causal(*map(torch.Tensor.double, x)).float(), gpu.copies(args))
    torch.testing.assert_close(got, want, rtol=2**-9, atol=2**-9)
    assert abs((got["output"] / want["output"]).mean() - 1) < 2**-14
    assert len(fused(Report.of(graphs))) == (4 if trains else 1)
