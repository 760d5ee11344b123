import math

import pytest
import torch
import torch.nn.functional as F
from cases import FLOATS, each_dtype, raises_like_eager
from torch.special import ndtr

from braze.explain.report import Report

N = 4099


def drawn(engine, fn, *args, **settings):
    """`fn` compiled, once it has been seen to leave nothing to ATen."""
    graphs = []
    compiled = engine.compile(fn, graphs, **settings)
    compiled(*args)
    assert graphs and not Report.of(graphs).fallbacks
    return compiled


def assert_uniform(u):
    """Kolmogorov and Smirnov's test, which a right sample fails once in 10**7 times."""
    ranks = (torch.arange(len(u)) + 0.5) / len(u)
    assert (u.double().cpu().sort().values - ranks).abs().max() < 2.9 / math.sqrt(len(u))


def assert_share(hits, p):
    assert abs(hits.double().mean() - p) < 5.5 * math.sqrt(p * (1 - p) / hits.numel())


def continuous(x):
    """Samples of each distribution, passed through its distribution function."""
    kind = {"dtype": x.dtype, "device": x.device}
    return [
        torch.rand(x.shape, **kind),
        torch.rand_like(x),
        (x.clone().uniform_(-2, 6) + 2) / 8,
        ndtr(torch.randn(x.shape, **kind)),
        ndtr(torch.randn_like(x)),
        ndtr((x.clone().normal_(1, 2) - 1) / 2),
        ndtr((torch.normal(1.0, 2.0, x.shape, **kind) - 1) / 2),
        ndtr((torch.normal(x, 2.0) - 1) / 2),
        ndtr(torch.normal(0.0, x * 2) / 2),
        ndtr((torch.normal(x, x * 2) - 1) / 2),
        torch.exp(x.clone().exponential_(4) * -4),
    ]


@each_dtype(*FLOATS)
@pytest.mark.slow_on_cpu
def test_continuous_distributions_are_right_and_independent(engine, dtype):
    x = torch.ones(N, dtype=dtype, device=engine.device)
    samples = drawn(engine, continuous, x)(x)
    for u in samples:
        assert u.dtype is dtype
        assert_uniform(u)
    assert all(u.min() >= 0 and u.max() < 1 for u in samples[:2])
    rows = torch.stack([*samples, samples[0].roll(1)]).double().cpu()
    assert (rows.corrcoef() - torch.eye(len(rows))).abs().max() < 5.5 / math.sqrt(N)


def test_discrete_distributions(engine):
    def discrete(p):
        n = p.long()
        coins = p.bernoulli(), p.clone().bernoulli_(0.25), n.clone().bernoulli_(p)
        dice = (
            torch.randint(5, p.shape, device=p.device),
            torch.randint(-7, -2, p.shape, device=p.device) + 7,
            torch.randint_like(n, 5),
            torch.randint_like(n, 1, 6) - 1,
        )
        return coins, dice

    p = torch.full([N], 0.25, device=engine.device)
    coins, dice = drawn(engine, discrete, p)(p)
    for coin in coins:
        assert coin.unique().tolist() == [0, 1]
        assert_share(coin, 0.25)
    for die in dice:
        assert die.unique().tolist() == list(range(5))
        for face in range(5):
            assert_share(die == face, 0.2)


def test_every_engine_draws_the_stream_that_is_documented(engine):
    """Its bits, found with Python's integers from the seed that the graph takes."""
    x, mask = torch.ones(67, device=engine.device), 2**64 - 1
    compiled = drawn(engine, lambda x: torch.rand_like(x), x)
    torch.manual_seed(3)
    key = int(torch.randint(-(2**63), 2**63 - 1, [1], device=engine.device)) - 2**63 & mask
    start = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 & mask
    start = (start ^ start >> 27) * 0x94D049BB133111EB & mask

    def word(position):
        z = start + position * 0x9E3779B97F4A7C15 & mask
        z = (z ^ z >> 33) * 0x62A9D9ED799705F5 & mask
        return ((z ^ z >> 28 ^ key) * 0xCB24D0A5C88C35B3 & mask) >> 32

    torch.manual_seed(3)
    assert (compiled(x) * 2**24).tolist() == [word(k) % 2**24 for k in range(67)]


def test_the_seed_decides_the_stream(engine):
    x = torch.ones(67, device=engine.device)
    compiled = drawn(engine, lambda x: torch.rand_like(x), x)

    def two_draws(seed):
        torch.manual_seed(seed)
        return torch.stack([compiled(x), compiled(x)])

    first = two_draws(1)
    assert torch.equal(first, two_draws(1))
    assert (first[0] != first[1]).all() and (first != two_draws(2)).all()


@pytest.mark.parametrize("dynamic", [False, True])
@each_dtype(torch.bfloat16, torch.float32)
def test_dropout_uses_one_mask_in_both_passes(engine, dtype, dynamic):
    x = torch.ones(3, N, dtype=dtype, device=engine.device, requires_grad=True)
    y = drawn(engine, lambda x: F.dropout(x, 0.75), x, dynamic=dynamic)(x)
    assert y.unique().tolist() == [0, 4]
    assert_share(y == 0, 0.75)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


def test_the_gradient_of_dropout_promotes_integers(cpu):
    def fn(kept, *grads):
        return [torch.ops.aten.native_dropout_backward(grad, kept, 1.5) for grad in grads]

    cpu.matches_eager(fn, torch.rand(9) < 0.5, torch.arange(9), torch.ones(9, dtype=torch.bool))


def test_dropout_of_nothing_and_of_everything(engine):
    def extremes(x):
        return [
            torch.native_dropout(x, *how)[0] for how in ((0.0, True), (1.0, True), (0.5, False))
        ]

    engine.matches_eager(extremes, torch.randn(37))


def test_eager_random_gives_eagers_stream(engine):
    def draws(x):
        return torch.rand_like(x), F.dropout(x, 0.5) + torch.randn_like(x), x.clone().uniform_()

    x = torch.ones(67, device=engine.device)
    compiled = engine.compile(draws, options={"eager_random": True})
    results = []
    for fn in (draws, compiled):
        torch.manual_seed(3)
        results.append(fn(x))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
def test_eager_random_also_makes_the_draws_that_are_not_used(cpu, trains, dynamic):
    def fn(x):
        F.dropout(x, 0.5)
        y = x * torch.rand_like(x)
        torch.randn_like(y)
        return y

    x, seen = torch.ones(67, requires_grad=trains), []
    for run in (fn, cpu.compile(fn, dynamic=dynamic, options={"eager_random": True})):
        torch.manual_seed(3)
        y = run(x)
        seen.append((y, torch.autograd.grad(y.sum(), x) if trains else (), torch.rand(3)))
    torch.testing.assert_close(*seen)


def test_bad_parameters_raise(cpu):
    raises_like_eager(cpu, lambda p: p.bernoulli(), torch.tensor([0.5, 1.5]))
    raises_like_eager(cpu, lambda std: torch.normal(0.0, std), torch.tensor([0.5, -1.5]))
