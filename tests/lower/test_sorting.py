import math

import pytest
import torch
from harness import Engine, randn

from braze import Report

SPECIALS = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-40, 1.0, -1.0])


def with_ties(*shape, dtype=torch.float32):
    """All NaNs have the same bits, since CUDA's radix sort orders them by those."""
    x = SPECIALS[torch.randint(len(SPECIALS), shape)].to(dtype)
    return x.masked_fill(x.isnan(), math.nan)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int64, torch.bool], ids=str)
def test_a_stable_sort_of_short_rows(gpu, dtype):
    def fn(x):
        return x.sort(stable=True), x.sort(dim=0, descending=True, stable=True)

    x = with_ties(5, 37, dtype=dtype) if dtype.is_floating_point else (randn(5, 37) * 2).to(dtype)
    gpu.matches_eager(fn, x)


def test_routing_and_its_gradient(gpu):
    def fn(logits):
        weights, experts = logits.softmax(-1).topk(3)
        return weights / weights.sum(-1, keepdim=True), experts, logits.topk(2, 0, False)

    gpu.matches_eager(fn, randn(7, 48, grad=True))


def test_topk_takes_the_first_of_ties_and_puts_nan_on_top(gpu):
    (x,) = gpu.copies([with_ties(9, 20)])
    values, places = gpu.compile(lambda x: x.topk(6))(x)
    want = x.cpu().sort(descending=True, stable=True)
    torch.testing.assert_close(values.cpu(), want.values[:, :6], equal_nan=True, rtol=0, atol=0)
    assert torch.equal(places.cpu(), want.indices[:, :6])


@pytest.mark.parametrize(
    ("shape", "dim", "count", "largest"),
    [((2, 4099), 1, 50, True), ((1030, 2), 0, 3, False), ((600,), 0, 1, True)],
)
def test_the_first_few_of_long_rows(gpu, shape, dim, count, largest):
    graphs = []
    compiled = gpu.compile(lambda x: x.topk(count, dim, largest), graphs)
    for x in (
        with_ties(*shape),
        randn(*shape),
        torch.full(shape, -math.inf),
        randn(*shape).sort(dim)[0],
    ):
        want = (
            each.narrow(dim, 0, count) for each in x.sort(dim=dim, descending=largest, stable=True)
        )
        got = (each.cpu() for each in compiled(gpu.copies(x)))
        torch.testing.assert_close([*got], [*want], equal_nan=True, rtol=0, atol=0)
    assert not Report.of(graphs).fallbacks


def test_the_least_integer_is_not_taken_for_padding(gpu):
    x = torch.full((1027,), torch.iinfo(torch.int32).min, dtype=torch.int32)
    x[-1] = 0
    assert gpu.compile(lambda x: x.topk(4))(gpu.copies(x)).indices.tolist() == [1026, 0, 1, 2]


def test_a_category_is_drawn_in_proportion_to_its_weight(engine):
    weights, graphs = torch.tensor([0, 1, 0, 3, 4, 0.0]), []
    draw = engine.compile(lambda x: torch.multinomial(x * 2, 1), graphs)
    drawn = draw(engine.copies(weights.repeat(4000, 1))).cpu()
    shares = drawn.flatten().bincount(minlength=6) / 4000
    assert drawn.shape == (4000, 1) and not Report.of(graphs).fallbacks
    assert (shares - weights / 8).abs().max() < 0.03 and not shares[weights == 0].any()


@pytest.mark.parametrize("weights", [[0, 0.0], [1, -1.0], [1, math.inf], [math.nan, 1]], ids=str)
def test_weights_that_eager_refuses(cpu, weights):
    with pytest.raises(RuntimeError, match="probabilit"):
        cpu.compile(lambda x: torch.multinomial(x, 1))(torch.tensor(weights))


@pytest.mark.gpu
@pytest.mark.parametrize("count", [8, 200])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_a_histogram_of_integers(count, dtype):
    def fn(x):
        return torch.histc(x, 64, 0, 63), torch.histc(x, 7, -3, 50)

    Engine("cuda").matches_eager(fn, torch.randint(-9, 70, (count,), dtype=dtype))


@pytest.mark.parametrize("right", [False, True])
def test_searching(engine, right):
    def fn(rows, x):
        found = (
            torch.searchsorted(rows, x, right=right),
            torch.searchsorted(rows[1], 1, right=right),
        )
        return *found, torch.bucketize(
            x.nan_to_num().int(), rows[0, :9], out_int32=True, right=right
        )

    engine.matches_eager(fn, with_ties(3, 21).sort().values, with_ties(3, 30))
