"""Unusual tensors: other dtypes and layouts, shared memory, several devices, and great size."""

import copy

import pytest
import torch
import torch.nn.functional as F
from harness import Engine, randn

from braze.explain.report import Report

SUMS = {"rtol": 1e-4, "atol": 1e-4}


def complex_randn(*shape):
    return torch.randn(shape, dtype=torch.complex64)


@pytest.mark.parametrize("dynamic", [False, True])
def test_complex_tensors_mix_with_real_kernels(native, dynamic):
    def fn(x, turn, offset):
        rotated = torch.view_as_real(torch.view_as_complex((x * 2).view(-1, 3, 2)) * turn.conj())
        spectrum = torch.fft.rfft(x.tanh()) + offset
        return rotated.flatten(1) + x, spectrum.abs().sum(1), spectrum.conj().imag * 2, x * 1j

    args = randn(5, 6, grad=True), complex_randn(3).requires_grad_(), complex_randn(5, 1)
    native.matches_eager(fn, *args, fallbacks=None, dynamic=dynamic, **SUMS)


def test_lazily_conjugated_and_negated_inputs(native):
    def fn(conjugate, negated):
        negated.add_(1)
        return (conjugate + 1).resolve_conj(), conjugate.mT @ conjugate, negated[1:] * 2

    def results(fn):
        a, b = native.copies([z, z.clone()])
        return *fn(a.conj(), b.conj().imag), b

    z = complex_randn(4, 3)
    torch.testing.assert_close(results(native.compile(fn)), results(fn))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.uint16], ids=str)
def test_dtypes_that_kernels_do_not_compute_in(native, dtype):
    def fn(x, stored):
        scale = x.abs().amax(1, keepdim=True) / 400
        narrow = (x.abs() / scale).to(dtype)
        return narrow.t().contiguous().view(torch.uint8), stored[1:].float() * scale[1:]

    stored = randn(6, 20).abs().to(dtype)
    report = native.matches_eager(fn, randn(6, 20), stored, fallbacks=None)
    assert report.kernels


@pytest.mark.gpu
def test_a_scaled_fp8_matmul():
    """The library adds 8-bit products with less than float32's precision, so it is no reference."""

    def quantised(x, w):
        scales = [t.abs().amax() / 448 for t in (x, w)]
        a, b = ((t / s).to(torch.float8_e4m3fn) for t, s in zip((x, w), scales, strict=True))
        return a, b, *scales

    def fn(x, w):
        a, b, *scales = quantised(x, w)
        return torch._scaled_mm(a, b.t(), *scales, out_dtype=torch.bfloat16).relu()

    args = randn(32, 64).cuda(), randn(48, 64).cuda()
    a, b, left, right = (t.double() for t in quantised(*args))
    exact = (a @ b.t() * left * right).relu()
    own, eagers = ((f(*args) - exact).norm() for f in (Engine("cuda").compile(fn), fn))
    assert own <= 1.1 * eagers


def test_sparse_and_meta_tensors_pass_through(cpu):
    def fn(x, ids):
        return F.embedding(ids, x, sparse=True).tanh(), torch.ones(3, device="meta") + 1

    table, ids = randn(9, 4, grad=True), torch.tensor([3, 3, 8])
    got, want = (torch.autograd.grad(f(table, ids)[0].sum(), table) for f in (cpu.compile(fn), fn))
    torch.testing.assert_close(got[0].to_dense(), want[0].to_dense())


def test_scalar_and_empty_tensors_have_gradients(engine):
    def fn(scalar, empty, x):
        return scalar.exp() * x, (empty * scalar).sum() + scalar, torch.cat([empty, x]).t() @ x

    args = torch.tensor(0.5, requires_grad=True), randn(0, 4, grad=True), randn(3, 4, grad=True)
    engine.matches_eager(fn, *args, fallbacks=None)


def test_a_symbolic_size_may_come_to_zero(engine):
    def fn(x):
        rest = x[3:] * 2
        return rest.sum(0), rest.mean(0), rest.cumsum(0), rest.t() @ rest, torch.cat([rest, x])

    calls = [(randn(n, 5),) for n in (9, 3, 4)]
    engine.matches_eager(fn, *calls[0], then=calls[1:], dynamic=True, fallbacks=None, **SUMS)


