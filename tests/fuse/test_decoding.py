"""A GPU's products share launches with their siblings, their readers and the norm before them."""

import pytest
import torch
import torch.nn.functional as F
from harness import HALVES, randn
from multiplying import forced, whole
from offline import build, widths

import braze
from braze import hardware
from braze.matmul import Template

BF16 = torch.bfloat16
VECTOR, TILED = Template(1, 2, 32), Template(16, 32, 32)
BOTH = pytest.mark.parametrize(("template", "m"), [(VECTOR, 1), (TILED, 5)], ids=["row", "tiled"])
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def launches(engine, template, fn, *args, **settings):
    report = engine.matches_eager(fn, *args, options=forced(template), **settings)
    assert not report.library_calls
    return len(report.kernels)


def rms(x, gain):
    wide = x.float()
    return gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, True) + 1e-6)).to(x.dtype)


def by_halves(x):
    low, high = x.chunk(2, -1)
    return torch.cat((-high, low), -1)


def by_neighbours(x):
    return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)


def rotated(x, cos, sin, turn=by_halves):
    x = x.unflatten(-1, (-1, cos.shape[-1]))
    return x * cos + turn(x) * sin


@BOTH
def test_siblings_of_any_widths_share_a_launch(gpu, template, m):
    def project(x, q, k, v, bias):
        return F.linear(x, q), F.linear(x, k).relu(), F.linear(x, v, bias)

    weights = whole(64, 72), whole(32, 72), whole(21, 72)
    assert launches(gpu, template, project, whole(m, 72), *weights, whole(21)) == 1


def test_a_tile_never_straddles_two_siblings(gpu):
    def project(x, a, b):
        return F.linear(x, a), F.linear(x, b)

    weights = whole(21, 32), whole(8, 32)
    assert launches(gpu, VECTOR, project, whole(1, 32), *weights) == 1
    assert launches(gpu, TILED, project, whole(20, 32), *weights) == 2


def test_siblings_with_many_rows(gpu):
    def project(x, a, b):
        return x @ a, x @ b

    weights = whole(32, 64), whole(32, 32)
    assert launches(gpu, TILED, project, whole(150, 32), *weights) == 1


def test_rows_may_be_symbolic(gpu):
    def project(x, a, b, cos):
        return rotated(F.linear(x, a), cos, cos), F.linear(x, b)

    x, *rest = gpu.copies((whole(20, 32), whole(64, 32), whole(32, 32), whole(16)))
    braze.size_hints(x, 0, [20])
    compiled = gpu.compile(project, graphs := [], options=forced(TILED))
    for rows in (x, x[:3], x.repeat(2, 1)):
        torch.testing.assert_close(compiled(rows, *rest), project(rows, *rest))
    assert [len(graph.plan.steps) for graph in graphs] == [1]


@BOTH
@pytest.mark.parametrize("is_one_matrix", [False, True])
def test_products_that_meet_are_never_stored(gpu, template, m, is_one_matrix):
    def gated(x, w):
        if is_one_matrix:
            gate, up = F.linear(x, w).chunk(2, -1)
        else:
            gate, up = (F.linear(x, half) for half in w.chunk(2))
        return gate.relu() * up

    assert launches(gpu, template, gated, whole(m, 40), whole(80, 40)) == 1


@BOTH
def test_a_result_that_others_need_is_stored(gpu, template, m):
    def gated(x, a, b):
        up = F.linear(x, b)
        return F.linear(x, a).relu() * up, up

    assert launches(gpu, template, gated, whole(m, 40), whole(32, 40), whole(32, 40)) == 1


@BOTH
def test_a_product_waits_for_the_sibling_that_it_reads(gpu, template, m):
    def chained(x, a, b):
        return F.linear(x, a) + (first := F.linear(x, b)).flip(1), first

    assert launches(gpu, template, chained, whole(m, 16), whole(32, 16), whole(32, 16)) == 2


@BOTH
def test_a_sibling_does_not_overwrite_what_another_reads(gpu, template, m):
    def update(x, a, b, state):
        before = F.linear(x, a) + state
        state.copy_(F.linear(x, b))
        return before

    launches(gpu, template, update, whole(m, 32), whole(32, 32), whole(32, 32), whole(m, 32))


@BOTH
def test_a_reader_does_not_overwrite_the_operand(gpu, template, m):
    def update(x, w):
        x.copy_(by_halves(F.linear(x, w)))

    assert launches(gpu, template, update, whole(m, 128), whole(128, 128)) > 1


@BOTH
@pytest.mark.parametrize("turn", [by_halves, by_neighbours])
@pytest.mark.parametrize("heads", [2, 4])
def test_rotation_and_a_write_to_a_cache_are_epilogues(gpu, template, m, turn, heads):
    def step(x, q, k, v, cos, sin, keys, values, position):
        keys.index_copy_(2, position, rotated(F.linear(x, k), cos, sin, turn)[:, :, None])
        values.index_copy_(2, position, F.linear(x, v).view(m, 2, 1, 16))
        return rotated(F.linear(x, q), cos, sin, turn)

    weights = whole(heads * 16, 16), whole(32, 16), whole(32, 16)
    rest = whole(m, 1, 16), whole(m, 1, 16), whole(m, 2, 3, 16), whole(m, 2, 3, 16)
    assert launches(gpu, template, step, whole(m, 16), *weights, *rest, torch.tensor([1])) == 1


