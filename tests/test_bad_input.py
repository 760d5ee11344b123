"""Bad data raises as in eager, and extreme use breaks nothing."""

import gc
import os
import pickle
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from harness import Engine, randn
from torch._subclasses import FakeTensorMode

from braze.errors import FakeMismatch, InternalError, Unstorable
from braze.explain.report import Report
from braze.frontend.phases import Phase
from braze.options import Options
from braze.pipeline import compile_graph, native_target
from braze.runtime.loader import load

aten = torch.ops.aten

INDEXED = {
    "read": lambda table, ids: table[ids] * 2,
    "read into a sum": lambda table, ids: F.embedding(ids, table).sum(),
    "read, then sliced away": lambda table, ids: table[ids][:5] + 1,
    "read, then cropped away": lambda table, ids: F.pad(table[ids], (0, 0, 3, -3)),
    "read, then not chosen": lambda table, ids: table[ids][ids[:2]] + 1,
    "read, then missed by windows that overlap": lambda table, ids: (
        table[ids][:19].unfold(0, 7, 6) + 1
    ),
    "write": lambda table, ids: table.index_fill_(0, ids, 1.0),
    "accumulate": lambda table, ids: table.index_put_((ids,), table[0] * 2, accumulate=True),
    "target": lambda table, ids: F.cross_entropy(table.t().repeat(7, 1), ids),
}


@pytest.mark.parametrize("name", INDEXED)
def test_a_bad_index_raises_and_touches_nothing_outside_its_tensor(cpu, name):
    fn = INDEXED[name]
    compiled = cpu.compile(fn)
    memory, good = torch.zeros(30, 3), torch.arange(21) % 10
    for bad in (10, -11, 2**32 + 1, 2**62, -(2**63)):
        ids = good.index_fill(0, torch.tensor(20), bad)
        with pytest.raises((IndexError, RuntimeError)) as eager:
            fn(torch.ones(10, 3), ids)
        with pytest.raises(eager.type, match="out of"):
            compiled(memory[10:20].fill_(1), ids)
        assert not memory[:10].any() and not memory[20:].any()
    table = randn(10, 3)
    torch.testing.assert_close(compiled(table.clone(), good), fn(table.clone(), good))


@pytest.mark.parametrize("rows", [1, 10])
def test_an_index_is_checked_even_if_all_choose_the_same_value(engine, rows):
    ops = (
        lambda table, ids: table[:1].expand(rows, 3)[ids],
        lambda table, ids: torch.full((rows,), -0.0, device=ids.device)[ids].reciprocal(),
        lambda table, ids: (table[:rows] > 0).gather(0, ids[:, None]),
        lambda table, ids: table[:rows].index_copy(0, ids[1:], table[:1]),
    )
    compiled = engine.compile(
        lambda table, all_ids: [op(table, ids) for op, ids in zip(ops, all_ids, strict=True)]
    )
    table, good, bad = engine.copies([randn(10, 3), torch.tensor([0, 0]), torch.tensor([0, rows])])
    got = compiled(table, [good.clone() for _ in ops])
    torch.testing.assert_close(got, [op(table, good) for op in ops])
    for k in range(len(ops) if engine.name == "c" else 0):
        with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
            compiled(table, [(bad if n == k else good).clone() for n in range(len(ops))])


REFUSED = {
    "out of bounds for storage": lambda x: (x + 1).as_strided((4, 3), (3, 1)) * 2,
    "without overflow": lambda x: x.half().masked_fill(x > 0, -1e9),
    "negative integer powers": lambda x: x.long() ** -1,
}


@pytest.mark.parametrize("message", REFUSED)
def test_an_argument_that_tracing_lets_through_raises_as_in_eager(cpu, message):
    for fn in (REFUSED[message], cpu.compile(REFUSED[message])):
        with pytest.raises(RuntimeError, match=message):
            fn(randn(3, 3))


def _put(x, indices, values):
    return aten.index_put(x, indices, values) + 1


