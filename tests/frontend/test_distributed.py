"""`torch.distributed`: each scenario runs on gloo processes over loopback, and on NCCL alone."""

import copy
import datetime
import multiprocessing
import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from harness import Engine
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from braze.explain.report import Report
from braze.ir.kernel import Launch

SUMS = {"rtol": 1e-4, "atol": 1e-4}


def own(*shape):
    """Random numbers that differ from rank to rank."""
    return torch.randn(dist.get_world_size(), *shape)[dist.get_rank()]


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def outline(graph):
    """The ops that run outside kernels, in order."""
    calls = [step for step in graph.plan.steps if not isinstance(step, Launch)]
    return [call.origins[-1].op.split(".")[1] for call in calls]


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


def collectives_are_issued_early_and_awaited_late(engine):
    group = dist.group.WORLD

    def reduce_beside_other_work(x, w):
        partial, before = x @ w, torch.bmm(x[None], x[None])
        total = funcol.all_reduce(partial, "sum", group).relu()
        return total + torch.addmm(x, x, before[0])

    def gather_each_layer(x, *shards):
        for shard in shards:
            x = x @ funcol.all_gather_tensor(shard, 0, group)
        return x

    def outline_of(fn, *args):
        graphs = []
        torch.testing.assert_close(engine.compile(fn, graphs)(*args), fn(*args), **SUMS)
        return " ".join(outline(*graphs)).replace("_into_tensor", "").replace("_tensor", "")

    x, shards = engine.copies([own(8, 8), own(3, 8 // dist.get_world_size(), 8)])
    assert outline_of(reduce_beside_other_work, x, x.t()) == "mm all_reduce bmm addmm wait"
    assert outline_of(gather_each_layer, x, *shards) == (
        "all_gather all_gather wait mm all_gather wait mm wait mm"
    )


def ranks_with_different_graphs_agree_on_the_order(engine):
    """On each rank, another of the collectives is ready first, and another is needed first."""
    group, rank = dist.group.WORLD, dist.get_rank()

    def fn(x, w):
        parts = [(x @ w).tanh() @ w if k == rank else x + k for k in range(3)]
        sums = [funcol.all_reduce(part, "sum", group) for part in parts]
        return sums[rank] @ sums[2], sums[1 - rank] * 2

    engine.matches_eager(fn, own(8, 8), own(8, 8), fallbacks=None, **SUMS)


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
    collectives_are_issued_early_and_awaited_late: 2,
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
    collectives_are_issued_early_and_awaited_late,
    a_sharded_function_compiles_once_for_all_sizes,
    ddp_trains_with_a_graph_per_bucket,
)


def join_group(backend, folder, rank, size):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    store, timeout = dist.FileStore(str(folder / "store"), size), datetime.timedelta(minutes=3)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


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
@pytest.mark.parametrize("scenario", PROCESSES)
def test_on_nccl(scenario, nccl):
    scenario(Engine("cuda"))
