"""CUDA graphs replay a steady loop, and nothing but its speed shows that."""

# ruff: noqa: F811
import functools
import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from mock_driver import GREEN, OTHER_GPUS, PRIMARY
from replaying import STEADY, Counts, chain, close, gpu, on_gpu, on_mock  # noqa: F401
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from braze.matmul import Vendor
from braze.memory import pace

RECORDINGS = 32  # that a partition keeps
UNDECLARED = "it is a custom op that capturable_ops does not name"
VENDOR = {"matmul_provider": lambda *_: [Vendor()]}


def chain_of_vectors(x, w):
    """The library allocates these products."""
    for _ in range(4):
        x = torch.tanh(torch.addmv(x, w, x))
    return x


@pytest.mark.parametrize(("fn", "shape"), [(chain, (8, 16)), (chain_of_vectors, (16,))])
def test_a_steady_loop_is_one_replay_that_sees_new_data(gpu, fn, shape):
    x, w, compiled = gpu.randn(*shape), gpu.randn(16, 16), gpu.compile(fn)
    first = compiled(x, w).clone()
    gpu.settle(lambda: compiled(x, w))
    assert torch.equal(compiled(x, w), first)
    for _ in range(3):
        x.normal_(), w.mul_(-0.9)
        close(compiled(x, w), fn(x, w))


@on_mock
@pytest.mark.parametrize(
    ("callers", "used"),
    [(PRIMARY, PRIMARY), (GREEN, GREEN), (OTHER_GPUS, PRIMARY)],
    ids=["primary", "green", "another GPU's"],
)
def test_a_call_runs_in_the_callers_context_and_leaves_it_current(gpu, callers, used):
    x, w, compiled = gpu.randn(8, 16), gpu.randn(16, 16), gpu.compile(chain)
    gpu.driver.thread.context = callers
    gpu.settle(lambda: compiled(x, w), replays=used == PRIMARY)
    assert (set(gpu.driver.contexts), gpu.driver.thread.context) == ({used}, callers)


@on_mock
@pytest.mark.parametrize(("device", "left"), [(0, PRIMARY), (1, 0)])
def test_a_thread_with_no_context_keeps_only_that_of_its_own_device(gpu, device, left):
    x, w, compiled = gpu.randn(8, 16), gpu.randn(16, 16), gpu.compile(chain)
    gpu.driver.thread.device = device
    gpu.settle(lambda: compiled(x, w))
    assert (set(gpu.driver.contexts), gpu.driver.thread.context) == ({PRIMARY}, left)


@on_mock
def test_nothing_is_recorded_for_a_green_contexts_stream(gpu):
    x, w, compiled = gpu.randn(8, 16), gpu.randn(16, 16), gpu.compile(chain)
    with gpu.new_stream():
        gpu.driver.green_streams.add(gpu.driver.thread.stream)
        gpu.settle(lambda: compiled(x, w), replays=0)


@on_mock
@pytest.mark.parametrize("overlaps", [False, True])
def test_only_a_kernel_that_waits_by_itself_is_launched_early(gpu, overlaps):
    gpu.driver.overlaps = overlaps
    x, w, compiled = gpu.randn(8, 16), gpu.randn(16, 16), gpu.compile(chain)
    gpu.settle(lambda: compiled(x, w))
    close(compiled(x.normal_(), w), chain(x, w))
    assert set(gpu.driver.attributes) == ({(6, 1)} if overlaps else set())


def test_steps_that_share_a_kernel_are_replayed_at_their_own_offsets(gpu):
    def fn(xs, h, w):
        for t in range(6):
            h = torch.tanh(h @ w + xs[t] - xs[5 - t] * 0.5)
        return h

    xs, h, w, compiled = gpu.randn(6, 8, 16), gpu.randn(8, 16), gpu.randn(16, 16), gpu.compile(fn)
    gpu.settle(lambda: compiled(xs, h, w))
    close(compiled(xs.normal_(), h, w), fn(xs, h, w))


