import math

import pytest
import torch
import torch.nn.functional as F
from harness import randn

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
SLOW = pytest.mark.slow_on_cpu
CASES = [
    ("bilinear", "zeros", True),
    pytest.param("nearest", "border", False, marks=SLOW),
    ("bilinear", "reflection", False),
    pytest.param("bicubic", "reflection", True, marks=SLOW),
    pytest.param("bicubic", "zeros", False, marks=SLOW),
    pytest.param("bilinear", "zeros", False, marks=SLOW),
    pytest.param("bilinear", "border", True, marks=SLOW),
    pytest.param("nearest", "reflection", True, marks=SLOW),
]


@pytest.mark.parametrize(("mode", "padding", "aligns"), CASES)
def test_images_and_their_gradients(engine, mode, padding, aligns):
    x, grid = randn(2, 10, 5, 7, grad=True), randn(2, 4, 9, 2, grad=True)
    engine.matches_eager(lambda *a: F.grid_sample(*a, mode, padding, aligns), x, grid, **CLOSE)


@SLOW
@pytest.mark.parametrize(("mode", "padding", "aligns"), CASES)
def test_points_that_are_not_finite(native, mode, padding, aligns):
    values = torch.tensor([math.nan, math.inf, -math.inf, 0.3, -1.0, 1.0])
    x, grid = randn(1, 2, 5, 7), torch.cartesian_prod(values, values)[None, None]
    native.matches_eager(lambda *a: F.grid_sample(*a, mode, padding, aligns), x, grid, **CLOSE)


@SLOW
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_volumes_of_any_size(native, padding):
    def fn(x, grid):
        return F.grid_sample(x, grid, padding_mode=padding, align_corners=False)

    calls = [(randn(2, 3, n, 5, 6, grad=True), randn(2, 3, 4, n, 3, grad=True)) for n in (4, 7)]
    native.matches_eager(fn, *calls[0], then=calls[1:], dynamic=True, **CLOSE)
    values = torch.tensor([math.nan, math.inf, -math.inf, 0.3])
    grid = torch.cartesian_prod(values, values, values)[None, None, None]
    native.matches_eager(fn, randn(1, 2, 3, 4, 5), grid, **CLOSE)
