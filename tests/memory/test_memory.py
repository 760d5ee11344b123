"""In-place reuse, the arena, and the checker that guards them."""

import resource
from dataclasses import replace

import pytest
import torch
from harness import LIBRARY_PRODUCTS, randn

from braze import sizes
from braze.errors import InternalError
from braze.ir.graph import Call
from braze.ir.plan import Arena
from braze.matmul import Vendor
from braze.memory.checker import check_storage
from braze.memory.footprint import live_bytes


def chain(x, w):
    for _ in range(6):
        x = (x @ w).tanh()
    return x


@pytest.fixture
def plan(cpu):
    graphs = []
    cpu.compile(chain, graphs)(randn(8, 8), randn(8, 8))
    return graphs[0].plan


def test_a_kernel_writes_over_the_operand_that_dies_in_it(plan):
    assert len(plan.homes) == 6


def test_temporaries_take_turns_in_two_lanes(plan):
    (arena,) = plan.arenas
    assert sorted(map(len, arena.lanes)) == [2, 3]


def test_an_operand_read_at_other_coordinates_is_not_overwritten(engine):
    engine.matches_eager(
        lambda x: (x @ x).t().contiguous() + 1, randn(70, 70), rtol=1e-4, atol=1e-4
    )


def test_the_checker_catches_two_live_values_in_one_lane(plan):
    (arena,) = plan.arenas
    crowded = Arena(arena.device, (sum(arena.lanes, ()),))
    with pytest.raises(InternalError, match="overwrites"):
        check_storage(replace(plan, arenas=(crowded,), frees={}))


def test_the_checker_catches_an_early_free(plan):
    with pytest.raises(InternalError, match="its storage holds nothing"):
        check_storage(replace(plan, frees={0: plan.arenas}))


def test_the_checker_catches_a_write_into_an_input(plan):
    homes = {**plan.homes, plan.steps[-1].writes[0]: plan.interface.inputs[0].value}
    with pytest.raises(InternalError, match="overwrites the input"):
        check_storage(replace(plan, homes=homes))


def test_an_arena_that_would_raise_the_peak_is_not_used(cpu):
    def fn(x, w):
        first = (x @ w) @ w
        outputs = [first @ w for _ in range(1)]
        outputs += [outputs[0] @ w.t(), outputs[0].t() @ w]
        return *outputs, (w[:1] @ w) @ w

    graphs = []
    cpu.compile(fn, graphs)(randn(1024, 1024), randn(1024, 1024))
    lodgers = [value for arena in graphs[0].plan.arenas for value in arena.values]
    assert all(value.bytes < 1 << 20 for value in lodgers)


def planned(engine, fn, *args, **options):
    graphs = []
    compiled = engine.compile(fn, graphs, options=options)
    engine.agree(compiled, fn, args, rtol=1e-4, atol=1e-3)
    return graphs[0].plan


def widened(x, q, k, v, up, down):
    for _ in range(3):
        x = ((x @ q * (x @ k) + x @ v).softmax(1) @ up).tanh() @ down
    return x.sum(0)


def widened_operands(rows):
    shapes = (rows, 64), (64, 64), (64, 64), (64, 64), (64, 256), (256, 64)
    return [randn(*shape) / 8 for shape in shapes]


def test_narrow_values_lie_side_by_side_in_the_lane_of_a_wide_one(cpu):
    """Four narrow ones are alive at once."""
    (arena,) = planned(cpu, widened, *widened_operands(32), **LIBRARY_PRODUCTS).arenas
    widths = [max(sum(value.bytes for value in turn) for turn in lane) for lane in arena.lanes]
    assert widths == [32 * 256 * 4, 32 * 64 * 4, 32 * 64 * 4]


def test_values_that_lie_side_by_side_stay_apart_at_any_size(engine):
    first, *later = map(widened_operands, (32, 3, 301))
    close = {"rtol": 1e-4, "atol": 1e-3}
    engine.matches_eager(
        widened, *first, then=later, dynamic=True, options=LIBRARY_PRODUCTS, **close
    )


