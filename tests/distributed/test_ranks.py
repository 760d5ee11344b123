"""`torch.distributed`: each scenario runs on gloo processes over loopback, and on NCCL alone."""

import copy
import datetime
import multiprocessing
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from harness import Engine
from process_groups import join_group
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from benchmarks.links import Link
from benchmarks.overlap import sharded_mlp
from braze.explain.report import Report
from braze.frontend import collectives
from braze.runtime import host

SUMS = {"rtol": 1e-4, "atol": 1e-4}


def own(*shape):
    """Random numbers that differ from rank to rank."""
    return torch.randn(dist.get_world_size(), *shape)[dist.get_rank()]


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def collectives_in(graph):
    steps = filter(collectives.starts, graph.plan.steps)
    return [collectives.name(step.run.target) for step in steps]


def phases(graphs):
    return [graph.phase.value for graph in graphs]


def collectives_match_eager(engine):
    group = dist.group.WORLD

    def fn(x, state):
        turned = (x * 2).t()
        results = (
            funcol.all_reduce(turned, "sum", group),
            funcol.broadcast(turned, 0, group),
            *funcol.all_reduce_coalesced([turned, x.exp()], "max", group),
            funcol.all_gather_tensor(turned.contiguous(), 0, group),
            funcol.reduce_scatter_tensor(x[:, ::2] * 2, "sum", 0, group),
            funcol.all_to_all_single(x + 1, None, None, group),
            funcol.wait_tensor(funcol.all_gather_tensor(state, 0, group)),
        )
        dist.all_reduce(state.mul_(3))
        return [y + 1 for y in results]

    args = own(256, 512), own(1 << 16)
    engine.matches_eager(fn, *args, fallbacks=None)


def ranks_with_different_graphs_agree_on_the_order(engine):
    """On each rank, another of the collectives is ready first, and another is needed first."""
    group, rank = dist.group.WORLD, dist.get_rank()

    def fn(x, w):
        parts = [(x @ w).tanh() @ w if k == rank else x + k for k in range(3)]
        sums = [funcol.all_reduce(part, "sum", group) for part in parts]
        return sums[rank] @ sums[2], sums[1 - rank] * 2

    engine.matches_eager(fn, own(8, 8), own(8, 8), fallbacks=None, **SUMS)


def all_reduces_and_waits_need_no_python(engine):
    def fn(x):
        return funcol.all_reduce(x * 2, "sum", dist.group.WORLD) + 1

    def invoked(compiled, x):
        """How many ops the executor hands to Python."""
        codes = []
        sys.setprofile(lambda frame, event, _: event == "call" and codes.append(frame.f_code))
        try:
            result = compiled(x)
        finally:
            sys.setprofile(None)
        torch.testing.assert_close(result, fn(x))
        return codes.count(host._invoke.__code__)

    (x,), compiled = engine.copies([own(8)]), engine.compile(fn)
    assert invoked(compiled, x) == 0
    if engine.device == "cpu":
        torch._dynamo.reset()
        with Link().installed() as link:
            assert invoked(engine.compile(fn), x) == 2
        assert len(link.carried) == 2  # with eager's


def a_wait_raises_if_a_rank_is_late(engine):
    """Repeated in Python, it would find no work to wait for, and return the rank's own numbers."""
    group = dist.new_group(timeout=datetime.timedelta(seconds=3))
    compiled = engine.compile(lambda x: funcol.all_reduce(x * 2, "sum", group) + 1)
    if dist.get_rank() == 0:
        with pytest.raises(dist.DistBackendError, match=r"wait_tensor(?s:.*)(Timed out|printed)"):
            compiled(own(8))


