"""The ops of PT2E and of torchao that quantise and dequantise, which must match to the bit."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed  # defines the ops
from harness import randn
from packings import drawn

import braze

ops = torch.ops.quantized_decomposed
EXACT = {"rtol": 0, "atol": 0}
RANGES = {
    torch.uint8: (0, 255),
    torch.int8: (-127, 127),
    torch.int16: (-32768, 32767),
    torch.int32: (-(1 << 20), 1 << 20),
}


def awkward(engine, dtype=torch.float32):
    """Ties, numbers beyond every range, and those that are not finite."""
    x = torch.cat([torch.arange(-60, 60) * 0.05, randn(115) * 9, torch.zeros(5)])
    x[-5:] = torch.tensor([torch.inf, -torch.inf, 1e30, -0.0, torch.nan])
    if engine.name == "interpreter":  # NumPy warns of the cast
        x[-1] = 0
    return x.view(6, 40).to(dtype)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


CODES = [torch.uint8, *map(slow, (torch.int8, torch.int16, torch.int32))]


@pytest.mark.parametrize("dtype", CODES, ids=str)
def test_whole_tensors(engine, dtype):
    def fn(x, half, scale, zero):
        codes = (*RANGES[dtype], dtype)
        q = ops.quantize_per_tensor(x, 0.1, 3, *codes)
        r = ops.quantize_per_tensor.tensor(half.t(), scale, zero, *codes)
        return (
            (q, ops.dequantize_per_tensor(q, 0.1, 3, *codes)),
            (r, ops.dequantize_per_tensor.tensor(r, scale, zero, *codes)),
            ops.dequantize_per_tensor(q, 0.1, 3, *codes, out_dtype=torch.bfloat16),
        )

    args = awkward(engine), awkward(engine, torch.bfloat16)
    engine.matches_eager(fn, *args, torch.tensor([0.3]).double(), torch.tensor([7]), **EXACT)


@pytest.mark.parametrize(
    ("dtype", "scales", "zeros"),
    [
        (torch.int8, torch.float32, torch.int64),
        slow(torch.uint8, torch.float64, torch.int32),
        slow(torch.int8, torch.float16, torch.int8),  # whose difference wraps
        slow(torch.int16, torch.float32, torch.float32),
    ],
    ids=str,
)
def test_channels(engine, dtype, scales, zeros):
    def fn(x, scale, zero):
        codes = (*RANGES[dtype], dtype)
        q = ops.quantize_per_channel(x, scale, zero, 1, *codes)
        r = ops.quantize_per_channel(x, scale[:6], zero[:6], -2, *codes)
        shifted = ops.dequantize_per_channel(q, scale, zero, 1, *codes)
        return q, r, shifted, ops.dequantize_per_channel(r, scale[:6], None, 0, *codes)

    scale, zero = (torch.rand(40) / 5 + 0.01).to(scales), torch.randint(-90, 90, (40,)).to(zeros)
    engine.matches_eager(fn, awkward(engine), scale, zero, **EXACT)


@pytest.mark.slow
def test_torchaos_ops_are_one_kernel(engine):
    torchao = pytest.importorskip("torchao.quantization")

    def fn(x, scale, zero):
        q = torchao.quantize_affine(x, (1, 8), scale, zero, torch.int8)
        return q, torchao.dequantize_affine(q, (1, 8), scale, zero, torch.int8)

    scale, zero = torch.rand(6, 5) / 5 + 0.01, drawn(torch.int8, 6, 5).int()
    engine.matches_eager(fn, awkward(engine), scale, zero, **EXACT)


@pytest.mark.parametrize(
    ("error", "fn"),
    [
        (ZeroDivisionError, lambda x: ops.quantize_per_tensor(x, 0.0, 0, 0, 255, torch.uint8)),
        (
            ZeroDivisionError,
            lambda x: ops.quantize_per_tensor.tensor(x, x[0] * 0, x[0].long(), 0, 9, torch.uint8),
        ),
        (AssertionError, lambda x: ops.quantize_per_tensor(x, 1.0, 0, 0, 255, torch.int8)),
        (AssertionError, lambda x: ops.dequantize_per_tensor(x.char(), 1.0, 0, 0, 9, torch.uint8)),
    ],
)
def test_what_eager_refuses_raises(cpu, error, fn):
    for each in (fn, cpu.compile(fn)):
        with pytest.raises(error):
            each(randn(8))


def test_a_package_raises_for_a_scale_of_zero(tmp_path):
    class Quantise(torch.nn.Module):
        def forward(self, x, scale, zero):
            op = torch.ops.quantized_decomposed.quantize_per_tensor.tensor
            return op(x, scale, zero, 0, 255, torch.uint8)

    args = randn(4, 8), torch.tensor(0.1), torch.tensor(3)
    braze.package(torch.export.export(Quantise(), args), tmp_path / "model")
    model = braze.load(tmp_path / "model")
    assert torch.equal(model(*args), Quantise()(*args))
    with pytest.raises(ZeroDivisionError):
        model(args[0], torch.tensor(0.0), args[2])
