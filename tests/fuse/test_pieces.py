"""Pieces of one array that are computed from the same operands."""

import pytest
import torch
import torch.nn.functional as F
from harness import randn

from braze.fuse import pieces


@pytest.fixture(autouse=True)
def small_is_large(monkeypatch):
    monkeypatch.setattr(pieces, "MANY_ELEMENTS", 100)


@pytest.mark.parametrize(
    "parts",
    [lambda x: x.chunk(3, -1), lambda x: (x[..., 40:80], x[..., 80:], x[..., :40])],
    ids=["chunks", "slices"],
)
def test_the_gradients_of_a_gates_parts_read_each_operand_once(engine, parts):
    def fn(x):
        gate, up, down = parts(x)
        return F.silu(gate) * up * down

    report = engine.matches_eager(fn, randn(3, 5, 120, grad=True))
    (backward,) = (kernel for kernel in report.kernels if kernel.phase == "backward")
    assert engine.name == "c" or backward.source.count("tl.load(") == 4


@pytest.mark.parametrize("starts", [(0, 30), (10, 10), (0, 50)])
def test_slices_that_overlap_or_leave_a_gap_still_add_their_gradients(cpu, starts):
    a, b = (slice(start, start + 40) for start in starts)
    x = randn(9, 80 if starts[1] < 50 else 90, grad=True)
    cpu.matches_eager(lambda x: x[:, a].sigmoid() * x[:, b], x)


def test_a_sum_of_slices_gradients_has_no_negative_zero(cpu):
    x = randn(9, 80, grad=True)
    y = cpu.compile(lambda x: x[:, :40].sigmoid() * x[:, 40:])(x)
    assert not torch.autograd.grad(y, x, -torch.zeros_like(y))[0].signbit().any()


def test_the_patches_of_a_larger_value_do_not_make_up_a_slice_of_it(cpu):
    def fn(u, v, w):
        return torch.cat([u, v], 1)[:, :40].sin() * torch.cat([u, w], 1)[:, 80:]

    cpu.matches_eager(fn, *(randn(9, width, grad=True) for width in (80, 40, 40)))
