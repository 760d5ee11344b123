"""Products whose warps are specialised."""

import dataclasses
import re

import offline
import pytest
import torch
import torch.nn.functional as F
from multiplying import SPECIALISED, forced, layouts, run_as, whole

from braze import hardware

SQUARE = dataclasses.replace(SPECIALISED, n=128, k=32, stages=2)
TALL = dataclasses.replace(SPECIALISED, m=256, n=128)


def specialised(report):
    return [kernel.schedule.endswith("specialised") for kernel in report.kernels]


@pytest.mark.parametrize("template", [SPECIALISED, SQUARE, TALL], ids=["wide", "square", "tall"])
def test_any_layout_with_ragged_tiles(hopper, template):
    m, k, n = 264, 136, 272
    args = whole(m, k), whole(k, n), whole(k, m), whole(n, k)
    assert specialised(run_as(template, hopper, layouts, *args)) == [True] * 4


def test_programs_take_many_tiles_and_a_short_k(hopper):
    rows = 128 * (5 if hopper.name == "interpreter" else 700)
    for k in (16, 200):
        args = whole(rows, k, dtype=torch.float16), whole(k, 128, dtype=torch.float16)
        assert specialised(run_as(SQUARE, hopper, torch.mm, *args)) == [True]


def test_an_epilogue_has_several_inputs_and_outputs(hopper):
    def fn(x, w, bias, gate, scale):
        y = F.linear(x, w, bias)
        return y, y.relu() * gate, y.float() * scale + gate

    args = whole(200, 72), whole(264, 72), whole(264), whole(200, 264), whole(200, 1).float()
    assert specialised(run_as(SPECIALISED, hopper, fn, *args)) == [True]


def test_results_take_the_place_of_the_epilogues_inputs(hopper):
    def fn(x, w, gate, up):
        gate, up = gate @ w, up @ w
        y = x @ w
        return (y * gate + up) @ w, (y * up - gate) @ w

    graphs, args = [], (whole(264, 128) // 2, torch.eye(128).bfloat16(), *whole(2, 264, 128))
    hopper.agree(hopper.compile(fn, graphs, options=forced(SQUARE)), fn, args)
    plan = graphs[0].plan
    (gating,) = (step for step in plan.steps if len(step.writes) == 2)
    assert set(map(plan.home, gating.writes)) <= set(map(plan.home, gating.reads))


def test_a_bias_is_added_before_the_result_is_rounded(hopper):
    x, w = torch.ones(128, 264).bfloat16(), torch.ones(128, 264).bfloat16()
    x[:, 257:] = 0  # the sum of 257 is no bfloat16, and 256 less is one
    compiled = hopper.compile(lambda *a: F.linear(*a) * 2, options=forced(SQUARE))
    assert (compiled(*hopper.copies((x, w, torch.full((128,), -256.0).bfloat16()))) == 2).all()


def test_a_batch_whose_second_factor_may_be_shared(hopper):
    def fn(a, b, c):
        return (a @ b).relu(), torch.bmm(a.mT, c.expand(3, -1, -1))

    args = whole(3, 136, 72), whole(3, 72, 144), whole(136, 80)
    assert specialised(run_as(SQUARE, hopper, fn, *args)) == [True] * 2


def test_any_number_of_rows_and_unaligned_pointers(hopper):
    def fn(x, w):
        return (x @ w).relu()

    w, x, graphs = whole(64, 128), whole(200, 64), []
    compiled = hopper.compile(fn, graphs, options=forced(SQUARE))
    first = hopper.copies((x, w))
    torch._dynamo.mark_dynamic(first[0], 0)
    compiled(*first)
    for x in (whole(101, 64), whole(399, 64), whole(200 * 64 + 1)[1:].view(200, 64)):
        hopper.agree(compiled, fn, (x, w))
    (graph,) = graphs
    assert any(listing.code.schedule.halves for listing in graph.listings.values())


@pytest.mark.parametrize(
    "fn",
    [lambda a, b: (a @ b).T.contiguous(), lambda a, b: a.relu() @ b, lambda a, b: a.addmm(a, b)],
    ids=["transposed", "prologue", "addend"],
)
def test_what_does_not_suit_the_roles_is_a_plain_kernel(hopper, fn):
    assert specialised(run_as(SQUARE, hopper, fn, whole(128, 128), whole(128, 128))) == [False]


def varied(x, w, mask, power):
    """Each kind of node, and each function that a kernel may call."""
    noise = torch.rand(mask.shape)
    y = x @ w
    z = torch.where(mask, y / (y.abs() + 1), -0.0).float().pow(power) * noise
    place = torch.arange(y.shape[1], device=y.device)
    return z.erf().clamp(min=0) + place, F.silu(y).to(torch.float8_e4m3fn), y.double().sin(), y > 1


def test_any_pointwise_op_builds_as_gluon():
    args = whole(128, 64), whole(64, 128), whole(128, 128) > 0, torch.rand(128, 1)
    built = offline.build(hardware.H100, "ptx", varied, *args, **forced(SQUARE))
    assert all(word in built[0] for word in (b"setmaxnreg", b"e4m3", b"f64", b"div.rn"))


def test_it_builds_for_hopper_and_another_card_gets_a_plain_kernel():
    def fn(grad, w, x):
        result = torch.ops.aten.gelu_backward(grad @ w, x)
        return result, result.sum(0)

    args = whole(4096, 64), whole(64, 4096), whole(4096, 4096)
    ptx, _ = offline.build(hardware.H100, "ptx", fn, *args, **forced(SPECIALISED))
    assert all(word in ptx for word in (b"wgmma", b"setmaxnreg", b"stmatrix"))
    assert len(re.findall(rb"ld\.global\S*\.v4", ptx)) == 8
    torch._dynamo.reset()
    ampere = dataclasses.replace(hardware.H100, arch=80, shared_bytes=99 << 10)
    ptx, _ = offline.build(ampere, "ptx", fn, *args, **forced(SQUARE))
    assert b"mma.sync" in ptx