MISFITS = {
    "a short mask": lambda x, ids: _put(x, [x[:4, 0] > 0], x[0, 0]),
    "too few values": lambda x, ids: _put(x, [ids], x[:2]),
    "too many values": lambda x, ids: _put(x, [ids], x[:3].expand(2, 3, 6)),
    "values of another dtype": lambda x, ids: _put(x, [ids], x[:3].double()),
    "float indices": lambda x, ids: _put(x, [ids.float()], x[:3]),
    "indices of two lengths": lambda x, ids: _put(x, [ids, ids[:2]], x[0, 0]),
    "a short slice": lambda x, ids: x.slice_scatter(x[:2], 0, 1, 4),
    "a long slice": lambda x, ids: x.slice_scatter(x.repeat(2, 1), 0, 1),
    "a narrow slice": lambda x, ids: x.slice_scatter(x[:3, :2], 0, 1, 4),
    "a short row": lambda x, ids: x.select_scatter(x[0, :2], 0, 1),
    "a short diagonal": lambda x, ids: x.diagonal_scatter(x[0, :2]),
    "too many targets": lambda x, ids: aten.nll_loss2d_forward(
        x.view(1, 3, 3, 4), ids.expand(1, 5, 3), None, 1, -100
    ),
    "a matrix to select by": lambda x, ids: x.index_select(0, ids.expand(2, 3)),
    "too few chances": lambda x, ids: x.clone().bernoulli_(x[:2].sigmoid()),
}


@pytest.mark.parametrize("name", MISFITS)
def test_an_operand_that_does_not_fit_raises_as_in_eager(cpu, name):
    args = randn(6, 6), torch.arange(3)
    with pytest.raises((IndexError, RuntimeError)) as eager:
        MISFITS[name](*args)
    with pytest.raises(eager.type):
        cpu.compile(MISFITS[name])(*args)


def test_sizes_that_agree_only_in_the_example_are_compared_in_every_call(engine):
    def fn(x, ids, values):
        return _put(x, [ids], values[1:])

    def arguments(ids, values):
        return engine.copies([randn(9), torch.arange(ids), randn(values + 1)])

    compiled = engine.compile(fn, dynamic=True)
    for args in (arguments(4, 4), arguments(6, 6), arguments(6, 1)):
        engine.agree(compiled, fn, args)
    with pytest.raises(RuntimeError, match="shape mismatch"):
        compiled(*arguments(6, 3))


@pytest.mark.parametrize(
    "scatter",
    [lambda x, v: x[0].slice_scatter(v[1:], 0, 0, 99), lambda x, v: x.diagonal_scatter(v[1:])],
    ids=["slice", "diagonal"],
)
def test_a_source_that_fits_only_in_the_example_is_refused_later(cpu, scatter):
    compiled = cpu.compile(scatter, dynamic=True)
    for n in (4, 6):
        cpu.agree(compiled, scatter, (randn(n, n), randn(n + 1)))
    with pytest.raises(RuntimeError, match="size"):
        compiled(randn(6, 6), randn(4))


def test_an_index_whose_symbolic_length_is_one_is_broadcast(engine):
    def fn(y, i, j, v):
        y[i[: len(i) // 2], j] = v
        return y + 1

    engine.matches_eager(fn, randn(6, 7), torch.arange(3), torch.arange(5), randn(5), dynamic=True)


def test_errors_survive_the_way_to_another_process():
    for error in (FakeMismatch("op", 1, 2), Unstorable("a lambda", "here"), InternalError("oops")):
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))


