import math

import pytest
import torch
import torch.nn.functional as F
from cases import REAL, check, each_dtype, raises_like_eager
from harness import HALVES, Engine, randn, sample

from braze import Report
from braze.lower import segments

WRITES = [
    lambda x, y, rows, ids: x.index_put((rows,), y),
    lambda x, y, rows, ids: x.index_put((rows - 7, rows), y[0, 0]),
    lambda x, y, rows, ids: x.index_put((x > 0,), y[0, 0].detach()),
    lambda x, y, rows, ids: x.index_copy(0, rows, y),
    lambda x, y, rows, ids: x.scatter(0, rows[:, None].expand_as(y), y),
    lambda x, y, rows, ids: x.scatter(0, ids, 1),
    lambda x, y, rows, ids: x.index_fill(0, ids[:, 0] - 1, 1),
    lambda x, y, rows, ids: x.index_fill(1, rows, y[0, 0].detach()),
]
SUMS = [
    lambda x, y, rows, ids: x.index_put((ids[:, 0],), y, accumulate=True),
    lambda x, y, rows, ids: x.index_add(0, ids[:, 0], y, alpha=2),
    lambda x, y, rows, ids: x.scatter_add(0, ids, y),
    lambda x, y, rows, ids: x.scatter_add(1, ids[:3, :5], y),
]
REDUCTIONS = [
    lambda x, y, rows, ids, how=how, own=own: x.scatter_reduce(0, ids, y, how, include_self=own)
    for how in ("amax", "amin", "sum", "mean")
    for own in (True, False)
]


def places(count, width):
    """Distinct rows, and indices with many repeats."""
    return torch.randperm(7)[:count], torch.randint(3, (count, width))


def floats(count, width, grad=True):
    return randn(7, width, grad=grad), randn(count, width, grad=grad), *places(count, width)


def test_writes_and_their_gradients(engine):
    check(engine, WRITES + SUMS[:3] + REDUCTIONS[1::3], *floats(5, 19))


@each_dtype(*REAL)
def test_every_dtype(engine, dtype):
    x, y = sample(dtype, 7, 19), sample(dtype, 5, 19)
    if dtype in HALVES:  # eager rounds after each update, so keep the sums exact
        x, y = x.round(), y.round()
    sums = [] if dtype is torch.bool else [SUMS[0], SUMS[3], REDUCTIONS[1]]
    # A GPU cannot add float64 in any order and get the same bits, as eager's index_put does.
    ordered = ["aten.index_put.default"] if dtype is torch.float64 and engine.name != "c" else []
    check(engine, [WRITES[0], WRITES[5], *sums], x, y, *places(5, 19), fallbacks=ordered)


@each_dtype(torch.int32, torch.float32)
def test_reductions(engine, dtype):
    x, y = sample(dtype, 7, 19), sample(dtype, 5, 19)
    if dtype.is_floating_point:
        x[0, 0], y[1, 1], y[2, 2], y[3, 3], y[4, 4] = (
            math.nan,
            math.nan,
            -math.nan,
            math.inf,
            -math.inf,
        )
    check(engine, REDUCTIONS, x, y, *places(5, 19))


def test_symbolic_sizes(engine):
    later = [floats(4, 33, grad=False)]
    check(engine, WRITES + SUMS, *floats(5, 19, grad=False), then=later, dynamic=True)


@pytest.mark.parametrize("op", [0, 3, 5, 6, 8, 9, 10, 12])
def test_indices_out_of_range_raise(cpu, op):
    x, y, rows, ids = floats(5, 19, grad=False)
    rows[4], ids[4, 0] = 7, 8
    raises_like_eager(cpu, (WRITES + SUMS + REDUCTIONS)[op], x, y, rows, ids)