def test_results_are_never_overwritten(gpu):
    x, w, compiled = gpu.randn(8, 16), gpu.randn(16, 16), gpu.compile(chain)
    gpu.settle(lambda: compiled(x, w))
    inputs = [gpu.randn(8, 16) for _ in range(20)]
    results = [compiled(x.copy_(each), w) for each in inputs]
    close(results, [chain(each, w) for each in inputs])


def test_only_the_steps_that_touch_new_addresses_run_directly(gpu):
    def fn(x, w):
        return chain(x, w).sum(0)

    w, compiled, inputs = gpu.randn(16, 16), gpu.compile(fn), gpu.randn(40, 8, 16)
    with gpu.counting() as counts:
        kept = [(copy := x.clone(), compiled(copy, w)) for x in inputs]
    assert counts.recorded <= 2
    assert counts.replayed >= 30
    close(kept, [(x, fn(x, w)) for x in inputs])


@on_mock
def test_one_odd_call_records_nothing_but_a_lasting_change_does(gpu):
    x, w, compiled = gpu.randn(8, 16), gpu.randn(16, 16), gpu.compile(chain)
    others = [x.clone(), x.clone()]
    for _ in range(2):
        gpu.settle(lambda: compiled(x, w))
    with gpu.counting() as counts:
        compiled(others[0], w)
    assert counts.recorded == 0
    with gpu.counting() as counts:
        compiled(others[1], w)
    assert counts.recorded >= 1


def test_a_replaced_weight_is_seen(gpu):
    x, w, compiled = gpu.randn(8, 16), gpu.randn(16, 16), gpu.compile(chain)
    gpu.settle(lambda: compiled(x, w))
    w.data = gpu.randn(16, 16)
    close(compiled(x, w), chain(x, w))


def test_an_input_is_mutated_once_per_call(gpu):
    def fn(x, w, total):
        total.add_(chain(x, w))

    x, w, compiled = gpu.randn(8, 16), gpu.randn(16, 16), gpu.compile(fn)
    total = torch.zeros_like(x)
    gpu.settle(lambda: compiled(x, w, total))
    close(total, chain(x, w) * (STEADY + 4))


def test_random_ops_draw_afresh_and_follow_the_seed(gpu):
    def fn(x, w):
        return chain(chain(x, w) + torch.rand_like(x), w)

    x, w, compiled = gpu.randn(8, 16), gpu.randn(16, 16), gpu.compile(fn)

    def draws():
        torch.manual_seed(1)
        return [compiled(x, w).tolist() for _ in range(3)]

    direct = draws()
    gpu.settle(lambda: compiled(x, w))
    assert draws() == direct
    assert direct[0] != direct[1] != direct[2]


def test_gradients_accumulate_over_several_live_forwards(gpu):
    inputs, w = [gpu.randn(8, 16) for _ in range(3)], gpu.randn(16, 16, grad=True)
    compiled = gpu.compile(chain)

    def gradient(fn):
        w.grad = None
        for output in [fn(x, w) for x in inputs]:
            output.sum().backward()
        return w.grad.cpu().clone()

    with gpu.counting() as counts:
        for _ in range(STEADY):
            w.detach().mul_(-1)
            close(gradient(compiled), gradient(chain))
    assert counts.replayed >= 12


def test_sizes_and_numbers_are_part_of_the_key(gpu):
    def fn(x, w, shift):
        return chain(x + shift, w)

    x, w, compiled = gpu.randn(12, 16), gpu.randn(16, 16), gpu.compile(fn, dynamic=True)
    for rows, shift in [(9, 2), (5, 2), (5, -2)]:
        with gpu.counting() as counts:
            for _ in range(STEADY):
                close(compiled(x[:rows], w, shift), fn(x[:rows], w, shift))
        assert counts.replayed
    assert len(gpu.graphs) == 1