def buckets_match_eager(engine):
    group, graphs = dist.group.WORLD, []

    def fn(*xs):
        return (
            *(funcol.all_reduce(x, "sum", group) for x in (xs[0].t(), xs[1].sum(), xs[2] * 2)),
            *(funcol.all_reduce((x * 9).long(), "max", group) for x in xs),
            *(funcol.broadcast(x, 0, group) for x in xs),
            *(funcol.all_gather_tensor(x.half(), 0, group) for x in xs),
            *(funcol.reduce_scatter_tensor(x + 1, "sum", 0, group) for x in xs),
        )

    def awaited(*xs):
        return [funcol.wait_tensor(y) for y in fn(*xs)]

    compiled = engine.compile(awaited, graphs, options={"bucket_bytes": 1 << 20})
    engine.agree(compiled, awaited, (own(4, 3), own(2), own(6, 1, 5)))
    assert collectives_in(*graphs) == [
        *("all_reduce", "all_reduce", "broadcast"),
        *("all_gather_into_tensor", "reduce_scatter_tensor"),
    ]


def sharded_training_gathers_and_scatters_in_the_graph(engine):
    """Ranks differ in their batches and budgets, and without buckets one of them is eager."""
    rank, size = dist.get_rank(), dist.get_world_size()
    batches = engine.copies([torch.randn(3 + 400 * k, 16) for k in range(size)])

    def whole_mlp(x, parameters):
        for weight, bias in zip(parameters[::2], parameters[1::2], strict=True):
            x = x + nn.functional.gelu(nn.functional.linear(x, weight, bias))
        return x.square().mean()

    for bucket_bytes, count in ((0, 8), (2 * (16 * 16 + 16) * 4, 2)):
        torch._dynamo.reset()
        parameters = [torch.randn(shape) / 8 for shape in [(16, 16), (16,)] * 4]
        parameters = [p.to(engine.device).requires_grad_() for p in parameters]
        shards = [p.detach().chunk(size)[rank].clone().requires_grad_() for p in parameters]
        options, graphs = (
            {"bucket_bytes": bucket_bytes, "overlap_bytes": (1 << 29, 0, 1, 1)[rank]},
            [],
        )
        is_eager = rank == 3 and not bucket_bytes
        step = sharded_mlp if is_eager else engine.compile(sharded_mlp, graphs, options=options)
        optimizer = torch.optim.SGD([*parameters, *shards], lr=0.05)
        for _ in range(3):
            with Link(latency=1e-3 * rank).installed():
                step(batches[rank], shards).backward()
            sum(whole_mlp(x, parameters) for x in batches).backward()
            optimizer.step()
            optimizer.zero_grad()
            torch.testing.assert_close(shards, [p.chunk(size)[rank] for p in parameters], **SUMS)
        wanted = [["all_gather_into_tensor"] * count, ["reduce_scatter_tensor"] * count]
        assert list(map(collectives_in, graphs)) == ([] if is_eager else wanted)


def experts_exchange_their_tokens(engine):
    """Each rank has one expert, and learns from the data how many tokens it sends and receives."""
    group, rank, size = dist.group.WORLD, dist.get_rank(), dist.get_world_size()

    def mixture(x, choices, expert, shared):
        order = choices.argsort(stable=True)
        counts = (choices[:, None] == torch.arange(size, device=x.device)).sum(0)
        sent, received = (
            counts.tolist(),
            funcol.all_to_all_single(counts, None, None, group).tolist(),
        )
        torch._check(sum(sent) == len(x))
        tokens = funcol.all_to_all_single_autograd(x[order], received, sent, group)
        back = funcol.all_to_all_single_autograd((tokens @ expert).tanh(), sent, received, group)
        return back[order.argsort()] + (x @ shared).relu()

    graphs, xs = [], torch.randn(size, 12, 8).to(engine.device).requires_grad_()
    experts, shared = (torch.randn(size, 8, 8).to(engine.device).requires_grad_() for _ in "es")
    compiled = engine.compile(mixture, graphs)
    for most in (size, size, 1):  # at last, all but one expert get no tokens
        choices = torch.randint(most, (size, 12)).to(engine.device)
        mine = [x[rank].detach().requires_grad_() for x in (xs, experts, shared)]
        got = compiled(mine[0], choices[rank], *mine[1:])
        want = (xs[:, :, None] @ experts[choices]).squeeze(2).tanh() + (xs @ shared).relu()
        torch.testing.assert_close(got, want[rank], **SUMS)
        gradients = torch.autograd.grad(want.square().sum(), (xs, experts, shared))
        torch.testing.assert_close(
            torch.autograd.grad(got.square().sum(), mine), [x[rank] for x in gradients], **SUMS
        )
    assert list(map(collectives_in, graphs)) == [["all_to_all_single"] * n for n in (3, 2)]


