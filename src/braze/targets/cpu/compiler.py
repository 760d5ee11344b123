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
from braze.fingerprints import fingerprint
from braze.ir.program import Binary

ENTRY = "kernel"
PRELUDE = (
    "vectors.h", "instructions.h", "folds.h", "memory.h", "fp8.h", "transpose.h", "packs.h",
    "random.h", "words.h", "products.h", "tiles.h", "unpacking.h", "coefficients.h", "math.h",
)  # fmt: skip

# The process already has the C library, so nothing is linked. Contraction is off because braze
# places every FMA itself, and integers wrap as they do in eager.
FLAGS = (
    "-O2", "-shared", "-fPIC", "-nostdlib", "-ffp-contract=off", "-fno-math-errno", "-fwrapv",
    "-fno-strict-aliasing", "-fno-stack-protector", "-fno-tree-vectorize", "-w", "-Wno-psabi",
)  # fmt: skip

_SYSTEM = ("gcc", "clang", "cc")
_LAST_COMPILER = ("the last C compiler", ".compiler")  # the key and suffix of a cache entry


@dataclass(frozen=True)
class CSource:
    text: str  # without the prelude
    lanes: int
    features: tuple[str, ...]

    def build(self) -> Callable[[], Binary]:
        key = (self, _prelude_digest(), FLAGS, identity(), os.uname().machine)
        job = jobs.start(key, ".so", functools.partial(_compile, self, cache.current()))
        return lambda: Binary(job.result(), ENTRY)


@functools.cache
def prelude() -> str:
    return "\n".join((Path(__file__).parent / "prelude" / name).read_text() for name in PRELUDE)


@functools.cache
def _prelude_digest() -> str:
    return hashlib.sha256(prelude().encode()).hexdigest()


def identity() -> str:
    """Of the compiler. A machine with none installed takes on that of the last to fill its cache.

    So a copy of the cache serves where there is no compiler, as in a small container image.
    """
    return _installed() or (cache.current().read(*_LAST_COMPILER) or b"").decode()


def _installed() -> str:
    """`CC` may name a launcher such as ccache first, and may have flags."""
    chosen = os.environ.get("CC", "")
    words = shlex.split(chosen) or [name for name in _SYSTEM if shutil.which(name)][:1]
    return " ".join(fingerprint(shutil.which(word)) or word for word in words)


def find_compiler() -> tuple[str, ...]:
    """`CC` if it is set, else a system compiler, else the `ziglang` package."""
    if chosen := shlex.split(os.environ.get("CC", "")):
        if (path := shutil.which(chosen[0])) is None:
            raise MissingTool(
                f"CC is set to {chosen[0]!r}, which is not a program that can be run."
            )
        return (path, *chosen[1:])
    for name in _SYSTEM:
        if (path := shutil.which(name)) is not None:
            return (path,)
    if (zig := importlib.util.find_spec("ziglang")) is not None and zig.origin is not None:
        # By default zig uses all that this processor has, which the cache key would not record.
        return (str(Path(zig.origin).with_name("zig")), "cc", "-mcpu=baseline")
    raise MissingTool(
        "braze needs a C compiler for CPU kernels, and found none. Install gcc or clang, "
        "or run: pip install 'torch-braze[cc]'"
    )


def _compile(kernel: CSource, store: cache.Cache) -> bytes:
    command = (*find_compiler(), *FLAGS, *(f"-m{name}" for name in kernel.features))
    with cache.scratch() as folder:
        source, result = folder / "kernel.c", folder / "kernel.so"
        source.write_text(f"#define LANES {kernel.lanes}\n{prelude()}\n{kernel.text}")
        done = subprocess.run(
            [*command, source, "-o", result], capture_output=True, text=True, check=False
        )
        if done.returncode == 0:
            if (installed := _installed().encode()) and installed != store.read(*_LAST_COMPILER):
                store.write(*_LAST_COMPILER, installed)
            return result.read_bytes()
    raise InternalError(f"{command[0]} could not build this kernel:\n{kernel.text}\n{done.stderr}")
