"""Templates use TF32 just where torch's own products do, and round to it as those do."""

import dataclasses

import offline
import pytest
import torch
import torch.nn.functional as F
from harness import randn
from multiplying import SPECIALISED, TILED, forced, layouts, run_as, whole

from braze import hardware

HOPPER = dataclasses.replace(SPECIALISED, n=128, k=32, stages=3, realign=True)
TEMPLATES = pytest.mark.parametrize("template", [TILED, HOPPER], ids=["plain", "specialised"])


def error(engine, template):
    a, b = engine.copies((randn(136, 200), randn(144, 200)))
    got = engine.compile(F.linear, options=forced(template))(a, b)
    exact = F.linear(a.double(), b.double())
    return (got - exact).norm() / exact.norm()


@TEMPLATES
def test_factors_are_rounded_and_not_cut_off(hopper, tf32, template):
    assert 2.7e-4 < error(hopper, template) < 3.2e-4  # cut off, they would give 7.7e-4


@TEMPLATES
def test_by_default_no_bit_is_dropped(hopper, template):
    assert error(hopper, template) < 1e-6


def test_turning_it_off_takes_effect(hopper, tf32):
    x = hopper.copies(torch.eye(128) * (1 + 2**-12))
    compiled = hopper.compile(lambda x: (x @ x.T).relu(), options=forced(HOPPER))
    assert compiled(x)[0, 0] == 1
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    assert compiled(x)[0, 0] > 1


def test_any_layout_gets_specialised_warps(hopper, tf32):
    m, k, n = 136, 72, 144
    args = (whole(*shape, dtype=torch.float32) for shape in ((m, k), (k, n), (k, m), (n, k)))
    report = run_as(HOPPER, hopper, layouts, *args)
    assert sum(kernel.schedule.endswith("specialised") for kernel in report.kernels) == 4


def test_the_default_mode_fuses_an_activation_and_has_tma_round(tf32):
    args = torch.empty(4096, 512), torch.empty(2048, 512), torch.empty(2048)
    (ptx,) = offline.build(hardware.H100, "ptx", lambda *a: F.gelu(F.linear(*a)), *args)
    assert b"setmaxnreg" in ptx and b".tf32.tf32" in ptx and ptx.count(b"], 0xb;") == 2


def test_it_builds_for_ampere(tf32):
    ampere = dataclasses.replace(hardware.H100, arch=80, shared_bytes=99 << 10)
    (ptx,) = offline.build(ampere, "ptx", torch.mm, randn(64, 64), randn(64, 64), **forced(TILED))
    assert b"cvt.rna.tf32" in ptx and b"mma.sync" in ptx
