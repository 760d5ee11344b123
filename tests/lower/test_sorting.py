import math

import pytest
import torch
from harness import Engine, randn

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
