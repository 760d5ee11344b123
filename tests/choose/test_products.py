"""Every way of computing a matrix product gives eager's answer."""

import pytest
import torch
import torch.nn.functional as F
from harness import Engine, randn
from multiplying import BF16, TILED, forced, label, layouts, run_as, whole

import braze
from braze import sizes
from braze.ir.tile import PROGRAM
from braze.matmul import Template, Vendor

TMA = Template(64, 64, 32, tma=True)


@pytest.mark.parametrize(
    "template",
    [
        TILED,
        TMA,
        Template(64, 16, 64, splits=3),
        Template(64, 64, 32, tma=True, splits=2, realign=True),
        Template(1, 32, 64),
        Template(32, 1, 32, splits=2),
    ],
    ids=["tiled", "tma", "split", "realigned", "row", "column"],
)
@pytest.mark.parametrize("shape", [(72, 80, 40), (5, 131, 3)], ids=["aligned", "odd"])
def test_templates_take_any_layout(gpu, template, shape):
    m, k, n = shape
    m, n = (min(m, 3), n) if template.m == 1 else (m, min(n, 8)) if template.n == 1 else (m, n)
    run_as(template, gpu, layouts, whole(m, k), whole(k, n), whole(k, m), whole(n, k))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_template_is_as_accurate_as_the_library(gpu, dtype):
    a, b = torch.randn(40, 300).to(dtype), torch.randn(300, 24).to(dtype)
    tolerance = {"rtol": 0, "atol": 2e-4} if dtype is torch.float32 else {}
    run_as(TILED, gpu, torch.mm, a, b, **tolerance)


def test_tiles_are_swept_in_bands(gpu):
    """Adjacent programs take eight rows of tiles before the next column, to share operands."""
    args, graphs = (whole(170, 16), whole(16, 40)), []
    gpu.agree(
        gpu.compile(lambda a, b: a @ b, graphs, options=forced(Template(16, 16, 16))),
        torch.mm,
        args,
    )
    (schedule,) = (listing.code.schedule for listing in graphs[0].listings.values())
    _, m, n, _ = schedule.kernel.roles
    order = [
        tuple(sizes.substitute(schedule.blocks[axis], {PROGRAM: k}) for axis in (m, n))
        for k in range(schedule.programs)
    ]
    bands = (range(8), range(8, 11))
    assert order == [(row, column) for band in bands for column in range(3) for row in band]


def test_batches_biases_and_factors(gpu):
    def fn(a, b, c, unread):
        return (
            torch.baddbmm(c, a, b, beta=2, alpha=-3),
            a[:1].expand(3, -1, -1) @ b,
            torch.addmm(unread, a[0], b[1], beta=0),
            torch.addmm(c[0, 0], a[1, :1], b[2]),
        )

    args = whole(3, 20, 48), whole(3, 48, 40), whole(3, 1, 40), whole(40) * torch.nan
    run_as(Template(32, 32, 32, splits=2), gpu, fn, *args)


@pytest.mark.parametrize("template", [TILED, TMA, Template(32, 32, 32, splits=2)], ids=label)
def test_the_epilogue_joins_the_product(gpu, template):
    def fn(x, w, bias, residual):
        y = F.linear(x, w, bias)
        return y, F.relu(y) + residual, (y * 2).float()

    args = whole(2, 40, 64), whole(72, 64), whole(72), whole(2, 40, 72)
    report = run_as(template, gpu, fn, *args)
    assert len(report.kernels) == template.splits


def test_an_epilogue_may_permute_the_result(gpu):
    def heads(x, w):
        return (x @ w).view(2, 24, 4, 16).transpose(1, 2).contiguous()

    assert len(run_as(TMA, gpu, heads, whole(48, 32), whole(32, 64)).kernels) == 1


def test_what_cannot_be_fused_stays_apart(gpu):
    def fn(x, w):
        gate, up = (x @ w).chunk(2, -1)
        square = x @ w.flip(0)
        return gate * up, square + square.t(), (x @ w.flip(1)).sum(1)

    run_as(TILED, gpu, fn, whole(32, 32), whole(32, 32))


def test_a_product_reads_its_operand_before_that_is_overwritten(gpu):
    def fn(x, w):
        x.copy_((x @ w).relu())
        doubled = w * 2
        w.add_(1)
        return x @ doubled

    run_as(Template(16, 16, 16), gpu, fn, whole(48, 48), whole(48, 48))


@pytest.mark.parametrize("template", [TILED, TMA, Template(1, 16, 64)], ids=label)
def test_int8_weights_are_dequantised_in_the_kernel(gpu, template):
    def fn(x, weight, scale):
        return F.linear(x + 1, weight.to(x.dtype) * scale)

    args = whole(3, 80), whole(48, 80, dtype=torch.int8), whole(48, 1)
    assert len(run_as(template, gpu, fn, *args).kernels) == 1


