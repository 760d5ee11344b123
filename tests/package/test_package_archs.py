"""One package holds several architectures and both widths of index, and the loader picks."""

import json
import zipfile
from dataclasses import replace

import pytest
import torch
from harness import ARCHS, LEVELS, randn
from multiplying import whole
from packaging_models import assert_same, export, loaded
from torch.export import Dim

import braze
from braze import hardware
from braze.choose.providers import template_choices
from braze.errors import Unreadable
from braze.package import archs

CUDA = torch.device("cuda", 0)
THREE = ["sm_80", "sm_90", "sm_100"]


def fn(x, w):
    return (x * 2 + w).softmax(-1), x.sum(0)


@pytest.mark.skipif(not hardware.host_cpu().features, reason="needs AVX2")
def test_each_cpu_gets_the_best_kernels_that_it_can_run(tmp_path, monkeypatch):
    args, here = (randn(9, 70), randn(70)), hardware.host_cpu()
    path = braze.package(export(fn, *args), tmp_path / "model.braze", archs=["avx2", "avx512"])
    for arch, cpu in zip(["avx512", "avx2"], LEVELS, strict=False):
        if set(cpu.features) <= set(here.features):
            monkeypatch.setattr(hardware, "host_cpu", lambda cpu=cpu: cpu)
            model = braze.load(path)
            assert model.arch == arch
            assert_same(model, fn, *args)
    monkeypatch.setattr(hardware, "host_cpu", lambda: LEVELS[-1])
    with pytest.raises(Unreadable, match=r"has kernels for avx512, avx2 .* needs baseline"):
        braze.load(path)
    monkeypatch.setattr(hardware, "host_cpu", lambda: here)
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    with pytest.raises(Unreadable, match=r"on x86_64, and this machine needs \w+ on aarch64"):
        braze.load(path)


@pytest.mark.skipif("avx512_bf16" not in ARCHS, reason="needs AVX-512 BF16")
def test_a_cpu_without_an_extension_gets_the_kernels_that_need_none(tmp_path, monkeypatch):
    def products(q, x):
        return torch._int_mm(q, q.t()), x @ x.t()

    args = torch.randint(-128, 128, (32, 64), dtype=torch.int8), whole(32, 64)
    names = ["avx512_bf16", "avx512_vnni", "avx512"]
    path = braze.package(export(products, *args), tmp_path / "model.braze", archs=names)
    for name in names:
        monkeypatch.setattr(hardware, "host_cpu", lambda name=name: ARCHS[name])
        model = braze.load(path)
        assert model.arch == name
        assert_same(model, products, *args)


@pytest.mark.parametrize(
    ("offered", "card", "outcome"),
    [
        (THREE, 80, "sm_80"),
        (THREE, 89, "sm_80"),
        (THREE, 90, "sm_90"),
        (THREE, 100, "sm_100"),
        (THREE, 103, "sm_80 as PTX"),
        (THREE, 120, "sm_80 as PTX"),
        (["sm_80", "sm_86"], 89, "sm_86"),
        (THREE, 75, None),
        (["sm_86"], 80, None),
        (["sm_90"], 100, None),
    ],
)
def test_each_card_gets_code_that_it_can_run(monkeypatch, offered, card, outcome):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(hardware, "gpu", lambda index: replace(hardware.H100, arch=card))
    if outcome is None:
        with pytest.raises(Unreadable, match=f"has kernels for .*{offered[0]}.* needs sm_{card}"):
            archs.pick(offered, archs.platform.machine(), CUDA)
    else:
        assert str(archs.pick(offered, archs.platform.machine(), CUDA)) == outcome


def test_a_gpu_that_is_absent_is_named():
    with pytest.raises(Unreadable, match=r"kernels for sm_90 .* no CUDA device cuda:99"):
        archs.pick(["sm_90"], "x86_64", torch.device("cuda", 99))


@pytest.mark.gpu
def test_a_card_runs_its_own_code_or_else_the_ptx_of_sm_80(tmp_path):
    args = randn(90, 700).cuda(), randn(700).cuda()
    program, own = export(fn, *args), archs.local(args[0].device)
    model = loaded(program, tmp_path, archs=list({*THREE, own}))
    assert model.arch == own
    assert_same(model, fn, *args)
    model = loaded(program, tmp_path, archs=["sm_80"])
    assert model.arch == ("sm_80" if own.startswith("sm_8") else "sm_80 as PTX")
    assert_same(model, fn, *args)


@pytest.mark.gpu
@pytest.mark.parametrize("offered", [THREE, ["sm_80"]])
def test_brazes_own_products_are_built_for_each_card(tmp_path, offered):
    def products(x, w):
        return (x @ w).relu(), x[:1] @ w.t()

    x, w = ((randn(2048, 2048) / 8).bfloat16().cuda() for _ in range(2))
    options = {"matmul_provider": template_choices}
    model = loaded(export(products, x, w), tmp_path, archs=offered, options=options)
    torch.testing.assert_close(model(x, w), products(x, w), rtol=0.02, atol=0.02)
    assert b"aten.mm" not in (tmp_path / "model.braze").read_bytes()


def built_variants(path):
    """The numbers of those that the one kernel has."""
    with zipfile.ZipFile(path) as archive:
        (entry,) = (name for name in archive.namelist() if name.startswith("programs/"))
        slots = json.loads(archive.read(entry))["kernels"]
    return {k for k, slot in enumerate(slots) if slot["KernelSlot"]["binary"]}


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize("most", [2**22, None])
def test_a_small_example_serves_more_than_2_to_the_31_elements(tmp_path, device, most):
    small = torch.ones(4, 1024, dtype=torch.uint8, device=device)
    program = export(lambda x: x + x[:, :1], small, dynamic=[{0: Dim("n", max=most)}])
    model = loaded(program, tmp_path)
    assert model(small).eq(2).all()
    large = small[:1].repeat(2**21 + 3, 1)
    large[-1] = 5
    result = model(large)
    assert (result[:-1].min(), result[:-1].max(), result[-1].unique()) == (2, 2, 10)


@pytest.mark.gpu
@pytest.mark.parametrize(("most", "widths"), [(2**20, {0}), (2**22, {0, 2}), (None, {0, 2})])
def test_the_range_decides_which_widths_of_index_are_packed(tmp_path, most, widths):
    program = export(torch.neg, randn(4, 1024).cuda(), dynamic=[{0: Dim("n", max=most)}])
    path = braze.package(program, tmp_path / "model.braze")
    assert {number & 2 for number in built_variants(path)} == widths
