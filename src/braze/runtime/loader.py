"""Hands a Program to the native executor, and is the Python host that it calls back."""

from __future__ import annotations

import ctypes
import functools
import struct
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from braze.errors import BrazeError, InternalError
from braze.frontend import collectives, schemas
from braze.frontend.corrections import dispatch
from braze.frontend.tensors import holds_its_handle_first, profiler_range
from braze.ir.program import Binary, Entry, KernelSlot, Program, Step
from braze.progress import waiting
from braze.runtime import _native, host, pools, waits
from braze.targets.cpu.library import Library
from braze.targets.gpu import driver

_KERNEL_FAULT, _NO_MEMORY, _DRIVER_FAILED = 2, 3, 4  # `braze_status` in executor.h

_libraries = weakref.WeakValueDictionary[bytes, Library]()  # by image


@functools.cache
def torch_library() -> ctypes.CDLL:
    """All of torch's C symbols. They stay local to it, or later extensions would bind to them."""
    library = ctypes.CDLL(torch._C.__file__)  # a lookup searches all that it depends on too
    if not holds_its_handle_first() or (keys := dispatch.key_layout()) is None:
        raise BrazeError(f"braze does not know how torch {torch.__version__} lays out tensors.")
    if (missing := _native.bind(library._handle, *keys)) is not None:
        raise BrazeError(
            f"torch {torch.__version__} lacks {missing}. braze needs torch 2.11 or later."
        )
    return library


def load(
    program: Program, diagnose: Callable[[], object] | None = None
) -> Callable[[list[Any]], Sequence[Any]]:
    """If a kernel turns out not to build, `diagnose` may raise an error that says more."""
    symbols, passed = torch_library(), collectives.passed_over(program.functions)
    names = ("" if name in passed else name for name in program.functions)
    found = (_op(name) if "::" in name else getattr(symbols, name, 0) for name in names)
    functions = [ctypes.cast(each, ctypes.c_void_p).value or 0 for each in found]
    spent = waits.twins(program, functions)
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
            functools.partial(waits.fail, call, symbols)
            if number in spent
            else host.callback(call, lambda k: load_kernel(program.kernels[k]))
            for number, call in enumerate(program.callbacks)
        ),
        _Host(program.kernels, diagnose),
    ).run


@functools.cache  # executors point into the result
def _op(schema: str) -> Any:
    """An op's name and its overload's, for the dispatcher; 0 if this torch has another schema."""
    names = "\0".join(schemas.name_and_overload(schema))
    return ctypes.create_string_buffer(names.encode()) if schemas.is_current(schema) else 0


def overlap_finder(mutated: bytes) -> Callable[[tuple[Any, ...]], list[tuple[int, int]]]:
    """From inputs to the pairs of their positions that share addresses, with one `mutated`."""
    torch_library()
    return _native.Overlaps(mutated).find


def load_kernel(slot: KernelSlot) -> Entry:
    """Builds it first, if need be."""
    built = slot.binary or (slot.request.build()() if slot.request else None)
    if built is None:
        raise InternalError(f"a call picked a variant of {slot.name} that was ruled out")
    if isinstance(built, Entry):
        return built
    return _on_gpu(built, slot.device) if built.threads else _on_cpu(built)


def _on_cpu(binary: Binary) -> Entry:
    if (library := _libraries.get(binary.image)) is None:
        library = _libraries[binary.image] = Library(binary.image)
    return Entry(library.address(binary.symbol), owner=library)


@functools.cache
def _on_gpu(binary: Binary, device: int) -> Entry:
    function = driver.load(binary.image, binary.symbol, binary.shared_bytes, device)
    return Entry(function, binary.threads, binary.shared_bytes, binary.overlaps)


@dataclass(frozen=True)
class _Host:
    kernels: tuple[KernelSlot, ...]
    diagnose: Callable[[], object] | None
    loaded: list[Entry] = field(default_factory=list)  # kept for as long as the executor is

    materialise = staticmethod(host.materialise)
    read_settings = staticmethod(pools.read_settings)
    open_pool = staticmethod(pools.open_pool)

    def load_kernel(self, index: int) -> tuple[int, ...]:
        try:
            with waiting(f"building {self.kernels[index].name}"):
                self.loaded.append(entry := load_kernel(self.kernels[index]))
        except InternalError as error:
            if self.diagnose is not None:
                self.diagnose()
            error.add_note("With BRAZE_BUILD_AHEAD=1, braze names your line and saves a repro.")
            raise
        return entry.address, entry.threads, entry.shared_bytes, entry.overlaps

    def run_batched(self, executor: _native.Executor, inputs: list[Any]) -> tuple[Any, ...]:
        return tuple(dispatch.run_batched(executor.run, inputs))

    def profiler_range(self, index: int) -> object:
        return profiler_range(self.kernels[index].name)

    def fail(self, status: int, kernel: int, detail: int) -> NoReturn:
        if status == _KERNEL_FAULT:
            fault = self.kernels[kernel].faults[detail - 1]
            raise fault.exception(fault.message)
        if status == _NO_MEMORY:
            raise RuntimeError(f"There is not enough memory to run {self.kernels[kernel].name}.")
        if status == _DRIVER_FAILED:
            raise RuntimeError(driver.describe(detail))
        raise InternalError(f"torch refused a {Step(detail).name} step")
