"""What a worker process does: compile Triton source. It imports neither torch nor braze.

An answer is one line of JSON facts followed by the binary.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import json
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

MOST_THREADS = 1024  # of one program
TENSOR_COLUMNS = 512  # of the tensor memory, where a card has one

# LLVM pairs up arithmetic on small indices, and ptxas 12.8 can lose a constant of such a pair.
_PAIRED = re.compile(r"\b(add|min|max)(\.[su]16)x2\s+([^,]+),([^,]+),([^;]+);")
_UNPAIRED = (
    r"{ .reg .b32 a, b; .reg .b16 a0, a1, b0, b1; mov.b32 a,\4; mov.b32 b,\5; "
    r"mov.b32 {a0, a1}, a; mov.b32 {b0, b1}, b; \1\2 a0, a0, b0; \1\2 a1, a1, b1; "
    r"mov.b32 \3, {a0, a1}; }"
)
# Triton cannot name TMA's element type 11, which is float32 rounded to TF32.
_FLOAT32_DESCRIPTOR = re.compile(r"(tensormap\.replace\.tile\.elemtype\S* \[[^]]*\], )0x7;")


def prepare() -> None:
    os.environ.pop("TRITON_INTERPRET", None)
    import triton.runtime.cache

    # Triton hashes its whole installation for a cache that is not used here: half a second.
    triton.runtime.cache.triton_key = lambda: "braze"


def answer(request: dict[str, Any], refusal: str | None = None) -> bytes:
    """For the request's own source if the card has room for that, and otherwise its fallback's."""
    from triton.backends.nvidia.compiler import CUDABackend
    from triton.runtime.errors import PTXASError

    def make_ptx(*args: Any, made: Any = CUDABackend.make_ptx) -> str:
        return _edited(made(*args), request)

    # That is how Triton refuses some tiles that are too large. Gluon's names may also change.
    refusals = (Exception,) if "@gluon.jit" in request["source"] else (RuntimeError, PTXASError)
    try:
        with mock.patch.object(CUDABackend, "make_ptx", make_ptx):
            kernel = _built(request)
    except refusals as error:
        if request["fallback"] is None:
            raise
        return answer(request["fallback"], str(error).strip().rpartition("\n")[2])
    facts = {
        "symbol": kernel.metadata.name,
        "threads": kernel.metadata.num_warps * request["target"][2],
        "shared_bytes": kernel.metadata.shared,
        "ptx": kernel.asm["ptx"] if request["keeps_ptx"] else "",
        "overlaps": request["overlaps"],
        "refusal": refusal,
    }
    binary: bytes = kernel.kernel
    return json.dumps(facts).encode() + b"\n" + binary


def _edited(ptx: str, request: dict[str, Any]) -> str:
    if request["fetches_tf32"]:
        ptx, count = _FLOAT32_DESCRIPTOR.subn(r"\g<1>0xb;", ptx)
        if count != 2:
            raise RuntimeError("the factors' descriptors cannot be found, and TMA would not round")
    return _PAIRED.sub(_UNPAIRED, ptx)


def _built(request: dict[str, Any]) -> Any:
    """With as many of its stages as the card has room for."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    with tempfile.TemporaryDirectory(prefix="braze-", ignore_cleanup_errors=True) as scratch:
        os.environ["TRITON_CACHE_DIR"] = scratch  # thrown away: braze keeps the binary
        source = Path(scratch, f"{request['name']}.py")  # Triton reads source from files only
        source.write_text(request["source"])
        spec = importlib.util.spec_from_file_location(source.stem, source)
        assert spec is not None and spec.loader is not None
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)

        target = GPUTarget(*request["target"])
        marks = {(k,): [["tt.divisibility", by]] for k, by in request["divisible"]}
        jitted, kind = getattr(module, request["name"]), ASTSource
        if jitted.is_gluon():
            kind = importlib.import_module("triton.experimental.gluon._runtime").GluonASTSource
        function = kind(jitted, request["signature"], {}, marks)
        options = dict(request["options"])
        for stages in range(options.get("num_stages", 1), 0, -1):
            if "num_stages" in options:
                options["num_stages"] = stages
            if (lack := _lack(kernel := _compiled(function, target, options), request)) is None:
                return kernel
    raise RuntimeError(f"the kernel needs {lack}")


def _lack(kernel: Any, request: dict[str, Any]) -> str | None:
    """What the kernel needs more of than the card has, if anything."""
    shared, columns = kernel.metadata.shared, getattr(kernel.metadata, "tmem_size", None) or 0
    if shared > request["shared_bytes"]:
        return f"{shared} bytes of shared memory, and the card has {request['shared_bytes']}"
    if (threads := kernel.metadata.num_warps * request["target"][2]) > MOST_THREADS:
        return f"{threads} threads, and a card allows {MOST_THREADS}"
    if columns > TENSOR_COLUMNS:
        return f"{columns} columns of tensor memory, and the card has {TENSOR_COLUMNS}"
    return None


def _compiled(function: Any, target: Any, options: dict[str, object]) -> Any:
    """Triton 3.6 breaks some kernels while it removes layout conversions, and notices.

    They are right without that pass, only slower. The second attempt reports any other error.
    """
    import triton
    from triton._C.libtriton import passes

    with contextlib.suppress(RuntimeError), _silenced():
        return triton.compile(function, target=target, options=options)
    with mock.patch.object(passes.ttgpuir, "add_remove_layout_conversions"):
        return triton.compile(function, target=target, options=options)


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """A pass that fails prints its whole module, from C++."""
    stderr = os.dup(2)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
