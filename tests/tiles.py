"""An engine whose kernels use AMX. Where the processor has none, `simulated_tiles.c` runs it."""

import contextlib
import ctypes
import functools
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from harness import ARCHS, Level

from braze.package.archs import CPUS
from braze.targets.cpu.compiler import find_compiler

AMX_CPU = replace(CPUS["amx"], cores=2)


@functools.cache
def _simulator():
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("simulated_tiles.c"), Path(folder, "tiles.so")
        flags = ["-O3", "-mavx2", "-shared", "-fPIC"]
        subprocess.run([*find_compiler(), *flags, source, "-o", library], check=True)
        return ctypes.CDLL(library)


@contextlib.contextmanager
def tile_engine():
    if "avx512_bf16" not in ARCHS:
        pytest.skip("needs AVX-512 BF16")
    with contextlib.ExitStack() as stack:
        if "amx" not in ARCHS:
            _simulator().install()
            stack.callback(_simulator().uninstall)
        yield Level("c", AMX_CPU)