@pytest.mark.parametrize("dynamic", [False, True])
def test_unaligned_expanded_and_self_overlapping_inputs(engine, dynamic):
    def fn(odd, expanded, windows):
        return odd * expanded + windows, windows.sum(0), expanded @ windows.t(), odd[0] @ odd.t()

    flat = randn(200)
    args = flat.clone()[1:113].view(7, 16), flat[3:19].expand(7, 16), flat[5:39].unfold(0, 16, 3)
    engine.matches_eager(fn, *args, dynamic=dynamic, **SUMS)


def test_int8_weights_from_torchao(native):
    quantization = pytest.importorskip("torchao.quantization")
    layers = torch.nn.Linear(32, 64), torch.nn.GELU(), torch.nn.Linear(64, 32)
    model, x = torch.nn.Sequential(*layers).to(native.device), randn(24, 32).to(native.device)
    for config in ("Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"):
        quantized, graphs = copy.deepcopy(model), []
        quantization.quantize_(quantized, getattr(quantization, config)(set_inductor_config=False))
        with torch.no_grad():
            got = native.compile(quantized, graphs)(x)
            torch.testing.assert_close(got, quantized(x), **SUMS)
        assert any(port.value.dtype is torch.int8 for port in graphs[0].plan.interface.inputs)
        assert Report.of(graphs).kernels


def test_grouped_matmul(native):
    def fn(x, w, counts):
        return torch._grouped_mm(x.relu(), w.mT, counts.cumsum(0, dtype=torch.int32)) * 2

    x, w = (randn(*s, dtype=torch.bfloat16, grad=True) for s in [(64, 32), (3, 16, 32)])
    native.matches_eager(fn, x, w, torch.tensor([16, 32, 16]), fallbacks=None)


@pytest.mark.gpu
def test_a_graph_may_mix_the_cpu_and_a_gpu():
    def fn(host, device, total):
        there = (host.sin() * 2).cuda() + device
        back = there.sum(1).cpu() + host.amax(1)
        total.add_(back.detach())
        return there * back.mean(), back, device[host.argmax(0)]

    def results(fn):
        a, b = host.clone().requires_grad_(), device.cuda().requires_grad_()
        outputs = fn(a, b, total := torch.ones(5))
        return outputs, total, torch.autograd.grad([y.sum() for y in outputs], [a, b])

    host, device = randn(5, 40), randn(5, 40)
    torch.testing.assert_close(results(Engine("cuda").compile(fn)), results(fn), **SUMS)


@pytest.mark.gpu
def test_work_goes_to_the_current_stream():
    """On any other stream, it would read `x` before the delayed write."""

    def fn(x):
        return ((x + 1) @ x).relu().sum(1)

    compiled, x = Engine("cuda").compile(fn), torch.zeros(64, 64, device="cuda")
    compiled(x)
    for k, stream in enumerate([torch.cuda.Stream(), torch.cuda.Stream()], 1):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(100_000_000)
            got = compiled(x.fill_(k))
        stream.synchronize()
        assert got.eq(k * (k + 1) * 64 * 64).all()


@pytest.mark.parametrize(
    "name", [pytest.param("c", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_tensors_past_2_to_the_31_elements(name):
    def fn(x, rows):
        return x.flip(0) + 1, x.argmax(), x.sum(), x.amax(0), x.t()[-3:] * 2, x[rows]

    engine = Engine(name)
    x = torch.ones(2**21 + 5, 1024, dtype=torch.uint8, device=engine.device)
    x[-2, -1] = 9
    rows = torch.tensor([0, -2], device=engine.device)
    flipped, where, total, *others = engine.compile(fn)(x, rows)
    assert (flipped[1, -1], flipped.amin(), flipped[2:].amax()) == (10, 2, 2)
    assert (where.item(), total.item()) == (x.numel() - 1025, x.numel() + 8)
    torch.testing.assert_close(others, [x.amax(0), x.t()[-3:] * 2, x[rows]])


def test_an_op_on_a_conjugate_view_waits_for_the_kernel_that_fusion_has_delayed(native):
    def fn(x, y):
        z = torch.view_as_complex(x.sin()).conj()
        return z.sin(), x * y.logcumsumexp(0)

    native.matches_eager(fn, randn(8, 2), randn(8, 2), fallbacks=None)