def test_the_checker_catches_a_turn_that_begins_too_early(cpu):
    plan = planned(cpu, widened, *widened_operands(32), **LIBRARY_PRODUCTS)
    (arena,) = plan.arenas
    lanes = tuple(tuple((value,) for turn in lane for value in turn) for lane in arena.lanes)
    with pytest.raises(InternalError, match=r"overwrites|holds nothing"):
        check_storage(replace(plan, arenas=(Arena(arena.device, lanes),), frees={}))


def thin_factors():
    return randn(1024, 8), randn(8, 1024), randn(1024, 8)


def test_a_large_result_waits_until_it_is_needed(cpu):
    def fn(a, b, c):
        first, second, third = a @ b, c @ b, b.t() @ c.t()
        return first @ a, second @ a, third @ c

    plan = planned(cpu, fn, *thin_factors(), **LIBRARY_PRODUCTS)
    assert max(live_bytes(plan, owns_inputs=False)) < 5 << 20


def test_a_step_that_frees_much_runs_as_soon_as_it_can(cpu):
    def fn(a, b, c):
        first = a @ b
        second = (first @ a) @ b
        third = (second @ c) @ b
        return third @ a, first @ c, second @ a

    plan = planned(cpu, fn, *(x / 16 for x in thin_factors()), **LIBRARY_PRODUCTS)
    assert max(live_bytes(plan, owns_inputs=False)) < 5 << 20


def test_a_large_result_does_not_wait_past_a_write_to_its_operand(cpu):
    def fn(a, b, c):
        first, second = a @ b, c @ b
        a.add_(1)
        return second @ c, first @ c

    plan = planned(cpu, fn, *thin_factors(), **LIBRARY_PRODUCTS)
    assert plan.interface.mutated


def test_no_step_passes_an_effect(cpu):
    def fn(a, b, c):
        first, second = a @ b, c @ b
        return torch.rand(3) * 0, first @ a, second @ a

    plan = planned(cpu, fn, *thin_factors(), **LIBRARY_PRODUCTS, eager_random=True)
    assert [step.ordered for step in plan.steps if isinstance(step, Call)].index(True) == 2


def test_the_order_stays_if_the_peak_would(cpu):
    def fn(a, b, c):
        return a @ b, b @ c

    plan = planned(cpu, fn, *thin_factors(), **LIBRARY_PRODUCTS)
    assert [step.writes[0].bytes for step in plan.steps] == [4 << 20, 256]


PADDED = {"matmul_provider": lambda *_: [Vendor(padded=True)]}


def readers(plan, position):
    value = plan.interface.inputs[position].value
    return sum(value in step.reads for step in plan.steps)


@pytest.mark.parametrize("first", [0, 1])
def test_two_products_share_an_aligned_copy(gpu, first):
    def fn(grad, x, w):
        products = [lambda: grad.t() @ x, lambda: grad @ w]
        return products[first](), products[1 - first]()

    plan = planned(gpu, fn, randn(16, 31), randn(16, 8), randn(31, 8), **PADDED)
    assert readers(plan, 0) == 1


def test_a_copy_that_is_changed_is_not_shared(engine):
    def fn(x, w, rows):
        changed, kept = x.t().contiguous(), x.t().contiguous()
        return changed.index_fill_(0, rows, 0) @ w, kept @ w

    engine.matches_eager(fn, randn(12, 16), randn(12, 8), torch.tensor([1, 5]), atol=1e-4)


@pytest.mark.gpu
def test_a_backward_pass_frees_activations_as_it_goes():
    def peak(fn):
        x = torch.randn(1 << 16, 256, device="cuda", requires_grad=True)
        w = torch.randn(256, 256, device="cuda", requires_grad=True)
        upstream = torch.randn_like(x)
        fn(x, w).backward(upstream)
        torch.cuda.reset_peak_memory_stats()
        fn(x, w).backward(upstream)
        return torch.cuda.max_memory_allocated()

    assert peak(torch.compile(chain, backend="braze")) <= peak(chain) * 1.02


