"""An engine whose kernels are built for AArch64, and run under qemu-user.

The executor stays in this process. `emulated_launch.c` is the other end of each launch.
"""

import ctypes
import functools
import importlib.util
import os
import shutil
import struct
import subprocess
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from harness import LEVELS, Level

from braze.backend import Backend
from braze.runtime.loader import Entry
from braze.targets.cpu.target import CpuTarget

GCC, QEMU, SYSTEM = "aarch64-linux-gnu-gcc", "qemu-aarch64", "/usr/aarch64-linux-gnu"
PAGE = 4096
# Addresses move by this much, to where the emulator has nothing of its own.
SHIFT, ADDRESSES = 3 << 44, 1 << 47

needs_qemu = pytest.mark.skipif(
    not all(map(shutil.which, (GCC, QEMU))),
    reason="needs Debian's qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross",
)
errors = []  # of launches, which cannot raise through the executor
_one_at_a_time = threading.Lock()
_KERNEL = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_int64), *[ctypes.c_int64] * 2)


def _compilers():
    """By name, what `CC` is set to."""
    zig = importlib.util.find_spec("ziglang")
    clang = zig and f"{Path(zig.origin).with_name('zig')} cc -target aarch64-linux-gnu"
    return {"gcc": GCC} | ({"clang": clang} if clang else {})


@dataclass(frozen=True)
class Emulated(Level):
    name: str = "c"
    target: object = LEVELS[-1]
    compiler: str = GCC

    def backend(self, observer=None):
        return Backend(lambda device: _EmulatedTarget(self.target, self.compiler), observer)


EMULATED = [
    pytest.param(Emulated(compiler=cc), id=f"aarch64-{name}", marks=[pytest.mark.slow, needs_qemu])
    for name, cc in _compilers().items()
]


@dataclass(frozen=True)
class _EmulatedTarget(CpuTarget):
    compiler: str

    def request(self, code, variant):
        return _Request(functools.partial(self._build, super().request(code, variant), code))

    def _build(self, source, code):
        with mock.patch.dict(os.environ, CC=self.compiler):
            binary = source.build()()

        def launch(args, first, last):
            try:
                with _one_at_a_time:
                    return _run(binary, first, last, _words(code, args), code.packed)
            except Exception as error:
                errors.append(error)
                return 0

        function = _KERNEL(launch)
        entry = Entry(ctypes.cast(function, ctypes.c_void_p).value, owner=function)
        return lambda: entry


@dataclass(frozen=True)
class _Request:
    build: object


@functools.cache
def _launcher():
    folder = tempfile.TemporaryDirectory()
    source, program = Path(__file__).with_name("emulated_launch.c"), Path(folder.name, "launch")
    subprocess.run([GCC, "-O1", source, "-Wl,--no-as-needed", "-lm", "-o", program], check=True)
    return SimpleNamespace(folder=folder, command=[QEMU, "-L", SYSTEM, program])


def _words(code, args):
    """The arguments for the emulator. A pack's table follows its own two."""
    width = len(code.parameters)

    def moved(words):
        pointers = len(code.buffers)
        return [(x + SHIFT) % ADDRESSES for x in words[:pointers]] + words[pointers:width]

    if not code.packed:
        return moved(args[:width])
    table = ctypes.cast(args[0], ctypes.POINTER(ctypes.c_int64))
    rows = (table[k * (width + 1) : (k + 1) * (width + 1)] for k in range(args[1]))
    return [*args[:2], *(x for first, *own in rows for x in (first, *moved(own)))]


def _run(binary, first, last, words, has_table):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with tempfile.NamedTemporaryFile(suffix=".so") as library:
        Path(library.name).write_bytes(binary.image)
        command = [*_launcher().command, library.name, binary.symbol]
        with subprocess.Popen(command, **pipes) as guest:
            return _serve(guest, [first, last, len(words), has_table, *words])


def _serve(guest, launch):
    """Only the bytes that the kernel changed go back, since pages hold other things too."""

    def send(data):
        guest.stdin.write(data)
        guest.stdin.flush()

    def number():
        data = guest.stdout.read(8)
        assert data, f"the emulator ended with the status {guest.wait()}"
        return struct.unpack("q", data)[0]

    send(struct.pack(f"{len(launch)}q", *launch))
    lent = []
    while address := number():
        page = np.ctypeslib.as_array(
            (ctypes.c_uint8 * PAGE).from_address((address - SHIFT) % ADDRESSES)
        )
        lent.append((page, page.copy()))
        send(lent[-1][1].tobytes())
    fault = number()
    for page, before in lent:
        after = np.frombuffer(guest.stdout.read(PAGE), np.uint8)
        np.copyto(page, after, where=after != before)
    return fault