@pytest.mark.parametrize("template", [TILED, Template(1, 16, 64)], ids=label)
def test_packed_4_bit_weights_are_dequantised_in_the_kernel(gpu, template):
    def fn(x, packed, scale):
        weight = torch.stack((packed & 15, packed >> 4), -1).flatten(2)
        return F.linear(x, ((weight.to(x.dtype) - 8) * scale).flatten(1))

    args = whole(3, 96), torch.randint(256, (48, 3, 16), dtype=torch.uint8), whole(48, 3, 1)
    assert len(run_as(template, gpu, fn, *args).kernels) == 1


def test_a_conversion_to_8_bit_floats_joins_the_kernels_before_it(gpu):
    def fn(x, w, weight, one):
        y = (x @ w).to(torch.float8_e4m3fn)
        z = (x / x.abs().amax(1, keepdim=True) * 8).to(torch.float8_e4m3fn)
        return [torch._scaled_mm(each, weight.t(), one, one, out_dtype=BF16) for each in (y, z)]

    x, weight = whole(32, 64).sign(), whole(48, 64, dtype=torch.float8_e4m3fn)
    report = run_as(TILED, gpu, fn, x, whole(64, 64).sign(), weight, torch.ones(()))
    assert len(report.kernels) == 4


def test_fusion_can_be_left_out(gpu):
    unfused = Template(32, 32, 32, prologue=False, epilogue=False)
    report = run_as(unfused, gpu, lambda a, b: (-a @ b).relu(), whole(32, 32), whole(32, 32))
    assert len(report.kernels) == 3


@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize("choice", [Template(64, 64, 64, tma=True), TILED, Vendor()], ids=label)
def test_8_bit_floats_are_scaled(gpu, choice, per_row):
    def fn(a, b, scale_a, scale_b, bias):
        return torch._scaled_mm(a, b.t(), scale_a, scale_b, bias, out_dtype=BF16).relu()

    a, b = (whole(n, 96, dtype=torch.float8_e4m3fn) for n in (48, 80))
    shapes = ((48, 1), (1, 80)) if per_row else ((), ())
    scales = [2.0 ** torch.randint(-2, 2, shape) for shape in shapes]
    report = run_as(choice, gpu, fn, a, b, *scales, whole(80))
    assert len(report.kernels) == 1


def test_8_bit_floats_of_two_kinds_keep_their_digits(gpu):
    def fn(a, b, one):
        return torch._scaled_mm(a, b.t(), one, one, out_dtype=torch.float32)

    a, b = whole(16, 32).to(torch.float8_e5m2), (whole(16, 32) * 1.125).to(torch.float8_e4m3fn)
    run_as(TILED, gpu, fn, a, b, torch.ones(()))


def test_an_outer_product_streams_nothing(gpu):
    run_as(TMA, gpu, torch.mm, whole(8, 1), whole(1, 16))


@pytest.mark.parametrize("template", [TMA, Template(32, 32, 32, splits=4)], ids=label)
def test_a_template_serves_any_sizes(gpu, template):
    def args(m, k, n):
        return whole(m, k), whole(n, k), whole(n)

    def fn(a, b, bias):
        return F.linear(a, b, bias).relu()

    sizes = [(40, 96, 48), (70, 60, 45), (21, 128, 32), (300, 5, 2)]
    calls = [args(*each) for each in sizes]
    report = gpu.matches_eager(
        fn, *calls[0], then=calls[1:], dynamic=True, options=forced(template)
    )
    assert len(report.library_calls) == 1  # for sizes far from the first


@pytest.mark.parametrize(
    "choice", [TMA, Template(16, 16, 16, splits=2), Vendor(padded=True)], ids=label
)
def test_a_size_that_has_no_guards_may_be_0_or_1(gpu, choice):
    def fn(x, w):
        return (x @ w).relu(), torch.addmm(w, x.t(), x + 1)

    compiled = gpu.compile(fn, options=forced(choice))
    x, w = gpu.copies((whole(19, 8).float(), whole(8, 8).float()))
    torch._dynamo.decorators.mark_unbacked(x, 0)
    braze.size_hints(x, 0, [19])
    compiled(x, w)
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in (19, 1, 0):
            torch.testing.assert_close(compiled(x[:rows], w), fn(x[:rows], w))


@pytest.mark.parametrize("template", [TMA, Template(16, 16, 16, splits=2)], ids=label)
def test_templates_with_64_bit_indices(gpu, template, monkeypatch):
    monkeypatch.setattr("braze.runtime.variants.INT32_LIMIT", 16)
    report = run_as(template, gpu, lambda a, b: (a @ b).relu(), whole(20, 35), whole(35, 16))
    assert "tl.int64" in report.kernels[0].source


def test_a_misaligned_pointer_gets_a_kernel_without_the_copy_engine(gpu):
    def shifted(by):
        return whole(64 * 64 + 1)[by:][: 64 * 64].view(64, 64), whole(64, 64)

    report = run_as(TMA, gpu, torch.mm, *shifted(0), then=[shifted(1)])
    assert "make_tensor_descriptor" in report.kernels[0].source


