"""Builds Triton source in worker processes, and loads the binaries through the driver."""

from __future__ import annotations

import functools
import importlib
import json
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from braze.build import cache
from braze.build.toolchain import ALIGNMENT, Load, Variant, builders
from braze.build.workers import Workers
from braze.errors import InternalError, MissingTool
from braze.gpu import driver
from braze.gpu.printer import print_triton
from braze.gpu.schedule import schedule
from braze.hardware import Gpu
from braze.ir.kernel import Kernel
from braze.ir.program import Entry
from braze.ir.tile import Schedule, TileCode
from braze.ir.types import FORMATS

_POINTEES = {"bool": "u8", "f16": "fp16", "f32": "fp32", "f64": "fp64"}
_WORKERS = Workers(Path(__file__).with_name("worker.py"))


@dataclass(frozen=True)
class TritonToolchain:
    target: Gpu
    device: int = 0
    specialises = True

    def schedule(self, kernel: Kernel) -> Schedule:
        return schedule(kernel, self.target)

    def source(self, code: TileCode, variant: Variant) -> str:
        return print_triton(code, variant)

    def build(self, code: TileCode, variant: Variant) -> Load:
        if self.target.backend != "cuda":
            raise MissingTool("braze launches GPU kernels through CUDA's driver only.")
        binary = self.compile(code, variant, "cubin")
        return lambda: _load(binary.result(), self.device)

    def compile(self, code: TileCode, variant: Variant, form: str) -> Future[Path]:
        """Needs no GPU. `form` is one of Triton's outputs, such as "ptx", "cubin" or "hsaco"."""
        gpu = self.target
        formats = [FORMATS[value.dtype].name for value in code.buffers]
        types = [f"*{_POINTEES.get(name, name)}" for name in formats]
        types += ["i32" if variant.narrow else "i64"] * len(code.symbols) + ["i64"] * len(
            code.scalars
        )
        marked = [variant.aligned] * len(code.buffers)
        marked += [variant.divisible and s.hint % ALIGNMENT == 0 for s in code.symbols]
        names = map(str, (*code.buffers, *code.symbols, *code.scalars))
        options = {
            "num_warps": code.schedule.warps,
            "enable_fp_fusion": False,  # braze places every FMA itself
            "debug": any(fault.on_gpu for fault in code.faults),  # keeps the assertions
            "sanitize_overflow": False,  # integers wrap, as in eager
        }
        if gpu.backend == "cuda":
            options["enable_reflect_ftz"] = False  # keeps subnormals in libdevice
        request = {
            "name": code.name,
            "source": self.source(code, variant),
            "signature": dict(zip(names, types, strict=True)),
            "divisible": [(k, ALIGNMENT) for k, holds in enumerate(marked) if holds],
            "target": (gpu.backend, gpu.arch, gpu.warp),
            "options": options,
            "form": form,
        }
        key, compile_to = (_triton_version(), request), functools.partial(_compile, request)
        return builders().submit(cache.cached, cache.folder(), key, f".{form}", compile_to)


def _triton_version() -> str:
    try:
        return str(importlib.import_module("triton").__version__)
    except ImportError:
        raise MissingTool("braze needs Triton for GPU kernels. Run: pip install triton") from None


def _compile(request: dict[str, Any], result: Path) -> None:
    if (error := _WORKERS.ask({**request, "result": str(result)})) is not None:
        raise InternalError(f"Triton could not build this kernel:\n{request['source']}\n{error}")


@functools.cache
def _load(path: Path, device: int) -> Entry:
    header, _, binary = path.read_bytes().partition(b"\n")
    facts = json.loads(header)
    function = driver.load(binary, facts["name"], facts["shared_bytes"], device)
    return Entry(function, facts["threads"], facts["shared_bytes"])
