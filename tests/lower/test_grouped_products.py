"""Grouped products whose tiles take their ranges from data."""

import dataclasses

import offline
import pytest
import torch
import torch.nn.functional as F
from multiplying import SPECIALISED, TILED, forced, label, run_as, whole

from braze import hardware
from braze.matmul import Template, Vendor

EXACT = {"rtol": 0, "atol": 0}
SQUARE = dataclasses.replace(SPECIALISED, n=128, stages=2)
TEMPLATES = pytest.mark.parametrize("template", [TILED, SQUARE], ids=["plain", "specialised"])
UNEVEN = [(0, 0, 0, 0, 296), (296,) * 5, (8, 16, 16, 288, 296), (128, 256, 256, 264, 296)]


def ends(*numbers):
    return torch.tensor(numbers, dtype=torch.int32)


def experts(x, weights, offs):
    return torch._grouped_mm(x, weights.mT, offs).relu() * x[:, :1]


@TEMPLATES
def test_groups_may_be_empty_or_very_uneven(hopper, template):
    x, weights = whole(296, 72), whole(5, 136, 72)
    first, *others = [(x, weights, ends(*each)) for each in (*UNEVEN, (1, 3, 130, 131, 296))]
    _, product = run_as(template, hopper, experts, *first, then=others, **EXACT).kernels
    assert product.schedule.endswith("specialised") == template.specialised


@TEMPLATES
def test_an_empty_groups_weights_are_not_read(hopper, template):
    weights = whole(3, 72, 128)
    weights[1] = torch.nan
    run_as(template, hopper, torch._grouped_mm, whole(48, 72), weights, ends(9, 9, 48), **EXACT)


@TEMPLATES
def test_an_epilogue_gives_values_to_the_rows_that_no_group_has(hopper, template):
    def fn(x, weights, offs):
        is_left = torch.arange(len(x), device=x.device)[:, None] >= offs[-1]
        return torch._grouped_mm(x, weights, offs).masked_fill(is_left, 3)

    run_as(template, hopper, fn, whole(200, 24), whole(2, 24, 128), ends(8, 30), **EXACT)


@pytest.mark.parametrize("choice", [TILED, Vendor()], ids=label)
def test_both_gradients(gpu, choice):
    x, weights = whole(296, 40, grad=True), whole(5, 48, 40, grad=True)
    first, *others = [(x, weights, ends(*each)) for each in UNEVEN]

    def fn(x, weights, offs):
        return torch._grouped_mm(x, weights.mT, offs).relu()

    report = run_as(choice, gpu, fn, *first, then=others, rtol=0.02, atol=0.02)
    assert len(report.library_calls) == 3 * (choice == Vendor())


def test_a_gate_over_the_halves_of_the_result_is_an_epilogue(gpu):
    def fn(x, weights, offs):
        gate, up = torch._grouped_mm(x, weights.mT, offs).chunk(2, -1)
        return F.relu(gate) * up

    args = whole(40, 32), whole(3, 128, 32), ends(7, 33, 40)
    assert len(run_as(Template(16, 64, 32), gpu, fn, *args, **EXACT).kernels) == 2


def test_quantised_experts_are_never_stored(gpu):
    def fn(x, q, scale, offs):
        return torch._grouped_mm(x, (q * scale).mT, offs)

    args = whole(40, 32), whole(3, 48, 32, dtype=torch.int8), whole(3, 48, 1), ends(7, 33, 40)
    assert len(run_as(TILED, gpu, fn, *args, **EXACT).kernels) == 2


def test_the_number_of_rows_may_change(gpu):
    weights = whole(3, 40, 24)
    calls = [(whole(n, 24), weights, ends(5, n // 2, n)) for n in (70, 11, 203)]
    run_as(TILED, gpu, experts, *calls[0], then=calls[1:], dynamic=True, **EXACT)


def test_ends_that_are_out_of_order_reach_no_other_memory(gpu):
    x, weights, offs = gpu.copies(
        (whole(40, 32), whole(4, 32, 32), ends(16, -(2**31), 2**31 - 1, 8))
    )
    result = gpu.compile(torch._grouped_mm, options=forced(TILED))(x, weights, offs)
    assert result.shape == (40, 32)


def test_eight_bit_floats_have_scales_for_rows_and_each_groups_columns(hopper):
    x, weights = (whole(*shape, dtype=torch.float8_e4m3fn) for shape in ((80, 64), (3, 48, 64)))
    rows, columns = whole(80).float(), whole(3, 48).float()
    x, weights, rows, columns, offs = hopper.copies((x, weights, rows, columns, ends(16, 16, 80)))

    def fn(x, weights, rows, columns, offs):
        return torch._scaled_grouped_mm(
            x, weights.mT, rows, columns, offs, out_dtype=torch.bfloat16
        )

    got = hopper.compile(fn, graphs := [], options=forced(TILED))(x, weights, rows, columns, offs)
    assert [each.winner for each in graphs[0].plan.decisions] == [TILED]
    group = torch.bucketize(torch.arange(80, device=x.device), offs, right=True)
    sums = torch.einsum("mk,mnk->mn", x.float(), weights.float()[group])
    assert torch.equal(got, (sums * rows[:, None] * columns[group]).bfloat16())


def test_the_default_mode_builds_specialised_warps_with_whole_vectors():
    args = whole(8192, 512), whole(16, 1024, 512), torch.arange(1, 17, dtype=torch.int32) * 512
    _, ptx = offline.build(hardware.H100, "ptx", experts, *args)
    assert b"setmaxnreg" in ptx and b"st.global.v4" in ptx
