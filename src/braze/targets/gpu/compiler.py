"""Builds Triton source in worker processes. That needs no GPU."""

from __future__ import annotations

import functools
import importlib
import json
import logging
import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from braze.build import jobs
from braze.build.workers import Failed, Workers
from braze.errors import InternalError, MissingTool
from braze.fingerprints import fingerprint
from braze.ir.program import Binary

log = logging.getLogger("braze")

# Triton's other settings that change a binary. Its own key gets them by way of its options.
_SETTINGS = (
    *("PTXAS_OPTIONS", "TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH", "TRITON_LIBDEVICE_PATH"),
    *("TRITON_MOCK_PTX_VERSION", "TRITON_OVERRIDE_ARCH", "TRITON_F32_DEFAULT"),
    *("TRITON_INSTRUMENTATION_MODE", "TRITON_KERNEL_OVERRIDE", "TRITON_OVERRIDE_DIR"),
)

_WORKER = Path(__file__).with_name("worker.py")
_workers: dict[Identity | None, Workers] = {}


@dataclass(frozen=True)
class Identity:
    """All besides the request that a binary depends on."""

    version: str
    settings: tuple[tuple[str, str], ...]  # of the environment
    tools: tuple[str, ...]  # the fingerprints of the worker, Triton's library, ptxas and libdevice


def identity() -> Identity | None:
    """It is None without Triton. Dynamo has imported all that this reads, and nothing is run."""
    try:
        triton, library = map(importlib.import_module, ("triton", "triton._C.libtriton"))
    except ImportError:
        return None
    names = sorted({*library.get_cache_invalidating_env_vars(), *_SETTINGS} & os.environ.keys())
    settings = {name: os.environ[name] for name in names}
    bundled = sorted(Path(triton.__path__[0], "backends", "nvidia", "bin").glob("ptxas*"))
    chosen = [shutil.which(x) or x for name, x in settings.items() if name.endswith("_PATH")]
    tools = map(fingerprint, (_WORKER, library.__file__, *bundled, *chosen))
    return Identity(triton.__version__, tuple(settings.items()), tuple(tools))


def workers(triton: Identity | None) -> Workers:
    """Those that have these settings, even if the environment changes before a build begins."""
    if triton not in _workers:
        _workers[triton] = Workers(_WORKER, dict(os.environ))
    return _workers[triton]


def warm_up() -> None:
    workers(identity()).warm_up()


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
    fetches_tf32: bool = False  # its descriptors have TMA round each float32 to TF32
    fallback: TritonSource | None = None  # is built instead if this one exceeds the card's limits

    def build(self) -> Callable[[], Binary]:
        if (triton := identity()) is None:
            raise MissingTool("braze needs Triton for GPU kernels. Run: pip install triton")
        request = asdict(self)
        work = functools.partial(_compile, request, workers(triton))
        job = jobs.start((triton, request), ".cubin", work)
        return lambda: _binary(job.result())


def _compile(request: dict[str, Any], workers: Workers) -> bytes:
    try:
        return workers.ask(request)
    except Failed as error:
        problem = f"Triton could not build this kernel:\n{request['source']}\n{error}"
        raise InternalError(problem) from None


def _binary(answer: bytes) -> Binary:
    header, _, image = answer.partition(b"\n")
    facts = json.loads(header)
    if (refusal := facts.pop("refusal")) is not None:
        log.info("%s is built from its second schedule: %s", facts["symbol"], refusal)
    return Binary(image, ptx=facts.pop("ptx").encode(), **facts)
