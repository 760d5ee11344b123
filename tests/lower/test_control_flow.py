"""Branches, loops and nested regions, whose subgraphs braze compiles and the executor runs."""

import gc
import inspect
import signal

import pytest
import torch
from harness import randn
from torch._higher_order_ops import associative_scan, scan, while_loop
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops.out_dtype import out_dtype

from braze.explain.report import Report

SUMS = {"rtol": 1e-4, "atol": 1e-4}
STACKING = ["while_loop_stack_output"]


@pytest.fixture(autouse=True)
def data_dependent_sizes():
    with torch._dynamo.config.patch(
        capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True
    ):
        yield


def matches(engine, fn, plain, *calls, fallbacks=(), **settings):
    """Eager runs these ops by compiling them, so `plain`, in ordinary Python, is the reference."""
    graphs = []
    compiled = engine.compile(fn, graphs, **settings)
    for call in calls:
        engine.agree(compiled, plain, call, **SUMS)
    report = Report.of(graphs)
    assert {call.op for call in report.fallbacks} <= set(fallbacks), report.details()
    return report


def ops_in(report):
    return {
        origin.op.split(".")[1] for k in report.kernels for origin in k.origins if "." in origin.op
    }


@pytest.mark.parametrize("dynamic", [False, True])
def test_cond_takes_either_branch_in_both_passes(native, dynamic):
    def then(x, w):
        return (x @ w).sin() * x.shape[0]

    def otherwise(x, w):
        return x.cos() + w.square().sum(0)

    sizes = [(4, 1), (6 if dynamic else 4, -1)]
    calls = [
        (randn(n, 5).add(9 * sign).requires_grad_(), randn(5, 5, grad=True)) for n, sign in sizes
    ]
    report = matches(
        native,
        lambda x, w: torch.cond(x.sum() > 0, then, otherwise, (x * 2, w)) + 1,
        lambda x, w: (then if x.sum() > 0 else otherwise)(x * 2, w) + 1,
        *calls,
        dynamic=dynamic,
    )
    assert {"sin", "cos"} <= ops_in(report)
    assert {kernel.phase for kernel in report.kernels} == {"forward", "backward"}


def test_branches_nest_and_may_differ_in_size(native):
    def fn(x):
        def inner(x):
            return torch.cond(x[0, 0] > 0, lambda x: x[1:].exp(), lambda x: x[x[:, 0] > 0], (x,))

        return torch.cond(x.shape[0] > 4, inner, lambda x: torch.cat([x, x]), (x,)).sum(0)

    def plain(x):
        if x.shape[0] <= 4:
            return torch.cat([x, x]).sum(0)
        return (x[1:].exp() if x[0, 0] > 0 else x[x[:, 0] > 0]).sum(0)

    calls = [(randn(6, 3).abs(),), (-randn(7, 3).abs(),), (randn(3, 3),), (randn(9, 3),)]
    matches(native, fn, plain, *calls, dynamic=True, fallbacks=["aten.index.Tensor"])


def test_the_branch_not_taken_raises_nothing(cpu):
    def fn(x, i):
        return torch.cond(i.max() < 4, lambda x, i: x[i], lambda x, i: x[i % 4] * 0, (x, i))

    compiled = cpu.compile(fn)
    assert compiled(randn(4), torch.tensor([9, 1])).tolist() == [0, 0]
    with pytest.raises(IndexError):
        compiled(randn(4), torch.tensor([-9, 1]))


def run_while(test, body, state):
    while test(*state):
        state = body(*state)
    return tuple(x.clone() if isinstance(x, torch.Tensor) else x for x in state)


@pytest.mark.parametrize("dynamic", [False, True])
def test_while_loop_carries_tensors_and_integers(engine, dynamic):
    def program(loop):
        def fn(x, y, limit):
            def body(i, a, b):
                return i + 1, b.clone(), a + x[i % x.shape[0]] * i

            i, a, b = loop(lambda i, a, b: limit > i, body, (0, x + 1, y))
            return a * i, b

        return fn

    sizes = [(4, 3), (4, 0), (7 if dynamic else 4, 9)]
    calls = [(randn(n, 5), randn(n, 5), torch.tensor(turns)) for n, turns in sizes]
    matches(engine, program(while_loop), program(run_while), *calls, dynamic=dynamic)


