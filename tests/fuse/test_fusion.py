"""What is fused, what is not, and that either way the answer is eager's."""

import pytest
import torch
import torch.nn.functional as F
from harness import LIBRARY_PRODUCTS, as_if_large, randn

SUMS = {"rtol": 1e-4, "atol": 1e-4}


def reasons(report):
    return {refusal.reason for refusal in report.refusals}


def test_a_pointwise_chain_is_one_kernel(engine):
    report = engine.matches_eager(lambda x, b: F.gelu(x + b).sigmoid() * 2, randn(9, 37), randn(37))
    assert len(report.kernels) == 1


def test_soft_capped_logits_are_not_stored_widened(gpu):
    def fn(logits, labels):
        return F.cross_entropy(((logits / 30).tanh() * 30).float(), labels)

    graphs, logits = [], randn(16, 33000, dtype=torch.bfloat16, grad=True)  # too large to copy
    args = gpu.copies((logits, torch.arange(16)))
    gpu.agree(gpu.compile(fn, graphs), fn, args, rtol=2e-2, atol=1e-4)
    assert all(
        value.bytes < logits.nbytes for step in graphs[0].plan.steps for value in step.writes
    )


def test_a_costly_piece_of_a_slightly_larger_cat_is_not_stored(cpu):
    x, y = randn(2048, 4096), randn(2048, 512)
    assert len(cpu.matches_eager(lambda x, y: torch.cat([y, x.erf()], 1), x, y).kernels) == 1


def test_siblings_share_a_kernel(engine):
    report = engine.matches_eager(lambda x: (x.exp(), x.sum(1), x.amax(1)), randn(9, 37))
    assert len(report.kernels) == 1


@pytest.mark.parametrize("width", [24, 77, 9000])
def test_the_passes_over_a_row_are_one_kernel(engine, width):
    def fn(x, residual):
        total = x + residual
        return total, F.layer_norm(total, (width,)).softmax(-1)

    assert len(engine.matches_eager(fn, randn(6, width), randn(6, width)).kernels) == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_fusion_sees_through_reshapes(engine, dynamic):
    def fn(x, y):
        rows = (x.exp() + 1).flatten(0, 1)
        return rows, (rows - rows.mean(1, keepdim=True)).view_as(y) * y

    report = engine.matches_eager(fn, randn(3, 5, 24), randn(3, 5, 24), dynamic=dynamic)
    assert len(report.kernels) == 1


def test_a_consumer_of_other_coordinates_is_not_fused(engine):
    def fn(x):
        y = x.exp()
        return y, y + y.t()

    report = engine.matches_eager(fn, randn(19, 19))
    assert len(report.kernels) == 2
    assert reasons(report) == {"one reads elements that the other writes at other coordinates"}


def test_fusion_never_closes_a_cycle_around_a_library_call(engine):
    def fn(x, w):
        y = x.exp()
        return (y @ w) + y

    report = engine.matches_eager(fn, randn(8, 8), randn(8, 8), **SUMS)
    assert len(report.kernels) == 2
    assert reasons(report) == {
        "another step must run between them",
        "other steps need the kernel's results in memory",
    }


@pytest.mark.parametrize(("shape", "dim"), [((200_003,), 0), ((2, 70_001), 1), ((2100, 70), 0)])
def test_a_reduction_with_few_rows_is_split(engine, shape, dim):
    report = engine.matches_eager(lambda x: (x * 2, x.mean(dim), x.amax(dim)), randn(*shape))
    assert len(report.kernels) == 2


def test_a_split_reduction_serves_other_sizes(engine):
    x = randn(3000, 70)
    report = engine.matches_eager(
        lambda x: x / x.abs().sum(0), x, then=[(x[:2],), (randn(4099, 33),)], dynamic=True
    )
    assert len(report.kernels) >= 2


def test_a_transposed_operand(engine):
    engine.matches_eager(lambda x, y: x + y.mT, randn(2, 70, 130), randn(2, 130, 70))


def test_equal_layers_share_one_kernel(engine):
    def fn(x, w):
        for _ in range(5):
            x = F.layer_norm(torch.relu(x @ w), (16,))
        return x

    report = engine.matches_eager(fn, randn(4, 16), randn(16, 16), options=LIBRARY_PRODUCTS, **SUMS)
    assert len(report.kernels) == 5
    assert len({kernel.source for kernel in report.kernels}) == 1


def test_a_stored_value_is_rounded_for_every_reader(engine):
    def fn(x):
        y = x * 1.001
        return y, y.float() - x.float()

    engine.matches_eager(fn, randn(300, dtype=torch.bfloat16), atol=0)


def test_exact_rounding_rounds_after_every_op(engine):
    args = [randn(300, dtype=torch.bfloat16) for _ in range(2)]
    fn, exact = (lambda x, y: (x * y + x) * y - x), {"options": {"exact_rounding": True}}
    engine.matches_eager(fn, *args, atol=0, **exact)
    with pytest.raises(AssertionError, match="not equal"):
        engine.matches_eager(fn, *args, atol=0)


@as_if_large
def test_cross_entropy_saves_only_its_input_and_row_statistics(engine):
    x, target = engine.copies(
        (randn(8, 300, dtype=torch.bfloat16, grad=True), torch.randint(300, (8,)))
    )
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        engine.compile(lambda x, t: F.cross_entropy(x.float(), t))(x, target)
    assert [t.data_ptr() for t in saved if t.numel() > 8] == [x.data_ptr()]


@as_if_large
def test_a_norm_in_float32_saves_its_narrow_input(engine):
    (x,) = engine.copies((randn(8, 300, dtype=torch.bfloat16, grad=True),))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        engine.compile(lambda x: F.layer_norm(x.float(), (300,)))(x)
    assert [t.data_ptr() for t in saved if t.numel() > 8] == [x.data_ptr()]


@pytest.mark.parametrize(("shape", "dim"), [((150_001,), 0), ((40_000, 3), 0)])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_long_scan_with_few_rows_is_split(engine, shape, dim, dynamic):
    def fn(x):
        return (x * 3).cumsum(dim) - x, x.sign().bitwise_or(1).cumprod(dim)

    x = torch.randint(-5, 6, shape)
    others = [(x[:7],), (x[:33_000],)] * dynamic
    assert len(engine.matches_eager(fn, x, then=others, dynamic=dynamic).kernels) == 3
