"""Frames in braze's cache, which let a later process skip Dynamo.

One function has several entries, as it has several guarded versions within a process. Its key leads
to a list of them. An entry refers to the entries of its graphs, and holds only if those are there.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from braze import dumps, warm
from braze.build import bundles, cache
from braze.errors import BrazeError, Unreadable, Unstorable
from braze.frontend import nodes
from braze.frontend.caching import frames, keys, pickling, subclasses
from braze.frontend.caching.triton_kernels import Launch
from braze.frontend.corrections import dispatch
from braze.frontend.inputs import held
from braze.interning import collector_paused
from braze.options import Options
from braze.runtime.preconditions import checked

log = logging.getLogger("braze")

SUFFIX = ".frame"
MOST_VERSIONS = 16


@collector_paused()
def convert(
    call: frames.Call, trace: Callable[[], Any], options: Callable[[], Options], fullgraph: bool
) -> Any:
    """Stands around Dynamo's conversion of a frame, which is `trace`."""
    name, stack, watched = call.frame.f_code.co_qualname, contextlib.ExitStack(), None
    with _doubting(f"{name} is not cached"):
        if dumps.wants_passes() or dumps.wants_provenance():
            raise Unstorable("its compilation is to be dumped")
        key = call.describe(), warm.setting(options()), fullgraph
        bundles.adopt_loaded()
        for version in _versions(key):
            with _doubting(f"a cached version of {name} does not hold"):
                if (content := cache.current().read(version, SUFFIX)) is None:
                    raise Unreadable("it has left the cache")
                result = pickling.loads(content).install(call, _Graph.restore)
                log.info("%s taken from the cache, with no tracing", name)
                return result
        watched = stack.enter_context(frames.watching(call, _Graph.of))
    with stack, _copying_equal_blocks():
        result = trace()
    if watched is not None and result.guarded_code is not None:
        with _doubting(f"{name} is not cached"):
            if watched.pickled is None:
                raise watched.refusal or Unstorable("Dynamo built no guards for it")
            _put(key, watched.pickled)
    return result


def _copying_equal_blocks() -> contextlib.AbstractContextManager[None]:
    if torch.__version__ < "2.14":  # its Dynamo does not say which sources it has read
        return contextlib.nullcontext()
    from braze.frontend.blocks.reuse import copying_equal_blocks  # a warm start does without

    return copying_equal_blocks()


def _versions(key: object) -> list[str]:
    """The newest first."""
    return (cache.current().read(key, SUFFIX) or b"").decode().split()


def _put(key: object, content: bytes) -> None:
    """Of two processes that do this at once, one may lose its entry."""
    version = hashlib.sha256(content).hexdigest()
    cache.current().write(version, SUFFIX, content)
    versions = list(dict.fromkeys([version, *_versions(key)]))[:MOST_VERSIONS]
    cache.current().write(key, SUFFIX, " ".join(versions).encode())


@contextlib.contextmanager
def _doubting(outcome: str) -> Iterator[None]:
    """Whatever goes wrong here, Dynamo can still trace the frame, and raises any real error."""
    try:
        yield
    except Exception as error:
        reason = getattr(error, "problem", error) if isinstance(error, BrazeError) else repr(error)
        log.info("%s: %s", outcome, reason)


@dataclass(frozen=True)
class _Graph:
    """A graph's place in the cache, and the parts of its key that its frame does not decide."""

    key: str
    reach: keys.Reach
    devices: list[torch.device]
    description: str
    module: bytes  # Dynamo's graph, for the rare call that must run uncompiled

    @staticmethod
    def of(function: Any) -> _Graph:
        if (entry := getattr(function, warm.ENTRY, None)) is None:
            raise Unstorable("a graph of it is not")
        if held(module := entry.module) or dispatch.makes_duals(module):
            raise Unstorable("it holds tensors of this process, such as an optimizer's state")
        if any(map(Launch.of, nodes.within(module))):
            raise Unstorable("it launches a Triton kernel outside a triton_op")
        if any(subclasses.is_one(nodes.example_value(node)) for node in module.graph.nodes):
            raise Unstorable("it takes a tensor subclass")
        reach, devices = keys.Reach.of(module), keys.devices(module)
        return _Graph(entry.key, reach, devices, _outside(reach, devices), pickling.dumps(module))

    def restore(self) -> Callable[..., Any]:
        if _outside(self.reach, self.devices) != self.description:
            raise Unreadable("a custom op, a policy, an extension or the device has changed")
        return checked(warm.stored(self.key), None, functools.partial(pickling.loads, self.module))


def _outside(reach: keys.Reach, devices: list[torch.device]) -> str:
    return repr((reach.describe(), warm.machine(devices)))
