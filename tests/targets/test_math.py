"""The accuracy of math functions and conversions, and the C prelude on each instruction set."""

import importlib.util
import math
import subprocess
from pathlib import Path

import pytest
import torch
from emulation import EMULATED
from harness import LEVELS, Level, sample

from braze.explain.report import Report
from braze.hardware import host_cpu
from braze.ir.ops import OPS, TRANSCENDENTAL
from braze.ir.types import FORMATS, LOADABLE
from braze.targets.cpu import compiler

INSTRUCTIONS = ["abs", "floor", "ceil", "trunc", "round", "sqrt", "copysign", "maximum", "minimum"]
EXACT = [*INSTRUCTIONS, "fmod"]
BINARY = ["atan2", "pow", "hypot", "fmod", "copysign", "maximum", "minimum"]
COSTLY = [op.name for op in OPS.values() if op.cost == TRANSCENDENTAL]
LIBRARY = [name for name in COSTLY if name not in ("quot", "splitmix")]  # those are of integers
ALL = list(dict.fromkeys([*LIBRARY, "rsqrt", *EXACT]))
# These have vector forms on a CPU, so eager's error is no excuse there.
VECTOR = {
    torch.float32: [
        "exp",
        "exp2",
        "expm1",
        "log",
        "log2",
        "log10",
        "log1p",
        "sin",
        "cos",
        "sinh",
        "cosh",
        "tanh",
        "atan",
        "atan2",
        "erf",
        "pow",
        "hypot",
        "fmod",
    ],
    torch.float64: ["exp", "log"],
}
BITS = {torch.float32: torch.int32, torch.float64: torch.int64}

ZIG = importlib.util.find_spec("ziglang")
ZIG_CC = ZIG and [str(Path(ZIG.origin).with_name("zig")), "cc"]
needs_zig = pytest.mark.skipif(not ZIG, reason="needs the ziglang package")


@pytest.fixture(
    params=[*(pytest.param(Level("c", x), id=f"{x.vector_bytes}-bytes") for x in LEVELS), *EMULATED]
)
def level(request):
    """Each instruction set that this machine has, or can emulate."""
    if not set(request.param.target.features) <= set(host_cpu().features):
        pytest.skip("this processor lacks the instructions")
    return request.param


def run(engine, fn, *args):
    graphs = []
    torch._dynamo.reset()
    results = engine.compile(fn, graphs, dynamic=False)(*engine.copies(args))
    assert graphs
    assert not Report.of(graphs).fallbacks
    return [result.cpu() for result in results]


def special_values(dtype):
    facts = torch.finfo(dtype)
    least = facts.tiny * facts.eps
    sizes = [0, least, facts.tiny, 0.5, 1, 1.5, 2, 2.5, 3, 2**17, 2**23 + 1, facts.max, math.inf]
    sizes += [math.log(facts.max), math.log(facts.tiny), math.log(least), 128, 149, 150, math.nan]
    x = torch.tensor(sizes, dtype=dtype)
    x = torch.cat([x, x.nextafter(x * 0), x.nextafter(x * 2)])
    return torch.cat([x, -x])


