"""Small programs that a compiler easily gets wrong without any error, by kind."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import randn, sample

NAN, INF = math.nan, math.inf


def shift_both_ways(down, up):
    down[1:] = down[:-1].clone()
    up[:, :-3].copy_(up[:, 3:].clone())


def write_back_and_return(state, row):
    fresh = state.select_scatter(row, 0, 1)
    state.copy_(fresh)
    return fresh, state.clone(), state


def write_bits(brains, floats, bits):
    brains.view(torch.int16)[1:].copy_(bits[1:])
    floats.view(torch.int32).bitwise_and_(0x7FFFFFFF)
    return brains.float(), floats.view(torch.uint8).sum()


def update_repeated_rows(table, rows):
    table[rows] = table[rows] * 3
    table[rows - 1] += table[:1].clone()


def mix_each_with_its_mirror(params):
    torch._foreach_mul_(params, [p.flip(-1) for p in params])
    torch._foreach_add_(params, [p.sum() for p in params])


def read_a_view_after_its_base_changes(x):
    y = x * 2
    column, before = y[:, 1], y[:, 1].clone()
    y.t()[1:3].neg_()
    y.diagonal().zero_()
    return column + 0, before, y


def write_through_windows(gaps, rest, counts, x):
    gaps.unfold(1, 2, 4).mul_(-0.0)
    rest.unfold(-2, 3, 3)[1:].add_(1)
    counts.unfold(0, 2, 3).unfold(1, 1, 2).neg_()
    y = x.sin()
    y.unfold(dimension=0, size=2, step=3).mul_(3)
    return 1 / gaps, y


def transpose_in_place(x):
    x.copy_(x.t().clone())
    return x.roll(1, 0)


def reduce_a_scalar(x):
    pairs = *x.max(0), *x.sort(-1), *torch.var_mean(x, 0, correction=0)
    along = x.cumsum(0), x.prod(-1), x.log_softmax(-1), x.logsumexp(0), x.any(0), x.argmax(0, True)
    return *pairs, *along, x.flip(0), x.norm(dim=0), x.squeeze(0), x.transpose(0, -1) + 1


def use_empty_tensors(rows, full):
    reduced = rows.sum(0), rows.mean(0), rows.prod(0), rows.any(0), rows.all(), rows.amax(1)
    joined = torch.cat([rows, full, rows]), rows.t() @ rows, F.pad(rows, (0, 0, 1, 1), value=2)
    none = rows[:, 0].long()
    return (
        *reduced,
        *joined,
        rows.softmax(1).view(0, 3, 2),
        full[none],
        full.index_add(0, none, rows),
    )


def divide_extremes(a, b):
    return a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a // -1, a.abs(), -a


def shift_by_anything(x, count):
    return x << count, x >> count, x << 40, x >> 70


def wrap_then_widen(x):
    return (x * x).float(), (x - 200).sum(), (~x).long(), (x + 100 > 99), (-x).cumsum(0), x**3 / 2


def pick_among_nans_and_ties(x):
    turned = x.t() * 2
    return *x.max(1), *x.min(0), turned.argmax(), turned.argmin(), turned.nan_to_num().argmax()


def keep_the_sign_of_zero(x):
    results = x - 0, x * -1, x * 1 + 0.0, x.abs(), x.trunc(), x.ceil(), x.sin(), x - x, x**1, x / 3
    return [1 / y for y in results]


def cast_through_narrow_types(x):
    small = x.clamp(-100, 100)
    return x.bfloat16().float() - x, x.half().double(), small.char().float(), x.bool().float()


def reduce_bytes(up, down):
    return *up.min(0), *down.max(0), *up.aminmax(), up.bool().all(), (down < 0).prod()


def crop_with_padding(x):
    return F.pad(x, (-1, 2, 1, -2)) + 1, F.pad(x, (-2, 1, 0, 0), mode="replicate").sum(-1)


def scan_constants(x):
    ones = torch.ones_like(x, dtype=torch.bool)
    twos = torch.full_like(x, 2, dtype=torch.int8)
    return ones.cumsum(1), ones.cumsum(0, dtype=x.dtype), twos.cumprod(1, dtype=torch.int8)


def with_nans():
    x = torch.randint(-1, 2, (6, 37)).float()
    x[1, 36] = x[2, 3] = x[2, 20] = x[4, 3] = NAN
    x[5] = -INF
    return x


def extremes(dtype):
    limits = torch.iinfo(dtype)
    a = torch.tensor([limits.min, limits.min + 1, limits.max, -7, 7, 0], dtype=dtype)
    return torch.cartesian_prod(a, a[:5]).t().contiguous().unbind()


PROGRAMS = {
    shift_both_ways: lambda: (randn(7, 35), randn(5, 41)),
    write_back_and_return: lambda: (randn(4, 9), randn(9)),
    write_bits: lambda: (randn(21).bfloat16(), randn(21), randn(21).bfloat16().view(torch.int16)),
    update_repeated_rows: lambda: (randn(5, 19), torch.tensor([2, 4, 2, 2, 1])),
    mix_each_with_its_mirror: lambda: ([randn(3, 20), randn(37), randn(3, 20)],),
    read_a_view_after_its_base_changes: lambda: (randn(6, 6),),
    write_through_windows: lambda: (
        randn(3, 11),
        randn(8, 5),
        sample(torch.int32, 9, 4),
        randn(12, grad=True),
    ),
    transpose_in_place: lambda: (randn(35, 35),),
    reduce_a_scalar: lambda: (torch.tensor(-2.5),),
    use_empty_tensors: lambda: (randn(0, 6), randn(2, 6)),
    divide_extremes: lambda: extremes(torch.int64),
    shift_by_anything: lambda: (sample(torch.int8, 75), torch.arange(-5, 70, dtype=torch.int8)),
    wrap_then_widen: lambda: (torch.arange(256).byte()[3:],),
    pick_among_nans_and_ties: lambda: (with_nans(),),
    keep_the_sign_of_zero: lambda: (torch.tensor([-0.0, 0.0, -0.25] * 7),),
    cast_through_narrow_types: lambda: (torch.cat([randn(40) * 50, torch.tensor([7e4, 1e-9])]),),
    reduce_bytes: lambda: (torch.arange(9, 46).byte().flip(0), torch.arange(-46, -9).char()),
    crop_with_padding: lambda: (randn(2, 5, 6, grad=True),),
    scan_constants: lambda: (randn(3, 11, dtype=torch.bfloat16),),
}


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_a_program_matches_eager(native, program):
    native.matches_eager(program, *PROGRAMS[program](), fallbacks=None)


def test_a_remainder_is_exact_in_whole_vectors_and_in_the_tail(native):
    a = torch.tensor([1e30, -5.5, 3e9, 0.75, -0.0] * 9)
    b = torch.tensor([3.0, INF, -7.0, -INF, 2.0] * 9)
    native.matches_eager(lambda a, b: (a % b, a // b, a.double() % 0.1), a, b)


def test_long_sums_do_not_drift(native):
    x = torch.rand(3_000_000, 2) * 0.01 + 0.9
    got = native.compile(lambda x: (x.mean(), x.sum(0), x.var()))(*native.copies([x]))
    exact = x.double().mean(), x.double().sum(0), x.double().var()
    torch.testing.assert_close([y.cpu().double() for y in got], list(exact), rtol=2e-6, atol=0)


def test_each_call_uses_its_own_python_numbers(native):
    def fn(x, bound, count):
        return x.clamp(min=-bound), F.hardtanh(x, -bound, bound), x.add(x, alpha=bound) + count

    calls = [(randn(4, 9), bound, count) for bound, count in [(0.1, 1), (0.7, 5), (2.0, -3)]]
    native.matches_eager(fn, *calls[0], then=calls[1:])


def test_a_write_through_overlapping_windows_is_refused(cpu):
    x = randn(9)
    before = x.clone()
    with pytest.raises(RuntimeError, match="internal overlap"):
        cpu.compile(lambda x: x.unfold(0, 3, 1)[2].zero_())(x)
    assert torch.equal(x, before)


@pytest.mark.parametrize("trains", [False, True])
def test_a_returned_view_of_a_mutated_input_is_where_eager_has_it(native, trains):
    def fn(shifted, padded, w):
        shifted[::2].add_(2)
        row = shifted[shifted.shape[0] // 2]
        row[1:].zero_()
        padded.copy_(padded.flip(0) * w.detach())
        return row, padded.chunk(2, 1)[1], padded[padded.shape[0] - 2 :].t(), w.sin()

    def args(rows, columns):
        shifted = randn(rows * columns + 3)[3:].view(rows, columns)
        return shifted, randn(rows, columns + 3)[:, :columns], randn(columns, grad=trains)

    native.matches_eager(fn, *args(7, 12), then=[args(9, 6)], dynamic=True)


def test_results_at_one_place_are_separate_tensors(native):
    def fn(x):
        y = x * 2
        return *x.chunk(2), *y[0].expand(3, -1).unbind(), y, *y.chunk(1)

    native.matches_eager(fn, randn(5).expand(4, 5).requires_grad_())
    results = native.compile(lambda x: fn(x + 1)[2:])(*native.copies([randn(4, 5)]))
    assert len(set(map(id, results))) == len(results)


def test_a_detached_result_leaves_its_source_a_gradient(native):
    def fn(x):
        y = x.sin()
        return y.view(-1), y.detach()

    native.matches_eager(fn, randn(4, 5, grad=True))


def test_a_symbolic_size_that_is_one_broadcasts(native):
    def fn(x):
        y = x * 2
        return y * y.diagonal(-2), x + x.diagonal(-2), x - x[2:].sum(1)

    native.matches_eager(fn, randn(3, 24), then=[(randn(3, 9),), (randn(9, 7),)], dynamic=True)


def test_a_detached_result_is_another_object(native):
    def fn(x):
        y = x.sin()
        return y, y.detach()

    y, detached = native.compile(fn)(*native.copies([randn(4, 5)]))
    assert y.requires_grad_() is not detached and not detached.requires_grad
    assert y.data_ptr() == detached.data_ptr()