def test_a_size_that_only_a_library_reads_is_part_of_the_key(gpu):
    def fn(a, b, w):
        return chain(a @ b, w)

    storage, b, w = gpu.randn(8 * 12), gpu.randn(12, 16), gpu.randn(16, 16)
    compiled = gpu.compile(fn, options=VENDOR)
    for depth in (12, 5):
        args = storage[: 8 * depth].view(8, depth).detach(), b[:depth].detach(), w
        torch._dynamo.mark_dynamic(args[0], 1)
        torch._dynamo.mark_dynamic(args[1], 0)
        with gpu.counting() as counts:
            for _ in range(STEADY):
                close(compiled(*args), fn(*args))
        assert counts.replayed
    assert len(gpu.graphs) == 1


def test_recordings_are_bounded_while_sizes_keep_changing(gpu):
    x, w, compiled = gpu.randn(400, 16), gpu.randn(16, 16), gpu.compile(chain, dynamic=True)
    with gpu.counting() as counts:
        for rows in range(17, 167):
            for _ in range(6):
                got = compiled(x[:rows], w)
            close(got, chain(x[:rows], w))
    assert RECORDINGS < counts.recorded < 60
    assert counts.kept == RECORDINGS


def test_recordings_go_with_their_function(gpu):
    x, w, compiled = gpu.randn(8, 16), gpu.randn(16, 16), gpu.compile(chain)
    with gpu.counting() as counts:
        gpu.settle(lambda: compiled(x, w))
        torch._dynamo.reset()
        gc.collect()
    assert (counts.recorded, counts.kept) == (1, 0)


def test_threads_with_streams_of_their_own(gpu):
    """With `fullgraph`, threads leave torch 2.11 skipping frames for the rest of the process."""
    w, compiled = gpu.randn(16, 16), gpu.compile(chain, fullgraph=False)
    compiled(gpu.randn(8, 16), w)

    def work(x):
        with gpu.new_stream():
            total = torch.zeros_like(x)
            for _ in range(30):
                total += compiled(x, w)
        return total / 30

    inputs = [gpu.randn(8, 16) for _ in range(4)]
    with gpu.counting() as counts, ThreadPoolExecutor(4) as pool:
        close(list(pool.map(work, inputs)), [chain(x, w) for x in inputs])
    assert counts.replayed >= 40


def test_a_changed_setting_is_seen(gpu):
    x, w, compiled = gpu.randn(16), gpu.randn(16, 16), gpu.compile(chain_of_vectors)
    gpu.settle(lambda: compiled(x, w))
    with torch.backends.cudnn.flags(enabled=False), gpu.counting() as counts:
        compiled(x, w)
    assert counts.replayed == 0


