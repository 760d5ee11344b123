"""Torch takes interpolation apart into indexing and arithmetic before a backend sees it."""

import torch.nn.functional as F
from cases import channels_last, check, one_printer_unless_slow
from harness import randn

PLANES = [
    lambda x: F.interpolate(x, scale_factor=2.0),
    lambda x: F.interpolate(x, (7, 4), mode="nearest-exact"),
    lambda x: F.interpolate(x, (7, 9), mode="bilinear"),
    lambda x: F.interpolate(x, scale_factor=2.0, mode="bilinear", align_corners=True),
]


def test_interpolation_and_its_gradient(engine):
    others = [
        lambda x: F.interpolate(x[0], 11, mode="linear"),
        lambda x: F.interpolate(x[None], (4, 5, 3), mode="nearest"),
    ]
    check(engine, PLANES + others, randn(2, 3, 4, 5, grad=True))


def test_cubic_and_trilinear(engine):
    ops = [
        lambda x: F.interpolate(x, (7, 9), mode="bicubic"),
        lambda x: F.interpolate(x[None], (4, 5, 7), mode="trilinear"),
    ]
    check(engine, ops, randn(2, 3, 4, 5))


def test_channels_last(engine):
    check(engine, PLANES, channels_last(randn(2, 19, 4, 5)))


@one_printer_unless_slow
def test_symbolic_sizes(engine):
    check(engine, PLANES, randn(2, 3, 4, 5), then=[(randn(3, 2, 6, 9),)], dynamic=True)
