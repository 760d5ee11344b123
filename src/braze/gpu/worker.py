"""What a worker process does: compile Triton source. It imports neither torch nor braze.

An answer is one line of JSON facts followed by the binary.
"""

from __future__ import annotations

import importlib.util
import json
import os
import tempfile
from pathlib import Path
from typing import Any


def prepare() -> None:
    os.environ.pop("TRITON_INTERPRET", None)
    import triton.runtime.cache

    # Triton hashes its whole installation for a cache that is not used here: half a second.
    triton.runtime.cache.triton_key = lambda: "braze"


def answer(request: dict[str, Any]) -> bytes:
    import triton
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
        kernel = triton.compile(function, target=target, options=request["options"])
        binary: bytes = kernel.kernel
    facts = {
        "symbol": kernel.metadata.name,
        "threads": kernel.metadata.num_warps * target.warp_size,
        "shared_bytes": kernel.metadata.shared,
        "ptx": kernel.asm["ptx"] if request["keeps_ptx"] else "",
    }
    return json.dumps(facts).encode() + b"\n" + binary
