"""A short kernel may start before the one ahead of it ends, and nothing but speed shows that."""

import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from harness import Engine, sample

from benchmarks.worker import own_times
from braze import hardware
from braze.backend import Backend
from braze.matmul import Template, Vendor
from braze.targets.gpu import dependent_launch as overlap
from braze.targets.gpu.target import GpuTarget

BF16 = torch.bfloat16
ACCESS = re.compile(rb"ld\.global|st\.global|cp\.async\.c|cp\.async\.bulk\.tensor|tensormap")


class Built(Exception):
    pass


def binaries(gpu, fn, *args, dynamic=False, **options):
    found = []

    def stop(compiled):
        found.extend(slot.binary for slot in compiled.program.kernels if slot.binary)
        raise Built

    backend = Backend(lambda device: GpuTarget(gpu, keeps_ptx=gpu.backend == "cuda"), stop)
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="Built"):
        torch.compile(fn, backend=backend, dynamic=dynamic, options=options)(*args)
    return found


def only(choice):
    return {"matmul_provider": lambda *_: [choice]}


def layer(x, w):
    return F.layer_norm(F.linear(x.cumsum(1), w).tanh(), x.shape[1:])


@pytest.mark.parametrize(
    ("rows", "template"), [(1, Template(1, 4, 512)), (64, Template(64, 64, 64, tma=True))]
)
def test_only_a_prefetch_comes_before_the_wait(rows, template):
    args = sample(BF16, rows, 512), sample(BF16, 512, 512)
    scan, product, norm = binaries(hardware.H100, layer, *args, **only(template))
    for binary in (scan, product, norm):
        before, after = binary.ptx.split(b"griddepcontrol.wait")
        assert binary.overlaps and b"griddepcontrol.launch_dependents" in after
        assert ACCESS.search(after) and not ACCESS.search(before)
        assert (b"prefetch.L2" in before) == (binary is product)


@pytest.mark.parametrize(
    "before", [lambda x: x, lambda x: x.logcumsumexp(1)], ids=["nothing", "call"]
)
def test_a_product_that_cannot_start_early_does_not_prefetch(before):
    args, choice = (sample(BF16, 1, 512), sample(BF16, 512, 512)), only(Template(1, 4, 512))
    (product,) = binaries(hardware.H100, lambda x, w: F.linear(before(x), w), *args, **choice)
    assert product.overlaps and b"prefetch.L2" not in product.ptx


def test_siblings_prefetch_just_their_own_factors(gpu):
    def project(x, a, b):
        x = x.cumsum(1).sign()
        return F.linear(x, a), F.linear(x, b)

    x, *weights = (torch.ones(rows, 1024, dtype=BF16) for rows in (1, 192, 128))
    _, kernel = gpu.matches_eager(project, x, *weights, options=only(Template(1, 8, 1024))).kernels
    asked = re.findall(r"prefetch\(\w+ \+ (\S+), (\d+),", kernel.source)
    runs = [(int(first), int(lines) * hardware.GPU_LINE_BYTES) for first, lines in asked]
    assert runs == [(0, w.nbytes) for w in weights] or "griddepcontrol" not in kernel.source


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_factor_of_unknown_extent_or_with_gaps_is_not_prefetched(dynamic):
    w = sample(BF16, 512, 512) if dynamic else sample(BF16, 512, 1024)[:, :512]
    args, choice = (sample(BF16, 1, 512), w), only(Template(1, 4, 512))
    found = binaries(hardware.H100, layer, *args, dynamic=dynamic, **choice)
    assert found and not any(b"prefetch.L2" in binary.ptx for binary in found)


@pytest.mark.parametrize(
    ("gpu", "length"),
    [
        (replace(hardware.H100, arch=80), 64),
        (hardware.MI300X, 64),
        (hardware.H100, overlap.SHORT_BYTES),
    ],
    ids=["sm_80", "gfx942", "long"],
)
def test_other_kernels_are_launched_plainly(gpu, length):
    x = torch.empty(length, dtype=BF16)
    (binary,) = binaries(gpu, lambda x: x.float().sin().to(BF16).tanh(), x)
    assert not binary.overlaps and b"griddepcontrol" not in binary.ptx


@pytest.mark.gpu
@pytest.mark.parametrize("cuda_graphs", [False, True])
@pytest.mark.parametrize("choice", [Template(1, 4, 512), Vendor()])
def test_each_kernel_sees_all_that_came_before(choice, cuda_graphs):
    """The sums are exact, so one stale element shows. Each weight is written just before use."""

    def chain(x, w):
        for _ in range(12):
            w = (w.flip(0) + x) % 3
            x = F.linear(x, w) % 5
        return x

    x, w = (torch.randint(3, (n, 1024), device="cuda").float() for n in (1, 1024))
    compiled = Engine("cuda").compile(chain, options={"cuda_graphs": cuda_graphs, **only(choice)})
    inputs = [torch.randint_like(x, 5) for _ in range(50)]
    got = [compiled(x.copy_(each), w) for each in inputs]
    assert torch.equal(torch.cat(got), torch.cat([chain(each, w) for each in inputs]))


def test_the_benchmarks_count_overlapping_time_once():
    ranges = [SimpleNamespace(start=a, end=b) for a, b in ((1, 6), (0, 4), (2, 5), (8, 9))]
    events = [SimpleNamespace(time_range=each) for each in ranges]
    assert [us for _, us in own_times(events)] == [4, 2, 0, 1]
