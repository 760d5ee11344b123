"""A run of CPU kernels stays in one parallel region, and each takes only the threads it needs."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
import torch
from harness import LIBRARY_PRODUCTS, randn

from braze.backend import Backend
from braze.hardware import host_cpu
from braze.runtime.loader import Entry
from braze.targets.cpu.library import Library
from braze.targets.cpu.target import CpuTarget

KERNEL = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
THREADS = 5


@pytest.fixture(autouse=True)
def threads():
    before = torch.get_num_threads()
    torch.set_num_threads(THREADS)
    yield
    torch.set_num_threads(before)


@dataclass(frozen=True)
class Watched(CpuTarget):
    """For each share that runs, notes its kernel's name and whether it is in a parallel region."""

    shares: list = field(default_factory=list, compare=False)

    def request(self, code, variant):
        binary = super().request(code, variant).build()()
        library, openmp = Library(binary.image), ctypes.CDLL(torch._C.__file__)

        @KERNEL
        def kernel(*args):
            self.shares.append((code.name, bool(openmp.omp_in_parallel())))
            return KERNEL(library.address(binary.symbol))(*args)

        entry = Entry(ctypes.cast(kernel, ctypes.c_void_p).value, owner=kernel)
        return SimpleNamespace(build=lambda: lambda: entry)


def stages(x, w):
    totals = x.sin().sum(0)
    weights = totals[:50].softmax(0)
    middle = x[:50, :600].cos() * weights[:, None]
    return (middle[:8] @ w).tanh(), middle


def test_a_region_lasts_until_a_library_call_and_small_kernels_have_few_shares():
    target, args = Watched(host_cpu()), (randn(200, 2000), randn(600, 8))
    compiled = torch.compile(stages, backend=Backend(lambda _: target), options=LIBRARY_PRODUCTS)
    compiled(*args)  # which loads the kernels
    target.shares.clear()
    torch.testing.assert_close(compiled(*args), stages(*args), rtol=1e-4, atol=1e-4)

    def shares(op):
        return [is_in_region for name, is_in_region in target.shares if op in name]

    assert shares("sin") == [True] * THREADS and shares("softmax") == [True]
    assert 1 < len(shares("cos")) < THREADS and shares("tanh") == [False]


def test_callers_with_teams_of_their_own_get_the_same_bits(cpu):
    def fn(x):
        for _ in range(4):
            x = (x.sin() - x.mean(0)).softmax(1) * 100
        return x

    compiled, x = cpu.compile(fn), randn(150, 900)
    torch.testing.assert_close(want := compiled(x), fn(x), rtol=1e-4, atol=1e-5)
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(lambda _: compiled(x).equal(want), range(150)))


def test_a_fault_in_any_share_is_raised_and_the_next_call_runs(cpu):
    def fn(table, ids):
        return table.sin().cumsum(0)[ids].cos()

    compiled, table, ids = cpu.compile(fn), randn(500, 300), torch.randint(500, (900,))
    for place in (0, 450, 899):
        torch.testing.assert_close(compiled(table, ids), fn(table, ids), rtol=1e-4, atol=1e-4)
        with pytest.raises(IndexError):
            compiled(table, ids.index_fill(0, torch.tensor(place), 500))


def test_every_share_flushes_subnormal_numbers_if_the_caller_does(cpu):
    compiled, x = cpu.compile(lambda x: x * 0.5), torch.full((1 << 20,), 2e-38)
    assert compiled(x).count_nonzero() == x.numel()
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot")
    try:
        flushed = compiled(x)
    finally:
        torch.set_flush_denormal(False)
    assert flushed.count_nonzero() == 0 and (x * 0.5).count_nonzero() == x.numel()
