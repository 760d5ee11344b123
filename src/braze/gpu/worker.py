"""A process that compiles Triton source. It is run by path, so that it never imports torch.

It reads one JSON request per line and answers each with a line: null, or the error's text. A
result file is one line of JSON facts followed by the binary.
"""

from __future__ import annotations

import importlib.util
import json
import os
import signal
import sys
import traceback
from pathlib import Path
from typing import Any


def compile_kernel(request: dict[str, Any]) -> None:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    result = Path(request["result"])
    os.environ["TRITON_CACHE_DIR"] = str(result.parent)  # thrown away: braze keeps the binary
    source = result.with_name(f"{request['name']}.py")  # Triton reads source from files only
    source.write_text(request["source"])
    spec = importlib.util.spec_from_file_location(source.stem, source)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)

    target = GPUTarget(*request["target"])
    marks = {(k,): [["tt.divisibility", by]] for k, by in request["divisible"]}
    function = ASTSource(getattr(module, request["name"]), request["signature"], {}, marks)
    kernel = triton.compile(function, target=target, options=request["options"])
    facts = {
        "name": kernel.metadata.name,
        "threads": kernel.metadata.num_warps * target.warp_size,
        "shared_bytes": kernel.metadata.shared,
    }
    binary = kernel.asm[request["form"]]
    binary = binary.encode() if isinstance(binary, str) else binary
    result.write_bytes(json.dumps(facts).encode() + b"\n" + binary)


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever Triton prints must not pass for an answer
    sys.path[:] = json.loads(sys.stdin.readline())

    import triton.runtime.cache

    # Triton hashes its whole installation for a cache that is not used here: half a second.
    triton.runtime.cache.triton_key = lambda: "braze"
    for line in sys.stdin:
        try:
            compile_kernel(json.loads(line))
        except Exception:
            print(json.dumps(traceback.format_exc()), file=answers)
        else:
            print("null", file=answers)


if __name__ == "__main__":
    serve()