def operands(dtype, count):
    """Every pair of special values, a sweep of all bit patterns, and the commonest ranges."""
    special = special_values(dtype)
    stride = (1 << torch.finfo(dtype).bits) // count + 12345
    sweep = (torch.arange(count) * stride).to(BITS[dtype]).view(dtype)
    sweep = torch.where(sweep.isnan(), math.nan, sweep)  # libraries differ on signalling NaNs
    spread = [torch.linspace(-end, end, count // 4, dtype=dtype) for end in (1.5, 10, 110, 750)]
    right_angles = (torch.arange(count // 4, dtype=torch.float64) * (math.pi / 2)).to(dtype)
    x = torch.cat([sweep, *spread, right_angles])
    y = x[torch.randperm(len(x))]
    y[::3] = y[::3].round()
    # Powers whose results span the whole range, from bases that include those next to 1.
    bases = 1 + torch.randn(count // 4, dtype=dtype) * 2 ** -(torch.rand(count // 4) * 20)
    exponents = spread[2] / bases.abs().log()
    pairs = torch.cartesian_prod(special, special)
    return torch.cat([pairs[:, 0], x, bases]), torch.cat([pairs[:, 1], y, exponents])


def ulps(got, want):
    """The error in units of the last place. A wrong NaN or sign counts as infinite."""
    facts, rounded = torch.finfo(got.dtype), want.to(got.dtype)
    unit = torch.ldexp(torch.full_like(want, facts.eps / 2), torch.frexp(want).exponent)
    unit = torch.where(want.abs() < facts.tiny, facts.tiny * facts.eps, unit)
    error = ((got.double() - want).abs() / unit).nan_to_num(math.inf, math.inf)
    error[rounded.isinf() & (got == rounded)] = 0
    error[got.signbit() != rounded.signbit()] = math.inf
    error[got.isnan() & want.isnan()] = 0
    return error


def assert_accurate(engine, names, dtype, count):
    def every(x, y):
        return [getattr(torch, name)(*(x, y)[: 1 + (name in BINARY)]) for name in names]

    x, y = operands(dtype, count)
    eager = [result.cpu() for result in every(*engine.copies((x, y)))]
    results = zip(
        names, run(engine, every, x, y), every(x.double(), y.double()), eager, strict=True
    )
    misses = []
    for name, got, want, theirs in results:
        if name in ("maximum", "minimum"):  # either zero will do
            got, want = got + 0, want + 0
        error, bound = ulps(got, want), 0.5 if name in EXACT else 2
        eagers = ulps(theirs, want).nan_to_num(posinf=0).max().item()
        print(f"{name} in {dtype}: {error.max():.2f} ulp; eager {eagers:.2f}")
        if name not in EXACT and (engine.device != "cpu" or name not in VECTOR[dtype]):
            bound = max(bound, eagers)
        k = error.argmax()
        if not error[k] <= bound:
            misses.append(f"{name}({x[k]}, {y[k]}) is {error[k]:.2f} ulp off; {bound:.2f} may be")
        if name in ("erf", "tanh"):  # GELU multiplies one plus these by its input, however large
            assert not (got.abs() > 1).any()
            assert (got[x.abs() > 10].abs() == 1).all()
    assert not misses


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    assert (got.signbit() == want.signbit())[want == 0].all()


def test_float32_functions_are_accurate_over_their_whole_range(native):
    assert_accurate(native, ALL, torch.float32, 1 << 17)


def test_a_gpus_own_power_is_within_one_ulp_and_exact_for_integers(gpu):
    x, y = operands(torch.float32, 1 << 12)
    bases, exponents = torch.cartesian_prod(torch.arange(-27.0, 28), torch.arange(6.0)).T.clone()
    found, whole = run(
        gpu, lambda *args: [args[0] ** args[1], args[2] ** args[3]], x, y, bases, exponents
    )
    assert ulps(found, x.double() ** y.double()).max() < 1.1
    assert torch.equal(whole.long(), bases.long() ** exponents.long())


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_8_bit_floats_convert_exactly(gpu, dtype):
    convert_8_bit_floats(gpu, dtype)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_8_bit_floats_convert_exactly_on_a_cpu(level, dtype):
    convert_8_bit_floats(level, dtype)


def convert_8_bit_floats(engine, dtype):
    def convert(stored, x):
        narrow = [x.to(dtype), x.bfloat16().to(dtype), x.double().to(dtype), stored.clone()]
        return *narrow, x.abs().to(dtype).float() * 2, stored.bfloat16()

    stored = torch.arange(256).to(torch.uint8).view(dtype).clone()
    steps, beyond = stored.float(), torch.tensor([464, 480, 61440, 65536, 1e30, math.inf])
    x = torch.cat([steps, (steps + steps.roll(1)) / 2, beyond, -beyond])
    x = torch.cat([x, x.nextafter(x * 0), x.nextafter(x * 2)])
    results = zip(
        run(engine, convert, stored, x), convert(*engine.copies((stored, x))), strict=True
    )
    for got, want in results:
        assert got.dtype is want.dtype
        assert_same(got.float(), want.float().cpu())


def test_bytes_convert_exactly(gpu):
    def convert(x):
        return x.bfloat16() * 2, x.to(torch.uint8).half(), (x >> 4).float(), x.bfloat16().float()

    x = torch.arange(-128, 128).to(torch.int8)
    for got, want in zip(run(gpu, convert, x), convert(x), strict=True):
        assert_same(got, want)


def test_vector_functions_are_accurate_on_each_instruction_set(level):
    assert_accurate(level, VECTOR[torch.float32] + INSTRUCTIONS, torch.float32, 1 << 15)
    # Eager's float64 square root is not correctly rounded, so it cannot be the reference.
    exact = [name for name in INSTRUCTIONS if name != "sqrt"]
    assert_accurate(level, VECTOR[torch.float64] + exact, torch.float64, 1 << 14)


def test_a_result_depends_on_neither_its_neighbours_nor_the_lane_count(level):
    def narrow(x):
        return [x.sin(), x.log(), x.tanh(), x.erf(), x.exp()]

    def both(x, beside_rare):
        return *narrow(x), *(y.double() for y in narrow(beside_rare))

    x = torch.randn(4099) * 3
    results = run(level, both, x, torch.stack([x, torch.full_like(x, -1e30)], 1).flatten())
    for got, want in zip(results[5:], results[:5], strict=True):
        assert_same(got[::2].float(), want)


def assert_halves_convert_exactly(engine):
    def convert(halves, brains, x):
        narrowed = [x.half(), x.bfloat16()]
        rounded = [y.float() * 2 for y in narrowed]
        return halves.float(), brains.float(), halves[::3].float(), *narrowed, *rounded

    patterns = torch.arange(1 << 16).to(torch.int16)
    halves, brains = patterns.view(torch.float16).clone(), patterns.view(torch.bfloat16).clone()
    # Each value, each tie between neighbours, and the float32 numbers on either side of those.
    steps = halves.double()
    ties = [
        (steps + steps.roll(1)).float() / 2,
        ((patterns.int() << 16) + 0x8000).view(torch.float32),
    ]
    x = torch.cat([halves.float(), brains.float(), *ties, torch.tensor([65520.0, -65520.0])])
    x = torch.cat([(x.view(torch.int32) + step).view(torch.float32) for step in (-1, 0, 1)])
    args = halves, brains, x
    for got, want in zip(run(engine, convert, *args), convert(*args), strict=True):
        assert_same(got, want)


def test_half_precision_converts_exactly(native):
    assert_halves_convert_exactly(native)


def test_half_precision_converts_exactly_on_each_instruction_set(level):
    assert_halves_convert_exactly(level)


def assert_formats_move(engine):
    """Whole and masked vectors, gathers and broadcasts. What is past the mask must not change."""

    def move(sources, outs):
        for (row, strided, single), out in zip(sources, outs, strict=True):
            out.copy_(torch.where(row > 0, strided, torch.where(strided > 0, single, row)))
        return outs

    sources = [(sample(t, 3, 37), sample(t, 3, 74)[:, ::2], sample(t, 3, 1)) for t in FORMATS]
    got = [sample(t, 3, 64) for t in FORMATS]
    want = [out.clone() for out in got]
    move(sources, [out[:, :37] for out in want])
    engine.compile(move, dynamic=False)(sources, [out[:, :37] for out in got])
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_each_format_moves_on_each_instruction_set(level):
    assert_formats_move(level)


def test_widened_floats_are_compared_on_each_instruction_set(level):
    def fn(x, y):
        return x.double().amax(), torch.minimum(x.double(), y.double()), x.double() < y.double()

    level.matches_eager(fn, sample(torch.float32, 390), sample(torch.float32, 390))


def draw(engine):
    torch.manual_seed(1)
    return run(engine, lambda x: [torch.rand_like(x)], torch.empty(1001))[0]


def test_random_numbers_are_the_same_on_each_instruction_set(level, cpu):
    assert_same(draw(level), draw(cpu))


@needs_zig
def test_zig_builds_right_kernels(level, cpu, monkeypatch):
    drawn = draw(cpu)
    monkeypatch.setenv("CC", " ".join([*ZIG_CC, "-mcpu=baseline"]))
    assert_accurate(level, VECTOR[torch.float32] + INSTRUCTIONS, torch.float32, 1 << 13)
    assert_formats_move(level)
    assert_same(draw(level), drawn)


@pytest.mark.parametrize("width", [128, 136])
def test_nearby_elements_are_shuffled_and_not_gathered(level, width):
    def fn(xs):
        forms = (
            lambda x: x.repeat_interleave(2, 1),
            lambda x: x[:, :2].repeat_interleave(64, 1),
            lambda x: x.flip(1),
            lambda x: x[:, 1::2].clone(),
            lambda x: x.unflatten(1, (-1, 2)).flip(2).flatten(1),
        )
        return [form(x) for x in xs for form in forms]

    dtypes = (torch.bool, torch.int8, torch.bfloat16, torch.float32, torch.float64)
    report = level.matches_eager(fn, [sample(dtype, 3, width) for dtype in dtypes])
    assert width % 64 or not any("GATHER" in kernel.source for kernel in report.kernels)


@needs_zig
@pytest.mark.parametrize("cpu", [*LEVELS[:-1], None], ids=["avx512", "avx2", "aarch64"])
def test_the_whole_prelude_builds_for_other_processors(cpu, tmp_path):
    names = [name for name in OPS if name in (*ALL, "rint", "min", "max")]
    calls = [
        f"{t}[{k}] = {name}_{t}({t}[0]{f', {t}[1]' * (name in (*BINARY, 'min', 'max'))});"
        for t in ("f32", "f64")
        for k, name in enumerate(names)
    ]
    for form in (f.name for f in LOADABLE.values()):
        calls += [
            f"store_{form}(p, load_{form}_if(q, *m)); store_{form}_if(q, load_{form}(p), *m);"
            f"write_{form}(p, read_{form}_first(q, 2));"
        ]
    kernel = f"void kernel(f32v *f32, f64v *f64, void *p, void *q, boolv *m) {{{' '.join(calls)}}}"
    source = tmp_path / "kernel.c"
    lanes = cpu.vector_bytes // 4 if cpu else 4
    source.write_text(f"#define LANES {lanes}\n{compiler.prelude()}\n{kernel}")
    features = [f"-m{name}" for name in cpu.features] if cpu else []
    target = ["-target", "x86_64-linux-gnu" if cpu else "aarch64-linux-gnu", *features]
    command = [*ZIG_CC, *target, *compiler.FLAGS, source, "-o", tmp_path / "kernel.so"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


@needs_zig
def test_zig_uses_no_instructions_beyond_those_it_is_given(monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", "")
    command = [*compiler.find_compiler(), "-dM", "-E", "-x", "c", "-"]
    macros = subprocess.run(command, input="", capture_output=True, text=True, check=True).stdout
    assert "__clang__" in macros
    assert "__AVX" not in macros