def test_what_a_dispatch_mode_raises_in_an_op_arrives_as_it_is(gpu):
    class Refusing(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten._cdist_backward.default:
                raise LookupError("no distances")
            return op(*args, **kwargs or {})

    loss = gpu.compile(lambda x: torch.cdist(x, x * 2, p=3.0).sum())(gpu.randn(8, 16, grad=True))
    with Refusing(), pytest.raises(LookupError, match="no distances"):
        loss.backward()


def test_a_dispatch_mode_sees_every_library_call(gpu):
    x, w = gpu.randn(8, 16), gpu.randn(16, 16, grad=True)
    compiled = gpu.compile(chain, options=VENDOR)
    loss = compiled(x, w).sum()

    def backward():
        torch.autograd.grad(loss, w, retain_graph=True)

    with gpu.counting() as counts:
        for _ in range(STEADY):
            backward()
    assert counts.replayed
    with FlopCounterMode(display=False):
        gpu.settle(backward, replays=0)


@pytest.mark.parametrize(
    "settings", [{"options": {"cuda_graphs": False}}, {"mode": "max-autotune-no-cudagraphs"}]
)
def test_they_can_be_turned_off(gpu, settings):
    def products(x, w):
        return x @ w @ w @ w @ w

    x, w = gpu.randn(8, 16), gpu.randn(16, 16)
    compiled = gpu.compile(products, **settings)
    gpu.settle(lambda: compiled(x, w), replays=0)
    assert gpu.report().partitions == 0


@torch.library.custom_op("test_cuda_graphs::noted", mutates_args=())
def noted(x: torch.Tensor) -> torch.Tensor:
    notes.append(x.sum().item())
    return x.clone()


noted.register_fake(torch.empty_like)
notes = []


def test_python_splits_a_graph_and_runs_every_time(gpu, log):
    def fn(x, w):
        return chain(noted(chain(x, w)), w)

    x, w, compiled = gpu.randn(8, 16), gpu.randn(16, 16), gpu.compile(fn)
    notes.clear()
    with gpu.counting() as counts:
        results = [compiled(x, w).tolist() for _ in range(STEADY)]
    assert len(notes) == STEADY
    assert counts.replayed >= STEADY
    close(results[-1], fn(x, w).tolist())
    (split,) = gpu.report().splits
    assert (gpu.report().partitions, split.reason) == (2, UNDECLARED)
    for text in (log.getvalue(), gpu.report().details()):
        assert "return chain(noted(chain(x, w)), w)" in text
        assert f"because {UNDECLARED}" in text


def test_branches_are_recorded_one_by_one(gpu):
    def fn(x, w):
        return torch.cond(x.sum() > 0, chain, lambda x, w: -chain(x, w), (x, w))

    x, w, compiled = gpu.randn(8, 16), gpu.randn(16, 16), gpu.compile(fn)
    with gpu.counting() as counts:
        for _ in range(2 * STEADY):
            x.neg_()
            close(compiled(x, w), chain(x, w) * x.sum().sign())
    assert counts.replayed >= STEADY
    assert "it is control flow" in {split.reason for split in gpu.report().splits}


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_result_that_a_library_allocates_is_copied_if_it_must_outlive_the_replay(gpu, dynamic):
    def fn(x, w):
        return torch.addmv(x, w, chain_of_vectors(x, w))

    x, w, compiled = gpu.randn(16), gpu.randn(16, 16), gpu.compile(fn, dynamic=dynamic)
    gpu.settle(lambda: compiled(x, w))
    close([compiled(x.neg_(), w) for _ in range(4)], [fn(x.neg_(), w) for _ in range(4)])
    assert not gpu.report().splits


def test_sizes_too_large_to_record_keep_the_librarys_result_uncopied(gpu, monkeypatch):
    def fn(x, w, v):
        y = torch.addmv(x, w, v)
        return y, y + 1

    gpu_time = pace.gpu_time
    monkeypatch.setattr(pace, "gpu_time", lambda *step: gpu_time(*step) * 1024)
    compiled, v = gpu.compile(fn, dynamic=True), gpu.randn(4)
    for rows, replays in [(16, 1), (1 << 15, 0), (16, 1)]:
        x, w = gpu.randn(1).expand(rows).contiguous(), v.expand(rows, 4).contiguous()
        if replays:
            gpu.settle(functools.partial(compiled, x, w, v))
        elif gpu.driver:
            gpu.driver.copies = 0
        close([each[-99:] for each in compiled(x, w, v)], [each[-99:] for each in fn(x, w, v)])
        assert not gpu.driver or bool(gpu.driver.copies) == bool(replays)
    assert len(gpu.graphs) == 1


def test_the_whole_call_decides_whether_large_steps_are_recorded(gpu):
    """Each product keeps the GPU busy, but all three do not make up for what follows a split."""

    def fn(x, small, w):
        return x @ w @ w @ w, chain(chain(noted(small), w), w)

    args = gpu.randn(3 << 20, 4), gpu.randn(8, 4), gpu.randn(4, 4)
    gpu.compile(fn, options=VENDOR)(*args)
    assert not any("busy" in split.reason for split in gpu.report().splits)


def test_nothing_is_recorded_where_the_gpu_is_the_limit(gpu):
    def fn(x, w):
        return x @ w @ w @ w

    large, w = gpu.randn(1 << 22, 4), gpu.randn(4, 4)
    gpu.compile(fn)(large, w)
    assert gpu.report().partitions == 0
    assert ["busy" in split.reason for split in gpu.report().splits] == [True]
    torch._dynamo.reset()
    compiled = gpu.compile(fn, dynamic=True)
    gpu.settle(lambda: compiled(large[:8], w))
    gpu.settle(lambda: compiled(large, w), replays=0)


def test_library_calls_are_slow_to_start_and_so_are_recorded_even_at_32_mb(gpu):
    def fn(x, w):
        """All are returned, or the peak of memory would split the steps."""
        return (y := x @ w), (z := y @ w), z @ w

    x, w = gpu.randn(1 << 20, 4), gpu.randn(4, 4)
    compiled = gpu.compile(fn, options=VENDOR)
    gpu.settle(lambda: compiled(x, w))
    close(compiled(x, w), fn(x, w))


def test_a_backward_pass_still_frees_as_it_goes(gpu):
    def fn(x, weights):
        for w in weights:
            x = torch.tanh(x @ w)
        return x

    x, *weights = (torch.randn(512, 512).div(32).requires_grad_() for _ in range(9))
    gpu.engine.agree(gpu.compile(fn), fn, (x, weights), rtol=1e-4, atol=1e-4)
    assert any("peak" in split.reason for split in gpu.report().splits)
    backward = gpu.graphs[-1].plan.interface
    assert (len(backward.given), len(backward.borrowed)) == (18, 11)  # all but seven activations


@on_mock
@pytest.mark.parametrize("refused", ["capture", "library"])
def test_a_failed_recording_changes_nothing_and_is_not_repeated(gpu, refused):
    def fn(x, w):
        return chain(chain_of_vectors(x, w).expand(8, 16) * 2, w)

    x, w, compiled = gpu.randn(16), gpu.randn(16, 16), gpu.compile(fn)
    gpu.driver.refuses = refused
    for _ in range(STEADY):
        close(compiled(x.neg_(), w), fn(x, w))
    gpu.driver.refuses = None
    others = int(refused == "library")  # the steps that do not call it are recorded after all
    gpu.settle(lambda: compiled(x, w), replays=others)
    assert len(gpu.driver.graphs) == others


def test_the_users_own_capture_gets_plain_launches(gpu):
    x, w, compiled = gpu.randn(8, 16), gpu.randn(16, 16), gpu.compile(chain)
    with gpu.new_stream():
        gpu.settle(lambda: compiled(x, w))
        with gpu.counting() as counts:
            if gpu.driver:
                work = gpu.driver.captures[gpu.driver.thread.stream] = []
                compiled(x, w)
                assert len(work) == 8
            else:
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    result = compiled(x, w)
                x.neg_()
                graph.replay()
                close(result, chain(x, w))
    assert counts == Counts()


def convolve_and_attend(x, w):
    for _ in range(2):
        x = F.conv2d(x, w, padding=1).tanh()
        x = F.scaled_dot_product_attention(x, x, x) * 2
    return x


@on_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_memory_of_libraries_survives_an_emptied_cache(gpu, dtype):
    x, w = gpu.randn(2, 8, 64, 64, dtype=dtype), gpu.randn(8, 8, 3, 3, dtype=dtype)
    compiled = gpu.compile(convolve_and_attend)
    first = compiled(x, w).cpu()
    gpu.settle(lambda: compiled(x, w))
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    bystanders = [torch.zeros(1 << n, device="cuda") for n in range(10, 24)]
    with gpu.counting() as counts:
        assert all(torch.equal(compiled(x, w).cpu(), first) for _ in range(STEADY))
    assert counts.replayed
    assert not any(tensor.any() for tensor in bystanders)


@on_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_convolutions_and_attention_are_trained_alike(gpu, dtype):
    x, w = gpu.randn(2, 8, 64, 64, dtype=dtype), gpu.randn(8, 8, 3, 3, dtype=dtype, grad=True)
    compiled = gpu.compile(convolve_and_attend)

    def gradient():
        return torch.autograd.grad(compiled(x, w).sum(), w)[0].float().cpu()

    first = gradient()
    with gpu.counting() as counts:
        for _ in range(STEADY):
            assert_close(gradient(), first, rtol=0.02, atol=0.02 * first.abs().max().item())
    assert counts.replayed
    assert all("peak" in split.reason for split in gpu.report().splits)


@on_gpu
@pytest.mark.parametrize("backend", ["CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION"])
def test_attention_with_dropout_draws_afresh_and_trains_with_its_own_mask(gpu, backend):
    def fn(x, w):
        q = torch.tanh(x @ w)
        return torch.tanh(F.scaled_dot_product_attention(q, q, q, dropout_p=0.5) @ w) @ w

    x = gpu.randn(2, 4, 128, 64, dtype=torch.bfloat16)
    w = gpu.randn(64, 64, dtype=torch.bfloat16, grad=True)

    def steps(fn):
        torch.manual_seed(1)
        found = []
        for _ in range(STEADY + 4):
            y = fn(x, w)
            found.append([z.float().cpu() for z in (y, *torch.autograd.grad(y.square().sum(), w))])
            del y
        return found

    with sdpa_kernel(getattr(SDPBackend, backend)), gpu.counting() as counts:
        got, want = steps(gpu.compile(fn, options={"eager_random": True})), steps(fn)
    assert counts.replayed
    assert not torch.equal(got[-1][0], got[-2][0])
    for ours, eagers in zip(tree_leaves(got), tree_leaves(want), strict=True):
        assert (ours - eagers).norm() < 0.03 * eagers.norm()


@on_gpu
def test_a_convolutional_network_trains_as_in_eager_and_takes_no_more_memory(gpu):
    def block(groups):
        return nn.Conv2d(64, 64, 3, padding=1, groups=groups), nn.BatchNorm2d(64), nn.SiLU()

    model = nn.Sequential(*(layer for groups in (1, 64, 4) * 2 for layer in block(groups))).cuda()
    x, parameters = gpu.randn(16, 64, 48, 48), list(model.parameters())

    def gradients(fn):
        return [each.cpu() for each in torch.autograd.grad(fn(x).square().mean(), parameters)]

    def peak(fn):
        for _ in range(STEADY):
            gradients(fn)
        torch.cuda.reset_peak_memory_stats()
        gradients(fn)
        return torch.cuda.max_memory_allocated()

    direct = peak(gpu.compile(model, options={"cuda_graphs": False}))
    torch._dynamo.reset()
    compiled = gpu.compile(model)
    assert peak(compiled) <= direct + (8 << 20)
    with gpu.counting() as counts:
        for _ in range(3):
            x.normal_()
            assert_close(gradients(compiled), gradients(model), rtol=1e-2, atol=1e-4)
    assert counts.replayed


@on_gpu
def test_a_replay_follows_cudnns_precision(gpu):
    x, w = gpu.randn(2, 64, 32, 32), gpu.randn(64, 64, 3, 3)
    compiled = gpu.compile(lambda x, w: F.conv2d(F.conv2d(x, w).sin(), w).sin())
    exact = compiled(x, w).cpu()
    gpu.settle(lambda: compiled(x, w))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        rounded = [compiled(x, w).cpu() for _ in range(STEADY)]
    assert torch.equal(rounded[0], rounded[-1])
    assert not torch.equal(rounded[0], exact)
    assert torch.equal(compiled(x, w).cpu(), exact)


@on_gpu
def test_a_recording_gives_back_its_cublas_workspace_and_no_other(gpu):
    x, w = gpu.randn(8, 1024), gpu.randn(1024, 1024) / 8
    compiled = gpu.compile(chain, options=VENDOR)
    first = compiled(x, w).cpu()
    torch.cuda.reset_peak_memory_stats()
    compiled(x, w)
    before = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
    gpu.settle(lambda: compiled(x, w))
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    compiled(x, w)
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == before
    assert all(torch.equal(compiled(x, w).cpu(), first) for _ in range(STEADY))


@on_gpu
def test_steps_on_the_cpu_split_a_graph(gpu):
    def fn(x, w):
        return chain(chain(x, w).cpu().cos().cuda(), w)

    x, w, compiled = gpu.randn(8, 16), gpu.randn(16, 16), gpu.compile(fn)
    for _ in range(STEADY):
        close(compiled(x.neg_(), w), fn(x, w))
    reasons = {split.reason for split in gpu.report().splits}
    assert reasons == {"it moves data between devices", "it runs on the CPU"}
    assert gpu.report().partitions == 2


@on_gpu
def test_the_profiler_sees_replayed_kernels(gpu):
    x, w, compiled = gpu.randn(8, 16), gpu.randn(16, 16), gpu.compile(chain)
    gpu.settle(lambda: compiled(x, w))
    with torch.profiler.profile() as profile, gpu.counting() as counts:
        compiled(x, w)
        torch.cuda.synchronize()
    assert counts.replayed == 1
    assert sum(e.name.startswith("braze_") for e in profile.events()) == len(gpu.report().kernels)


@on_gpu
def test_another_thread_may_synchronize_meanwhile(gpu):
    x, w, compiled = gpu.randn(40, 16), gpu.randn(16, 16), gpu.compile(chain, dynamic=True)
    compiled(x, w)
    done = threading.Event()

    def synchronize():
        while not done.is_set():
            torch.cuda.synchronize()

    with gpu.counting() as counts, ThreadPoolExecutor(1) as pool:
        other = pool.submit(synchronize)
        for rows in [*range(17, 29)] * STEADY:
            compiled(x[:rows], w)
        done.set()
        other.result()
    assert counts.recorded >= 12


@on_gpu
def test_nothing_is_recorded_into_a_pool_of_the_users(gpu):
    x, w, compiled = gpu.randn(16), gpu.randn(16, 16), gpu.compile(chain_of_vectors)
    first = compiled(x, w)
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        assert all(torch.equal(compiled(x, w), first) for _ in range(STEADY))
    assert {segment["stream"] for segment in pool.snapshot()} == {0}


@on_gpu
def test_running_out_of_memory_raises_as_usual(gpu):
    def fn(x, w, rows):
        return chain(x, w).repeat(rows, 1)

    x, w, compiled = gpu.randn(8, 16), gpu.randn(16, 16), gpu.compile(fn, dynamic=True)
    gpu.settle(lambda: compiled(x, w, 3))
    with pytest.raises(torch.OutOfMemoryError):
        compiled(x, w, 1 << 32)
    close(compiled(x, w, 3), fn(x, w, 3))


LOOP = """
import torch
from braze.backend import braze
from braze.runtime import _native

def fn(x, w, rows):
    for _ in range(4):
        x = torch.tanh(torch.addmv(x, w, x))
    return x[rows]

x, w = torch.randn(16, device="cuda"), torch.randn(16, 16, device="cuda") / 4
rows, compiled = torch.arange(4, device="cuda"), torch.compile(fn, backend=braze)
for _ in range(3):
    for _ in range(6):
        torch.testing.assert_close(compiled(x.neg_(), w, rows).cpu(), fn(x, w, rows).cpu())
    torch.cuda.empty_cache()
print("replayed", _native.count_graphs()[2] > 0, flush=True)
compiled(x, w, rows.add_(100))
torch.cuda.synchronize()
"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("variable", "value", "replayed"),
    [
        ("CUDA_LAUNCH_BLOCKING", "1", True),
        ("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True", True),
        ("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync", False),
        ("PYTORCH_NO_CUDA_MEMORY_CACHING", "1", False),
    ],
)
def test_other_allocators_and_a_device_assertion(variable, value, replayed):
    command, environment = [sys.executable, "-c", LOOP], os.environ | {variable: value}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert f"replayed {replayed}" in done.stdout, done.stderr
    assert "device-side assert" in done.stderr
