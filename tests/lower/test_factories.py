import math

import torch
from cases import FLOATS, REAL, check, each_dtype, one_printer_unless_slow, supported
from harness import randn, sample

aten, prims = torch.ops.aten, torch.ops.prims


def like(x):
    return {"dtype": x.dtype, "device": x.device}


FILLS = [
    lambda x: (torch.zeros(x.shape, **like(x)), torch.zeros_like(x), x.new_zeros(x.shape)),
    lambda x: (torch.ones(x.shape, **like(x)), torch.ones_like(x), x.new_ones(x.shape)),
    lambda x: (torch.full(x.shape, 3, **like(x)), torch.full_like(x, 2.7), x.new_full(x.shape, 1)),
    lambda x: (aten.zero(x), aten.fill(x, 5), aten.fill(x, x[0, 0]), aten.copy(x, x[0].float())),
    lambda x: torch.scalar_tensor(3, **like(x)),
    lambda x: (x.clone(), x.t().contiguous(), aten.alias_copy(x)),
    lambda x: (torch.eye(x.shape[0], **like(x)), torch.eye(*x.shape, **like(x))),
    lambda x: torch.arange(x.shape[1], **like(x)),
    lambda x: (torch.arange(2, x.shape[1], **like(x)), torch.arange(x.shape[1], 0, -2, **like(x))),
]


@each_dtype(*REAL)
def test_every_dtype(engine, dtype):
    x = sample(dtype, 3, 19)
    check(engine, supported(engine, FILLS, x), x)


@each_dtype(*FLOATS)
def test_fractional_ranges(engine, dtype):
    ops = [
        lambda x: torch.arange(-1, 2.1, 0.125, **like(x)),
        lambda x: torch.linspace(-1, 3.5, 37, **like(x)),
        lambda x: torch.linspace(2, 5, 1, **like(x)),
    ]
    check(engine, ops, randn(1, dtype=dtype))


@one_printer_unless_slow
def test_symbolic_sizes(engine):
    ops = [
        *FILLS,
        lambda x: torch.full_like(x, x.shape[0]),
        lambda x: torch.linspace(0, 1, x.shape[1], **like(x)),
        lambda x: x * x.shape[0] / math.sqrt(x.shape[1]),
    ]
    check(engine, ops, randn(3, 19), then=[(randn(6, 40),)], dynamic=True)


def test_empty_tensors_have_eagers_layout(engine):
    makers = [
        torch.empty_like,
        lambda x: torch.empty(3, 4, **like(x)),
        lambda x: torch.empty_strided((3, 4), (1, 5), **like(x)),
        lambda x: torch.empty_permuted((3, 4), (1, 0), **like(x)),
        lambda x: x.new_empty(3, 4),
        lambda x: x.new_empty_strided((3, 4), (1, 3)),
    ]
    (x,) = engine.copies([randn(4, 3).t()])
    made = engine.compile(lambda x: [make(x) for make in makers])(x)
    assert [(y.shape, y.stride()) for y in made] == [(x.shape, make(x).stride()) for make in makers]


def test_constants_and_primitives(engine):
    ops = [
        lambda x: torch.tensor([1.0, 2, 3], device=x.device).mul_(x),
        lambda x: prims.convert_element_type(x, torch.float64),
        lambda x: prims.iota(
            5, start=2, step=3, dtype=torch.int64, device=x.device, requires_grad=False
        ),
    ]
    check(engine, ops, randn(3))


def test_windows(engine):
    def fn(x):
        windows = (torch.hann_window, torch.hamming_window, torch.blackman_window)
        return [x * f(12, periodic, device=x.device) for f in windows for periodic in (True, False)]

    engine.matches_eager(fn, torch.ones(12))
