"""Compiled graphs that outlive their process: in braze's cache, or wherever Dynamo keeps them.

A graph is pickled, since AOTAutograd's part of it allows nothing else. Its Programs go through the
codec, and their kernels are entries of their own unless they were waited for.
"""

from __future__ import annotations

import functools
import hashlib
import io
import logging
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from braze import dumps, hardware
from braze.build import cache
from braze.choose import providers
from braze.errors import Unreadable, Unstorable
from braze.frontend import hints, nodes, user_kernels, weights
from braze.frontend.caching import custom_ops, guards, keys
from braze.frontend.caching.ahead import Restore
from braze.frontend.caching.triton_kernels import Launch
from braze.frontend.inputs import held
from braze.frontend.tracing.traced import Traced
from braze.ir.program import Program
from braze.options import PASSES, Options, graph_passes
from braze.runtime import codec, compilers
from braze.runtime.loader import load
from braze.runtime.preconditions import checked

log = logging.getLogger("braze")

SUFFIX = ".graph"
ENTRY = "_braze_entry"  # the attribute of a compiled function that has its `CacheEntry`, if stored
_PACKAGE = Path(__file__).parent
_SOURCES = (".py", ".pyc", ".h", ".c")


class Loaded:
    """A Program, ready to run and to be pickled. `load` says what `diagnose` is."""

    def __init__(
        self,
        program: Program,
        provenance: Mapping[str, str] = {},
        diagnose: Callable[[], object] | None = None,
    ) -> None:
        self._program = program
        self._provenance = provenance
        self.run = load(program, diagnose)

    def __reduce__(self) -> tuple[Any, ...]:
        blobs: dict[str, bytes] = {}
        targets = enumerate(getattr(call, "target", None) for call in self._program.callbacks)
        launches = {k: launch for k, x in targets if (launch := user_kernels.launch_of(x))}
        text = codec.encode(_calling(self._program, dict.fromkeys(launches)), blobs)
        return _decoded, (text, blobs, self._provenance, launches)


def _calling(program: Program, targets: Mapping[int, object]) -> Program:
    """With these in its host calls at those positions."""
    calls: list[Any] = list(program.callbacks)
    for k, target in targets.items():
        calls[k] = replace(calls[k], target=target)
    return replace(program, callbacks=tuple(calls))


def _decoded(
    text: str, blobs: dict[str, bytes], provenance: Mapping[str, str], launches: dict[int, Launch]
) -> Loaded:
    if provenance and dumps.wants_provenance():
        dumps.write_provenance(provenance)
    launchers = {k: user_kernels.launcher(*launch) for k, launch in launches.items()}
    program = _calling(codec.decode(text, blobs), launchers)
    for slot in program.kernels:
        if slot.ahead and slot.request and not slot.binary:
            slot.request.build()
    return Loaded(program, provenance)


class CacheEntry:
    """The place of one Dynamo graph in the cache. Make it before the graph is traced."""

    def __init__(self, module: GraphModule, inputs: Sequence[Any], options: Options) -> None:
        self._cache = cache.current()
        self.module = module
        self.key = key(module, inputs, options)
        self._shares_storage = keys.shares_storage(module, inputs)
        self._guards_before = guards.count()

    def take(self) -> Traced | None:
        if (content := self._cache.read(self.key, SUFFIX)) is None:
            return None
        added, pickled = pickle.loads(content)
        if not added.impose():
            log.info("the cached graph does not hold for these sizes")
            return None
        try:
            traced: Traced = pickle.loads(pickled)
        except Unreadable as refusal:
            log.info("the cached graph does not hold: %s", refusal)
            return None
        log.info("graph taken from the cache")
        return traced

    def put(self, traced: Traced) -> None:
        self._cache.write(self.key, SUFFIX, self.content(traced))

    def content(self, traced: Traced) -> bytes:
        if traced.reshapes_inputs or (traced.mutates_inputs and self._shares_storage):
            raise Unstorable("it changes an input's shape, or inputs that share memory")
        if not _is_as_imported(sum(name.startswith("braze") for name in list(sys.modules))):
            raise Unstorable("braze's files have changed since it was imported")
        keys.check_extensions()
        return _pickled((guards.since(self._guards_before), _pickled(traced)))


def stored(key: str) -> Traced:
    """For a caller that has the guards which tracing added, as a whole frame has."""
    if (content := cache.current().read(key, SUFFIX)) is None:
        raise Unreadable("a graph of it has left the cache")
    return pickle.loads(pickle.loads(content)[1])  # type: ignore[no-any-return]