def call_with_gradient(fn, x):
    y = fn(x)
    return whole(y), whole(torch.autograd.grad(y.sum(), x)[0])


def assert_sharded_calls_match(engine, fn, shapes):
    """Returns how many graphs there are after each call."""
    mesh, graphs, counts = init_device_mesh(engine.device, (dist.get_world_size(),)), [], []
    compiled = engine.compile(fn, graphs)
    for shape in shapes:
        x = torch.randn(shape).to(engine.device).requires_grad_()
        sharded = distribute_tensor(x.detach(), mesh, [Shard(0)]).requires_grad_()
        torch._dynamo.mark_dynamic(sharded, [0, 1])
        got, want = call_with_gradient(compiled, sharded), call_with_gradient(fn, x)
        torch.testing.assert_close(got, want, **SUMS)
        counts.append(len(graphs))
    assert phases(graphs) == ["forward", "backward"] * (len(graphs) // 2)
    return counts


def a_sharded_function_compiles_once_for_all_sizes(engine):
    def fn(x):
        y = (x * x).sin() + x.sum(1, keepdim=True)
        return y.redistribute(placements=[Replicate()]) * 2 if isinstance(y, DTensor) else y * 2

    assert assert_sharded_calls_match(engine, fn, [(4, 4), (6, 8), (10, 10)]) == [2, 2, 2]


def a_branch_on_a_size_recompiles_only_when_it_flips(engine):
    def fn(x):
        return x.sin() if x.shape[0] > 7 else x.cos()

    shapes = [(4, 4), (6, 8), (10, 10), (12, 6), (4, 6)]
    assert assert_sharded_calls_match(engine, fn, shapes) == [2, 2, 4, 4, 4]


class Mlp(nn.Module):
    def __init__(self, engine, width=32):
        super().__init__()
        self.up, self.down = nn.Linear(16, width), nn.Linear(width, 16)
        self.to(engine.device)

    def forward(self, x):
        return self.down(nn.functional.gelu(self.up(x)))


def assert_gradients_match(model, reference):
    got, want = ([whole(p.grad) for p in m.parameters()] for m in (model, reference))
    torch.testing.assert_close(got, want, **SUMS)


def a_parallel_mlp_on_a_2d_mesh_takes_any_batch(engine):
    side = round(dist.get_world_size() ** 0.5)
    mesh = init_device_mesh(engine.device, (side, side), mesh_dim_names=("data", "tensor"))
    reference, graphs = Mlp(engine), []
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    model = parallelize_module(copy.deepcopy(reference), mesh["tensor"], plan)
    compiled = engine.compile(model, graphs)
    for rows in (20, 5, 100, 33):
        x = torch.randn(side, rows, 16)[mesh["data"].get_local_rank()].to(engine.device)
        torch._dynamo.mark_dynamic(x, 0, min=5, max=100)
        got, want = compiled(x), reference(x)
        torch.testing.assert_close(got, want, **SUMS)
        (got.square().mean() + want.square().mean()).backward()
    assert_gradients_match(model, reference)
    assert phases(graphs) == ["forward", "backward"]


def assert_trains_like_one_process(engine, compiled, model, reference, graphs):
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.01) for m in (model, reference)]
    for rows in (4, 4, 7):
        x = torch.randn(dist.get_world_size(), rows, 16).to(engine.device)
        compiled(x[dist.get_rank()]).square().mean().backward()
        reference(x).square().mean().backward()
        assert_gradients_match(model, reference)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert "backward" in phases(graphs) and Report.of(graphs).kernels


