"""The graph's contract with its caller: mutation, aliasing, layouts, sizes and library calls."""

import pytest
import torch
import torch.nn.functional as F
from harness import LIBRARY_PRODUCTS, randn

from braze.ir.host import Invoke
from braze.runtime import host

SUMS = {"rtol": 1e-4, "atol": 1e-4}


def test_an_update_is_written_straight_into_its_input(engine):
    def step(p, g, m):
        m.mul_(0.9).add_(g)
        p.sub_(m * 0.1)

    report = engine.matches_eager(step, randn(5, 33), randn(5, 33), randn(5, 33))
    assert len(report.kernels) == 1


def test_two_inputs_swap(engine):
    def swap(a, b):
        kept = a.clone()
        a.copy_(b.t())
        b.copy_(kept)

    engine.matches_eager(swap, randn(40, 40), randn(40, 40))


def test_an_input_is_overwritten_only_after_its_last_reader(engine):
    def fn(x, w):
        before = x @ w
        x.copy_(x.flip(0) / x.sum(1, keepdim=True).abs().add(1))
        return before, x + 1

    engine.matches_eager(fn, randn(9, 16), randn(16, 16), **SUMS)


def test_a_strided_input_is_mutated_in_its_own_layout(engine):
    whole = randn(12, 20)
    engine.matches_eager(lambda x, _: x.add_(1), whole[1::2, 3:].t(), whole.clone())


def test_outputs_keep_eagers_strides_and_aliasing(engine):
    def fn(x):
        y = x * 2
        return y, y.transpose(1, 2)[1:], x[0], x.clone(), y.contiguous(), x.exp(), x.exp()

    x = randn(3, 4, 5, 6).contiguous(memory_format=torch.channels_last)
    engine.matches_eager(fn, x)
    *_, a, b = engine.compile(fn)(*engine.copies([x]))
    assert a.data_ptr() != b.data_ptr()


def test_a_result_survives_later_calls(engine):
    compiled = engine.compile(lambda x: (x @ x).exp() @ x)
    x, y = engine.copies([randn(8, 8), randn(8, 8)])
    first = compiled(x)
    kept = first.clone()
    compiled(y)
    assert torch.equal(first, kept)


def test_one_compile_serves_a_misaligned_view(engine):
    flat = randn(4200)
    report = engine.matches_eager(
        lambda x: (x * 2, x.sum(1)),
        flat[:4096].view(64, 64),
        then=[(flat[1:4097].view(64, 64),)],
        **SUMS,
    )
    assert len(report.kernels) == 1


def test_one_compile_serves_every_size(engine):
    def fn(x, w):
        heads = (x @ w).view(x.shape[0], x.shape[1], 2, 8).transpose(1, 2)
        scores = (heads @ heads.mT).softmax(-1)[..., 1:]
        return F.pad(scores, (0, 1)) * x.shape[1], x.shape[0] * x.shape[1]

    w = randn(12, 16) / 4
    calls = [(randn(b, n, 12), w) for b, n in [(3, 32), (5, 7), (2, 48), (4, 131)]]
    report = engine.matches_eager(fn, *calls[0], then=calls[1:], dynamic=True, **SUMS)
    assert len(report.choices) == 2


def test_scalars_and_constants_pass_through(engine):
    def fn(x, n):
        return x * torch.tensor([1.0, 2.0, 3.0], device=x.device) + n, n + 1, None

    engine.matches_eager(
        fn, randn(4, 3), 5, then=[(randn(4, 3), 2**40)], dynamic=True, fallbacks=None
    )


def test_an_op_with_no_lowering_runs_in_aten_and_is_reported(engine):
    report = engine.matches_eager(
        lambda x: (x * 2).logcumsumexp(1) + 1, randn(4, 9), fallbacks=["aten.logcumsumexp.default"]
    )
    (fallback,) = report.fallbacks
    assert fallback.reason == "braze has no lowering for it"
    assert len(report.kernels) == 2


def forbid_python(monkeypatch):
    def refuse(call, *operands):
        pytest.fail(f"{call.target} ran in Python")

    monkeypatch.setitem(host._RUNNERS, Invoke, refuse)


@pytest.mark.parametrize("grad", [False, True])
def test_library_calls_run_from_c(native, grad, monkeypatch):
    def fn(image, kernel, bias, w):
        tokens = F.conv2d(image, kernel, bias, padding=1).flatten(2).mT
        heads = F.linear(tokens, w, bias).view(2, 16, 2, 8).transpose(1, 2)
        attended = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return attended @ heads.mT

    forbid_python(monkeypatch)
    shapes = [(2, 3, 4, 4), (16, 3, 3, 3), (16,), (16, 16)]
    args = [(randn(*shape) / 3).requires_grad_(grad) for shape in shapes]
    report = native.matches_eager(fn, *args, rtol=1e-3, atol=1e-3, options=LIBRARY_PRODUCTS)
    assert len(report.library_calls) >= (8 if grad else 4)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_each_attention_library_runs_from_c(kind, monkeypatch):
    """Narrower heads would train in braze's own kernels, and 16 bits for the efficient op."""
    from harness import Engine
    from torch.nn.attention import SDPBackend, sdpa_kernel

    forbid_python(monkeypatch)
    dtype = torch.float32 if kind == "EFFICIENT_ATTENTION" else torch.bfloat16
    args = [randn(2, 4, 64, 128, dtype=dtype, grad=True) for _ in range(3)]
    with sdpa_kernel(getattr(SDPBackend, kind)):
        report = Engine("cuda").matches_eager(
            lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), *args
        )
    assert len(report.library_calls) == 2


def test_autocast(native):
    def fn(x, w):
        with torch.autocast(x.device.type, torch.bfloat16):
            return F.linear(x, w).relu().sum(1, dtype=torch.float32)

    native.matches_eager(fn, randn(8, 16, grad=True), randn(4, 16, grad=True))


@pytest.mark.gpu
def test_a_gpu_kernel_takes_a_cpu_scalar():
    compiled = torch.compile(lambda x, s: x * (s + 1), backend="braze")
    x = torch.randn(100, device="cuda")
    for scale in (0.5, 3.0):
        torch.testing.assert_close(compiled(x, torch.tensor(scale)), x * (scale + 1))


@pytest.mark.gpu
def test_indices_widen_past_32_bits_without_a_new_compile():
    graphs = []
    from harness import Engine

    compiled = Engine("cuda").compile(lambda x: (x + 1, x.sum(1)), graphs, dynamic=True)
    for rows in (64, 2**21 + 3):
        x = torch.randint(0, 9, (rows, 1024), dtype=torch.uint8, device="cuda")
        plus, sums = compiled(x)
        assert torch.equal(plus, x + 1)
        assert torch.equal(sums[-999:], x[-999:].sum(1))
    assert len(graphs) == 1