def test_the_copy_engine_takes_rows_that_their_producer_padded(gpu):
    def fn(x, w):
        y = x * 2
        return y @ w, y.t() @ w[:130]

    report = run_as(TMA, gpu, fn, whole(130, 259), whole(259, 16))
    assert all("[264, 1]" in kernel.source for kernel in report.kernels[1:])


def test_an_epilogue_rounds_numbers_of_any_shape(gpu):
    def fn(a, b, scalar, column, row):
        scalar, column, row = ((x / 3).bfloat16().float() for x in (scalar, column, row))
        return (a @ b).float() * scalar + column - row

    others = randn(), randn(40, 1), randn(24)
    run_as(TILED, gpu, fn, whole(40, 32), whole(32, 24), *others, rtol=1e-6, atol=1e-6)


def test_gradients_run_as_templates(gpu):
    x, w, bias = whole(24, 40, grad=True), whole(48, 40, grad=True), whole(48, grad=True)
    run_as(TILED, gpu, lambda *args: F.linear(*args).relu(), x, w, bias, rtol=0.02, atol=0.02)


@pytest.mark.parametrize(
    "rewrite", [Vendor(splits=7), Vendor(contiguous_b=True), Vendor(padded=True)], ids=label
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_rewrites_of_the_library_call(engine, rewrite, dynamic):
    def fn(a, b, at, bias):
        return torch.addmm(bias, a + 1, b.t(), alpha=2).relu(), at.t() @ b.t()

    def args(m, k, n):
        dtype = BF16 if engine.name == "cuda" else torch.float32
        return [whole(*shape, dtype=dtype) for shape in ((m, k), (n, k), (k, m), (n,))]

    then = [args(12, 88, 16), args(90, 3, 2)] if dynamic else []
    report = run_as(rewrite, engine, fn, *args(10, 77, 13), then=then, dynamic=dynamic)
    assert dynamic or len(report.kernels) > 2


def test_uninitialised_padding_reaches_no_result():
    engine = Engine("c")
    args = whole(9, 13, dtype=torch.float32), whole(13, 7, dtype=torch.float32)
    compiled = engine.compile(lambda a, b: a @ b, options=forced(Vendor(padded=True)))
    compiled(torch.full((9, 13), torch.nan), torch.full((13, 7), torch.nan))
    engine.agree(compiled, torch.mm, args)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_pointwise_convolution_is_a_product_with_an_epilogue(engine, dynamic):
    def block(x, w, bias, scale):
        y = F.conv2d(x, w, bias, stride=2).relu()
        return (F.conv2d(y, w) * scale + y).relu()

    dtype = torch.float32 if engine.name == "c" else BF16
    shapes = ((2, 24, 7, 6), (24, 24, 1, 1), (24,), (24, 1, 1))
    args = [whole(*shape, dtype=dtype).sign() for shape in shapes]
    report = engine.matches_eager(block, *args, dynamic=dynamic, options=forced(TILED))
    if engine.name != "c" and not dynamic:
        assert (len(report.library_calls), len(report.kernels)) == (0, 2)


def test_a_pointwise_convolution_ignores_the_precision_of_products(cpu, mkldnn):
    posed = []
    options = {"matmul_provider": lambda problem, *_: posed.append(problem)}
    mkldnn.matmul.fp32_precision = "bf16"
    cpu.matches_eager(F.conv2d, randn(2, 8, 4, 4), randn(8, 8, 1, 1), options=options)
    assert [problem.op for problem in posed] == ["convolution"]


def test_a_product_of_integers_may_have_no_terms(cpu, capfd):
    shapes = (5,), (3, 0), (0, 5)
    cpu.matches_eager(torch.addmm, *(torch.ones(shape, dtype=torch.uint8) for shape in shapes))
    assert "can't be cast" not in capfd.readouterr().err  # which a failed call of the shim prints


@pytest.mark.parametrize(
    "template", [TILED, Template(32, 32, 32, splits=3), Template(64, 64, 64, tma=True)], ids=label
)
def test_bytes_have_exact_sums_and_an_epilogue(gpu, template):
    def fn(a, b, scale):
        sums = torch._int_mm(a, b.T)
        return sums, sums * scale

    a, b = (torch.randint(-128, -100, (n, 1200), dtype=torch.int8) for n in (40, 72))
    run_as(template, gpu, fn, a, b, torch.rand(72), rtol=0, atol=0)


def test_torchaos_product_of_bytes_is_one_too(gpu):
    def fn(a, b):
        return torch.ops.higher_order.out_dtype(torch.ops.aten.mm.default, torch.int32, a, b.T) * 2

    a, b = (torch.randint(-128, 128, (n, 64), dtype=torch.int8) for n in (40, 72))
    assert len(run_as(TILED, gpu, fn, a, b).kernels) == 1
