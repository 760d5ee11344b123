import pytest
import torch
import torch.nn.functional as F
from cases import REAL, check, each_dtype, raises_like_eager
from harness import randn, sample

READS = [
    lambda x, ids: F.embedding(ids, x[0]),
    lambda x, ids: F.embedding(ids, x[0], padding_idx=1),
    lambda x, ids: x.index_select(1, ids[0].int()),
    lambda x, ids: x[0].gather(1, ids),
    lambda x, ids: x[:, ids],
    lambda x, ids: x[..., -1 - ids],
    lambda x, ids: x[ids[0] % 2, :, ids],
    lambda x, ids: x[:, ids[:, :1], ids[0]],
]


def table(rows, columns, count):
    return randn(2, rows, columns, grad=True), torch.randint(min(rows, columns), (3, count))


def test_reads_and_their_gradients(engine):
    check(engine, READS, *table(5, 19, 7))


@each_dtype(*REAL)
def test_every_dtype(engine, dtype):
    check(engine, READS[2:5], sample(dtype, 2, 5, 19), torch.randint(5, (3, 7)))


def test_symbolic_sizes(engine):
    check(engine, READS[:5], *table(5, 19, 7), then=[table(9, 6, 21)], dynamic=True)


def test_embedding_gradient_with_few_tokens(engine):
    ids = torch.tensor([[3, 40, 3], [1, 99, 3]])
    check(engine, READS[:2], randn(1, 100, 19, grad=True), ids)


def test_scalars(engine):
    ops = [lambda x, k: x.index_select(0, k), lambda x, k: x.gather(0, k)]
    check(engine, ops, randn(), torch.tensor(0))


@pytest.mark.parametrize("bad", [19, -20])
def test_indices_out_of_range_raise(cpu, bad):
    x, ids = randn(2, 5, 19), torch.randint(5, (3, 7))
    ids[0, 6] = bad
    for op in (READS[0], *READS[3:5]):
        raises_like_eager(cpu, op, x, ids)
    raises_like_eager(cpu, lambda x, ids: x[0].index_select(0, ids[0]), x, ids)


def combined(x, ids, weights):
    return (x[ids] * weights).view(-1, 4, x.shape[1]).sum(1)


def test_a_gather_that_a_short_sum_reads_is_not_stored(engine):
    report = engine.matches_eager(combined, randn(9, 20), torch.randint(9, (12,)), randn(12, 1))
    assert len(report.kernels) == 1


@pytest.mark.parametrize(
    "fn", [combined, lambda *args: args[0][args[1]].view(3, 4, 20)[:, :3].sum(1)]
)
def test_a_short_sum_of_a_gather_raises_for_any_bad_index(cpu, fn):
    raises_like_eager(cpu, fn, randn(11, 20), torch.arange(12), randn(12, 1))


@pytest.mark.parametrize(
    "index",
    [
        lambda q: (q & 31).long(),
        lambda q: (q >> 3).long(),
        lambda q: (q & 15).long() + 1,
        lambda q: (q.to(torch.int8) >> 2).long(),
        lambda q: ((q & 15) + 250).long(),
        lambda q: torch.where(q > 0, (q >> 4).long(), 16),
    ],
)
def test_bits_that_may_lie_beyond_a_table_are_still_checked(cpu, index):
    with pytest.raises(IndexError):
        cpu.compile(lambda table, q: table[index(q)])(randn(16), torch.arange(256).byte())


def test_bits_that_fit_a_table_need_no_check(cpu):
    def fn(table, q):
        return table[torch.stack((q & 15, q >> 4), -1).long()]

    graphs = []
    cpu.agree(cpu.compile(fn, graphs), fn, (randn(16), torch.arange(256).byte()))
    assert not any(listing.code.faults for listing in graphs[0].listings.values())
