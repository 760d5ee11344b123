"""Which ops CUDA graphs record, and what becomes of one that turns out not to fit."""

# ruff: noqa: F811
import threading
import time

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from replaying import STEADY, chain, close, gpu, on_gpu, on_mock  # noqa: F401
from torch.utils._pytree import tree_map_only

from braze.errors import OptionError
from braze.frontend import capturable
from braze.ir.program import Step, steps_of
from braze.memory import pace
from braze.options import resolve

aten = torch.ops.aten


def indices(x, count):
    return (x.abs() * 1000).long() % count


def offsets(x):
    return (indices(x[0, :4], 2) * 8 + 8).cumsum(0, dtype=torch.int32).clamp(max=56) + 8


def grouped(x):
    a, ends = x.bfloat16(), offsets(x)
    found = torch._grouped_mm(a, a.expand(4, 64, 64).contiguous().mT, ends)
    return found.masked_fill(torch.arange(64, device=x.device)[:, None] >= ends[-1], 0)


def scaled(x):
    """Small integers, since the library adds 8-bit floats up with less than float32's precision."""
    a, one = (x * 4).round().to(torch.float8_e4m3fn), x.new_ones(())
    return torch._scaled_mm(a, a.t(), one, one, out_dtype=torch.float32)


def rotated(x):
    pairs = torch.view_as_complex((x * 2).view(64, 32, 2))
    return torch.view_as_real((pairs * pairs).sqrt()) * 2


# Each takes a 64 x 64 matrix. Between them, they have every kind of argument.
ANYWHERE = {
    "sort": lambda x: torch.sort(x.view(4, -1), dim=1, stable=True, descending=True),
    "topk": lambda x: x.flatten().topk(9),
    "mv": lambda x: x @ x[0],
    "index_reduce": lambda x: x.index_reduce(0, torch.arange(64, device=x.device), x.t(), "amax"),
    "cdist": lambda x: torch.cdist(x, x[:8], p=3.0),
    "upsample": lambda x: aten._upsample_bilinear2d_aa(x[None, None], [9, 7], True, 0.14),
    "renorm": lambda x: x.renorm(2, 0, 0.5),
    "complex": rotated,
}
ON_A_GPU = {
    "long sort": lambda x: x.repeat(1, 4).flatten().sort(stable=True),
    "histc": lambda x: torch.histc(x, 16, -1, 1),
    "integer histc": lambda x: torch.histc(indices(x, 8).int(), 8, 0, 7),
    "grouped_mm": grouped,
    "scaled_mm": scaled,
    "embedding_bag": lambda x: F.embedding_bag(indices(x, 64), x, mode="mean"),
    "kthvalue": lambda x: x.kthvalue(3),
    "logcumsumexp": lambda x: x.logcumsumexp(0),
    "grid_sample": lambda x: F.grid_sample(x[None, None], x.view(1, 64, 32, 2), align_corners=True),
    "unfold": lambda x: F.unfold(x[None, None], 3),
    "conv3d": lambda x: F.conv3d(x.view(1, 4, 4, 16, 16), x.view(16, 4, 4, 4, 4)),
    "conv_transpose": lambda x: F.conv_transpose2d(x.view(1, 16, 16, 16), x.view(16, 16, 4, 4)),
}


def cases(table, *devices):
    marks = {"mock": (), "cuda": pytest.mark.gpu}
    pairs = ((device, name) for device in devices for name in table)
    return [pytest.param(d, table[name], id=f"{d}-{name}", marks=marks[d]) for d, name in pairs]


def on_the_host(tree):
    return tree_map_only(torch.Tensor, lambda x: x.detach().to("cpu", copy=True), tree)


def replays_as_eager(gpu, compiled, fn, x, replays=1):
    """In a steady loop, and then with every result kept."""
    gpu.settle(lambda: compiled(x), replays)
    inputs = [torch.randn(x.shape) / 4 for _ in range(4)]
    with gpu.counting() as counts:
        got = [on_the_host(compiled(x.copy_(each))) for each in inputs]
    assert counts.replayed == 4 * replays
    kept = [compiled(x.copy_(each)) for each in inputs]
    want = [on_the_host(fn(x.copy_(each))) for each in inputs]
    close(got, want)
    close(on_the_host(kept), want)


