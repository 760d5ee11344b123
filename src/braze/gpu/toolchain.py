"""Builds Triton source in worker processes. That needs no GPU."""

from __future__ import annotations

import functools
import importlib
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from braze.build import jobs
from braze.build.toolchain import ALIGNMENT, Variant
from braze.build.workers import Failed, Workers
from braze.errors import InternalError, MissingTool
from braze.gpu.printer import print_triton
from braze.gpu.schedule import schedules
from braze.hardware import Gpu
from braze.ir.program import Binary
from braze.ir.tile import Schedule, TileCode
from braze.ir.types import LOADABLE
from braze.tile.anonymise import Binding

_POINTEES = {"bool": "u8", "f16": "fp16", "f32": "fp32", "f64": "fp64"}
WORKERS = Workers(Path(__file__).with_name("worker.py"))


@dataclass(frozen=True)
class TritonToolchain:
    target: Gpu
    keeps_ptx: bool = False
    specialises = True

    def schedules(self, binding: Binding) -> Iterator[Schedule]:
        return schedules(binding, self.target)

    def source(self, code: TileCode, variant: Variant) -> str:
        return print_triton(code, variant, self.target)

    def request(self, code: TileCode, variant: Variant) -> TritonSource:
        gpu = self.target
        signature = _signature(code, variant)
        options: dict[str, object] = {
            "num_warps": code.schedule.warps,
            "enable_fp_fusion": False,  # braze places every FMA itself
            "debug": any(fault.on_gpu for fault in code.faults),  # keeps the assertions
            "sanitize_overflow": False,  # integers wrap, as in eager
        }
        if code.schedule.multiplies:
            options["num_stages"] = code.schedule.stages
        if gpu.backend == "cuda":
            options["enable_reflect_ftz"] = False  # keeps subnormals in libdevice
            options["maxnreg"] = code.schedule.registers
        return TritonSource(
            code.name,
            self.source(code, variant),
            {name: type for name, type, _ in signature},
            tuple((k, ALIGNMENT) for k, (*_, even) in enumerate(signature) if even),
            (gpu.backend, gpu.arch, gpu.warp),
            options,
            self.keeps_ptx,
            gpu.shared_bytes,
        )


@dataclass(frozen=True)
class TritonSource:
    """What `worker.py` is asked."""

    name: str
    source: str
    signature: Mapping[str, str]
    divisible: tuple[tuple[int, int], ...]  # positions of parameters, each with its factor
    target: tuple[str, int | str, int]
    options: Mapping[str, object]
    keeps_ptx: bool
    shared_bytes: int  # that the kernel may use

    def build(self) -> Callable[[], Binary]:
        request = asdict(self)
        key = (_triton_version(), request)
        job = jobs.start(key, ".cubin", functools.partial(_compile, request))
        return lambda: _binary(job.result())


def _signature(code: TileCode, variant: Variant) -> list[tuple[str, str, bool]]:
    """The name and type of each parameter, and whether it is a multiple of `ALIGNMENT`."""
    if code.packed:
        return [("table", "*i64", True), ("rows", "i32", False)]
    formats = {value: LOADABLE[value.dtype].name for value in code.buffers}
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
        return WORKERS.ask(request)
    except Failed as error:
        problem = f"Triton could not build this kernel:\n{request['source']}\n{error}"
        raise InternalError(problem) from None


def _binary(answer: bytes) -> Binary:
    header, _, image = answer.partition(b"\n")
    facts = json.loads(header)
    return Binary(image, ptx=facts.pop("ptx").encode(), **facts)
