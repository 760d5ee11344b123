"""The process that workers are forks of. It is run by path, so that it never imports torch.

Its input is a socket, over which the parent sends one end of a connection for each new worker.
"""

from __future__ import annotations

import contextlib
import gc
import json
import os
import runpy
import shutil
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any


def serve(script: str, import_path: str, scratch: str) -> None:
    tempfile.tempdir = scratch
    sys.path[:] = json.loads(import_path)
    defined = runpy.run_path(script)
    with contextlib.suppress(Exception):  # a request will fail in the same way, and say so
        defined["prepare"]()
    gc.freeze()  # or a worker's first collection would copy every page
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the parent may ignore it; workers must not
    control = socket.socket(fileno=0)
    while received := socket.recv_fds(control, 1, 1)[1]:
        with Connection(received[0]) as parent:
            if os.fork() == 0:
                try:
                    work(parent, defined["answer"])
                finally:
                    os._exit(0)


def work(parent: Connection, answer: Callable[[Any], bytes]) -> None:
    """Answers each request with bytes, or with the text of an error."""
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # so that the parent notices the server's death
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    while True:
        request = parent.recv()
        try:
            os.makedirs(tempfile.gettempdir(), 0o700, exist_ok=True)  # systems sweep old ones
            parent.send(answer(request))
        except Exception:
            parent.send(traceback.format_exc())


def end(scratch: str) -> None:
    """The workers end first, or one could make the folder again."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.killpg(os.getpid(), signal.SIGTERM)
    with contextlib.suppress(ChildProcessError):
        os.wait()  # with SIGCHLD ignored, this raises once the last has ended
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    try:
        serve(*sys.argv[1:])
    except BaseException:
        traceback.print_exc()
    end(sys.argv[-1])
