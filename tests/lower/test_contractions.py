"""A sum of the products of broadcast tensors is a matrix product."""

import pytest
import torch
from harness import randn
from multiplying import whole

from braze.lower import contractions

F32 = torch.float32


@pytest.fixture(autouse=True)
def small_sums_are_products(monkeypatch):
    monkeypatch.setattr(contractions, "FEWEST_TERMS", 0)


def products(engine, fn, *args, **settings):
    """How many each graph has, once the results are known to be eager's."""
    graphs = []
    engine.agree(engine.compile(fn, graphs, **settings), fn, args)
    return [len({x.product for x in graph.plan.decisions}) for graph in graphs]


def scores(c, b):
    return (c[:, :, None] * b[:, None]).sum(-1)


def mixed(m, x):
    return (m[..., None] * x[:, None]).sum(2)


@pytest.mark.parametrize("dtype", [F32, torch.bfloat16])
@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (scores, [(2, 17, 3, 24), (2, 20, 3, 24)]),
        (mixed, [(2, 17, 20, 3), (2, 20, 3, 24)]),
        (lambda a, b: (a * b).sum((0, 2), keepdim=True), [(4, 1, 5, 18, 1), (4, 3, 5, 1, 7)]),
    ],
    ids=["along rows", "across them", "several axes"],
)
def test_any_arrangement_of_axes(engine, fn, shapes, dtype):
    assert products(engine, fn, *(whole(*shape, dtype=dtype) for shape in shapes)) == [1]


def test_both_gradients_are_products_too(native):
    args = randn(2, 33, 4, 64, grad=True), randn(2, 40, 4, 64, grad=True)
    assert products(native, scores, *args) == [1, 2]


def test_large_ones_run_on_the_matrix_units_and_never_in_tf32(gpu, tf32):
    batch = 64 if gpu.name == "cuda" else 2
    c, b = gpu.copies((randn(batch, 64, 4, 64), randn(batch, 64, 4, 64)))
    graphs = []
    got, exact = gpu.compile(scores, graphs)(c, b), scores(c.double(), b.double())
    assert (got - exact).norm() / exact.norm() < 3e-7
    assert [x.winner.in_parts for x in graphs[0].plan.decisions] == [True]


def test_sizes_may_change(native):
    def operands(n):
        return whole(n, 16 + n, 3, 32, dtype=F32), whole(n, 30 - n, 3, 32, dtype=F32)

    native.matches_eager(scores, *operands(4), then=[operands(9), operands(28)], dynamic=True)


def test_a_factor_that_is_updated_meanwhile_keeps_its_old_values(native):
    def fn(c, b):
        terms = c[:, None] * b
        b[3] += 1
        return terms.sum(-1), b * 2

    native.matches_eager(fn, whole(20, 32, dtype=F32), whole(24, 32, dtype=F32))


def test_narrow_sums_and_exact_rounding_stay_sums(cpu):
    assert products(cpu, scores, randn(2, 3, 4, 64), randn(2, 40, 4, 64)) == [0]
    args = whole(2, 17, 3, 24), whole(2, 20, 3, 24)
    assert products(cpu, scores, *args, options={"exact_rounding": True}) == [0]
