"""Builds Triton source in worker processes, and loads the binaries through the driver."""

from __future__ import annotations

import functools
import importlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from braze.build import jobs
from braze.build.toolchain import ALIGNMENT, Load, Variant
from braze.build.workers import Failed, Workers
from braze.errors import InternalError, MissingTool
from braze.gpu import driver
from braze.gpu.printer import print_triton
from braze.gpu.schedule import schedules
from braze.hardware import Gpu
from braze.ir.program import Entry
from braze.ir.tile import Schedule, TileCode
from braze.ir.types import FORMATS
from braze.tile.anonymise import Binding

_POINTEES = {"bool": "u8", "f16": "fp16", "f32": "fp32", "f64": "fp64"}
_WORKERS = Workers(Path(__file__).with_name("worker.py"))


@dataclass(frozen=True)
class TritonToolchain:
    target: Gpu
    device: int = 0
    specialises = True

    def schedules(self, binding: Binding) -> Iterator[Schedule]:
        return schedules(binding, self.target)

    def source(self, code: TileCode, variant: Variant) -> str:
        return print_triton(code, variant, self.target)

    def build(self, code: TileCode, variant: Variant) -> Load:
        if self.target.backend != "cuda":
            raise MissingTool("braze launches GPU kernels through CUDA's driver only.")
        binary = self.compile(code, variant, "cubin")
        return lambda: _load(binary.result(), self.device)

    def compile(self, code: TileCode, variant: Variant, form: str) -> jobs.Job:
        """Needs no GPU. `form` is one of Triton's outputs, such as "ptx", "cubin" or "hsaco"."""
        gpu = self.target
        signature = _signature(code, variant)
        options: dict[str, object] = {
            "num_warps": code.schedule.warps,
            "enable_fp_fusion": False,  # braze places every FMA itself
            "debug": any(fault.on_gpu for fault in code.faults),  # keeps the assertions
            "sanitize_overflow": False,  # integers wrap, as in eager
        }
        if gpu.backend == "cuda":
            options["enable_reflect_ftz"] = False  # keeps subnormals in libdevice
            options["maxnreg"] = code.schedule.registers
        request = {
            "name": code.name,
            "source": self.source(code, variant),
            "signature": {name: type for name, type, _ in signature},
            "divisible": [(k, ALIGNMENT) for k, (*_, even) in enumerate(signature) if even],
            "target": (gpu.backend, gpu.arch, gpu.warp),
            "options": options,
            "form": form,
        }
        key = (_triton_version(), request)
        return jobs.start(key, f".{form}", functools.partial(_compile, request))


def _signature(code: TileCode, variant: Variant) -> list[tuple[str, str, bool]]:
    """The name and type of each parameter, and whether it is a multiple of `ALIGNMENT`."""
    if code.packed:
        return [("table", "*i64", True), ("rows", "i32", False)]
    formats = {value: FORMATS[value.dtype].name for value in code.buffers}
    index = "i32" if variant.narrow else "i64"
    multiples = code.schedule.multiples if variant.divisible else ()
    return [
        *(
            (str(v), f"*{_POINTEES.get(name, name)}", variant.aligned)
            for v, name in formats.items()
        ),
        *((str(symbol), index, symbol in multiples) for symbol in code.symbols),
        *((str(symbol), "i64", False) for symbol in code.scalars),
    ]


def _triton_version() -> str:
    try:
        return str(importlib.import_module("triton").__version__)
    except ImportError:
        raise MissingTool("braze needs Triton for GPU kernels. Run: pip install triton") from None


def _compile(request: dict[str, Any]) -> bytes:
    try:
        return _WORKERS.ask(request)
    except Failed as error:
        problem = f"Triton could not build this kernel:\n{request['source']}\n{error}"
        raise InternalError(problem) from None


@functools.cache
def _load(answer: bytes, device: int) -> Entry:
    header, _, binary = answer.partition(b"\n")
    facts = json.loads(header)
    function = driver.load(binary, facts["name"], facts["shared_bytes"], device)
    return Entry(function, facts["threads"], facts["shared_bytes"])
