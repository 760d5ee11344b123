"""What a worker process does: compile Triton source. It imports neither torch nor braze.

An answer is one line of JSON facts followed by the binary.
"""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock


def prepare() -> None:
    os.environ.pop("TRITON_INTERPRET", None)
    import triton.runtime.cache

    # Triton hashes its whole installation for a cache that is not used here: half a second.
    triton.runtime.cache.triton_key = lambda: "braze"


def answer(request: dict[str, Any]) -> bytes:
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
        function = ASTSource(getattr(module, request["name"]), request["signature"], {}, marks)
        options = dict(request["options"])
        kernel = _compiled(function, target, options)
        # What a fused product needs beside its operands shows only now.
        while kernel.metadata.shared > request["shared_bytes"] and options.get("num_stages", 1) > 1:
            options["num_stages"] -= 1
            kernel = _compiled(function, target, options)
        binary: bytes = kernel.kernel
    facts = {
        "symbol": kernel.metadata.name,
        "threads": kernel.metadata.num_warps * target.warp_size,
        "shared_bytes": kernel.metadata.shared,
        "ptx": kernel.asm["ptx"] if request["keeps_ptx"] else "",
    }
    return json.dumps(facts).encode() + b"\n" + binary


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