def steps_in(graph):
    return [step for step, _ in steps_of(graph.program.code)]


@pytest.mark.parametrize(
    ("gpu", "fn"), cases(ANYWHERE, "mock", "cuda") + cases(ON_A_GPU, "cuda"), indirect=["gpu"]
)
def test_an_op_of_torchs_is_replayed_with_the_kernels_around_it(gpu, fn):
    def between_kernels(x):
        return tree_map_only(torch.Tensor, lambda y: (y, y.float() * 2), fn(x * 2))

    replays_as_eager(gpu, gpu.compile(between_kernels), between_kernels, gpu.randn(64, 64))
    assert not gpu.report().splits


@pytest.mark.parametrize("name", sorted(ANYWHERE))
@on_mock
def test_only_a_scalar_argument_needs_python(gpu, name):
    gpu.compile(ANYWHERE[name])(gpu.randn(64, 64))
    steps = steps_in(gpu.graphs[0])
    assert (Step.ENQUEUE in steps, Step.DISPATCH in steps) == (name == "renorm", name != "renorm")


@on_mock
def test_an_op_whose_schema_has_changed_since_compiling_runs_in_python(gpu, monkeypatch):
    monkeypatch.setattr("braze.frontend.schemas.of", lambda op: "aten::topk(Tensor self) -> Tensor")
    replays_as_eager(gpu, gpu.compile(fn := ANYWHERE["topk"]), fn, gpu.randn(64, 64), replays=0)


def test_a_number_that_only_an_op_reads_is_part_of_the_key(gpu):
    def fn(x, k):
        return x.kthvalue(k).values * 2

    x, compiled = gpu.randn(8, 16), gpu.compile(fn, dynamic=True)
    for k in (3, 5):
        replays_as_eager(gpu, lambda x, k=k: compiled(x, k), lambda x, k=k: fn(x, k), x)


def bags(x, table):
    return F.embedding_bag(indices(x, 64), table * 2, mode="sum").tanh()


def sorted_rows(x, table):
    return (x @ table).view(4, -1).sort().values.cumsum(1).topk(4).values.tanh()


@pytest.mark.parametrize(
    ("gpu", "fn"),
    cases({"sort": sorted_rows}, "mock", "cuda") + cases({"bags": bags}, "cuda"),
    indirect=["gpu"],
)
def test_results_that_are_saved_for_the_backward_outlast_later_calls(gpu, fn):
    inputs, table = [gpu.randn(64, 64) for _ in range(2)], gpu.randn(64, 64, grad=True)
    compiled = gpu.compile(fn)

    def gradients(fn):
        outputs = [fn(x, table) for x in inputs]
        return on_the_host([torch.autograd.grad(y.sum(), table) for y in outputs])

    draws = [torch.randn(64, 64) / 4 for _ in range(2 * STEADY)]
    with gpu.counting() as counts:
        got = [(inputs[0].copy_(each), gradients(compiled))[1] for each in draws]
    close(got, [(inputs[0].copy_(each), gradients(fn))[1] for each in draws])
    assert counts.replayed >= 2 * STEADY
    assert all("peak" in split.reason for split in gpu.report().splits)


def around(op):
    def fn(x):
        return chain(chain(x, x) + op(chain(x, x / 2)), x)

    return fn


@pytest.mark.parametrize(
    ("op", "reason"),
    [
        (lambda x: torch.linalg.qr(x).R.abs(), "waits for the GPU"),
        (lambda x: torch.histc(x * 0, 16), "waits for the GPU"),
        (lambda x: torch.fft.fft(x).abs(), "may free the plan"),
        (lambda x: torch.poisson(x * 0), "generator"),
    ],
    ids=["qr", "histc", "fft", "poisson"],
)
def test_an_op_that_no_graph_can_hold_runs_between_replays(gpu, op, reason):
    x, compiled = gpu.randn(16, 16) / 4, gpu.compile(fn := around(op))
    with gpu.counting() as counts:
        for _ in range(STEADY):
            close(compiled(x.neg_()), fn(x))
    assert counts.replayed
    assert any(reason in split.reason for split in gpu.report().splits)


