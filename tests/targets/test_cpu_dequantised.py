"""A CPU's products and convolutions of two dequantised operands, which it sums as bytes."""

import random

import pytest
import torch
import torch.ao.quantization.fx._decomposed  # defines the ops
import torch.nn.functional as F
from harness import ARCHS, Level, randn
from packings import drawn
from test_cpu_products import on_x86
from test_cpu_quantised import DISTINCT, fenced

from braze import Report

pytestmark = on_x86
ops = torch.ops.quantized_decomposed
each_level = pytest.mark.parametrize("level", DISTINCT[:2])
BYTES = (torch.uint8, torch.int8)


def limits(dtype):
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max, dtype


class Layer(torch.nn.Module):
    """`op` of dequantised bytes. Unless it `rounds`, all scales are powers of two."""

    def __init__(self, op, codes, zero, zeros=0, rounds=False):
        super().__init__()
        count, self.op, self.zero = len(codes), op, zero
        self.scale = 0.0173 if rounds else 0.25
        scales = torch.rand(count) + 0.01 if rounds else 2.0 ** torch.randint(-3, 3, (count,))
        self.register_buffer("codes", codes)
        self.register_buffer("scales", scales)
        self.register_buffer("zeros", torch.zeros(count, dtype=torch.int64) + zeros)
        self.register_buffer("bias", randn(count) if rounds else torch.zeros(count))

    def forward(self, q):
        x = ops.dequantize_per_tensor(q, self.scale, self.zero, *limits(q.dtype))
        weight = self.codes, self.scales, self.zeros, 0, *limits(self.codes.dtype)
        return self.op(x, ops.dequantize_per_channel(*weight), self.bias)

    def exactly(self, q):
        shape = (-1, *[1] * (self.codes.ndim - 1))
        weight = (self.codes.double() - self.zeros.view(shape)) * self.scales.view(shape)
        return self.op((q.double() - self.zero) * self.scale, weight, self.bias.double())


def convolving(**settings):
    return lambda x, w, bias: (F.conv1d if x.ndim == 3 else F.conv2d)(x, w, bias, **settings)


def summed_as_bytes(level, fn, *args, **settings):
    """The compiled function, after a first call."""
    graphs = []
    (compiled := level.compile(fn, graphs, **settings))(*args)
    report = Report.of(graphs)
    assert not report.library_calls and not report.fallbacks
    assert report.choices and all(x.problem.a.dtype is torch.uint8 for x in report.choices)
    return compiled


def is_exact(level, layer, *calls, **settings):
    compiled = summed_as_bytes(level, layer, calls[0], **settings)
    pairs = ((compiled(q), layer.exactly(q).float(), layer(q)) for q in calls)
    return all(
        torch.equal(got, want) and got.stride() == like.stride() for got, want, like in pairs
    )


@each_level
def test_a_convolution_is_exact_with_padding_and_zero_points(level):
    weight, zeros = drawn(torch.int8, 20, 6, 3, 3), torch.randint(-128, 128, (20,))
    layer = Layer(convolving(stride=(2, 1), padding=(1, 2)), weight, 77, zeros)
    assert is_exact(level, layer, drawn(torch.uint8, 2, 6, 9, 8))


@each_level
def test_a_linear_layer_is_exact_for_any_number_of_rows(level):
    layer = Layer(F.linear, drawn(torch.uint8, 37, 70), -5, torch.randint(256, (37,)))
    calls = [drawn(torch.int8, 2, rows, 70) for rows in (9, 3)]
    assert is_exact(level, layer, *calls, dynamic=True)


def test_frozen_weights_may_gain_a_zero_point(cpu):
    layer, q = Layer(F.linear, drawn(torch.int8, 10, 64), 9), drawn(torch.uint8, 12, 64)
    compiled = summed_as_bytes(cpu, layer, q, options={"freeze": True})
    for zero in (0, 5, -200):  # the last is beyond the codes
        layer.zeros[3] = zero
        assert torch.equal(compiled(q), layer.exactly(q).float())


def test_requantising_is_the_epilogue(cpu):
    first, second = (
        Layer(convolving(padding=1), drawn(torch.int8, 16, 16, 3, 3), 0) for _ in range(2)
    )

    def fn(q):
        for layer in (first, second):
            q = ops.quantize_per_tensor(layer(q).relu(), 512.0, 0, *limits(torch.uint8))
        return q

    q = drawn(torch.uint8, 1, 16, 8, 8).contiguous(memory_format=torch.channels_last)
    kernels = cpu.matches_eager(fn, q, options={"freeze": True}).kernels
    assert [("multiply" in k.source) for k in kernels if "rint" in k.source] == [True, True]


@pytest.mark.parametrize("terms", [pytest.param(8, marks=pytest.mark.slow), 1000])
def test_the_error_is_no_more_than_eagers(cpu, terms):
    layer = Layer(F.linear, drawn(torch.int8, 64, terms), 131, 40, rounds=True)
    q = drawn(torch.uint8, 64, terms)
    compiled, truth = summed_as_bytes(cpu, layer, q), layer.exactly(q)
    assert (compiled(q) - truth).norm() <= 1.1 * (layer(q) - truth).norm()
    layer.scales[:3] = torch.tensor([torch.inf, torch.nan, -1])
    if terms > 8:  # so that they have both signs
        assert torch.equal(compiled(q).isnan(), layer(q).isnan())


