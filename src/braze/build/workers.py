"""Compiler processes that are started on demand, reused, and end when their parent does."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from braze.errors import InternalError


class Workers:
    """Processes running `script`, which takes the import path and then requests, a line each."""

    def __init__(self, script: Path) -> None:
        self._script = script
        self._idle: list[subprocess.Popen[str]] = []
        os.register_at_fork(after_in_child=self._idle.clear)

    def ask(self, request: Mapping[str, object]) -> object:
        """The answer to `request`. A worker that died, idle or not, is replaced once."""
        for start in (self._take, self._start):
            worker = start()
            assert worker.stdin is not None and worker.stdout is not None
            with contextlib.suppress(BrokenPipeError):
                print(json.dumps(request), file=worker.stdin, flush=True)
                if answer := worker.stdout.readline():
                    self._idle.append(worker)
                    return json.loads(answer)
            worker.wait()
        raise InternalError(f"a compiler process ended with status {worker.returncode}")

    def _take(self) -> subprocess.Popen[str]:
        try:
            return self._idle.pop()
        except IndexError:
            return self._start()

    def _start(self) -> subprocess.Popen[str]:
        environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
        worker = subprocess.Popen(
            [sys.executable, "-P", str(self._script)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=environment,
        )
        print(json.dumps(sys.path), file=worker.stdin)
        return worker
