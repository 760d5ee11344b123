"""Grouped products, whose rows each meet the weights of their own group."""

import pytest
import torch
from harness import ARCHS, Level
from multiplying import whole
from tiles import tile_engine

EXACT = {"rtol": 0, "atol": 0}
FLOAT = torch.float32
on_x86 = pytest.mark.skipif("avx2" not in ARCHS, reason="elsewhere the library is chosen")


def ends(*numbers):
    return torch.tensor(numbers, dtype=torch.int32)


def experts(x, weights, offs):
    return torch._grouped_mm(x.relu(), weights.mT, offs) * 2


def test_few_rows_read_only_the_weights_of_their_groups(engine):
    x, weights = whole(4, 72), whole(5, 24, 72)
    weights[1] = torch.nan
    others = [(x, weights, ends(*each)) for each in ((0, 0, 0, 0, 4), (4, 4, 4, 4, 4))]
    engine.matches_eager(experts, x, weights, ends(1, 1, 3, 3, 4), then=others, **EXACT)


@on_x86
def test_both_passes_visit_only_each_groups_rows(cpu):
    def fn(x, weights, offs):
        return torch.ops.transformers.grouped_mm_fallback(x, weights.mT, offs)

    pytest.importorskip("transformers.integrations.moe")
    x, weights = whole(600, 40, dtype=FLOAT), whole(4, 72, 40, dtype=FLOAT)
    weights[1] = torch.nan
    x, weights = x.requires_grad_(), weights.requires_grad_()
    cuts = (7, 7, 300, 600), (0, 0, 0, 0), (0, 0, 1, 581), (599, 599, 700, 700)
    calls = [(x, weights, ends(*each)) for each in cuts]
    cpu.matches_eager(fn, *calls[0], then=calls[1:], rtol=1e-5, atol=1e-4)


@pytest.mark.skipif("avx512_bf16" not in ARCHS, reason="needs AVX-512 BF16")
@pytest.mark.parametrize("tiles", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_torchs_op_and_its_gradients_in_bfloat16(tiles, dynamic):
    def fn(x, weights, offs):
        upstream = x[:, :24].neg()
        both = (upstream, weights), (upstream.t(), x)
        return experts(x, weights, offs), *(torch._grouped_mm(*each, offs) for each in both)

    def args(*cuts):
        return whole(cuts[-1], 40), whole(3, 24, 40), ends(*cuts)

    later = [args(32, 96, 104), *[args(8, 296, 304)] * dynamic]
    with tile_engine() as amx:
        engine = amx if tiles else Level("c", ARCHS["avx512_bf16"])
        engine.matches_eager(fn, *args(37, 37, 104), then=later, **EXACT)


@on_x86
@pytest.mark.parametrize("cuts", [(9, 4, 16), (-1, 4, 16)])
def test_offsets_that_fall_are_refused(cpu, cuts):
    pytest.importorskip("transformers.integrations.moe")
    compiled = cpu.compile(lambda *x: torch.ops.transformers.grouped_mm_fallback(*x))
    with pytest.raises(RuntimeError, match="must not fall"):
        compiled(whole(16, 8, dtype=FLOAT), whole(3, 8, 8, dtype=FLOAT), ends(*cuts))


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