def floats_beside_codes(q, w, scale):
    return (q * scale).sin() @ (w * 0.5)


def scales_along_the_sum(q, w, scale):
    return (q * scale) @ (w * 0.5)


@pytest.mark.parametrize("fn", [floats_beside_codes, scales_along_the_sum])
def test_other_operands_stay_floats(cpu, fn):
    args = drawn(torch.uint8, 8, 16), drawn(torch.int8, 16, 8), 2.0 ** torch.randint(3, (16,))
    (choice,) = cpu.matches_eager(fn, *args, rtol=1e-5, atol=1e-3).choices
    assert choice.problem.a.dtype is torch.float32


@torch.library.custom_op("braze_tests::increment_codes", mutates_args=["q"])
def increment(q: torch.Tensor) -> None:
    q.add_(1)


def test_codes_are_read_before_they_change(cpu):
    def fn(q, w):
        x = q * 0.5
        increment(q)
        return x @ (w * 0.5)

    cpu.matches_eager(fn, drawn(torch.uint8, 8, 16), drawn(torch.int8, 16, 8), fallbacks=None)


@pytest.mark.slow
@pytest.mark.parametrize("terms", [33_025, 33_026])
def test_the_longest_sum_does_not_wrap(cpu, terms):
    layer = Layer(F.linear, torch.full((16, terms), -128, dtype=torch.int8), 0, 127)
    q = torch.full((16, terms), 255, dtype=torch.uint8)
    torch.testing.assert_close(cpu.compile(layer)(q), layer.exactly(q).float(), rtol=1e-4, atol=0)


@pytest.mark.slow
@each_level
def test_batches_may_have_zero_points_for_rows_and_columns(level):
    def fn(a, b, a_zeros, b_zeros):
        return ((a.to(a_zeros.dtype) - a_zeros) * 0.5) @ (2 * (b.to(b_zeros.dtype) - b_zeros))

    zeros = (torch.randint(-300, 300, shape) / 2 for shape in ((3, 10, 1), (3, 1, 21)))
    args = drawn(torch.int8, 3, 10, 24), drawn(torch.uint8, 3, 24, 21), *zeros
    want = fn(*(x.double() for x in args)).float()
    assert torch.equal(summed_as_bytes(level, fn, *args)(*args), want)


@pytest.mark.slow
def test_the_tuner_has_a_plain_sum_in_place_of_the_library(cpu):
    layer = Layer(convolving(padding=1), drawn(torch.int8, 20, 8, 3, 3), 7, 3)
    assert is_exact(cpu, layer, drawn(torch.uint8, 1, 8, 9, 9), mode="max-autotune")


@pytest.mark.slow
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_network_from_pt2e(cpu, is_dynamic):
    pytest.importorskip("torchao")
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    nn, x = torch.nn, randn(4, 3, 8, 8)
    layers = nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(1024, 10)
    exported = torch.export.export(nn.Sequential(*layers).eval(), (x,), strict=True).module()
    settings = x86.get_default_x86_inductor_quantization_config(is_dynamic=is_dynamic)
    with torch.no_grad():
        (observed := prepare_pt2e(exported, x86.X86InductorQuantizer().set_global(settings)))(x)
        allowed = ["quantized_decomposed.choose_qparams.tensor"]
        report = cpu.matches_eager(convert_pt2e(observed), x, fallbacks=allowed)
    assert report.choices[-1].problem.a.dtype is torch.uint8


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_random_layers_are_exact_and_read_only_their_operands(seed):
    rng = random.Random(seed)
    (of_x, of_w), rank = rng.choices(BYTES, k=2), rng.choice((0, 1, 2, 2, 2))
    channels, filters = rng.choice((1, 3, 4, 12, 16, 64, 130)), rng.choice((1, 5, 16, 48, 70))
    taps = rng.choices((1, 1, 2, 3, 5), k=rank)
    choices = {"stride": (1, 1, 2, 3), "padding": (0, 0, 1, 2), "dilation": (1, 1, 2)}
    settings = {name: rng.choices(values, k=rank) for name, values in choices.items()}
    zeros = torch.randint(limits(of_w)[0], limits(of_w)[1], (filters,)) * rng.randrange(2)
    weight = fenced(drawn(of_w, filters, channels, *taps), seed % 4 > 0)
    zero = rng.choice((0, rng.randint(*limits(of_x)[:2])))
    layer = Layer(convolving(**settings) if rank else F.linear, weight, zero, zeros)
    batch, sides = rng.choice((1, 2, 7)), rng.choices((9, 10, 17), k=rank)
    is_dynamic, calls = rng.random() < 0.3, []
    for more in range(1 + is_dynamic):
        q = drawn(of_x, batch + more, channels, *(n + more for n in sides))
        q = q.movedim(1, -1).contiguous().movedim(-1, 1) if seed % 2 else q
        calls.append(fenced(q, seed % 4 > 0))
    level = Level("c", rng.choice([cpu for cpu in ARCHS.values() if cpu.features]))
    compiled = summed_as_bytes(
        level, layer, calls[0], dynamic=is_dynamic, options={"freeze": rng.random() < 0.5}
    )
    assert all(torch.equal(compiled(q), layer.exactly(q).float()) for q in calls)