def test_temporaries_on_the_cpu_cause_no_page_faults(cpu):
    compiled = cpu.compile(lambda x, w: ((x @ w).tanh() @ w.t()).sum())
    args = randn(3000, 2), randn(2, 3000)  # 36 MB between them, which malloc always maps afresh
    compiled(*args)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(10):
        compiled(*args)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 100


def pitches(graphs):
    """Of the temporaries that matrix products read or write."""
    return {
        max(port.strides[-2:], key=sizes.hint)
        for graph in graphs
        for step in graph.plan.steps
        if isinstance(step, Call)
        for port in (*step.given, *step.operands)
        if port.value.name.endswith("padded")
    }


@pytest.mark.parametrize("dynamic", [False, True])
def test_odd_rows_are_padded_for_products_on_a_gpu(engine, dynamic):
    def fn(x, w, target):
        logits = x @ w.t()
        scores = logits.softmax(-1).flatten(0, 1)
        return scores @ w, scores.t() @ x.flatten(0, 1), logits.gather(-1, target)

    args, graphs = (randn(2, 40, 8), randn(301, 8), torch.randint(301, (2, 40, 1))), []
    others = [(randn(3, 5, 4), randn(77, 4), torch.randint(77, (3, 5, 1)))] * dynamic
    engine.matches_eager(fn, *args, then=others, dynamic=dynamic, rtol=1e-4, atol=1e-4)
    torch._dynamo.reset()
    engine.compile(fn, graphs, dynamic=dynamic)(*engine.copies(args))
    assert set(map(sizes.hint, pitches(graphs))) == (set() if engine.name == "c" else {304})


def test_a_product_may_add_a_temporary_scalar(engine):
    args = randn(5), randn(4, 5), randn(5, 6)
    engine.matches_eager(lambda b, x, w: torch.addmm(b.sum(), x, w), *args)


def test_rows_that_something_reads_across_are_not_padded(engine):
    def fn(x, w):
        return (x @ w).flatten().cumsum(0)[::5], (x @ w.tanh()).view(301, 80) @ x

    engine.matches_eager(fn, randn(80, 8) / 8, randn(8, 301), rtol=1e-3, atol=1e-3)


def test_a_pack_does_not_start_every_chain_of_steps_at_once(cpu):
    """The norms could be finished in one launch, if all the large values came before it."""

    def fn(xs, w):
        wide = ((x[:, None] * x).sin() for x in xs)
        return [(y / y.norm()) @ w for y in wide]

    plan = planned(cpu, fn, [randn(1024) for _ in range(10)], randn(1024, 4), **LIBRARY_PRODUCTS)
    assert max(live_bytes(plan, owns_inputs=False)) < 5 << 20


def test_a_pack_does_not_fill_the_targets_of_many_scatters_at_once(cpu):
    def fn(pairs):
        return [x.new_zeros(1 << 22).index_add(0, own, x)[::4096].cumsum(0) for x, own in pairs]

    plan = planned(cpu, fn, [(randn(64), torch.arange(64)) for _ in range(8)])
    assert max(live_bytes(plan, owns_inputs=False)) < 20 << 20


def test_scatters_that_share_only_their_indices_do_not_fill_their_targets_together(cpu):
    def fn(keys, w):
        counts = (w.new_zeros(1 << 20).index_add(0, row, w[0, :1].expand(64)) for row in keys)
        return [count.view(1024, 1024) @ w for count in counts]

    plan = planned(cpu, fn, torch.randint(1 << 20, (6, 64)), randn(1024, 4), **LIBRARY_PRODUCTS)
    assert max(live_bytes(plan, owns_inputs=False)) < 17 << 20