def test_while_loop_is_differentiated(native):
    def program(loop):
        return lambda x, w: loop(lambda x: x.sum() < 200, lambda x: (x * w + 1,), (x,))[0] * 2

    calls = [
        (torch.rand(4, 5).mul(k).requires_grad_(), torch.rand(5).add(1).requires_grad_())
        for k in (1, 9)
    ]
    matches(native, program(while_loop), program(run_while), *calls, fallbacks=STACKING)


def test_a_long_loop_stays_out_of_python_and_keeps_no_tensor(cpu):
    fn = cpu.compile(
        lambda x, n: while_loop(lambda i, x: i < n, lambda i, x: (i + 1, x + 1), (n * 0, x))
    )
    x = torch.zeros(3)
    fn(x, torch.tensor(1))
    gc.collect()
    held = torch._C._storage_Use_Count(x.untyped_storage()._cdata)
    assert fn(x, torch.tensor(100_000))[1].tolist() == [100_000] * 3
    assert torch._C._storage_Use_Count(x.untyped_storage()._cdata) == held


def test_an_endless_loop_can_be_interrupted(cpu):
    fn = cpu.compile(lambda x: while_loop(lambda x: x.sum() > 0, lambda x: (x * 1,), (x,)))
    fn(torch.zeros(3))
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.1)
        with pytest.raises(KeyboardInterrupt):
            fn(torch.ones(3))
    finally:
        signal.signal(signal.SIGVTALRM, previous)


def test_each_turn_draws_new_random_numbers(native):
    fn = native.compile(lambda x: map_rows(lambda row: row + torch.rand_like(row), x))
    assert len(fn(torch.zeros(6, 8, device=native.device)).unique(dim=0)) == 6


def run_scan(combine, carry, xs):
    ys = []
    for x in xs:
        carry, y = combine(carry, x)
        ys.append(y)
    return carry, torch.stack(ys)


@pytest.mark.parametrize(("dynamic", "grad"), [(False, True), (True, False), (True, True)])
def test_scan_runs_a_recurrent_cell(native, dynamic, grad):
    def program(scan):
        def fn(h, xs, w):
            def cell(h, x):
                new = (h @ w + x).tanh()
                return new, new * 2

            return scan(cell, h, xs.transpose(0, 1))

        return fn

    shapes = [[(3, 4), (3, n, 4), (4, 4)] for n in ((5, 9) if dynamic else (5,))]
    calls = [[randn(*shape, grad=grad) for shape in call] for call in shapes]
    report = matches(native, program(scan), program(run_scan), *calls, dynamic=dynamic)
    assert "tanh" in ops_in(report)


def test_a_scan_writes_its_results_in_the_kernel_that_computes_them(engine):
    def cell(total, x):
        return total + x, (total * x).sin()

    report = matches(
        engine,
        lambda h, xs: scan(cell, h, xs),
        lambda h, xs: run_scan(cell, h, xs),
        (randn(40), randn(6, 40)),
    )
    assert len(report.kernels) == 1


def test_map_nests_in_both_passes(native):
    def fn(x, w):
        return map_rows(lambda m, w: map_rows(lambda row, w: (row * w).softmax(0), m, w), x, w)

    matches(
        native,
        fn,
        lambda x, w: (x * w).softmax(2),
        (randn(3, 4, 5, grad=True), randn(5, grad=True)),
    )


def needs_pointwise_scans(engine):
    if engine.device == "cpu" and "need to be on CUDA" in inspect.getsource(associative_scan):
        pytest.skip("this torch allows them only on a GPU")


def recurrence(left, right):
    return left[0] * right[0], left[1] * right[0] + right[1]


def run_recurrence(a, b):
    totals = [(a[:, 0], b[:, 0])]
    for k in range(1, a.shape[1]):
        totals.append(recurrence(totals[-1], (a[:, k], b[:, k])))
    return tuple(torch.stack(parts, 1) for parts in zip(*totals, strict=True))