def ddp_trains_with_a_graph_per_bucket(engine):
    reference, graphs = Mlp(engine, width=20_000), []
    model = nn.parallel.DistributedDataParallel(copy.deepcopy(reference), bucket_cap_mb=1)
    compiled = engine.compile(model, graphs, fullgraph=False)
    assert_trains_like_one_process(engine, compiled, model, reference, graphs)
    assert phases(graphs).count("forward") > 2


def fsdp2_trains_compiled_blocks(engine):
    reference, graphs = nn.Sequential(Mlp(engine), Mlp(engine)), []
    model, mesh = (
        copy.deepcopy(reference),
        init_device_mesh(engine.device, (dist.get_world_size(),)),
    )
    for block in model:
        block.compile(backend=engine.backend(graphs.append))
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    assert_trains_like_one_process(engine, model, model, reference, graphs)


def sharded_blocks_may_have_unused_and_earlier_results(engine):
    class Block(Mlp):
        def forward(self, x):
            hidden = self.up(x)
            return hidden, self.down(hidden.tanh())

    mesh, graphs = init_device_mesh(engine.device, (dist.get_world_size(),)), []
    reference, x = Block(engine), torch.randn(4, 16).to(engine.device)
    model = copy.deepcopy(reference)
    model.compile(backend=engine.backend(graphs.append))
    fully_shard(model, mesh=mesh)
    sum(y.square().sum() for each in (model, reference) for y in each(x)).backward()
    assert_gradients_match(model, reference)
    assert phases(graphs) == ["forward", "backward"]

    def roots(a, b):
        return (a + 1).sqrt(), b.sqrt().redistribute(placements=[Replicate()])

    zeros = torch.zeros(4, 4, device=engine.device)
    a, b = (distribute_tensor(zeros, mesh, [Shard(0)]).requires_grad_() for _ in "ab")
    engine.compile(roots)(a, b)[0].sum().backward()
    torch.testing.assert_close((whole(a.grad), b.grad), (zeros + 0.5, None))


PROCESSES = {
    collectives_match_eager: 2,
    all_reduces_and_waits_need_no_python: 2,
    a_wait_raises_if_a_rank_is_late: 2,
    buckets_match_eager: 2,
    sharded_training_gathers_and_scatters_in_the_graph: 4,
    experts_exchange_their_tokens: 4,
    ranks_with_different_graphs_agree_on_the_order: 2,
    a_sharded_function_compiles_once_for_all_sizes: 2,
    a_branch_on_a_size_recompiles_only_when_it_flips: 2,
    a_parallel_mlp_on_a_2d_mesh_takes_any_batch: 4,
    ddp_trains_with_a_graph_per_bucket: 2,
    fsdp2_trains_compiled_blocks: 2,
    sharded_blocks_may_have_unused_and_earlier_results: 2,
}
QUICK = (
    collectives_match_eager,
    all_reduces_and_waits_need_no_python,
    buckets_match_eager,
    a_sharded_function_compiles_once_for_all_sizes,
    ddp_trains_with_a_graph_per_bucket,
)


def run_rank(rank, scenario, folder):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    join_group("gloo", folder, rank, PROCESSES[scenario])
    scenario(Engine("c"))
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize(
    "scenario",
    [fn if fn in QUICK else pytest.param(fn, marks=pytest.mark.slow) for fn in PROCESSES],
)
def test_on_gloo(scenario, tmp_path):
    heavy = ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor.parallel"]
    multiprocessing.set_forkserver_preload([*heavy, "braze"])  # imported once, not per rank
    torch.multiprocessing.start_processes(
        run_rank, (scenario, tmp_path), PROCESSES[scenario], start_method="forkserver"
    )


@pytest.fixture(scope="module")
def nccl(tmp_path_factory):
    torch.cuda.set_device(0)
    join_group("nccl", tmp_path_factory.mktemp("nccl"), 0, 1)
    yield
    dist.destroy_process_group()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "scenario", [x for x in PROCESSES if x is not a_wait_raises_if_a_rank_is_late]
)
def test_on_nccl(scenario, nccl):
    scenario(Engine("cuda"))
