"""Where collectives and their waits go in one rank's plan, and which of them share a bucket."""

import random
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from harness import LIBRARY_PRODUCTS, randn
from torch.library import _scoped_library
from torch.nn.attention import SDPBackend, sdpa_kernel

from braze.frontend import collectives
from braze.frontend.tracing.logits import heads, profit
from braze.frontend.tracing.logits.ops import after
from braze.ir.kernel import Launch

pytest.importorskip("torch.distributed._functional_collectives")
ops = torch.ops._c10d_functional
BUCKETS = {"bucket_bytes": 1 << 20}


@pytest.fixture(autouse=True)
def issued():
    """Lists the collectives. Each gives NaN until its wait, and reads its operand only then."""
    found, pending = [], {}

    def start(x, copies, group):
        found.append((x.numel(), group))
        result = x.new_full((len(x) * copies, *x.shape[1:]), torch.nan)
        pending[result.data_ptr()] = x, copies
        return result

    def wait(result):
        if result.data_ptr() not in pending:
            return result
        x, copies = pending.pop(result.data_ptr())
        return result.copy_(torch.cat([x * (k + 2) for k in range(copies)]))

    with _scoped_library("_c10d_functional", "IMPL") as library:
        library.impl("all_reduce", lambda x, op, group: start(x, 1, group), "CPU")
        library.impl("all_gather_into_tensor", start, "CPU")
        library.impl("wait_tensor", wait, "CPU")
        yield found
    assert not pending


def total(x, group="0", op="sum"):
    return ops.wait_tensor(ops.all_reduce(x, op, group))


def gathered(x):
    return ops.wait_tensor(ops.all_gather_into_tensor(x, 2, "0"))


def plan_of(engine, fn, *args, **options):
    torch._dynamo.reset()
    compiled = engine.compile(fn, graphs := [], options=options)
    engine.agree(compiled, fn, args, rtol=1e-4, atol=1e-4)
    return graphs[0].plan


def outline(plan):
    """The ops that run outside kernels, in order."""
    calls = [step for step in plan.steps if not isinstance(step, Launch)]
    names = " ".join(call.origins[-1].op.split(".")[1] for call in calls)
    return names.replace("_into_tensor", "").replace("_tensor", "")


def layers(x, *shards):
    for shard in shards:
        x = x @ gathered(shard)
    return x


