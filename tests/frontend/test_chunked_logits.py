"""A product and the loss after it run in chunks of rows."""

import functools
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import observe, randn
from torch._subclasses import FakeTensorMode

import braze
from braze import Report
from braze.frontend.symbols import size_hint
from braze.frontend.tracing.logits import heads, profit

aten = torch.ops.aten

CLASSES, WIDTH, CHUNKS = 53, 8, 2


@pytest.fixture
def small():
    """Any logits count as large, so that the tests need little memory."""
    with (
        mock.patch.object(heads, "SMALLEST_LOGITS", 0),
        mock.patch.multiple(profit, HUGE_SAVING=-math.inf, chunk_count=lambda *_: CHUNKS),
    ):
        yield


def head(batch=3, length=7, *, trains=True, dtype=torch.float32):
    x, weight = randn(batch, length, WIDTH, dtype=dtype, grad=True), randn(CLASSES, WIDTH) / 2
    return x, weight.to(dtype).requires_grad_(trains), torch.randint(CLASSES, (batch, length))


def heads_in(graph):
    """The rows of each product that gives logits."""
    products = (
        x for x in graph.module.graph.nodes if x.target in (aten.mm.default, aten.addmm.default)
    )
    shapes = (x.meta["val"].shape for x in products)
    return [rows for rows, columns in shapes if size_hint(columns) == CLASSES]


def check(engine, fn, *args, then=(), heads=(CHUNKS, 0), **settings):
    """`heads` has the number of products that give logits, in each graph."""
    graphs = []
    compiled = engine.compile(fn, graphs, **settings)
    for call in (args, *then):
        engine.agree(compiled, fn, call)
    assert [len(heads_in(graph)) for graph in graphs] == [*heads]
    assert not Report.of(graphs).fallbacks
    return compiled


def plain(x, weight, targets, *classes, **settings):
    return F.cross_entropy(
        F.linear(x, weight).flatten(0, 1).float(), targets.flatten(), *classes, **settings
    )


def shifted(x, weight, targets, bias, classes):
    logits = torch.tanh(F.linear(x, weight, bias) / 3) * 3
    scores, labels = logits[:, :-1].reshape(-1, CLASSES), targets[:, 1:].reshape(-1)
    return F.cross_entropy(scores, labels, classes, ignore_index=5, label_smoothing=0.1)


def by_position(x, weight, targets):
    return F.cross_entropy(F.linear(x, weight).transpose(1, 2), targets, reduction="none")


def chosen(x, weight, targets):
    scores = (F.linear(x, weight)[:, :-1] / 0.7).log_softmax(-1)
    return scores.gather(2, targets[:, 1:, None]).squeeze(2)


def preference(x, weight, targets):
    totals = (chosen(x, weight, targets) * (targets[:, 1:] > 5)).sum(1)
    return -F.logsigmoid(0.1 * (totals[:2] - totals[2:])).mean()


def policy(x, weight, targets, old, advantages):
    logits = F.linear(x, weight)
    total = logits.logsumexp(-1)
    ratio = (logits.gather(-1, targets[..., None])[..., 0] - total - old).exp()
    gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
    entropy = -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)
    return (0.01 * total**2 - gain - 0.1 * entropy).mean(), logits.argmax(-1)


def soft(x, weight, probabilities, temperature):
    return F.cross_entropy(F.linear(x, weight).flatten(0, 1) / temperature, probabilities)


def test_cross_entropy_finds_its_gradients_in_the_forward_pass(engine, small):
    x, weight, targets = head()
    targets[1, 2:] = -100
    check(engine, plain, x, weight, targets, then=[(x, weight, torch.full_like(targets, -100))])


def test_bias_soft_cap_shift_weights_and_smoothing(native, small):
    x, weight, targets = head()
    targets[0, 3] = 5
    rest = randn(CLASSES, grad=True), torch.rand(CLASSES)
    weightless = x, weight, targets, rest[0], torch.zeros(CLASSES)
    check(native, shifted, x, weight, targets, *rest, then=[weightless])


def test_a_frozen_head_is_never_computed_again(native, small):
    check(native, preference, *head(4, trains=False))


def test_a_trained_head_is_computed_again_if_rows_have_their_own_scales(native, small):
    check(native, by_position, *head(), heads=(CHUNKS, CHUNKS))


def test_a_clipped_policy_loss_with_entropy(native, small):
    check(native, policy, *head(), randn(3, 7) - 4, randn(3, 1))


def test_probabilities_as_targets_and_a_learned_temperature(native, small):
    x, weight, _ = head()
    check(
        native,
        soft,
        x,
        weight,
        randn(21, CLASSES).softmax(1),
        torch.tensor(0.8, requires_grad=True),
    )


def test_inference(engine, small):
    with torch.no_grad():
        check(engine, chosen, *head(), heads=(CHUNKS,))


