"""Row and column reductions over the same data share one pass."""

import pytest
import torch
import torch.nn.functional as F
from harness import randn

SUMS = {"rtol": 1e-4, "atol": 2e-4}


def layer_norm(x, w, b):
    return F.layer_norm(x, w.shape, w, b)


def rms_norm(x, w):
    return F.rms_norm(x, w.shape, w, 1e-6)


def operands(*shape, parameters=2):
    return randn(*shape, grad=True), *(randn(shape[-1], grad=True) for _ in range(parameters))


def backward(report):
    return [kernel for kernel in report.kernels if kernel.phase == "backward"]


@pytest.mark.parametrize("shape", [(150, 64), (131, 77), (3, 47, 40), (19, 1100), (300, 3)])
def test_layer_norm_backward_is_one_pass_and_a_finish(engine, shape):
    assert len(backward(engine.matches_eager(layer_norm, *operands(*shape), **SUMS))) <= 2


@pytest.mark.parametrize(
    ("shape", "kernels"), [((2, 131, 77), 2), ((25, 50, 48), 1), ((2, 3, 70, 64), 2)]
)
def test_each_member_of_a_batch_may_have_its_own_totals(gpu, shape, kernels):
    def modulated(x, scale, shift):
        return F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift

    own = [randn(*shape[:-2], 1, shape[-1], grad=True) for _ in range(2)]
    report = gpu.matches_eager(modulated, randn(*shape, grad=True), *own, **SUMS)
    assert len(backward(report)) <= (kernels if gpu.name == "interpreter" else 2)


def test_a_batch_with_totals_may_be_dynamic_and_lie_inside_time(gpu):
    def fn(x):
        return x.softmax(-1), x.sum(0)

    graphs = []
    compiled = gpu.compile(fn, graphs)
    for time, batch in ((60, 3), (5, 40), (200, 2)):
        (x,) = gpu.copies([randn(time, batch, 64)])
        torch._dynamo.mark_dynamic(x, (0, 1))
        torch.testing.assert_close(compiled(x), fn(x), **SUMS)
    assert [step.kernel.mix_order != [] for step in graphs[0].plan.steps] == [True, False]


def test_few_rows_need_no_finish(engine):
    assert len(backward(engine.matches_eager(layer_norm, *operands(9, 40), **SUMS))) == 1


def test_a_residual_is_fused_in(engine):
    def fn(x, w, residual):
        total = x + residual
        return rms_norm(total, w), total

    args = (*operands(140, 48, parameters=1), randn(140, 48, grad=True))
    assert len(backward(engine.matches_eager(fn, *args, **SUMS))) == 2


@pytest.mark.parametrize("first", [2, 96])
def test_one_compile_serves_any_row_count(engine, first):
    graphs = []
    compiled = engine.compile(rms_norm, graphs)
    for rows in (first, 2, 3, 65, 1031):
        x, w = engine.copies(operands(rows, 24, parameters=1))
        torch._dynamo.mark_dynamic(x, 0)
        upstream = torch.randn_like(x)
        got, want = (torch.autograd.grad(f(x, w), (x, w), upstream) for f in (compiled, rms_norm))
        torch.testing.assert_close(got, want, **SUMS)
    assert [len(graph.plan.steps) for graph in graphs] == [1, 2]


def test_the_first_row_count_does_not_change_the_kernels(engine):
    def sources(rows):
        x, w = engine.copies(operands(rows, 64, parameters=1))
        torch._dynamo.reset()
        torch._dynamo.mark_dynamic(x, 0)
        graphs = []
        engine.compile(rms_norm, graphs)(x, w)
        return [
            (listing.source, str(listing.code.schedule))
            for graph in graphs
            for listing in graph.listings.values()
        ]

    assert sources(8) == sources(1000)


def test_a_transposed_input(engine):
    x = randn(40, 130).t().requires_grad_()
    engine.matches_eager(layer_norm, x, *operands(40, parameters=1), **SUMS)


def test_any_reductions_cross(engine):
    def fn(x, y):
        return (x * y).amax(1), (x - y).amin(0).tanh(), (x > y).sum(0), x.softmax(1)

    assert len(engine.matches_eager(fn, randn(133, 50), randn(133, 50)).kernels) == 2


def test_a_row_that_needs_a_column_total_waits_for_it(engine):
    report = engine.matches_eager(lambda x: (x - x.mean(0)).square().sum(1), randn(90, 33), **SUMS)
    assert len(report.kernels) == 2


def test_results_repeat_bit_for_bit(native):
    args = native.copies(operands(9000, 200))
    compiled, upstream = native.compile(layer_norm), torch.randn_like(args[0])
    first, *others = (torch.autograd.grad(compiled(*args), args, upstream) for _ in range(4))
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(300, 8192), (2000, 2048)])
def test_many_operands_fit_in_shared_memory(native, shape):
    def fn(*xs):
        total = sum(xs)
        return total.amax(0), total.amax(1) if shape[0] < 1000 else None

    x = native.copies([randn(shape[0] + 9, shape[1])])[0]
    xs = [x[k : k + shape[0]] for k in range(9)]
    torch.testing.assert_close(native.compile(fn)(*xs), fn(*xs))


def test_a_column_total_that_needs_another_does_not_cross_with_it(engine):
    def fn(x):
        level = x.mean(0)
        return x - x.mean(1, keepdim=True), level, (x - level).square().sum(0)

    engine.matches_eager(fn, randn(300, 40), **SUMS)
