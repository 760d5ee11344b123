"""An epilogue reads its results in pairs, as a rotary embedding does."""

import dataclasses

import offline
import pytest
import torch
from multiplying import SPECIALISED, forced, label, run_as, whole

from braze import hardware
from braze.matmul import Template, Vendor

pytestmark = pytest.mark.usefixtures("small_results_count_as_large")
PLAIN = Template(32, 64, 32)
FUSING = pytest.mark.parametrize("template", [PLAIN, SPECIALISED], ids=["plain", "specialised"])


def halves(q):
    first, second = q.chunk(2, -1)
    return torch.cat([-second, first], -1)


def neighbours(q):
    return torch.stack([-q[..., 1::2], q[..., ::2]], -1).flatten(-2)


def partly(q):
    return torch.cat([halves(q[..., :16]), q[..., 16:]], -1)


def rotary(turned):
    def fn(x, w, cos, sin):
        q = (x @ w).unflatten(-1, (-1, cos.shape[-1])).transpose(1, 2)
        return q * cos + turned(q) * sin

    return fn


def operands(tokens=72, width=64, heads=5):
    return whole(2, tokens, 24), whole(24, heads * width), *whole(2, tokens, width).sign()


@FUSING
@pytest.mark.parametrize("turned", [halves, neighbours])
def test_a_rotary_embedding_is_one_kernel(hopper, template, turned):
    (kernel,) = run_as(template, hopper, rotary(turned), *operands()).kernels
    assert kernel.schedule.endswith("specialised") == template.specialised


def test_the_heads_may_be_stored_apart(hopper):
    fn = rotary(halves)
    report = run_as(SPECIALISED, hopper, lambda *a: fn(*a).contiguous(), *operands(width=128))
    assert [kernel.schedule.endswith("specialised") for kernel in report.kernels] == [True]


@pytest.mark.parametrize(
    "choice",
    [Template(32, 32, 32), dataclasses.replace(PLAIN, k=16, splits=2), Vendor(padded=True)],
    ids=label,
)
def test_without_both_in_one_tile_it_is_a_kernel_of_its_own(gpu, choice):
    report = run_as(choice, gpu, rotary(halves), *operands(heads=2))
    assert len(report.kernels) + len(report.library_calls) > 1


@pytest.mark.parametrize(
    ("turned", "width"),
    [(halves, 48), (partly, 64), (lambda q: q.roll(1, -1), 64), (lambda q: q.flip(-2), 64)],
    ids=["odd heads", "partly", "rolled", "other rows"],
)
def test_other_readers_keep_their_values(gpu, turned, width):
    run_as(PLAIN, gpu, rotary(turned), *operands(24, width, 4))


def test_whole_numbers_have_partners_too(gpu):
    args = (whole(*shape, dtype=torch.int8) for shape in ((40, 32), (64, 32)))
    assert len(run_as(PLAIN, gpu, lambda a, b: halves(torch._int_mm(a, b.T)), *args).kernels) == 1


def test_it_builds_with_whole_vectors():
    args = operands(256, 128, 8)
    (ptx,) = offline.build(hardware.H100, "ptx", rotary(halves), *args, **forced(SPECIALISED))
    assert b"setmaxnreg" in ptx and b"shfl" in ptx and offline.widths(ptx) == {16}