def key(module: GraphModule, inputs: Sequence[Any], options: Options) -> str:
    """Raises `Unstorable` for a graph that depends on more than a key can hold."""
    parts = (
        keys.describe(module, inputs),
        keys.Reach.of(module).describe(),
        [hints.marks(x) for x in inputs],
        setting(options),
        options.freeze and weights.among_inputs(module, inputs),
        dumps.provenance_key(module),
        machine(keys.devices(module)),
    )
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def setting(options: Options) -> object:
    """Which braze compiles, how, and under which Python."""
    return _described(options), SOURCE, sys.version, os.uname().machine


def _described(options: Options) -> object:
    """What a function does can change under its name, so none is described by its `repr`."""
    passes = [list(map(_identity, stage)) for stage in graph_passes(options)]
    without: dict[str, Any] = dict.fromkeys(PASSES, ())
    return replace(options, **without), passes, providers.identity(options)


def _identity(graph_pass: Any) -> object:
    kind = getattr(graph_pass, "__qualname__", type(graph_pass).__qualname__)
    if (uuid := getattr(graph_pass, "uuid", lambda: None)()) is None:
        raise Unstorable(f"the graph pass {kind} has no uuid")
    return kind, _pickled(uuid, f"the uuid of the graph pass {kind}")


def machine(devices: Iterable[torch.device]) -> object:
    """What kernels for these devices are built for, and with."""
    return [(_target(device), compilers.identity(device)) for device in devices]


def source_digest(package: Path) -> str:
    """Of braze itself, wherever it is installed. A version would not tell edited copies apart."""
    digest = hashlib.sha256()
    for folder, children, names in os.walk(package):
        children[:] = sorted(set(children) - {"__pycache__"})
        for name in sorted(name for name in names if name.endswith(_SOURCES)):
            with open(os.path.join(folder, name), "rb", buffering=0) as file:
                content = file.read()
            digest.update(f"{name} {len(content)} ".encode() + content)
    return digest.hexdigest()


SOURCE = source_digest(_PACKAGE)


@functools.cache
def _is_as_imported(modules: int) -> bool:
    """Of so many `modules`, most are imported later than this one. An upgrade may come between."""
    return source_digest(_PACKAGE) == SOURCE


def restorer(traced: Traced, module: GraphModule) -> Restore:
    """For Dynamo, whose files know nothing of braze, nor of what its kernels were built for."""
    if held(module):
        raise Unstorable("it holds tensors of this process, such as an optimizer's state")
    needs = {device: _instructions(device) for device in keys.devices(module)}
    return functools.partial(_restore, SOURCE, needs, _pickled(traced, pickler=_Standalone))


def check_precompilable(module: GraphModule) -> None:
    """Dynamo's guards do not cover a custom op's rule for autograd."""
    calls = (node for node in nodes.within(module) if custom_ops.is_one(node.target))
    for node in calls:
        results = nodes.leaves(nodes.example_value(node))
        if any(getattr(x, "requires_grad", False) for x in results):
            raise Unstorable(f"the rule for the gradient of {node.target} could change")


def _restore(
    source: str, needs: dict[torch.device, set[str]], content: bytes
) -> Callable[..., Any]:
    if source != SOURCE:
        raise Unreadable("This function was compiled by another braze. Compile it again.")
    for device, needed in needs.items():
        if lacking := needed - _instructions(device):
            raise Unreadable(
                f"This function was compiled for {', '.join(sorted(lacking))}, which {device} "
                "lacks here. Compile it again."
            )
    traced: Traced = pickle.loads(content)
    return checked(traced, None)


def stamp(options: Options) -> str:
    """What Dynamo's precompile cache leaves out of its key, though results depend on it."""
    keys.check_extensions()
    return repr((SOURCE, _described(options), keys.torch_itself()))


def _target(device: torch.device) -> hardware.Hardware:
    return hardware.gpu(device.index) if device.type == "cuda" else hardware.host_cpu()


def _instructions(device: torch.device) -> set[str]:
    target = _target(device)
    if isinstance(target, hardware.Cpu):
        return {os.uname().machine, *target.features}
    return {f"{target.backend} {target.arch}"}


class _Standalone(pickle.Pickler):
    """For what is loaded without making its key."""

    def reducer_override(self, item: object) -> Any:
        if isinstance(item, Launch):
            raise Unstorable("it launches a Triton kernel, which exists only in Python")
        return NotImplemented


def _pickled(
    item: object,
    what: str = "AOTAutograd's part of it",
    pickler: type[pickle.Pickler] = pickle.Pickler,
) -> bytes:
    try:
        pickler(file := io.BytesIO()).dump(item)
        return file.getvalue()
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
        raise Unstorable(f"{what} does not pickle ({error})") from error
