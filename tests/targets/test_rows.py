"""Long, odd and transposed rows, and the schedules that `max-autotune` chooses among."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import Engine, Picker, randn, sample

from braze import Report
from braze.frontend.symbols import UNKNOWN_SIZE_HINT
from braze.lower import builder
from braze.tune import schedules, timer

LONG = 40_003


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("width", [257, 1021, 1025, LONG])
def test_softmax_of_odd_rows(engine, width, dtype):
    engine.matches_eager(lambda x: x.softmax(-1), randn(9, width, dtype=dtype))


def test_a_long_softmax_keeps_special_values(engine):
    x = randn(8, LONG)
    x[0, : LONG // 2] = x[1] = x[2, 5:] = -math.inf
    x[3, 7] = x[4, -1] = math.inf
    x[5, 20_000] = math.nan
    x[6] = torch.linspace(-300, 300, LONG)
    engine.matches_eager(lambda x: (x.softmax(-1), x.log_softmax(-1), x.logsumexp(-1)), x)


@pytest.mark.parametrize("rows", [2, 6])
def test_a_long_row_may_clamp_its_infinite_maximum_or_mean(engine, rows):
    def fn(x):
        top, mean = (r.clamp(-1e4, 1e4) for r in (x.amax(1, True), x.mean(1, True)))
        return (x - top).exp().sum(1), (x - mean).square().sum(1)

    x = randn(rows, LONG)
    x[0], x[1, 5] = -math.inf, math.inf
    engine.matches_eager(fn, x, rtol=1e-5, atol=0)


def test_distances_from_another_mean_keep_an_infinity(engine):
    x = randn(LONG)
    x[5] = math.inf
    engine.matches_eager(lambda x, y: (x - y.mean()).square().sum(), x, randn(LONG))


@pytest.mark.parametrize(
    "point", [lambda x: x.isinf().float().mean(1, True), lambda x: x.amax(1, True)]
)
@pytest.mark.parametrize("extreme", [(math.inf, -math.inf), (math.nan, math.inf), (-math.inf, 0)])
def test_distances_from_any_point_outlast_a_mean_that_is_not_finite(engine, point, extreme):
    x = randn(2, LONG)
    x[0, 5:7], x[1] = torch.tensor(extreme), torch.finfo(x.dtype).min
    engine.matches_eager(lambda x: (x - point(x)).square().sum(1), x)


def test_a_clamped_mean_may_have_been_undefined(engine):
    x = randn(6, LONG)
    x[0, 5:7] = torch.tensor([math.inf, -math.inf])
    engine.matches_eager(
        lambda x: (x - x.mean(1, True).nan_to_num()).square().sum(1), x, rtol=1e-5, atol=0
    )


@pytest.mark.parametrize("dim", [0, 1])
def test_several_sweeps_may_need_one_scan(engine, dim):
    engine.matches_eager(lambda x: x.cumsum(dim).softmax(dim), randn(20, 2100) / 50)


def test_kept_rows_take_a_bounded_amount_of_memory(cpu):
    xs = [randn(16, 1 << 16) for _ in range(6)]
    report = cpu.matches_eager(lambda xs: sum(x.softmax(1) for x in xs), xs)
    assert 0 < report.kernels[0].source.count("(void *)(heap + ") <= 4


@pytest.mark.parametrize("whole", [torch.sum, lambda x: x.cumsum(0)])
def test_threads_share_a_fold_but_not_the_scatter_beside_it(cpu, whole):
    def fn(x, bins):
        return whole(x), torch.zeros(3).index_add(0, bins, x)

    args = torch.ones(1 << 22), torch.randint(3, (1 << 22,))
    threads = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        cpu.matches_eager(fn, *args)
    finally:
        torch.set_num_threads(threads)
    cpu.compile(fn, graphs := [])(*args)
    schedules = [listing.code.schedule for listing in graphs[0].listings.values()]
    split = [schedule for schedule in schedules if schedule.kernel.split]
    assert split and all(schedule.programs > schedule.grain for schedule in split)


@pytest.mark.parametrize(("rows", "is_transposed"), [(2, False), (6, False), (6, True)])
def test_a_long_variance_is_accurate_far_from_zero(engine, rows, is_transposed):
    x = randn(rows, LONG) + torch.linspace(1000, 1003, LONG)
    (x,) = engine.copies([x.t().contiguous().t() if is_transposed else x])
    want = x.double().var(-1).float()
    torch.testing.assert_close(engine.compile(lambda x: x.var(-1))(x), want, rtol=1e-5, atol=0)


@pytest.mark.parametrize("is_second_sweep", [False, True])
@pytest.mark.slow_on_cpu
def test_the_first_rows_need_not_be_typical_of_their_columns(gpu, is_second_sweep):
    def fn(x):
        x = x - x.amin(0) if is_second_sweep else x
        return x.var(0), (x - x.mean(0)) / x.std(0)

    x = randn(10_003, 256) * 0.01
    x[:32] += 50
    (x,) = gpu.copies([x])
    torch.testing.assert_close(gpu.compile(fn)(x)[0].double(), fn(x.double())[0], rtol=1e-5, atol=0)


def test_a_variance_down_columns_of_16_bit_floats(gpu):
    x = randn(10_003, 64) * 4 + 100
    x[5, 3], x[:, 4] = math.inf, 3
    gpu.matches_eager(lambda x: x.var(0), x.bfloat16())


def test_a_count_beside_a_long_variance_is_exact(engine):
    (x,) = engine.copies(
        [torch.randint(-3, 4, (300 if engine.name == "cuda" else 5, LONG)).float()]
    )
    total, _ = engine.compile(lambda x: (x.sum(1), x.var(1)))(x)
    assert torch.equal(total, x.sum(1))


@pytest.mark.parametrize(("dim", "dynamic"), [(0, False), (0, True), (1, False)])
def test_programs_share_a_variance_in_one_sweep(gpu, dim, dynamic):
    """The first terms of a chunk are no guide to its mean, nor is the mean near zero."""
    x = randn(6, LONG)
    x[0] += torch.linspace(1000, 1003, LONG)
    x[1, 0], x[2, 9], x[3, -1], x[4], x[5] = 1e4, math.inf, math.nan, 3, x[5] * 1e30
    (x,) = gpu.copies([x.t().contiguous().t() if dim == 0 else x])
    graphs = []
    compiled = gpu.compile(lambda x: torch.var_mean(x, 1), graphs, dynamic=dynamic)
    for rows in [x] if dim == 0 else x.split(2):
        want = [each.float() for each in torch.var_mean(rows.double(), 1)]
        want[1] = rows.double().mean(1).float()  # eager's running mean loses an infinity
        torch.testing.assert_close(list(compiled(rows)), want, rtol=1e-4, atol=0, equal_nan=True)
    partial, _ = Report.of(graphs).kernels
    assert partial.source.count("tl.load(") == 1


def test_a_count_beside_a_shared_variance_is_exact(gpu):
    (x,) = gpu.copies([torch.randint(-3, 4, (LONG, 3)).float()])
    total, spread = gpu.compile(lambda x: (x.sum(0), x.var(0)))(x)
    assert torch.equal(total, x.sum(0))
    torch.testing.assert_close(spread, x.var(0))


@pytest.mark.parametrize("width", [2, 3, 4])
def test_many_short_rows_are_read_once(gpu, width, monkeypatch):
    monkeypatch.setattr(builder, "MANY_SHORT_ROWS", 100)
    x = randn(700, width, grad=True)
    report = gpu.matches_eager(lambda x: x * (x.square().sum(1, keepdim=True) + 1).rsqrt(), x)
    assert [kernel.phase for kernel in report.kernels] == ["forward", "backward"]


def test_a_long_row_is_swept_twice_on_a_gpu(engine):
    for fn in (lambda x: x.softmax(-1), lambda x: F.layer_norm(x, x.shape[-1:])):
        report = engine.matches_eager(fn, randn(300 if engine.name == "cuda" else 5, LONG))
        if engine.name != "c":
            assert [kernel.source.count("_step in ") for kernel in report.kernels] == [2]


def test_attention_that_is_written_out_sweeps_its_keys_once(gpu):
    q, k, v = (randn(1, 2, n, 32, dtype=torch.float16) for n in (256, 512, 512))
    compiled = gpu.compile(lambda q, k, v: (q @ k.mT).softmax(-1) @ v, graphs := [])
    compiled(*gpu.copies((q, k, v)))
    assert [kernel.source.count("_step in ") for kernel in Report.of(graphs).kernels] == [1]


@pytest.mark.parametrize("lengths", [(50, 64, 65, 3, 300), (301, 505, 509, 512, 1100)])
def test_a_dynamic_row_is_loaded_once_while_it_fits_the_first_ones_tile(gpu, lengths):
    def fn(x):
        return x.softmax(1) + x.var(1, keepdim=True)

    first, *others = (randn(5, n) for n in lengths)
    report = gpu.matches_eager(fn, first, then=[(x,) for x in others], dynamic=True)
    assert ["_step in " in kernel.source for kernel in report.kernels] == [False]


def test_plenty_of_columns_need_no_exchange_between_threads(gpu):
    width = 600_000 if gpu.name == "cuda" else 9000
    calls = [(randn(count, width),) for count in (3, 2, 9)]
    report = gpu.matches_eager(lambda x: x.sum(0), *calls[0], then=calls[1:], dynamic=True)
    assert [kernel.schedule for kernel in report.kernels] == ["tile 512x4, warps 2"]


def test_odd_rows_of_any_size_and_alignment(engine):
    def fn(x, w):
        return F.layer_norm(x, w.shape, w), x * w

    def args(rows, width, offset=0):
        flat = randn(rows * width + offset, dtype=torch.float16)
        return flat[offset:].view(rows, width), randn(width, dtype=torch.float16)

    others = [args(3, 2), args(4, 320), args(5, 301, offset=1), args(2, 5001)]
    engine.matches_eager(fn, *args(7, 301), then=others, dynamic=True, rtol=2e-3, atol=2e-3)


def test_a_peeled_store_leaves_its_neighbours_alone(engine):
    def fn(x):
        x[:, 3:-2] = x[:, 3:-2].softmax(-1)

    engine.matches_eager(fn, randn(7, 405))


def test_cross_entropy_reads_its_logits_once_in_each_direction(engine):
    x, target = randn(9, 1001, dtype=torch.bfloat16, grad=True), torch.randint(1001, (9,))
    target[2] = -100
    report = engine.matches_eager(lambda x, t: F.cross_entropy(x.float(), t), x, target)
    (backward,) = (kernel for kernel in report.kernels if kernel.phase == "backward")
    assert "sum" not in backward.source.replace(backward.name, "")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
@pytest.mark.parametrize("dynamic", [False, True])
def test_transposed_operands_are_turned_in_blocks(engine, dtype, dynamic):
    args = sample(dtype, 2, 37, 1039), sample(dtype, 2, 1039, 37)
    report = engine.matches_eager(lambda x, y: x + y.mT, *args, dynamic=dynamic)
    assert engine.name != "c" or "TRANSPOSE" in report.kernels[0].source


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_only_a_large_transpose_prefetches(cpu, dtype):
    for rows, prefetches in ((37, False), (1001, True)):
        args = sample(dtype, rows, 1039), sample(dtype, 1039, rows)
        (kernel,) = cpu.matches_eager(lambda x, y: x + y.t(), *args).kernels
        assert ("PREFETCH" in kernel.source) is prefetches


@pytest.mark.parametrize(
    ("fn", "shape"),
    [
        (lambda x: (x.softmax(1), x.sum(0)), (70, 130)),
        (lambda x: x.softmax(1), (5, 1301)),
        (lambda x: x + x.t(), (75, 75)),
    ],
)
def test_alternative_schedules_give_the_same_answer(engine, monkeypatch, fn, shape):
    monkeypatch.setattr(schedules, "winners", picker := Picker())
    x = randn(*shape)
    while picker.position < picker.most:
        engine.matches_eager(fn, x, mode="max-autotune")
        picker.position += 1 + picker.most // 6
    assert picker.most > 1


def test_tuning_touches_no_operand_and_is_cached(native, monkeypatch, tmp_path):
    def fn(x, rows):
        return x.add_(1)[rows].softmax(1)

    timed, stopwatch = [], timer.stopwatch
    monkeypatch.setenv("BRAZE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(timer, "stopwatch", lambda *x: timed.append(stopwatch(*x)) or timed[-1])
    args = randn(40, 50), torch.arange(30)
    native.matches_eager(fn, *args, mode="max-autotune")
    assert timed
    assert all(0 < seconds < 1 for found in timed for seconds in found)
    timed.clear()
    native.matches_eager(fn, *args, mode="max-autotune")
    assert not timed


@torch._dynamo.config.patch(capture_scalar_outputs=True)
def test_tuning_stays_inside_its_buffers_when_a_size_comes_from_data(cpu, monkeypatch, tmp_path):
    def fn(x, count):
        n = count.item()
        torch._check(n >= 0)
        torch._check(n <= len(x))
        return x.narrow(0, len(x) - n, n) * 2, x.narrow(0, n, len(x) - n).softmax(1)

    made, reach = [], schedules._reach
    monkeypatch.setenv("BRAZE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(schedules, "_reach", lambda *args: made.append(reach(*args)) or made[-1])
    cpu.matches_eager(fn, randn(7, 30), torch.tensor(3), mode="max-autotune", dynamic=True)
    assert -made[0].start >= (UNKNOWN_SIZE_HINT - 7) * 30


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_peeled_load_stays_inside_its_tensor(monkeypatch, dynamic):
    from interpreter import interpreter

    builder, read = interpreter.InterpreterBuilder, []

    def load(self, pointers, mask, *rest, original=builder.create_masked_load):
        read.extend(pointers.data[mask.data].tolist())
        return original(self, pointers, mask, *rest)

    monkeypatch.setattr(builder, "create_masked_load", load)
    x = randn(5, 2101, dtype=torch.float16)
    for fn in (lambda x: x.softmax(1), lambda x: x + 1, lambda x: x[:, 3:] * 2):
        torch.testing.assert_close(Engine("interpreter").compile(fn, dynamic=dynamic)(x), fn(x))
    assert (min(read), max(read)) == (x.data_ptr(), x[-1, -1].data_ptr())