def weights(count, width):
    return [randn(width // 2, width) / width for _ in range(count)]


def test_other_work_runs_between_a_collective_and_its_wait(cpu):
    def fn(x, w):
        partial, before = x @ w, torch.bmm(x[None], x[None])
        return ops.wait_tensor(total(partial)).relu() + torch.addmm(x, x, before[0])

    args = randn(8, 8), randn(8, 8)
    assert outline(plan_of(cpu, fn, *args)) == "mm all_reduce bmm addmm wait"
    assert outline(plan_of(cpu, fn, *args, overlap_bytes=0)) == "mm bmm all_reduce wait addmm"


def test_a_product_takes_in_no_reader_that_would_make_it_wait(cpu):
    def fn(x, w):
        return total(x) + (x @ w).relu()

    steps = plan_of(cpu, fn, randn(256, 256), randn(256, 256) / 16).steps
    assert collectives.starts(steps[0]) and steps[1].kernel.dots and collectives.waits(steps[2])


def test_a_gather_is_fetched_as_far_ahead_as_it_takes(cpu):
    def order(rows):
        return outline(plan_of(cpu, layers, randn(rows, 64), *weights(3, 64), **LIBRARY_PRODUCTS))

    assert order(4096) == "all_gather wait all_gather mm wait all_gather mm wait mm"
    assert order(8) == "all_gather all_gather all_gather wait mm wait mm wait mm"


def test_fetching_ahead_keeps_to_the_budget(cpu):
    args, weight = (randn(2, 512), *weights(6, 512)), 512 * 512 * 4

    def most_in_flight(budget):
        steps = plan_of(cpu, layers, *args, overlap_bytes=budget, **LIBRARY_PRODUCTS).steps
        counts = [collectives.starts(s) - (s.origins[-1].op == "aten.mm.default") for s in steps]
        return max(sum(counts[:k]) for k in range(len(counts)))

    assert [most_in_flight(1 + count * weight) for count in (0, 1, 3, 9)] == [1, 2, 4, 6]


def test_a_wait_takes_its_readers_past_other_work(cpu):
    def fn(x, w):
        return total(x).cumsum(0), (x @ w).sum(1)

    plan = plan_of(cpu, fn, randn(64, 64), randn(64, 64), **LIBRARY_PRODUCTS)
    assert outline(plan) == "all_reduce mm wait"


def test_an_operand_is_not_overwritten_while_it_travels(cpu):
    def fn(state, x):
        y = gathered(state)
        state.add_(1)
        return y, x @ x

    plan_of(cpu, fn, randn(8, 8), randn(8, 8))


def random_program(seed):
    draw = random.Random(seed)
    kinds = (
        lambda a, b: total(a),
        lambda a, b: total(b, "1"),
        lambda a, b: gathered(a[:4]),
        lambda a, b: (a @ b).tanh(),
        lambda a, b: a.softmax(0) - b,
        lambda a, b: a.sort(1).values,
    )
    steps = [(draw.choice(kinds), draw.randrange(k + 2), draw.randrange(k + 2)) for k in range(24)]

    def fn(x, state):
        values = [x, state]
        for kind, a, b in steps:
            values.append(kind(values[a], values[b]))
        state.copy_(x + 1)
        return [value * 2 for value in values[2:]]

    return fn


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(k, marks=pytest.mark.slow) for k in range(1, 25))]
)
def test_any_program_issues_eagers_collectives_in_eagers_order(cpu, issued, seed):
    fn, args = random_program(seed), (randn(8, 8), randn(8, 8))
    plan_of(cpu, fn, *args, overlap_bytes=(1 << 29, 600)[seed % 2])
    assert issued[: len(issued) // 2] == issued[len(issued) // 2 :]
    plan_of(cpu, fn, *args, **BUCKETS)


def sizes_sent(engine, issued, fn, *args, **settings):
    torch._dynamo.reset()
    want = fn(*args)
    issued.clear()
    torch.testing.assert_close(engine.compile(fn, **settings)(*args), want)
    return [size for size, _ in issued]


def test_buckets_are_asked_for_and_have_a_limit(cpu, issued):
    def fn(*xs):
        return [total(x).sin() for x in xs]

    sizes = [2, 3, 4, 20, 5, 5]
    xs = list(map(randn, sizes))
    assert sizes_sent(cpu, issued, fn, *xs) == sizes
    assert sizes_sent(cpu, issued, fn, *xs, options={"bucket_bytes": 40}) == [9, 20, 10]
    assert sizes_sent(cpu, issued, fn, *xs, options=BUCKETS, dynamic=True) == sizes


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: total(total(x).sin()),
        lambda x: (total(x), total(x + 1, "1"), total(x + 2)),
        lambda x: (total(x), total(x + 1, op="max")),
        lambda x: (total(x), total(x.double())),
    ],
    ids=["dependent", "groups", "reductions", "dtypes"],
)
def test_only_independent_neighbours_of_one_kind_share_a_bucket(cpu, issued, fn):
    assert set(sizes_sent(cpu, issued, fn, randn(4), options=BUCKETS)) == {4}


@pytest.mark.parametrize("backend", [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION])
def test_buckets_do_not_depend_on_the_kind_of_attention(cpu, issued, backend):
    def fn(x, y):
        q = total(x)
        return F.scaled_dot_product_attention(q, q, q), total(y)

    with sdpa_kernel(backend):
        assert sizes_sent(cpu, issued, fn, randn(1, 1, 4, 8), randn(3), options=BUCKETS) == [35]


def test_buckets_do_not_depend_on_whether_a_loss_runs_in_chunks(cpu, issued, monkeypatch):
    def fn(x, w, y):
        return F.cross_entropy(total(x) @ w, torch.arange(8), reduction="sum"), total(y)

    args, graphs = (randn(8, 4), randn(4, 64), randn(3)), []
    assert sizes_sent(cpu, issued, fn, *args, options=BUCKETS) == [35]
    monkeypatch.setattr(heads, "SMALLEST_LOGITS", 0)
    monkeypatch.setattr(profit, "FEWEST_ROWS", 4)
    assert sizes_sent(cpu, issued, fn, *args, graphs=graphs, options=BUCKETS) == [35]
    assert any(node.target is after for node in graphs[0].module.graph.nodes)


@pytest.mark.slow
def test_a_graph_without_collectives_imports_none_of_this():
    program = """
import sys, torch
torch.compile(torch.sin, backend="braze", options={"bucket_bytes": 9})(torch.ones(3))
print([name for name in sys.modules if name.startswith(("braze.distributed", "braze.pipeline"))])
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.strip() == "['braze.pipeline']"