@pytest.mark.parametrize("trains", [False, True])
def test_dynamic_rows_add_no_guard(native, small, trains):
    """A second graph would follow a guard, as on the size of a chunk."""
    first, *later = (head(*n, trains=trains) for n in [(3, 7), (2, 3), (5, 4)])
    check(native, plain if trains else chosen, *first, then=later, dynamic=True)


def test_targets_whose_sizes_have_their_own_symbols(native, small):
    graphs, (x, weight, targets) = [], native.copies(head())
    for each in (x, targets):
        torch._dynamo.mark_dynamic(each, [0, 1])
    got, want = (observe(f, (x, weight, targets)) for f in (native.compile(plain, graphs), plain))
    torch.testing.assert_close(got, want)
    assert [len(heads_in(graph)) for graph in graphs] == [CHUNKS, 0]


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_reductions_with_weights_and_a_padded_vocabulary(native, small, reduction):
    """As on a GPU, where the library also adds each chunk's product to the total."""
    fn = functools.partial(plain, reduction=reduction)
    heads = CHUNKS, CHUNKS * (reduction == "none")
    with mock.patch.multiple(profit, padding=lambda x, dim: 11, adds_in_library=lambda _: True):
        check(native, fn, *head(), torch.rand(CLASSES), heads=heads)


def test_numbers_that_are_not_finite_reach_the_rows_that_they_do_in_eager(native, small):
    def fn(x, weight, targets, bias, scale):
        logits = F.linear(x, weight, bias).flatten(0, 1)
        return F.cross_entropy(logits, targets.flatten()) * scale

    x, weight, targets = head()
    targets[0] = -100
    bias, one = randn(CLASSES), torch.ones(())
    hidden = bias.index_fill(0, targets[1], -math.inf)
    broken = x.detach().index_fill(1, torch.tensor([2]), math.nan).requires_grad_()
    calls = [
        (x, weight, targets, hidden, one),
        (broken, weight, targets, bias, one),
        (x, weight, targets, bias, one * math.nan),
        (x, weight, targets, bias, one * 0),
    ]
    check(native, fn, x, weight, targets, bias, one, then=calls)


def test_an_input_that_is_updated_after_the_product(cpu, small):
    def fn(x, weight, targets):
        scores = F.linear(x, weight).log_softmax(-1).gather(2, targets[..., None])
        weight.mul_(2)
        return scores

    x, weight, targets = head()
    check(cpu, fn, x.detach(), weight.detach(), targets, heads=(CHUNKS,))


def test_a_bad_target_raises(cpu, small):
    x, weight, targets = head()
    compiled = check(cpu, plain, x, weight, targets)
    for bad in (CLASSES, -1, 1 << 32):
        targets[2, 6] = bad
        with pytest.raises(IndexError, match="out of bounds"):
            compiled(x, weight, targets)


def test_a_retained_graph_gives_its_gradients_again(native, small):
    x, weight, targets = native.copies(head())
    with mock.patch("braze.memory.donation.SMALLEST_DONATED", 0):
        got, want = (f(x, weight, targets) for f in (native.compile(plain), plain))
    for scale in (3, -0.5):
        gradients = (
            torch.autograd.grad(y * scale, (x, weight), retain_graph=True) for y in (got, want)
        )
        torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    "second",
    [
        lambda logits: logits,
        lambda logits: logits.mean(0),
        lambda logits: logits - logits.amax(1).sum(),
    ],
    ids=["returned", "across_rows", "through_all_rows"],
)
def test_logits_with_another_use_stay_whole(cpu, small, second):
    def fn(x, weight, targets):
        logits = F.linear(x, weight).flatten(0, 1)
        other = second(logits)
        loss = F.cross_entropy(other if other.ndim == 2 else logits, targets.flatten())
        return (loss, other) if other is logits or other.ndim == 1 else loss

    check(cpu, fn, *head(), heads=(1, 0))


def test_results_that_share_a_storage_still_do(cpu, small):
    def fn(x, weight, targets):
        logits = F.linear(x, weight)
        total = logits.logsumexp(2)
        column = total[..., None]
        return total, column, (logits - column).gather(2, targets[..., None])

    with torch.no_grad():
        total, column, _ = check(cpu, fn, *(args := head()), heads=(1,))(*args)
    assert total.data_ptr() == column.data_ptr()


def test_logits_stay_whole_under_exact_rounding(cpu, small, tmp_path):
    class Head(torch.nn.Module):
        forward = staticmethod(plain)

    options, args = {"exact_rounding": True}, head()
    check(cpu, plain, *args, heads=(1, 0), options=options)
    with torch.no_grad():
        check(cpu, plain, *args, heads=(1,), options=options)
    with mock.patch.object(profit, "chunk_count") as count:
        braze.package(torch.export.export(Head(), args), tmp_path / "head.braze", options=options)
    assert not count.called


