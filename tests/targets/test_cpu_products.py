"""A CPU's own products and convolutions, on each instruction set."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from harness import HALVES, LEVELS, Level, randn
from multiplying import forced, layouts, run_as, whole

from braze import Options, Report
from braze.hardware import host_cpu
from braze.hardware.info import describe
from braze.matmul import Operand, Problem, Template, template_choices
from braze.package.archs import CPUS

on_x86 = pytest.mark.skipif(
    f"{not host_cpu().features} or config.getoption('aarch64')",
    reason="elsewhere the library is chosen",
)
USABLE = [cpu for cpu in LEVELS if set(cpu.features) <= set(host_cpu().features)]
SMALL = Template(16, 64, 32)
wide_and_narrow = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def ints(*shape, grad=False):
    return whole(*shape, dtype=torch.float32, grad=grad)


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
@pytest.mark.parametrize("target", USABLE, ids=lambda cpu: f"{cpu.vector_bytes} bytes")
def test_any_layout_with_ragged_edges(target, dtype):
    m, k, n = 45, 83, 150
    args = (whole(*shape, dtype=dtype) for shape in ((m, k), (k, n), (k, m), (n, k)))
    run_as(SMALL, Level("c", target), layouts, *args)


@wide_and_narrow
def test_batches_strides_and_a_split(cpu, dtype):
    def fn(a, b, c):
        return torch.baddbmm(c, a, b, beta=2, alpha=-3), a[0, :, ::2] @ b[1, ::2, ::3]

    args = (whole(*shape, dtype=dtype) for shape in ((3, 20, 70), (3, 70, 40), (3, 1, 40)))
    run_as(Template(32, 16, 16, splits=3), cpu, fn, *args)


@wide_and_narrow
def test_one_kernel_serves_any_sizes(cpu, dtype):
    def fn(x, w, bias):
        return F.linear(x, w, bias).relu(), x.t() @ x

    sizes = [(40, 96, 48), (7, 3, 245), (301, 129, 2), (2, 2, 67)]
    calls = [[whole(*s, dtype=dtype) for s in ((m, k), (n, k), (n,))] for m, k, n in sizes]
    assert len(run_as(SMALL, cpu, fn, *calls[0], then=calls[1:], dynamic=True).kernels) == 2


def test_a_size_that_has_no_guards_may_be_0_or_1(cpu):
    def fn(x, w):
        return (x @ w).relu(), torch.addmm(w, x.t(), x + 1)

    compiled, x, w = cpu.compile(fn, options=forced(SMALL)), ints(19, 8), ints(8, 8)
    torch._dynamo.decorators.mark_unbacked(x, 0)
    for rows in (x, x[:1], x[:0]):
        torch.testing.assert_close(compiled(rows, w), fn(rows, w))


@wide_and_narrow
def test_nothing_beyond_an_operand_reaches_a_result(cpu, dtype):
    def fenced(rows, columns):
        wider = torch.full((rows + 8, columns + 20), torch.nan, dtype=dtype)
        return wider[:rows, :columns].copy_(ints(rows, columns))

    run_as(SMALL, cpu, layouts, fenced(7, 21), fenced(21, 19), fenced(21, 7), fenced(19, 21))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, narrow: x[0, 0] @ narrow[0, 0],
        lambda x, narrow: torch.addmm(narrow[0, 0], x[0, 0], x[0, 0]),
        lambda x, narrow: (x[0, 0] @ x[0, 0]).softmax(-1) @ narrow[0, 0],
        lambda x, narrow: F.conv2d(x, narrow[..., :3, :3]),
        lambda x, narrow: F.conv2d(x, x[..., :3, :3], dilation=0),
        lambda x, narrow: F.conv2d(x, x[:2, :1, :3, :3], dilation=0, groups=2),
    ],
    ids=["product", "bias", "chain", "convolution", "dilation", "depthwise"],
)
def test_what_eager_refuses_and_tracing_lets_pass_is_refused(cpu, fn):
    with pytest.raises(RuntimeError, match=r"dtype|should be the same|dilation"):
        cpu.compile(fn)(ints(16, 2, 40, 40), whole(16, 2, 40, 40))


@on_x86
def test_the_default_mode_fuses_the_epilogue_and_is_as_accurate_as_eager(cpu):
    def fn(x, w, bias, residual):
        return F.linear(x, w, bias).relu() + residual

    args, graphs = (randn(64, 1000), randn(96, 1000), randn(96), randn(64, 96)), []
    exact = fn(*(x.double() for x in args))
    ours, eagers = ((f(*args) - exact).norm() for f in (cpu.compile(fn, graphs), fn))
    assert len(graphs[0].plan.steps) == 1 and ours <= 1.1 * eagers


@on_x86
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_vector_times_weights_that_are_dequantised_in_the_kernel(cpu, dtype):
    def fn(x, weight, scale):
        return F.linear(x.abs(), weight.to(x.dtype) * scale).relu()

    args = whole(1, 200, dtype=dtype), whole(170, 200, dtype=torch.int8), whole(170, 1, dtype=dtype)
    report = cpu.matches_eager(fn, *args)
    assert (len(report.kernels), len(report.library_calls)) == (2, 0)


@on_x86
@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_avx2_multiplies_and_convolves_16_bit_floats_without_the_library(dtype, freeze):
    model = torch.nn.Sequential(
        torch.nn.Conv2d(24, 37, 3, padding=1),
        torch.nn.ReLU(),
        torch.nn.Conv2d(37, 40, 1),
        torch.nn.Flatten(2),
        torch.nn.Linear(81, 50),
    )
    model, x, graphs = model.to(dtype).requires_grad_(False), randn(2, 24, 9, 9, dtype=dtype), []
    compiled = Level("c", LEVELS[1]).compile(model, graphs, options={"freeze": freeze})
    exact = copy.deepcopy(model).double()(x.double())
    ours, eagers = ((f(x) - exact).norm() for f in (compiled, model))
    assert ours <= 1.1 * eagers and not Report.of(graphs).library_calls


@pytest.mark.parametrize(
    ("arch", "is_ours"), [("avx2", True), ("avx512", False), ("avx512_bf16", True), ("amx", True)]
)
def test_bfloat16_stays_with_a_library_that_has_better_kernels(arch, is_ours):
    x = Operand(dtype=torch.bfloat16, strides=(256, 1), is_aligned=True)
    problem = Problem(op="mm", batch=1, m=128, k=256, n=256, a=x, b=x, out=x)
    device = describe(replace(CPUS[arch], cores=2), torch.device("cpu"))
    assert bool(template_choices(problem, device, Options())) == is_ours


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_convolution_reads_its_operands_where_they_are(cpu, dynamic):
    def fn(x, w, turned, bias):
        y = F.conv2d(x, w, bias, stride=(2, 1), padding=(1, 2), dilation=(1, 2)).relu()
        return F.conv2d(y, turned)

    def args(batch, height, width):
        turned = ints(18, 2, 3, 20).permute(0, 3, 1, 2)
        return ints(batch, 5, height, width), ints(20, 5, 3, 2), turned, ints(20)

    then = [args(4, 6, 13)] if dynamic else []
    run_as(SMALL, cpu, fn, *args(7, 9, 8), then=then, dynamic=dynamic)


@on_x86
@pytest.mark.parametrize(
    ("taps", "geometry", "dynamic", "calls"),
    [
        ((3, 2), {"padding": (1, 2), "dilation": (1, 3)}, False, 0),
        ((2, 1), {"stride": (3, 2)}, False, 0),
        pytest.param((3, 3), {"padding": 1}, True, 0, marks=pytest.mark.slow),
        pytest.param((1, 1), {"stride": 2}, True, 0, marks=pytest.mark.slow),
        pytest.param((3, 3), {"stride": (2, 1), "padding": 1}, False, 1, marks=pytest.mark.slow),
        pytest.param((1, 3), {"padding": 2}, False, 1, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_gradients_of_a_convolution_are_products(cpu, taps, geometry, dynamic, calls):
    """The library keeps that of the input where it is strided, or some of it is never read."""

    def fn(x, w, bias):
        return F.conv2d(x, w, bias, **geometry)

    weights = ints(37, 33, *taps, grad=True), ints(37, grad=True)
    first, *later = ((ints(n, 33, 9 + n, 7 + 2 * n, grad=True), *weights) for n in (2, 3, 5))
    report = cpu.matches_eager(fn, *first, then=later * dynamic, rtol=1e-4, atol=1e-4)
    assert len(report.library_calls) == calls


@pytest.mark.slow
@on_x86
def test_threads_share_the_pixels_of_a_weights_gradient(cpu):
    def fn(x, w):
        return F.conv2d(x, w, padding=1)

    args = ints(3, 2, 60, 61), ints(32, 2, 3, 3, grad=True)
    assert not cpu.matches_eager(fn, *args, rtol=1e-4, atol=1e-3).library_calls


def test_pixels_with_a_gap_suit_the_template_and_the_library(cpu):
    def fn(x, wide, narrow):
        return F.conv2d(x, wide, padding=1), F.conv2d(x, narrow, padding=1)

    cpu.matches_eager(fn, ints(1, 256, 3, 4), ints(16, 256, 3, 3), ints(2, 256, 3, 3))


@pytest.mark.parametrize(("dtype", "height"), [(torch.float32, 5), (torch.bfloat16, 3)])
def test_a_depthwise_convolution_is_a_kernel(cpu, dtype, height):
    def fn(x, w, bias):
        return F.conv2d(
            x, w, bias, stride=(1, 2), padding=(2, 1), dilation=(2, 1), groups=21
        ).relu()

    shapes = (2, 21, 7, 9), (21, 1, height, 2), (21,)
    assert not cpu.matches_eager(fn, *(whole(*s, dtype=dtype) for s in shapes)).library_calls


@pytest.mark.slow
def test_max_autotune_times_a_convolution_against_the_library(cpu, log):
    def fn(x, w):
        return F.conv2d(x, w, padding=1).relu()

    cpu.matches_eager(fn, ints(2, 16, 9, 9), ints(32, 16, 3, 3), mode="max-autotune")
    timed = [
        line for line in log.getvalue().splitlines() if "convolution" in line and " us" in line
    ]
    assert any("Vendor" in line for line in timed) and any("Template" in line for line in timed)