@BOTH
def test_no_result_is_found_twice(gpu, template, m):
    def spread(x, w):
        return F.linear(x, w).repeat_interleave(3, 1)

    assert launches(gpu, template, spread, whole(m, 16), whole(32, 16)) == 2


@pytest.mark.parametrize("norm", [rms, lambda x, gain: F.layer_norm(x, gain.shape, gain, gain)])
@pytest.mark.parametrize("k", [64, 72])
def test_a_block_of_one_token_is_three_launches(gpu, norm, k):
    def block(x, first, gain, gate, up, down):
        x = x + F.linear(x.relu(), first)
        h = norm(x, gain)
        return x + F.linear(F.silu(F.linear(h, gate)) * F.linear(h, up), down)

    weights = randn(k, k) / 8, randn(k), randn(24, k) / 8, randn(24, k) / 8, randn(k, 24) / 8
    assert launches(gpu, VECTOR, block, randn(1, k), *weights, **CLOSE) == 3


@pytest.mark.parametrize("dtype", HALVES)
def test_a_norm_is_rounded_as_if_it_were_stored(gpu, dtype):
    def project(x, gain, a, b):
        h = F.rms_norm(x, gain.shape, gain)
        return F.linear(h, a), F.linear(h, b)

    def apart(x, gain):
        return F.rms_norm(x, gain.shape, gain)

    # Each result is the difference of two terms, which shows their last bits.
    pick = (torch.eye(32) - torch.eye(32).roll(1, 1)).to(dtype)
    x, gain = randn(1, 32, dtype=dtype) / 64 + 1, torch.ones(32, dtype=dtype)
    args = gpu.copies((x, gain, pick, -pick))
    got, _ = gpu.compile(project, graphs := [], options=forced(VECTOR))(*args)
    assert len(graphs[0].plan.steps) == 1
    assert torch.equal(got, F.linear(gpu.compile(apart)(*args[:2]), args[2]))


def test_a_sum_that_the_norm_reads_unrounded_stays_in_it(gpu):
    def block(x, w, residual):
        total = F.linear(x, w).float() + residual.float()
        return total.to(BF16), total - total.mean()

    args = whole(1, 32), whole(32, 32), randn(1, 32, dtype=BF16)
    gpu.matches_eager(block, *args, options=forced(VECTOR), **CLOSE)


def test_a_running_total_is_not_an_epilogue(gpu):
    def totals(x, w):
        running = F.linear(x, w).cumsum(-1)
        return running, running * 2

    args = whole(1, 32, dtype=torch.float32), whole(64, 32, dtype=torch.float32)
    assert launches(gpu, VECTOR, totals, *args) == 2


def test_a_norm_that_others_need_or_of_many_rows_is_a_kernel(gpu):
    def project(x, gain, w):
        return F.linear(rms(x, gain), w)

    def keeps(x, gain, w):
        return F.linear(h := rms(x, gain), w) + h

    rest = randn(32), randn(32, 32)
    assert launches(gpu, VECTOR, project, randn(1, 32), *rest, **CLOSE) == 1
    assert launches(gpu, VECTOR, project, randn(3, 32), *rest, **CLOSE) == 2
    assert launches(gpu, VECTOR, keeps, randn(1, 32), *rest, **CLOSE) == 2


def test_a_norm_is_found_before_its_operand_changes(gpu):
    def update(x, gain, w):
        x += F.linear(rms(x, gain), w)

    def early(x, gain, w):
        h = rms(x, gain)
        x.index_fill_(1, gain.argmax(), 0)
        return F.linear(h, w)

    for fn in (update, early):
        assert launches(gpu, VECTOR, fn, randn(1, 32), randn(32), randn(32, 32), **CLOSE) > 1


def attention_inputs(x, gain, q, k, v, cos, sin):
    h = rms(x, gain)
    return rotated(F.linear(h, q), cos, sin), rotated(F.linear(h, k), cos, sin), F.linear(h, v)


@pytest.mark.parametrize(("m", "count"), [(1, 1), (32, 2)])
def test_an_h100_joins_small_siblings_and_reads_whole_vectors(m, count):
    shapes = (m, 1024), (1024,), (1024, 1024), (256, 1024), (256, 1024), (64,), (64,)
    args = (torch.empty(shape, dtype=BF16) for shape in shapes)
    *_, ptx = kernels = build(hardware.H100, "ptx", attention_inputs, *args)
    assert len(kernels) == count
    assert 16 in widths(ptx) if m == 1 else b"cp.async.cg" in ptx


def test_an_h100_leaves_large_siblings_to_the_library():
    x, a, b = (torch.empty(4096, 2048, dtype=BF16) for _ in range(3))
    assert not build(hardware.H100, "ptx", lambda x, a, b: (x @ a.t(), x @ b.t()), x, a, b)
