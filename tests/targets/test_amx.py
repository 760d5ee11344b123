"""Products, convolutions and attention in AMX's tiles, and what happens without them."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from harness import ARCHS, Level, randn
from multiplying import BF16, layouts, run_as, whole
from packaging_models import assert_same, export
from standalone_projects import assert_printed, build, labelled_lines
from tiles import tile_engine
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import braze
from braze import Report, hardware
from braze.matmul import Template
from braze.package.archs import CPUS
from braze.targets.cpu.target import CpuTarget

SMALL = Template(64, 64, 32)


@pytest.fixture
def amx(monkeypatch):
    """The test must build a kernel that has tiles."""
    panels, request = [], CpuTarget.request

    def watched(target, code, variant):
        panels.extend(x.panel for x in (code.schedule, *code.schedule.phases) if x.panel)
        return request(target, code, variant)

    monkeypatch.setattr(CpuTarget, "request", watched)
    with tile_engine() as engine:
        yield engine
    assert any(panel.words.has_tiles for panel in panels)


@pytest.fixture(params=["tiles", pytest.param("vectors", marks=pytest.mark.slow)])
def words(request):
    """Both ways to multiply pairs of bfloat16."""
    if request.param == "tiles":
        return request.getfixturevalue("amx")
    if "avx512_bf16" not in ARCHS:
        pytest.skip("needs AVX-512 BF16")
    return Level("c", ARCHS["avx512_bf16"])


def fenced(rows, columns):
    wider = torch.full((rows + 40, columns + 40), torch.nan, dtype=BF16)
    return wider[:rows, :columns].copy_(whole(rows, columns))


def is_as_accurate_as_eager(engine, model, *args, **settings):
    graphs, wide = [], (x.double() if x.is_floating_point() else x for x in args)
    exact = (copy.deepcopy(model).double() if isinstance(model, torch.nn.Module) else model)(*wide)
    compiled = engine.compile(model, graphs, **settings)
    ours, eagers = ((f(*args) - exact).norm() for f in (compiled, model))
    report = Report.of(graphs)
    return ours <= 1.1 * eagers and not report.library_calls and not report.fallbacks


@pytest.mark.parametrize(
    ("m", "k", "n"), [(77, 147, 83), pytest.param(112, 160, 48, marks=pytest.mark.slow)]
)
def test_any_layout_and_nothing_beyond_an_operand(amx, m, k, n):
    run_as(SMALL, amx, layouts, fenced(m, k), fenced(k, n), fenced(k, m), fenced(n, k))


def test_one_kernel_serves_any_sizes(amx):
    def fn(x, w, bias):
        return F.linear(x, w, bias).relu()

    sizes = [(40, 96, 48), (7, 3, 245), (112, 128, 2), (2, 2, 67), (96, 70, 33)]
    calls = [[fenced(m, k), fenced(n, k), whole(n)] for m, k, n in sizes]
    assert len(run_as(SMALL, amx, fn, *calls[0], then=calls[1:], dynamic=True).kernels) == 1


@pytest.mark.slow
def test_batches_strides_and_a_split(amx):
    def fn(a, b, c):
        return torch.baddbmm(c, a, b, beta=2, alpha=-3), a[0, :, ::2] @ b[1, ::2, ::3]

    args = whole(3, 20, 70), whole(3, 70, 40), whole(3, 1, 40)
    run_as(Template(32, 16, 16, splits=3), amx, fn, *args)


def test_bytes_have_exact_sums(amx):
    def fn(a, b, bt):
        return torch._int_mm(a, b), torch._int_mm(a, bt.t())

    shapes = (75, 328), (328, 56), (40, 328)
    run_as(SMALL, amx, fn, *(torch.randint(-128, 128, s, dtype=torch.int8) for s in shapes))


@pytest.mark.parametrize("freeze", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_convolution_of_unsigned_bytes(amx, freeze):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("codes", torch.randint(-128, 128, (40, 22, 3, 3)).char())

        def forward(self, q):
            return F.conv2d((q.float() - 3) * 0.5, self.codes.float() * 0.25, padding=1)

    layer, q = Layer(), torch.randint(256, (2, 22, 9, 7), dtype=torch.uint8)
    with torch.no_grad():
        amx.matches_eager(layer, q, options={"freeze": freeze})


@pytest.mark.slow
def test_weights_that_are_unpacked_in_the_kernel(amx):
    def fn(x, weight, scale):
        return F.linear(x, weight.to(x.dtype) * scale).relu()

    run_as(SMALL, amx, fn, whole(40, 201), whole(70, 201, dtype=torch.int8), whole(70, 1))


@pytest.mark.parametrize("freeze", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_network_of_convolutions_needs_no_library(words, freeze):
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 37, 7, stride=2, padding=3),
        torch.nn.ReLU(),
        torch.nn.Conv2d(37, 64, 3, padding=(2, 1), dilation=(2, 1)),
        torch.nn.Flatten(2),
        torch.nn.Conv1d(64, 48, 3, stride=2),
        torch.nn.Linear(40, 50),
    )
    model, x = model.to(BF16).requires_grad_(False), randn(2, 3, 18, 18, dtype=BF16)
    assert is_as_accurate_as_eager(words, model, x, options={"freeze": freeze})


@pytest.mark.parametrize(
    "case",
    ["causal", *(pytest.param(x, marks=pytest.mark.slow) for x in ("masked", "decoding"))],
)
def test_attention_is_one_kernel(words, case):
    def fn(q, k, v):
        seen = torch.arange(301) % 170 > 130 if case == "masked" else None
        mask = None if seen is None else seen[None]
        return F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=case == "causal", enable_gqa=True
        )

    q = randn(2, 4, 1 if case == "decoding" else 75, 40, dtype=BF16)
    assert is_as_accurate_as_eager(words, fn, q, *(randn(2, 2, 301, 40, dtype=BF16) for _ in "kv"))


@pytest.mark.slow
def test_attention_that_is_written_out_or_flexible(words):
    blocks = create_block_mask(lambda b, h, i, j: (i - j).abs() < 40, 1, 1, 300, 300, "cpu")
    args = [randn(1, 2, 300, 32, dtype=BF16) for _ in "qkv"]
    assert is_as_accurate_as_eager(words, lambda q, k, v: (q @ k.mT / 6).softmax(-1) @ v, *args)
    assert is_as_accurate_as_eager(words, lambda *x: flex_attention(*x, block_mask=blocks), *args)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["plain", "causal", "masked"])
def test_the_gradients_of_attention_are_as_accurate_as_eagers(words, untuned_library, form):
    def fn(q, k, v):
        mask = torch.ones(300, 300).tril(20).triu(-50) > 0 if form == "masked" else None
        return F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=form == "causal", enable_gqa=True
        )

    def gradients(attend, dtype):
        leaves = [x.to(dtype).requires_grad_() for x in qkv]
        return torch.autograd.grad(attend(*leaves), leaves, upstream.to(dtype))

    (upstream, *qkv), graphs = [randn(1, n, 300, 32, dtype=BF16) for n in (4, 4, 2, 2)], []
    found = gradients(words.compile(fn, graphs), BF16), gradients(fn, BF16)
    for ours, eagers, exact in zip(*found, gradients(fn, torch.float64), strict=True):
        assert (ours - exact).norm() <= 1.1 * (eagers - exact).norm()
    assert not Report.of(graphs).library_calls


@pytest.mark.parametrize("is_granted", [True, False])
def test_tiles_are_used_only_with_the_systems_permission(amx, monkeypatch, tmp_path, is_granted):
    def fn(x):
        return (x @ x.t()).relu()

    flags = hardware.host_flags() | set(hardware.EXTENSIONS[hardware.AMX].split())
    monkeypatch.setattr(hardware, "host_flags", lambda: flags)
    monkeypatch.setattr(hardware, "request_tiles", lambda: is_granted)
    monkeypatch.setattr(hardware, "host_cpu", hardware.host_cpu.__wrapped__)
    arch, x = "amx" if is_granted else "avx512_bf16", whole(40, 64)
    assert hardware.host_cpu().features == CPUS[arch].features
    path = braze.package(export(fn, x), tmp_path / "model.braze", archs=["avx512_bf16", "amx"])
    model = braze.load(path)
    assert model.arch == arch
    assert_same(model, fn, x)


@pytest.mark.slow
@pytest.mark.skipif("avx512_bf16" not in ARCHS, reason="needs AVX-512 BF16")
def test_a_process_that_linux_refuses_multiplies_in_vectors():
    """It refuses while a thread's stack for signals has no room for the tiles."""
    program = """if True:
        import ctypes
        room = ctypes.create_string_buffer(8192)
        stack = (ctypes.c_size_t * 3)(ctypes.addressof(room), 0, len(room))
        assert ctypes.CDLL(None).sigaltstack(stack, None) == 0
        import braze, torch
        x, fn = torch.randint(-2, 3, (64, 64)).bfloat16(), lambda x: (x @ x).relu()
        assert torch.compile(fn, backend="braze")(x).equal(fn(x.float()).bfloat16())
        assert braze.device_info("cpu").features[-1] == "avx512bf16"
    """
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.slow
@pytest.mark.skipif("avx512_bf16" not in ARCHS, reason="needs AVX-512 BF16")
def test_a_standalone_project_asks_for_tiles_or_does_without(tmp_path):
    def fn(x):
        return ((x + 1) @ (x + 2).t()).relu().float()

    folder, archs = tmp_path / "model", ["amx", "avx512_bf16"]
    braze.package(export(fn, whole(512, 64)), folder, standalone=True, archs=archs)
    build(folder)
    (line,) = labelled_lines(folder / "build/model_example").values()
    assert_printed(line, [128] * 8)