def test_a_gradient_that_is_not_linear_in_the_tangent_is_not_scaled(cpu, small):
    class Clipped(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad.clamp(-0.01, 0.01)

    def fn(x, weight, targets):
        return F.cross_entropy(Clipped.apply(F.linear(x, weight).flatten(0, 1)), targets.flatten())

    check(cpu, fn, *head(), heads=(CHUNKS, CHUNKS))


@pytest.mark.parametrize("autocasts", [False, True])
def test_bfloat16_is_as_accurate_as_eager(native, small, autocasts):
    def fn(x, weight, targets):
        is_on = autocasts and x.dtype is torch.float32
        with torch.autocast(x.device.type, torch.bfloat16, enabled=is_on):
            logits = F.linear(x, weight).flatten(0, 1)
        wide = torch.promote_types(x.dtype, torch.float32)
        return F.cross_entropy(logits.to(wide), targets.flatten()) * 0.3

    x, weight, targets = native.copies(head(7, 111, dtype=torch.bfloat16))
    args, exact = (
        (*(each.detach().to(dtype).requires_grad_() for each in (x, weight)), targets)
        for dtype in (torch.float32 if autocasts else torch.bfloat16, torch.float64)
    )
    graphs = []
    with mock.patch.object(profit, "chunk_count", lambda *_: 6):
        runs = (native.compile(fn, graphs), args), (fn, args), (fn, exact)
        got, eager, truth = (torch.autograd.grad(f(*a), a[:2]) for f, a in runs)
    assert [len(heads_in(graph)) for graph in graphs] == [6, 0]
    for mine, theirs, true in zip(got, eager, truth, strict=True):
        assert (mine - true).norm() <= 1.1 * (theirs - true).norm()


def counted(rows, width, classes, dtype, gradients):
    """The chunks on a GPU, for that many of the gradients of input and weight."""
    graph, shapes = torch.fx.Graph(), [(rows, width), (width, classes), (rows, classes)]
    x, weight = graph.placeholder("x"), graph.placeholder("weight")
    logits = graph.call_function(aten.mm.default, (x, weight))
    with FakeTensorMode(), mock.patch("torch.cuda.get_device_capability", lambda _: (9, 0)):
        for node, shape in zip((x, weight, logits), shapes, strict=True):
            node.meta["val"] = torch.empty(shape, dtype=dtype, device="cuda")
        return profit.chunk_count(logits, [x, weight][:gradients]) if heads.is_large(logits) else 1


@pytest.mark.parametrize(
    ("rows", "classes", "dtype", "gradients", "count"),
    [
        (4096, 128_000, torch.bfloat16, 0, 4),
        (4096, 128_000, torch.bfloat16, 1, 4),
        (4096, 128_000, torch.bfloat16, 2, 1),  # the weight's gradient is as large as the logits
        (16384, 128_000, torch.bfloat16, 2, 4),
        (65536, 128_000, torch.bfloat16, 2, 8),
        (16384, 128_000, torch.float16, 1, 1),
        (4096, 8000, torch.bfloat16, 0, 1),
        (1024, 256_000, torch.bfloat16, 0, 1),
    ],
)
def test_only_chunks_that_save_memory_at_the_full_rate(rows, classes, dtype, gradients, count):
    assert counted(rows, 2048, classes, dtype, gradients) == count


def test_logits_are_not_computed_again_for_a_small_saving(cpu, small):
    with mock.patch.object(profit, "HUGE_SAVING", 1 << 30):
        check(cpu, by_position, *head(), heads=(1, 0))


@pytest.mark.gpu
@pytest.mark.parametrize(("classes", "trains"), [(32000, False), (32000, True), (30522, True)])
def test_the_peak_is_well_below_the_logits(classes, trains):
    x = torch.randn(8, 4096, 512, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    weight = (torch.randn(classes, 512, device="cuda") / 20).bfloat16().requires_grad_(trains)
    targets, leaves = torch.randint(classes, (8, 4096), device="cuda"), [x, weight][: 1 + trains]
    compiled = torch.compile(plain, backend="braze")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for _ in range(4):  # enough for a CUDA graph to replay
        got = torch.autograd.grad(compiled(x, weight, targets), leaves)
    assert torch.cuda.max_memory_allocated() - before < targets.numel() * classes * 2 / 2
    eager = torch.autograd.grad(plain(x, weight, targets), leaves)
    wide = [each.detach().float().requires_grad_() for each in (x, weight)]
    truth = torch.autograd.grad(plain(*wide, targets), wide[: len(leaves)])
    for mine, theirs, true in zip(got, eager, truth, strict=True):
        assert (mine - true).norm() <= 1.1 * (theirs - true).norm()
