"""Builds Triton source in worker processes. That needs no GPU."""

from __future__ import annotations

import functools
import importlib
import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from braze.build import jobs
from braze.build.workers import Failed, Workers
from braze.errors import InternalError, MissingTool
from braze.ir.program import Binary

WORKERS = Workers(Path(__file__).with_name("worker.py"))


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
    overlaps: bool = False  # as for a `Binary`

    def build(self) -> Callable[[], Binary]:
        request = asdict(self)
        key = (_triton_version(), request)
        job = jobs.start(key, ".cubin", functools.partial(_compile, request))
        return lambda: _binary(job.result(), self.overlaps)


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


def _binary(answer: bytes, overlaps: bool) -> Binary:
    header, _, image = answer.partition(b"\n")
    facts = json.loads(header)
    return Binary(image, ptx=facts.pop("ptx").encode(), overlaps=overlaps, **facts)
