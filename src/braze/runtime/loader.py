"""Hands a Program to the native executor, and is the Python host that it calls back."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch

from braze.cpu import library
from braze.errors import BrazeError, InternalError
from braze.frontend.tensors import holds_its_handle_first, profiler_range
from braze.gpu import driver
from braze.ir.program import Binary, Entry, KernelSlot, Program, Step
from braze.progress import waiting
from braze.runtime import _native, host, pools

_KERNEL_FAULT, _DRIVER_FAILED = 2, 3  # `braze_status` in executor.h


@functools.cache
def torch_library() -> ctypes.CDLL:
    """All of torch's C symbols, which `import torch` leaves local to its own libraries."""
    for name in ("libtorch_cpu.so", "libtorch_cuda.so", "libtorch_python.so"):
        if (path := Path(torch.__file__).parent / "lib" / name).exists():
            ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    if (missing := _native.bind()) is not None:
        raise BrazeError(
            f"torch {torch.__version__} lacks {missing}. braze needs torch 2.11 or later."
        )
    if not holds_its_handle_first():
        raise BrazeError(f"braze does not know how torch {torch.__version__} lays out tensors.")
    return ctypes.CDLL(None)


def load(
    program: Program, diagnose: Callable[[], object] | None = None
) -> Callable[[list[Any]], Sequence[Any]]:
    """If a kernel turns out not to build, `diagnose` may raise an error that says more."""
    symbols = torch_library()
    functions = [
        ctypes.cast(getattr(symbols, name, 0), ctypes.c_void_p).value or 0
        for name in program.functions
    ]
    tables = (program.code, program.registers, program.inputs, program.outputs, functions)
    code, registers, inputs, outputs, addresses = (struct.pack(f"{len(t)}q", *t) for t in tables)
    return _native.Executor(
        code,
        registers,
        inputs,
        outputs,
        addresses,
        program.slots,
        len(program.kernels),
        dict(program.constants),
        tuple(
            host.callback(call, lambda k: load_kernel(program.kernels[k]))
            for call in program.callbacks
        ),
        _Host(program.kernels, diagnose),
    ).run


def load_kernel(slot: KernelSlot) -> Entry:
    """Builds it first, if need be."""
    built = slot.binary or (slot.request.build()() if slot.request else None)
    if built is None:
        raise InternalError(f"a call picked a variant of {slot.name} that was ruled out")
    return built if isinstance(built, Entry) else _entry(built, slot.device)


@functools.cache
def _entry(binary: Binary, device: int) -> Entry:
    if not binary.threads:
        return Entry(library.load(binary.image, binary.symbol))
    function = driver.load(binary.image, binary.symbol, binary.shared_bytes, device)
    return Entry(function, binary.threads, binary.shared_bytes, binary.overlaps)


@dataclass(frozen=True)
class _Host:
    kernels: tuple[KernelSlot, ...]
    diagnose: Callable[[], object] | None

    read_settings = staticmethod(pools.read_settings)
    open_pool = staticmethod(pools.open_pool)

    def load_kernel(self, index: int) -> tuple[int, ...]:
        try:
            with waiting(f"building {self.kernels[index].name}"):
                return astuple(load_kernel(self.kernels[index]))
        except InternalError as error:
            if self.diagnose is not None:
                self.diagnose()
            error.add_note("With BRAZE_BUILD_AHEAD=1, braze names your line and saves a repro.")
            raise

    def profiler_range(self, index: int) -> object:
        return profiler_range(self.kernels[index].name)

    def fail(self, status: int, kernel: int, detail: int) -> NoReturn:
        if status == _KERNEL_FAULT:
            fault = self.kernels[kernel].faults[detail - 1]
            raise fault.exception(fault.message)
        if status == _DRIVER_FAILED:
            raise RuntimeError(driver.describe(detail))
        raise InternalError(f"torch refused a {Step(detail).name} step")