def test_every_listed_pattern_names_an_op():
    names = {name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names()}
    names = {name.partition(".")[0] for name in names}
    patterns = [*capturable._WAITS_IF, *capturable._SEEDED_ON_THE_GPU]
    patterns += (pattern for listed in capturable._NEVER.values() for pattern in listed)
    assert [pattern for pattern in patterns if not capturable.fnmatch.filter(names, pattern)] == []


@on_mock
@pytest.mark.parametrize("fault", ["refuses", "reads_the_host"])
@pytest.mark.parametrize("op", [aten.sort.default, aten.renorm.default], ids=["native", "python"])
def test_an_op_that_spoils_a_capture_is_left_out_of_the_next(gpu, fault, op):
    fn = around(lambda x: op(x)[0] if op is aten.sort.default else op(x, 2, 0, 0.5))
    setattr(gpu.driver, fault, op)
    x, compiled = gpu.randn(16, 16), gpu.compile(fn)
    replays_as_eager(gpu, compiled, fn, x, replays=2)


def custom(name, body, **settings):
    op = torch.library.custom_op(f"recorded::{name}", mutates_args=(), **settings)(body)
    op.register_fake(lambda x: torch.empty_like(x))
    return op


def _doubled(x: torch.Tensor) -> torch.Tensor:
    runs.append(threading.get_ident())
    return x * 2


def _waiting(x: torch.Tensor) -> torch.Tensor:
    return x * x[0, 0].item()


def _uploading(x: torch.Tensor) -> torch.Tensor:
    return x * torch.full(x.shape, 3.0).to(x.device, non_blocking=True)


def _drawing(x: torch.Tensor) -> torch.Tensor:
    return x + torch.rand_like(x)


def _slow(x: torch.Tensor) -> torch.Tensor:
    time.sleep(0.02)
    return x * 2


def _interrupted(x: torch.Tensor) -> torch.Tensor:
    runs.append(None)
    if len(runs) == 4:  # which is the call that records
        raise KeyboardInterrupt
    return x * 2


runs = []
doubled, waiting, uploading, drawing, slow, interrupted = (
    custom(body.__name__[1:], body)
    for body in (_doubled, _waiting, _uploading, _drawing, _slow, _interrupted)
)
unsafe = custom("unsafe", _doubled, tags=(torch.Tag.cudagraph_unsafe,))
DECLARED = {"capturable_ops": ["recorded"]}


@torch.library.custom_op("recorded::accumulate", mutates_args=["total"])
def accumulate(total: torch.Tensor, x: torch.Tensor) -> None:
    total.add_(x)


@pytest.mark.parametrize("name", ["recorded", "recorded::doubled"])
def test_a_declared_custom_op_is_replayed_without_its_python(gpu, name):
    x, fn = gpu.randn(16, 16), around(doubled)
    compiled = gpu.compile(fn, options={"capturable_ops": [name]})
    replays_as_eager(gpu, compiled, fn, x)
    runs.clear()
    compiled(x)
    assert len(runs) == bool(gpu.driver)  # the mock's replay is that same Python


@pytest.mark.parametrize(("op", "name"), [(unsafe, "recorded"), (doubled, "recorded::unsafe")])
def test_a_declaration_covers_no_other_op_and_none_that_is_tagged_unsafe(gpu, op, name):
    compiled = gpu.compile(fn := around(op), options={"capturable_ops": [name]})
    x = gpu.randn(16, 16)
    runs.clear()
    with gpu.counting() as counts:
        got = [on_the_host(compiled(x)) for _ in range(2 * STEADY)]
    assert len(runs) == 2 * STEADY <= counts.replayed
    assert [split.origin.op.split(".")[0] for split in gpu.report().splits] == ["recorded"]
    close(got, [on_the_host(fn(x))] * len(got))


def test_a_declared_op_mutates_inputs_temporaries_and_results_of_libraries(gpu):
    def fn(x, total):
        temporary, result = x.sin(), x.logcumsumexp(1)
        for target in (total, temporary, result):
            accumulate(target, x.cos())
        return temporary * result

    x, compiled = gpu.randn(16, 16), gpu.compile(fn, options=DECLARED)
    ours, eagers = torch.zeros_like(x), torch.zeros_like(x)
    gpu.settle(lambda: compiled(x, ours))
    close(ours, x.cos() * (STEADY + 4))
    close((compiled(x.neg_(), ours.zero_()), ours), (fn(x, eagers), eagers))


