"""Random products, convolutions and attention on a CPU, in odd sizes and layouts."""

import random

import pytest
import torch
import torch.nn.functional as F
from harness import ARCHS, Level
from multiplying import forced
from test_cpu_products import ints

from braze.matmul import Template

SIZES = (1, 1, 2, 3, 5, 6, 7, 13, 16, 17, 31, 32, 48, 49, 64, 65, 100, 130, 257, 300)


def odd(rng, *shape):
    """Small integers that are permuted, sliced, expanded or overlapping, and amid NaNs."""
    order, strides, step = list(range(len(shape))), [0] * len(shape), rng.choice((1, 1, 1, 2))
    if rng.random() < 0.6:
        rng.shuffle(order)
    for dim in reversed(order):
        strides[dim] = step * (rng.random() > 0.05)
        step *= rng.choice((*[shape[dim]] * 6, shape[dim] + 3, 64, 1))
    offset = rng.choice((0, 0, 3))
    last = offset + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    memory = torch.full([last + 1], torch.nan)
    places = torch.arange(last + 1).as_strided(shape, strides, offset)
    memory[places] = ints(*shape)
    return memory.as_strided(shape, strides, offset)


def before(rng):
    return rng.choice([*[lambda x: x] * 4, torch.relu, lambda x: x.flip(-1), lambda x: x.flip(-2)])


def after(rng):
    """Each takes a result and a tensor of its shape."""
    return rng.choice([
        lambda y, z: y,
        lambda y, z: y.relu() + z,
        lambda y, z: (y, (y * z).mT.contiguous()),
        lambda y, z: (y.double() + z[..., :1], y > 0.37),
        lambda y, z: torch.cat([y * 2, z], -1),
        lambda y, z: y[..., 1:] - y[..., :-1],
        lambda y, z: (y * z.amax(-1, keepdim=True)).sum(-2),
    ])  # fmt: skip


def product(rng):
    batch, (m, k, n) = rng.choice(((), (), (1,), (3,), (2, 2))), rng.choices(SIZES, k=3)
    left, right, finish = before(rng), before(rng), after(rng)
    shapes = (*batch, m, k), (*rng.choice((batch, ())), k, n), (*batch, m, n)
    return lambda a, b, z: finish(left(a) @ right(b), z), shapes


def convolution(rng):
    channels, filters = rng.choice((1, 3, 16, 21, 256)), rng.choice((1, 16, 17, 70))
    groups, filters = rng.choice(((1, filters), (1, filters), (channels, channels)))
    taps, stride, dilation = (rng.choices((1, 1, 2, 3), k=2) for _ in range(3))
    padding, left, finish = rng.choices((0, 0, 1, 3), k=2), before(rng), after(rng)
    area = [(t - 1) * d + rng.choice((1, 2, 6, 11)) for t, d in zip(taps, dilation, strict=True)]

    def fn(x, weight, z):
        y = F.conv2d(left(x), weight, None, stride, padding, dilation, groups)
        return finish(y, z.expand(y.shape))

    image = rng.choice((1, 2, 3)), channels, *area
    return fn, (image, (filters, channels // groups, *taps), (filters, 1, 1))


def attention(rng):
    batch, heads, group = rng.choices((1, 2, 3), k=3)
    m, n, width = rng.choice(SIZES), rng.choice(SIZES[8:]), rng.choice(SIZES[:-2])
    left, right, finish, kind = before(rng), before(rng), after(rng), rng.randrange(5)

    def fn(q, k, v, bias, z):
        q, k, v = left(q), right(k), right(v)
        if kind < 2:
            settings = {"is_causal": True} if kind else {"attn_mask": bias}
            return finish(F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **settings), z)
        k, v = (x.repeat_interleave(group, 1) for x in (k, v))
        scores = q @ k.mT + bias
        weights = scores.softmax(-1) if kind < 4 else (scores == scores.amax(-1, True)) / 8
        return finish(weights @ v, z), (weights, scores.logsumexp(-1), scores.argmax(-1))[kind - 2]

    queries, keys = (batch, heads * group, m, width), (batch, heads, n, width)
    bias = [rng.choice((1, size)) for size in (*queries[:3], n)]
    return fn, (queries, keys, keys, bias, queries)


def chain(rng):
    """Temporaries that die in the kernel are read before, between and after its products."""
    m, n, width = rng.choice(SIZES), rng.choice(SIZES[8:]), rng.choice((1, 1, 8, 17))
    width, picks = rng.choice((width, width, n)), [rng.randrange(60) for _ in range(8)]
    normalise = rng.choice([
        lambda x: x.softmax(-1),
        lambda x: F.layer_norm(x, x.shape[-1:], eps=1),
        lambda x: x.sin() * (x.sin() > 0.1).sum(-1, True) / n,
    ])  # fmt: skip

    def fn(q, k, v, *others):
        def pick(number, *choices):
            return choices[picks[number] % len(choices)]

        q, k, v, row, wide, out = (x.sort(0).values for x in (q, k, v, *others))
        scores = q @ k + pick(0, 0, row, wide, wide * row, v[:, 0], q[:, :1])
        weights = normalise(scores)
        top = scores.amax(-1, True) + pick(1, 0, row, out[:, :1])
        result = pick(2, weights @ v, torch.addmm(pick(3, row, out, q, top), weights, v))
        result = result + pick(4, 0, row, out, q, top, wide[:, :1])
        return result, pick(5, (), top), pick(6, (), scores, weights, weights + wide)

    return fn, ((m, width), (width, n), (n, width), (m, 1), (m, n), (m, width))


class Weighted(torch.nn.Module):
    """Holds the second argument of `fn` as a weight."""

    def __init__(self, fn, weight):
        super().__init__()
        self.fn, self.weight = fn, torch.nn.Parameter(weight, requires_grad=False)

    def forward(self, x, *rest):
        return self.fn(x, self.weight, *rest)


@pytest.mark.slow
@pytest.mark.parametrize("program", [product, convolution, attention, chain])
@pytest.mark.parametrize("seed", range(30))
def test_a_random_program_matches_eager(program, seed):
    rng = random.Random(f"{program.__name__} {seed}")
    fn, shapes = program(rng)
    args, options = [odd(rng, *shape) for shape in shapes], {}
    is_exact = program in (product, convolution)
    if is_exact and rng.random() < 0.7:
        sides = rng.choices((16, 64, 256), k=3)
        options = forced(Template(*sides, splits=rng.choice((1, 1, 3))))
    if rng.random() < 0.3:
        fn, options = Weighted(fn, args.pop(1)), {**options, "freeze": True}
    compiled = Level("c", rng.choice([*ARCHS.values()])).compile(
        fn, options=options, dynamic=rng.random() < 0.3
    )
    limits = {"rtol": 0, "atol": 0} if is_exact else {"rtol": 1e-4, "atol": 1e-3}
    torch.testing.assert_close(compiled(*args), fn(*args), **limits)