@pytest.mark.parametrize("dynamic", [False, True])
def test_associative_scan_keeps_the_order_of_its_operands(engine, dynamic):
    needs_pointwise_scans(engine)

    def fn(a, b):
        totals = associative_scan(recurrence, (a, b), 1)
        return tuple(total.contiguous() for total in totals)

    calls = [(randn(3, n), randn(3, n)) for n in ((13, 2, 16, 17) if dynamic else (13,))]
    matches(engine, fn, run_recurrence, *calls, dynamic=dynamic)


def test_an_associative_sum_is_one_kernel(engine):
    needs_pointwise_scans(engine)
    fn = lambda x: associative_scan(lambda a, b: a + b, x.exp(), 1)  # noqa: E731
    assert len(matches(engine, fn, lambda x: x.exp().cumsum(1), (randn(3, 50),)).kernels) == 1


@pytest.mark.parametrize("mode", ["pointwise", "generic"])
def test_associative_scan_is_differentiated(native, mode):
    if mode == "pointwise":
        needs_pointwise_scans(native)

    def fn(x):
        return associative_scan(lambda a, b: a * b + a + b, x, 0, combine_mode=mode)

    matches(
        native,
        fn,
        lambda x: (x + 1).cumprod(0) - 1,
        (randn(6, 3, grad=True),),
        fallbacks=["aten.cumprod.default"],
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_region_is_compiled_once_for_all_its_calls(native, dynamic):
    def layer(x, w):
        return (x @ w.t()).tanh() + x

    def program(layer):
        def fn(x, weights):
            for w in weights:
                x = layer(x, w)
            return x

        return fn

    def kernels(depth):
        torch._dynamo.reset()
        calls = [
            (randn(n, 6, grad=True), [randn(6, 6, grad=True) for _ in range(depth)])
            for n in ((4, 9) if dynamic else (4,))
        ]
        region = torch.compiler.nested_compile_region(layer)
        return matches(native, program(region), program(layer), *calls, dynamic=dynamic).kernels

    assert len(kernels(5)) == len(kernels(2)) > 0


def test_a_region_mutates_its_operand(native):
    def step(cache, x):
        cache.mul_(0.5).add_(x)
        return cache.sum(0)

    def program(step):
        return lambda a, b, x: step(a, x) + step(b, x) * step(a, x)

    region = torch.compiler.nested_compile_region(step)
    with torch.no_grad():
        matches(native, program(region), program(step), (randn(3, 4), randn(3, 4), randn(3, 4)))


def test_a_region_has_effects_and_returns_a_size_from_data(cpu, capfd):
    @torch.compiler.nested_compile_region
    def positive(x):
        torch.ops.aten._print("inside")
        return x[x > 0].sin()

    x, y = randn(7), randn(7)
    total = cpu.compile(lambda x, y: positive(x).sum() + positive(y).sum())(x, y)
    assert capfd.readouterr().out.count("inside") == 2
    torch.testing.assert_close(total, positive(torch.cat([x, y])).sum())


def test_a_higher_order_op_that_is_not_lowered_runs_in_torch_and_is_reported(cpu):
    def fn(a, b):
        return out_dtype(torch.ops.aten.mm.default, torch.int32, a, b) + 1

    a, b = (torch.randint(-99, 99, (4, 4), dtype=torch.int8) for _ in range(2))
    report = matches(cpu, fn, lambda a, b: a.int() @ b.int() + 1, (a, b), fallbacks=["out_dtype"])
    assert [call.reason for call in report.fallbacks] == [
        "only a GPU's product of bytes is lowered"
    ]


def test_a_loop_that_braze_cannot_lower_runs_in_torch_and_is_reported(cpu):
    def cell(total, x):
        return total * x, total + x

    call = (randn(3, dtype=torch.complex64), randn(4, 3, dtype=torch.complex64))
    graphs = []
    cpu.agree(
        cpu.compile(lambda h, xs: scan(cell, h, xs), graphs),
        lambda h, xs: run_scan(cell, h, xs),
        call,
    )
    assert "scan" in {call.op for call in Report.of(graphs).fallbacks}
