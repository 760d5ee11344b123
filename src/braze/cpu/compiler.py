"""Finds a C compiler, and builds each kernel as a small shared library."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from braze.build import cache, jobs
from braze.errors import InternalError, MissingTool
from braze.ir.program import Binary

ENTRY = "kernel"
PRELUDE = (
    "vectors.h", "instructions.h", "folds.h", "memory.h", "transpose.h", "packs.h", "random.h",
    "products.h", "coefficients.h", "math.h",
)  # fmt: skip

# The process already has the C library, so nothing is linked. Contraction is off because braze
# places every FMA itself, and integers wrap as they do in eager.
FLAGS = (
    "-O2", "-shared", "-fPIC", "-nostdlib", "-ffp-contract=off", "-fno-math-errno", "-fwrapv",
    "-fno-strict-aliasing", "-fno-stack-protector", "-fno-tree-vectorize", "-w", "-Wno-psabi",
)  # fmt: skip


@dataclass(frozen=True)
class CSource:
    text: str  # without the prelude
    lanes: int
    features: tuple[str, ...]

    def build(self) -> Callable[[], Binary]:
        # Any compiler gives the same results, so a copy of the cache serves where there is none.
        key = (self, _prelude_digest(), FLAGS, os.environ.get("CC"), os.uname().machine)
        job = jobs.start(key, ".so", functools.partial(_compile, self))
        return lambda: Binary(job.result(), ENTRY)


@functools.cache
def prelude() -> str:
    return "\n".join((Path(__file__).parent / "prelude" / name).read_text() for name in PRELUDE)


@functools.cache
def _prelude_digest() -> str:
    return hashlib.sha256(prelude().encode()).hexdigest()


def find_compiler() -> tuple[str, ...]:
    """`CC` if it is set, else a system compiler, else the `ziglang` package."""
    if chosen := shlex.split(os.environ.get("CC", "")):
        if (path := shutil.which(chosen[0])) is None:
            raise MissingTool(
                f"CC is set to {chosen[0]!r}, which is not a program that can be run."
            )
        return (path, *chosen[1:])
    for name in ("gcc", "clang", "cc"):
        if (path := shutil.which(name)) is not None:
            return (path,)
    if (zig := importlib.util.find_spec("ziglang")) is not None and zig.origin is not None:
        # By default zig uses all that this processor has, which the cache key would not record.
        return (str(Path(zig.origin).with_name("zig")), "cc", "-mcpu=baseline")
    raise MissingTool(
        "braze needs a C compiler for CPU kernels, and found none. Install gcc or clang, "
        "or run: pip install 'torch-braze[cc]'"
    )


def _compile(kernel: CSource) -> bytes:
    command = (*find_compiler(), *FLAGS, *(f"-m{name}" for name in kernel.features))
    with cache.scratch() as folder:
        source, result = folder / "kernel.c", folder / "kernel.so"
        source.write_text(f"#define LANES {kernel.lanes}\n{prelude()}\n{kernel.text}")
        done = subprocess.run(
            [*command, source, "-o", result], capture_output=True, text=True, check=False
        )
        if done.returncode == 0:
            return result.read_bytes()
    raise InternalError(f"{command[0]} could not build this kernel:\n{kernel.text}\n{done.stderr}")
