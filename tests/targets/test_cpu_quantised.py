"""A CPU's products of quantised weights, and of bytes, on each instruction set."""

import ctypes
import mmap
import random

import packings
import pytest
import torch
from emulation import EMULATED
from harness import ARCHS, HALVES, Level, randn
from multiplying import forced, run_as, whole
from packings import Quantised, drawn
from test_cpu_products import SMALL, ints, on_x86

from braze import Report
from braze.matmul import Template

EXACT = {"rtol": 0, "atol": 0}
# These have a different instruction for bytes, or another number of lanes.
DISTINCT = [
    pytest.param(Level("c", ARCHS[name]), id=name, marks=marks)
    for name, marks in (("avx512_vnni", ()), ("avx2", ()), ("baseline", pytest.mark.slow))
    if name in ARCHS
]
each_level = pytest.mark.parametrize("level", [*DISTINCT, *EMULATED])


@on_x86
@pytest.mark.parametrize(
    ("packing", "rows"),
    [
        (packings.neighbouring_nibbles, 1),
        (packings.neighbouring_nibbles, 20),
        (packings.nibbles_by_halves, 7),
        (packings.signed_nibbles, 2),
        (packings.words_down_columns, 3),
        (packings.e4m3, 1),
    ],
)
def test_quantised_weights_are_never_stored_as_floats(cpu, packing, rows):
    report = cpu.matches_eager(Quantised(packing, 150, 224, 32), ints(rows, 224), **EXACT)
    assert (len(report.kernels), len(report.library_calls)) == (1, 0)
    assert "GATHER" not in report.kernels[0].source


@on_x86
@pytest.mark.skipif("avx512" not in ARCHS, reason="16 values need 16 lanes")
def test_a_table_of_weights_has_eagers_roundings_and_nans(cpu):
    layer = Quantised(packings.neighbouring_nibbles, 256, 128, 64, torch.bfloat16)
    layer.tensors[1].normal_()[:3, 0, 0] = torch.tensor([torch.inf, torch.nan, -0.0])
    report = cpu.matches_eager(layer, torch.eye(128, dtype=torch.bfloat16)[5:9], **EXACT)
    assert "pick(" in report.kernels[0].source


@each_level
def test_one_kernel_unpacks_weights_for_any_number_of_rows(level):
    layer, calls = Quantised(packings.two_bits, 37, 72, 24), [[ints(m, 72)] for m in (9, 2, 8, 21)]
    report = run_as(SMALL, level, layer, *calls[0], then=calls[1:], dynamic=True, **EXACT)
    assert len(report.kernels) == 1


@on_x86
def test_a_long_sum_of_quantised_weights_is_as_accurate_as_eager(cpu):
    def fn(x, q):
        return x @ q.to(x.dtype).t()

    x, q = randn(1, 40_000).abs(), drawn(torch.uint8, 64, 40_000)
    ours, eagers = ((f(x, q) - fn(x.double(), q)).norm() for f in (cpu.compile(fn), fn))
    assert ours <= 1.1 * eagers


@on_x86
@pytest.mark.parametrize(("rows", "is_unpacked_once"), [(4, False), (40, True)])
def test_frozen_weights_stay_quantised_for_few_rows(cpu, rows, is_unpacked_once):
    layer, x, graphs = Quantised(packings.nibbles_in_words, 70, 160, 32), ints(rows, 160), []
    assert torch.equal(cpu.compile(layer, graphs, options={"freeze": True})(x), layer(x))
    assert (graphs[0].setup is not None) == is_unpacked_once


def exactly(a, b):
    """With no help from the library, whose sums saturate on some processors."""
    return (a.long() @ b.long()).int()


@each_level
def test_products_of_bytes_are_exact_in_any_layout(level):
    def fn(a, b, at, bt):
        pairs = (a, b), (at.t(), bt.t()), (a[:5], bt.t())
        return [torch._int_mm(*pair) for pair in pairs], pairs

    shapes, graphs = ((21, 331), (331, 70), (331, 21), (70, 331)), []
    compiled = level.compile(fn, graphs, options=forced(SMALL))
    for found, pair in zip(*compiled(*(drawn(torch.int8, *s) for s in shapes)), strict=True):
        assert torch.equal(found, exactly(*pair))
    assert not Report.of(graphs).library_calls and not Report.of(graphs).fallbacks


@on_x86
def test_a_sum_of_bytes_wraps_as_eagers_does(cpu):
    a, b = (torch.full((n, 140_000), -128, dtype=torch.int8) for n in (2, 16))
    assert exactly(a, b.t()).max() < 0
    report = cpu.matches_eager(lambda a, b: torch._int_mm(a, b.t()), a, b)
    assert not report.library_calls


@pytest.mark.parametrize("dtypes", [(torch.int8, torch.uint8), (torch.int32, torch.int8)], ids=str)
def test_other_integers_are_refused_as_in_eager(cpu, dtypes):
    with pytest.raises(RuntimeError, match=r"int8|dtype"):
        cpu.compile(torch._int_mm)(*(drawn(dtype, 64, 64) for dtype in dtypes))


def test_quantising_is_one_kernel_and_rescaling_is_the_epilogue(cpu):
    def fn(x, q, scales):
        scale = x.abs().amax(1, keepdim=True) / 127
        return (torch._int_mm((x / scale).round().to(torch.int8), q.t()) * scale * scales).relu()

    report = run_as(SMALL, cpu, fn, randn(30, 200), drawn(torch.int8, 50, 200), randn(50))
    assert len(report.kernels) == 2