def test_a_fault_in_any_thread_of_a_kernel_is_raised(cpu):
    compiled = cpu.compile(lambda a, b: (a // b)[:-1].sum())
    a = torch.ones(1 << 20, dtype=torch.int32)
    threads = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        for position in (0, 700_001, len(a) - 1):
            with pytest.raises(RuntimeError, match="ZeroDivisionError"):
                compiled(a, a.index_fill(0, torch.tensor(position), 0))
        assert compiled(a, a.clone()) == len(a) - 1
    finally:
        torch.set_num_threads(threads)


def test_lanes_that_do_not_exist_raise_nothing(cpu):
    def fn(a, b, table, ids):
        return F.pad(a // b, (3, 3)), torch.cat([table[ids], a % b])

    a, b = torch.arange(21), torch.arange(-1, 22)[2:]
    cpu.matches_eager(fn, a, b, a.clone(), torch.tensor([99, 1, 2, 3, 99])[1:4])


def test_an_input_whose_elements_share_memory_cannot_be_updated(native):
    x, y = native.copies([randn(1, 8).expand(5, 8), randn(5, 8)])
    with pytest.raises(RuntimeError, match="refers to a single memory location"):
        native.compile(lambda x, y: x.add_(y))(x, y)


def test_a_tensor_may_have_any_number_of_dimensions(cpu):
    x = randn(3, *[1] * 900, 2)
    got = cpu.compile(lambda x: x + 1)(x)
    assert got.shape == x.shape and torch.equal(got.flatten(), x.flatten() + 1)


DEVICE_ASSERTION = """
import torch
from braze.backend import braze
compiled = torch.compile(lambda table, ids: table[ids] * 2, backend=braze)
table = torch.ones(8, 3, device="cuda")
print(compiled(table, torch.tensor([1, -8], device="cuda")).sum().item(), flush=True)
compiled(table, torch.tensor([1, 2**40], device="cuda"))
torch.cuda.synchronize()
"""


@pytest.mark.gpu
def test_a_bad_index_on_a_gpu_is_a_device_assertion_with_a_message():
    command = [sys.executable, "-c", DEVICE_ASSERTION]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)
    assert done.stdout.startswith("12.0") and done.returncode
    assert "index is out of bounds" in done.stdout + done.stderr
    assert "device-side assert" in done.stderr


@pytest.mark.parametrize("where", ["output", "arena", "library"])
def test_running_out_of_memory_raises_and_the_next_call_works(native, where):
    def fn(x):
        column = x[:, None]
        if where == "output":
            return column + x
        if where == "arena":
            return ((column * x).exp() @ column).cos().t() @ column
        return F.conv1d(x[None, None], column[:, None]).sum()

    compiled = native.compile(fn, dynamic=True)
    small, huge = native.copies([randn(48) / 4, torch.zeros(1 << 23)])
    compiled(small)
    error = torch.OutOfMemoryError if native.device == "cuda" else RuntimeError
    with pytest.raises(error, match="allocate"):
        compiled(huge)
    torch.testing.assert_close(compiled(small), fn(small), rtol=1e-2, atol=1e-2)


def test_tuning_goes_on_without_memory_for_its_scratch_buffers(native):
    def fn(x):
        return x.softmax(1)

    (x,) = native.copies([randn(5, 1301)])
    torch._dynamo.mark_dynamic(x, 0, hint_override=1 << 40)
    torch.testing.assert_close(native.compile(fn, mode="max-autotune")(x), fn(x))


LINKS = {
    "pointwise": [(aten.add.Tensor, 1), (aten.neg.default,)],
    "views": [(aten.t.default,), (aten.flip.default, [0]), (aten.add.Tensor, 1)],
    "scans": [(aten.cumsum.default, 1), (aten.remainder.Scalar, 3), (aten.t.default,)],
}


def chain(links, length):
    """As an ATen graph, since Dynamo and AOTAutograd take minutes over so many ops."""
    graph = torch.fx.Graph()
    node = graph.placeholder("x")
    with FakeTensorMode():
        value = node.meta["val"] = torch.empty(4, 4, dtype=torch.int64)
        for k in range(length):
            op, *rest = links[k % len(links)]
            node = graph.call_function(op, (node, *rest))
            value = node.meta["val"] = op(value, *rest)
    graph.output([node])
    return torch.fx.GraphModule(torch.nn.Module(), graph)


@pytest.mark.parametrize(
    ("kind", "length"),
    [("scans", 1200), *(pytest.param(kind, 20_000, marks=pytest.mark.slow) for kind in LINKS)],
)
def test_no_pass_recurses_along_a_chain(kind, length):
    module, x = chain(LINKS[kind], length), torch.arange(16).view(4, 4)
    compiled = compile_graph(module, Phase.INFERENCE, Options(), native_target)
    assert torch.equal(load(compiled.program)([x])[0], module(x)[0])


@pytest.mark.slow
def test_torch_compile_takes_a_chain_of_20000_ops(cpu):
    def fn(x, ids):
        for _ in range(4000):
            ids = (ids[ids] + 1) % 7
            x = x * 0.5 + ids
        return x

    cpu.matches_eager(fn, randn(7), torch.randperm(7))


def test_eight_threads_share_one_compiled_function(native):
    def fn(x, w):
        return ((x @ w).softmax(1) @ w).sort(1)[0] * 2

    # In torch 2.11, `fullgraph` saves and restores a global setting, which threads corrupt.
    compiled = native.compile(fn, graphs := [], dynamic=True, fullgraph=False)
    start = threading.Barrier(8)
    calls = [native.copies([randn(20 + 7 * k, 16), randn(16, 16)]) for k in range(8)]
    if torch.__version__ < "2.14":  # with any backend, 2.11 crashes after a race to compile
        for args in calls:
            compiled(*args)

    def work(args):
        start.wait()
        return [compiled(*args) for _ in range(200)]

    with ThreadPoolExecutor(8) as pool:
        for args, results in zip(calls, pool.map(work, calls), strict=True):
            torch.testing.assert_close(results[0], fn(*args), rtol=1e-4, atol=1e-4)
            assert all(torch.equal(result, results[0]) for result in results)
    assert Report.of(graphs).kernels


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize("calls", [5000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_calls_leak_nothing(native, calls):
    """A kernel, a library call, a fallback, a view and a number; on the CPU, also faults."""

    def fn(x, ids):
        y = (x[ids] @ x).relu() @ x
        return y.logcumsumexp(1), y[1:], y * 2, ids.shape[0] * 1000

    compiled = native.compile(fn, dynamic=True)
    x, good, bad = native.copies([randn(4, 4), torch.tensor([1, 0, 3]), torch.tensor([1, 0, 4])])

    def usage_after(calls):
        for k in range(calls):
            compiled(x, good)
            if k % 20 == 0 and native.device == "cpu":
                with pytest.raises(IndexError):
                    compiled(x, bad)
        gc.collect()
        held = torch.cuda.memory_allocated() if native.device == "cuda" else 0
        return resident_bytes(), sys.getallocatedblocks(), (sys.getrefcount(x), held)

    before, after = usage_after(500), usage_after(calls)
    assert after[0] - before[0] < 1 << 19
    assert after[1] - before[1] < 200
    assert after[2] == before[2]


def test_names_and_source_lines_never_become_code(engine, tmp_path):
    path = tmp_path / 'a "file" {0} \\ ??).py'
    path.write_text(
        "def kernel(tl, args, größe, program, in0):\n"
        "    return (tl + args * größe - program).sum(0) + in0  # */ #error ''' \"\"\" {0} %s \\\n"
    )
    names = {}
    exec(compile(path.read_text(), str(path), "exec"), names)
    report = engine.matches_eager(names["kernel"], *(randn(3, 5) for _ in range(5)))
    assert "#error" in report.details()
    assert not any(text in k.source for k in report.kernels for text in ("#error", "größe", "??"))


def test_a_forked_process_calls_and_compiles(cpu):
    compiled, x = cpu.compile(lambda x: x.tanh() + 1), randn(50)
    compiled(x)
    if (child := os.fork()) == 0:
        try:
            torch.set_num_threads(1)  # as eager needs too: OpenMP's threads are not inherited
            torch.testing.assert_close(compiled(x), x.tanh() + 1)
            cpu.matches_eager(lambda x: x.cosh() - 0.137, x)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64])
def test_integer_division_by_zero_on_a_gpu_gives_eagers_numbers(dtype):
    def fn(x, y):
        return x % y, x.fmod(y), x // y, x.div(y, rounding_mode="trunc")

    x = torch.tensor([-7, 0, 7, 1 << 40]).to(dtype)
    Engine("cuda").matches_eager(fn, x, torch.zeros_like(x))
