"""CUDA graphs that hold collectives, in a group of one: on the mock driver, and on NCCL."""

# ruff: noqa: F811
import gc

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from process_groups import join_group
from replaying import STEADY, chain, close, gpu, on_gpu, on_mock  # noqa: F401

from benchmarks.overlap import sharded_mlp
from braze.frontend import collectives

DECLARED = {"capturable_ops": ["_c10d_functional"]}


@pytest.fixture
def group(gpu, tmp_path, monkeypatch):
    join_group("gloo" if gpu.driver else "nccl", tmp_path, 0, 1)
    if gpu.driver:
        monkeypatch.setattr(collectives, "nccl_groups", lambda: [dist.group.WORLD.group_name])
    with gpu.counting() as counts:
        yield dist.group.WORLD
        torch.compiler.reset()
        gc.collect()
    assert counts.kept <= 0, "NCCL would wait forever for the graphs that hold its work"
    dist.destroy_process_group()


def every_kind(x, w):
    group = dist.group.WORLD
    gathered = funcol.all_gather_tensor(w * 2, 0, group)
    total = funcol.all_reduce(chain(x, w), "sum", group)
    swapped = funcol.all_to_all_single(chain(x, gathered) + total, None, None, group)
    return funcol.wait_tensor(funcol.reduce_scatter_tensor(swapped.sin(), "sum", 0, group))


def recorded_collectives(gpu):
    """For each collective and wait, whether a partition has it."""
    plans = [graph.plan for graph in gpu.graphs]
    return [
        any(k in partition.steps for partition in plan.partitions)
        for plan in plans
        for k, step in enumerate(plan.steps)
        if collectives.starts(step) or collectives.waits(step)
    ]


def assert_follows_its_input(gpu, compiled, fn, x, w):
    inputs = [gpu.randn(*x.shape) for _ in range(STEADY)]
    kept = [compiled(x.copy_(each), w) for each in inputs]
    close(kept, [fn(each, w) for each in inputs])


def test_declared_collectives_are_replayed_with_their_waits(gpu, group):
    compiled, x, w = gpu.compile(every_kind, options=DECLARED), gpu.randn(8, 8), gpu.randn(8, 8)
    gpu.settle(lambda: compiled(x, w))
    assert recorded_collectives(gpu) == [True] * 8
    with gpu.counting() as counts:
        got = compiled(x.copy_(gpu.randn(8, 8)), w)
    assert counts.replayed == 1
    close(got, every_kind(x, w))
    assert_follows_its_input(gpu, compiled, every_kind, x, w)


def test_sharded_training_is_replayed(gpu, group):
    compiled, x = gpu.compile(sharded_mlp, options=DECLARED), gpu.randn(8, 16)
    shards = [gpu.randn(*shape, grad=True) for shape in [(16, 16), (16,)] * 2]

    def step(fn):
        return [gradient.cpu().clone() for gradient in torch.autograd.grad(fn(x, shards), shards)]

    for _ in range(2 * STEADY):
        step(compiled)
    x.copy_(gpu.randn(8, 16))
    with gpu.counting() as counts:
        got = step(compiled)
    assert counts.replayed >= 2 and recorded_collectives(gpu) == [True] * 16
    close(got, step(sharded_mlp))


@on_mock
def test_a_collective_is_recorded_only_if_declared_and_on_nccl(gpu, group, monkeypatch):
    x, w = gpu.randn(8, 8), gpu.randn(8, 8)
    gpu.compile(every_kind)(x, w)
    monkeypatch.setattr(collectives, "nccl_groups", list)
    gpu.compile(every_kind, options=DECLARED)(x, w)
    assert recorded_collectives(gpu) == [False] * 16


@on_mock
def test_a_split_between_a_collective_and_its_wait_leaves_both_out(gpu, group):
    def fn(x, w):
        total = funcol.all_reduce(chain(x, w), "sum", group)
        return chain(torch.fft.fft(x).real + 1, w) @ total

    compiled, x, w = gpu.compile(fn, options=DECLARED), gpu.randn(8, 8), gpu.randn(8, 8)
    assert_follows_its_input(gpu, compiled, fn, x, w)
    assert recorded_collectives(gpu) == [False] * 2 and gpu.graphs[0].plan.partitions


@on_mock
def test_after_a_failed_capture_the_collectives_just_run(gpu, group):
    gpu.driver.refuses = "capture"
    compiled, x, w = gpu.compile(every_kind, options=DECLARED), gpu.randn(8, 8), gpu.randn(8, 8)
    want = every_kind(x, w)
    with gpu.counting() as counts:
        for _ in range(STEADY):
            close(compiled(x, w), want)
    assert counts.recorded == 0


@on_gpu
def test_the_users_own_graph_holds_collectives_that_are_not_declared(gpu, group):
    compiled, x, w = gpu.compile(every_kind), gpu.randn(8, 8), gpu.randn(8, 8)
    with gpu.new_stream():
        compiled(x, w)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        result = compiled(x, w)
    x.copy_(gpu.randn(8, 8))
    graph.replay()
    close(result, every_kind(x, w))
