"""braze leaves its process as it found it, and asks little of it."""

import gc
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from harness import randn


def succeeds(program, **variables):
    command = [sys.executable, "-c", textwrap.dedent(program)]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, f"exit status {done.returncode}\n{done.stderr}"


def test_torchs_symbols_stay_local_and_a_forked_child_can_use_threads():
    """Eager starts no thread for so few elements, so its child can start its own."""
    succeeds(
        """
        import ctypes, os, signal, torch
        del os.memfd_create  # as in conda-forge's Python
        torch.set_num_threads(2)

        def fn(x):
            return ((x * 2 + 1) * x - 3).relu() * (x / 7 + x) - (x * x + 2) * (x - 5) / (x * x + 1)

        compiled, x = torch.compile(fn, backend="braze"), torch.randn(30_000)
        compiled(x)
        assert not hasattr(ctypes.CDLL(None), "aoti_torch_get_data_ptr")
        for _ in range(2):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                is_right = torch.allclose(compiled(x), fn(x), atol=1e-3)
                os._exit(not (is_right and torch.ones(1 << 20).sum() == 1 << 20))
            assert os.waitpid(child, 0)[1] == 0
            assert torch.allclose(compiled(x), fn(x), atol=1e-3) and torch.get_num_threads() == 2
        """
    )


def test_kernels_run_on_small_stacks():
    """Each function has a kernel with large arrays: kept rows, transposed blocks, or totals."""
    succeeds(
        """
        import concurrent.futures, threading, torch
        from braze.matmul import Template
        torch.set_num_threads(2)

        def rows(x):
            parts = [x.exp(), x.sin(), x.tanh(), x.cos()]
            return sum((p - p.mean(-1, keepdim=True)).abs() for p in parts).sum(-1)

        def turned(*xs):
            return xs[0] + sum(x.t() for x in xs[1:])

        tile = {"matmul_provider": lambda *_: [Template(1024, 1024, 128)]}
        cases = [
            (rows, [torch.randn(8, 65536, dtype=torch.float64)], None),
            (turned, [torch.randn(1024, 1024, dtype=torch.float64) for _ in range(5)], None),
            (torch.mm, [torch.randn(64, 2048).t(), torch.randn(64, 1024)], tile),
        ]
        threading.stack_size(256 << 10)
        for fn, args, options in cases:
            compiled = torch.compile(fn, backend="braze", options=options)
            torch.testing.assert_close(compiled(*args), want := fn(*args), rtol=1e-4, atol=1e-4)
            with concurrent.futures.ThreadPoolExecutor() as pool:
                got = pool.submit(compiled, *args).result()
            torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
        """,
        OMP_STACKSIZE="256K",
    )


def mapped_kernels():
    gc.collect()
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "braze-kernel" in line}


def test_a_kernel_is_unloaded_with_the_last_graph_that_has_it(cpu):
    def first(x):
        return x * 1234.5

    def second(x):
        return x * 1234.5

    x, before = randn(8), mapped_kernels()
    compiled = [cpu.compile(fn) for fn in (first, second)]
    assert all(torch.equal(fn(x), first(x)) for fn in compiled)
    assert len(shared := mapped_kernels() - before) == 1
    torch._dynamo.eval_frame.remove_from_cache(first)
    assert shared <= mapped_kernels() and torch.equal(compiled[1](x), first(x))
    torch._dynamo.reset()
    assert shared.isdisjoint(mapped_kernels())


@pytest.mark.slow
@pytest.mark.network
def test_conda_forges_python_runs_cpu_kernels(tmp_path):
    """It takes this environment's packages, which were built for the same version of Python."""
    version = f"python={sys.version_info.major}.{sys.version_info.minor}"
    create = ["micromamba", "create", "--yes", "--prefix", tmp_path, "-c", "conda-forge", version]
    subprocess.run(create, check=True, capture_output=True)
    program = (
        "import torch; x = torch.randn(64); fn = lambda x: x.sin() + 1; "
        "torch.testing.assert_close(torch.compile(fn, backend='braze')(x), fn(x))"
    )
    packages = [path for path in sys.path if path.endswith(("site-packages", "src"))]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(packages)}
    subprocess.run([tmp_path / "bin" / "python", "-c", program], env=variables, check=True)


def test_a_kernel_reads_nothing_past_the_end_of_a_tensor():
    succeeds("""
        import ctypes, mmap, torch

        page, libc = mmap.PAGESIZE, ctypes.CDLL(None)
        memory = mmap.mmap(-1, 2 * page)
        end = ctypes.addressof(ctypes.c_char.from_buffer(memory)) + page
        assert libc.mprotect(ctypes.c_void_p(end), page, 0) == 0
        last = torch.frombuffer(memory, dtype=torch.float32, count=64, offset=page - 256).normal_()

        def fn(x, y):
            return x * y[:, None], y.repeat_interleave(2), y[1::2] * 2, y.flip(0)

        x = torch.randn(64, 64)
        torch.testing.assert_close(torch.compile(fn, backend="braze")(x, last), fn(x, last))
    """)