@on_x86
def test_a_scaled_product_of_8_bit_floats_is_a_kernel(cpu):
    def fn(a, b, scale_a, scale_b):
        return torch._scaled_mm(a, b.t(), scale_a, scale_b, out_dtype=torch.float32)

    a, b = (whole(n, 80, dtype=torch.float8_e4m3fn) for n in (20, 48))
    assert not cpu.matches_eager(fn, a, b, torch.tensor(0.5), torch.tensor(4.0)).library_calls


def fenced(x, is_at_end):
    """A copy of a dense tensor, next to a page that cannot be read."""
    page, length = mmap.PAGESIZE, x.nbytes
    room = -(-length // page) * page
    memory = mmap.mmap(-1, room + 2 * page)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for fence in (start, start + page + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence), page, 0) == 0
    skip = page + (room - length) * is_at_end
    flat = torch.frombuffer(memory, dtype=torch.uint8, count=length, offset=skip)
    return torch.from_dlpack(flat).view(x.dtype).as_strided(x.shape, x.stride()).copy_(x)


def any_settings(rng, rows):
    sides = (1, 1, 128) if rows == 1 and rng.random() < 0.7 else rng.choices((16, 64, 256), k=3)
    template = Template(*sides, splits=rng.choice((1, 1, 1, 3)))
    options = {**forced(template), "freeze": rng.random() < 0.25}
    return Level("c", rng.choice([*ARCHS.values()])), options


ROWS, COLUMNS = (1, 1, 1, 2, 3, 4, 5, 8, 9, 31, 70), (1, 3, 16, 17, 48, 65, 130, 1100)


@pytest.mark.slow
@pytest.mark.parametrize("packing", packings.FUSED)
@pytest.mark.parametrize("seed", range(8))
def test_random_quantised_layers_are_exact_and_read_only_their_tensors(packing, seed):
    rng = random.Random(f"{packing.__name__} {seed}")
    group, rows = rng.choice((8, 16, 24, 32, 64, 96, 128, 512)), rng.choice(ROWS)
    k, dtype = group * rng.choice((1, 2, 3, 9)), rng.choice((torch.float32, torch.bfloat16))
    if packing in (packings.int8_rows, packings.int8_columns, packings.e4m3):
        k += rng.randrange(8)
    layer = Quantised(packing, rng.choice(COLUMNS), k, group, dtype)
    for tensor in layer.tensors:
        tensor.data = fenced(tensor, seed % 4 > 0)
    level, options = any_settings(rng, rows)
    x, fn, args = fenced(whole(rows, k, dtype=dtype), seed % 4 > 0), layer, []
    if rng.random() < 0.25:  # as arguments, the weights can have symbolic sizes
        fn, args = lambda x, *own: x @ layer.formula(*own).t(), [t.data for t in layer.tensors]
    compiled = level.compile(fn, options=options, dynamic=bool(args) or rng.random() < 0.3)
    want = x.double() @ layer.formula(*layer.tensors).double().t()
    assert torch.equal(compiled(x, *args), want.to(dtype))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
@pytest.mark.parametrize("rows", [1, 6, 19])
@pytest.mark.parametrize("level", DISTINCT[:2])
def test_each_matrix_of_a_batch_has_weights_of_its_own(level, rows, dtype):
    def fn(x, scale, q, r):
        wide = (r.long() >> 5) + (torch.arange(r.shape[-1]) & 3)
        return x @ (q * scale).mT, x @ wide.to(x.dtype).mT

    args = [whole(*shape, dtype=dtype) for shape in ((3, rows, 150), (3, 40, 1))]
    args += (drawn(torch.int8, 3, 40, 150) for _ in range(2))
    template = Template(1, 1, 128) if rows == 1 else SMALL
    assert len(run_as(template, level, fn, *args, **EXACT).kernels) == 2


class Product(torch.nn.Module):
    def __init__(self, multiply, b):
        super().__init__()
        self.multiply, self.b = multiply, torch.nn.Parameter(b, False)

    def forward(self, a):
        return self.multiply(a, self.b)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.bfloat16], ids=str)
@pytest.mark.parametrize("seed", range(30))
def test_random_products_of_words_are_exact_and_read_only_their_operands(dtype, seed):
    if dtype is torch.uint8 and torch.__version__ < "2.12":
        pytest.skip("this torch multiplies only signed bytes")
    rng, is_float = random.Random(f"{dtype} {seed}"), dtype.is_floating_point

    def operand(dtype, rows, columns):
        step, is_turned = rng.choice((1, 1, 1, 2)), rng.random() < 0.4
        shape = (columns, rows * step) if is_turned else (rows, columns * step)
        x = fenced(whole(*shape) if is_float else drawn(dtype, *shape), seed % 4 > 0)[:, ::step]
        return x.t() if is_turned else x

    m, n, k = rng.choice(ROWS), rng.choice(COLUMNS), rng.choice((1, 2, 7, 64, 65, 130, 515, 1030))
    a, b = operand(dtype, m, k), operand(dtype if is_float else torch.int8, n, k).t()
    level, options = any_settings(rng, m)
    multiply, is_dynamic = torch.mm if is_float else torch._int_mm, rng.random() < 0.3
    fn, args = (multiply, [a, b]) if rng.random() < 0.4 else (Product(multiply, b), [a])
    found = level.compile(fn, options=options, dynamic=is_dynamic)(*args)
    assert torch.equal(found, exactly(a, b).to(found.dtype))