@pytest.mark.parametrize("rows", [3, 1000])
def test_an_embedding_gradient_on_a_gpu_ignores_the_order_of_tokens(engine, rows):
    if engine.name == "c":
        pytest.skip("the CPU adds in order, as eager does")

    def backward(grad, ids):
        return torch.ops.aten.embedding_dense_backward(grad, ids, rows, -1, False)

    grad, ids = randn(200, 5) * 10.0 ** torch.randint(-6, 6, (200, 5)), torch.randint(3, (200,))
    grad[0, 0], grad[1, 1], grad[2:, 2] = math.inf, math.nan, 0
    compiled, order = engine.compile(backward), torch.randperm(200)
    first, second = (
        compiled(*engine.copies((grad[k], ids[k]))).cpu() for k in (order, order.flip(0))
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(first, backward(grad.double(), ids).float(), equal_nan=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_small_tables_gradient_is_added_up_in_copies(gpu, dynamic):
    graphs = []
    compiled = gpu.compile(lambda table, ids: F.embedding(ids, table, 2), graphs, dynamic=dynamic)
    for shape in ((61, 70), (5, 3)):
        table, ids = gpu.copies((randn(5, 3, grad=True), torch.randint(5, shape)))
        (weights,) = gpu.copies([randn(*shape, 3)])
        (got,) = torch.autograd.grad(compiled(table, ids), table, weights)
        (want,) = torch.autograd.grad(F.embedding(ids, table.double(), 2), table, weights.double())
        assert torch.equal(got, want)
    scattered = [
        s.out for x in graphs[1].plan.steps for s in getattr(x, "stores", ()) if s.scatters
    ]
    assert [value.shape[0] for value in scattered] == [8, 8]


def test_one_hot(engine):
    ids = torch.randint(5, (7,))
    engine.matches_eager(lambda ids: F.one_hot(ids, 5), ids, fallbacks=["aten._assert_async.msg"])


@pytest.fixture
def always_sorts(monkeypatch):
    """In several chunks, as large scatters are."""
    monkeypatch.setattr(segments, "FEWEST_ELEMENTS", 0)
    monkeypatch.setattr(segments, "SHORTEST_CHUNK", 4)
    monkeypatch.setattr(segments, "COMPARISONS_PER_ELEMENT", math.inf)
    monkeypatch.setattr(segments, "MANY_SLICES", 0)


def is_sorted(report):
    sources = [kernel.source for kernel in report.kernels]
    adds_floats = any("atomic_add" in source and "tl.float" in source for source in sources)
    return any("loop_unroll_factor" in source for source in sources) and not adds_floats


def crowded(count, rows):
    """Row 2 gets several whole blocks of the updates, and the last row none."""
    return torch.where(torch.rand(count) < 0.6, 2, torch.randint(rows - 1, (count,)))


def whole_numbers(*shape, dtype=torch.float32):
    """Their sums are exact in any order and any dtype."""
    return torch.randint(-2, 3, shape).to(dtype)


SORTED = {
    "rows": lambda x, y, ids: x.index_put((ids - 6,), y, accumulate=True),
    "columns": lambda x, y, ids: torch.ops.aten.index_put(x.T, [None, ids], y.T, True),
    "pairs": lambda x, y, ids: x.view(2, 3, -1).index_put((ids // 3, ids % 3), y[:1], True),
    "read by a sum": lambda x, y, ids: x.index_put((ids,), y.abs(), True).sum(1),
    "embedding": lambda x, y, ids: x + torch.ops.aten.embedding_dense_backward(y, ids, 6, 1, False),
}


@pytest.mark.parametrize("form", SORTED)
def test_wide_updates_are_sorted_and_not_added_atomically(gpu, always_sorts, form):
    x, y = whole_numbers(6, 8), whole_numbers(70, 8)
    y[0, 0], y[1, 1] = math.inf, math.nan
    assert is_sorted(gpu.matches_eager(SORTED[form], x, y, crowded(70, 6)))


@each_dtype(torch.bfloat16, torch.float64)
def test_sorted_updates_of_symbolic_sizes(gpu, always_sorts, dtype):
    def call(rows, count, width):
        x, y = (whole_numbers(n, width, dtype=dtype) for n in (rows, count))
        return x, y, crowded(count, rows)

    later = [call(4, 3, 5), call(9, 50, 3)]
    assert is_sorted(gpu.matches_eager(add_rows, *call(5, 20, 8), then=later, dynamic=True))


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_the_gradient_of_bags_is_sorted(gpu, always_sorts, mode):
    def fn(table, ids, offsets, weights):
        weights = weights if mode == "sum" else None
        return F.embedding_bag(
            ids, table, offsets, mode=mode, per_sample_weights=weights, padding_idx=1
        )

    args = randn(6, 8, grad=True), crowded(40, 6), torch.tensor([0, 1, 1, 9]), randn(40)
    args[1][0] = 1  # so that one bag is empty, and one has only padding
    assert is_sorted(gpu.matches_eager(fn, *args, fallbacks=["aten._embedding_bag.default"]))


def add_rows(x, y, ids):
    return x.index_put((ids,), y, accumulate=True)


def test_a_row_with_no_sorted_update_keeps_its_sign(gpu, always_sorts):
    args = gpu.copies((-torch.zeros(3, 8), torch.ones(4, 8), torch.tensor([0, 2, 0, 0])))
    assert gpu.compile(add_rows)(*args)[:, 0].signbit().tolist() == [False, True, False]


def test_a_sorted_index_out_of_range_raises(always_sorts):
    args = randn(3, 8), randn(4, 8), torch.tensor([0, 3, 0, 0])
    raises_like_eager(Engine("interpreter"), add_rows, *args)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "count", "width"),
    [(4, 9000, 768), (50257, 5000, 1000), (3000, 70001, 64), (4096, 4096, 257)],
)
def test_large_sorted_sums_are_accurate_and_repeat(rows, count, width):
    args = [x.cuda() for x in (randn(rows, width), randn(count, width), crowded(count, rows))]
    graphs = []
    compiled = Engine("cuda").compile(add_rows, graphs)
    exact = add_rows(args[0].double(), args[1].double(), args[2])
    got, want = compiled(*args), add_rows(*args)
    assert is_sorted(Report.of(graphs))
    assert (got - exact).norm() <= 1.1 * (want - exact).norm()
    assert all(torch.equal(got, compiled(*args)) for _ in range(3))


PICKS = {
    "gather": lambda x, ids: x.gather(-1, ids[:, None]),
    "index": lambda x, ids: x[span(len(x), x), ids],
}


@pytest.mark.parametrize("pick", PICKS)
def test_the_gradient_of_one_picked_element_is_never_stored(engine, pick):
    def fn(logits, targets):
        return PICKS[pick](logits.log_softmax(-1), targets)

    report = engine.matches_eager(fn, randn(6, 40, grad=True), torch.randint(40, (6,)))
    (backward,) = (kernel for kernel in report.kernels if kernel.phase == "backward")
    assert "atomic" not in backward.source and backward.bytes < 2.2 * 6 * 40 * 4


def span(count, like):
    return torch.arange(count, device=like.device)


ONE_HOT = [
    lambda y, ids: torch.zeros(4, 5, device=y.device).scatter(1, ids[:, None], y),
    lambda y, ids: torch.full_like(y, 2).scatter_add(0, ids.new_ones(1, 5), y),
    lambda y, ids: torch.zeros_like(y, dtype=torch.bool).scatter(-1, ids[:, None], True),
    lambda y, ids: torch.ones_like(y).scatter_add(1, ids[:3, None], y),
    lambda y, ids: torch.ones_like(y[:, :1]).scatter_add(1, ids[:, None] // 5, y),
    lambda y, ids: torch.ones_like(y).index_add(1, ids[:1], y[:, :1]),
    lambda y, ids: torch.ones_like(y).index_put((span(4, y) - 4, ids), y[:, 0]),
    lambda y, ids: torch.ones_like(y).index_put((span(3, y), span(3, y)), y[0, :3], True),
    lambda y, ids: torch.ones_like(y).index_put((span(4, y), span(4, y)), y[0, :4], True),
    lambda y, ids: torch.ones_like(y).index_put((span(4, y)[:, None], ids[:2]), y[:, :2], True),
    lambda y, ids: torch.ones_like(y).index_put((torch.zeros_like(ids), ids // 5), y[:, 0], True),
]


def test_one_update_for_each_line_of_a_constant(engine):
    check(engine, ONE_HOT, randn(4, 5), torch.randint(5, (4,)))


@pytest.mark.parametrize("op", [0, 4])
def test_a_lone_update_out_of_range_raises(cpu, op):
    raises_like_eager(cpu, lambda *args: ONE_HOT[op](*args)[0], randn(4, 5), torch.arange(4) * 2)
