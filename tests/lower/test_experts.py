"""Grouped products whose rows each read the weights of their own group."""

import pytest
import torch
from multiplying import whole

EXACT = {"rtol": 0, "atol": 0}


def ends(*numbers):
    return torch.tensor(numbers, dtype=torch.int32)


def experts(x, weights, offs):
    return torch._grouped_mm(x.relu(), weights.mT, offs) * 2


def test_few_rows_read_only_the_weights_of_their_groups(engine):
    x, weights = whole(4, 72), whole(5, 24, 72)
    weights[1] = torch.nan
    others = [(x, weights, ends(*each)) for each in ((0, 0, 0, 0, 4), (4, 4, 4, 4, 4))]
    engine.matches_eager(experts, x, weights, ends(1, 1, 3, 3, 4), then=others, **EXACT)


@pytest.mark.parametrize(("rows", "is_along_sums"), [(16, True), (2, False)])
def test_other_grouped_products_are_the_librarys(cpu, rows, is_along_sums):
    weights = whole(3, 24, 32) if is_along_sums else whole(3, 32, 24).mT
    args = whole(rows, 32), weights, ends(1, 1, rows)
    assert len(cpu.matches_eager(experts, *args, fallbacks=None).fallbacks) == 1


@pytest.mark.slow
def test_groups_are_slices_in_transformers_op(cpu):
    """They may overlap, count from the end, and leave rows out."""
    pytest.importorskip("transformers.integrations.moe")

    def fn(x, weights, offs):
        return torch.ops.transformers.grouped_mm_fallback(x, weights.mT, offs)

    x, weights = (whole(*shape, dtype=torch.float32) for shape in ((6, 37), (7, 19, 37)))
    calls = [(x, weights, torch.randint(-9, 10, (7,), dtype=torch.int32)) for _ in range(50)]
    cpu.matches_eager(fn, *calls[0], then=calls[1:], **EXACT)


@pytest.mark.slow
def test_a_long_sum_is_as_accurate_as_eager(cpu):
    pytest.importorskip("transformers.integrations.moe")
    fn = torch.ops.transformers.grouped_mm_fallback
    args = torch.randn(2, 7168), torch.randn(2, 256, 7168).mT, ends(1, 2)
    truth = (args[0].double()[:, None] @ args[1].double())[:, 0]
    ours, eagers = ((f(*args) - truth).norm() for f in (cpu.compile(lambda *x: fn(*x)), fn))
    assert ours <= 1.1 * eagers