def test_an_op_mutates_a_librarys_result_at_sizes_too_large_to_record(gpu, monkeypatch):
    def fn(x):
        accumulate(result := x.logcumsumexp(1), x)
        return result * 2

    def slow_gpu(plan, step):
        return sum(map(plan.elements, step.writes)) * (1 << 16)

    monkeypatch.setattr(pace, "gpu_time", slow_gpu)
    compiled = gpu.compile(fn, options=DECLARED, dynamic=True)
    for rows, replays in [(4, 1), (1 << 10, 0)]:
        replays_as_eager(gpu, compiled, fn, gpu.randn(rows, 16), replays)


@pytest.mark.parametrize(
    ("gpu", "op"),
    cases({"waiting": waiting}, "cuda") + cases({"uploading": uploading}, "cuda"),
    indirect=["gpu"],
)
def test_a_wrong_declaration_leaves_results_cuda_and_the_allocator_intact(gpu, op):
    x, compiled = gpu.randn(16, 16), gpu.compile(fn := around(op), options=DECLARED)
    replays_as_eager(gpu, compiled, fn, x, replays=2)
    torch.cuda.synchronize()
    block = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    reserved = torch.cuda.memory_reserved()
    del block
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved - (256 << 20)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        drawn = torch.rand_like(x)
    graph.replay()
    assert not torch.equal(drawn, torch.rand_like(x))


@on_gpu
def test_a_declared_op_that_draws_still_draws_eagers_numbers(gpu):
    x, compiled = gpu.randn(16, 16), gpu.compile(fn := around(drawing), options=DECLARED)

    def draws(fn):
        torch.manual_seed(1)
        return [fn(x).cpu() for _ in range(2 * STEADY)]

    close(draws(compiled), draws(fn))


@on_gpu
def test_an_interruption_during_a_recording_is_not_lost(gpu):
    x, compiled = gpu.randn(16, 16), gpu.compile(fn := around(interrupted), options=DECLARED)
    runs.clear()
    with pytest.raises(KeyboardInterrupt):
        [compiled(x).cpu() for _ in range(STEADY)]
    close(compiled(x), fn(x))


@on_gpu
def test_another_thread_may_synchronize_while_python_is_recorded(gpu):
    x, compiled = gpu.randn(16, 16), gpu.compile(around(slow), options=DECLARED)
    compiled(x)
    done, errors = threading.Event(), []

    def synchronize():
        try:
            while not done.wait(0.001):
                torch.cuda.synchronize()
        except RuntimeError as error:
            errors.append(error)

    (other := threading.Thread(target=synchronize)).start()
    try:
        gpu.settle(lambda: compiled(x))
    finally:
        done.set()
        other.join()
    assert not errors


@triton.jit
def scale(x, out, factor, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, mask=i < n) * factor, mask=i < n)


tuned = triton.autotune([triton.Config({"BLOCK": block}) for block in (16, 64)], key=["n"])(scale)


@on_gpu
@pytest.mark.parametrize(("kernel", "settings"), [(scale, {"BLOCK": 32}), (tuned, {})])
def test_a_users_triton_kernel_is_replayed(gpu, kernel, settings):
    def launch(x):
        out, n = torch.empty_like(x), x.numel()
        kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, out, 3.0, n, **settings)
        return out

    compiled = gpu.compile(fn := around(launch), dynamic=True)
    compiled(gpu.randn(16, 16))
    assert all("peak" in split.reason for split in gpu.report().splits)
    for side in (16, 24):
        replays_as_eager(
            gpu, compiled, fn, gpu.randn(side, side), len(gpu.graphs[0].plan.partitions)
        )


def test_declarations_are_names(monkeypatch):
    monkeypatch.setenv("BRAZE_CAPTURABLE_OPS", "a::b, c")
    assert resolve().capturable_ops == ("a::b", "c")
    for wrong in ("a::b", ["a.b"], [doubled]):
        with pytest.raises(OptionError, match="library::op"):
            resolve(None, {"capturable_ops": wrong})
