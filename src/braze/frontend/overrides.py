"""Kernels that were registered over torch's own ops in its dispatcher, from Python or from C++."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import operator
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch._ops import OpOverloadPacket

from braze.errors import BrazeError
from braze.fingerprints import fingerprint
from braze.frontend import nodes, private

_KERNEL = re.compile(r"\n(\w++)(?:\[alias\])?: registered at ([^:]*+.*?):\d+ ::")
_TORCHS_CPP = re.compile(r"aten/src/ATen/|torch/csrc/")
_REGISTRAR = nodes.TORCH_FOLDER + "library.py"  # which makes libraries on behalf of its callers
_REAL_TORCH_FOLDER = os.path.realpath(nodes.TORCH_FOLDER) + os.sep
_TRUSTED = (nodes.TORCH_FOLDER, os.path.dirname(__file__) + os.sep)
_BUILTIN = ("aten", "prims")
# The keys of devices that braze does not compile for, where a plug-in's kernels belong.
_OTHER_DEVICES = re.compile(r"PrivateUse|XLA|XPU|HPU|IPU|MPS|MTIA|MAIA|Lazy|Vulkan")


class Override(NamedTuple):
    op: str
    key: str
    file: str


def kernels(op: str) -> list[tuple[str, str]]:
    """The key and the file of each kernel in force for the op of this qualified name."""
    return _KERNEL.findall(torch._C._dispatch_dump(op))


def of(op: str) -> list[Override]:
    """Those of the op's `kernels` that do not come with torch."""
    return [Override(op, key, file) for key, file in kernels(op) if _is_foreign(file, key)]


def on_device(target: Any, device_type: str) -> Override | None:
    """The one that eager would run below autograd, where tracing does not see it."""
    keys = (device_type.upper(), "CompositeExplicit", "BackendSelect")
    with private.optional("looking for overridden kernels"):
        found = of(target.name()) if nodes.is_builtin(target) else ()
        return next((x for x in found if x.key.startswith(keys)), None)
    return None


@contextlib.contextmanager
def obeyed() -> Iterator[None]:
    """Makes tracing see each override, which torch's Python dispatcher may otherwise pass over.

    That remembers where it last sent an op, and prefers a formula of its own to any kernel. An
    op that writes to an operand is traced as its functional form, so that must be overridden too.
    """
    with contextlib.ExitStack() as stack:
        with private.optional("looking for overridden kernels"):
            found = {*likely(()), *by_extensions()}
            for name in {x.op for x in found}:
                op = _op(name)
                kept = {k: x for k, x in op.py_kernels.items() if not k.name.endswith("Autograd")}
                for x in found:
                    if x.op == name and _would_be_missed(x, found):
                        key = torch._C._dispatch_key_parse(f"Autograd{x.key}")
                        kept[key] = functools.partial(_refuse, x)
                stack.enter_context(with_python_kernels(op, kept))
        yield


def _op(name: str) -> Any:
    path = name.replace("::", ".") + ("" if "." in name else ".default")
    return operator.attrgetter(path)(torch.ops)


def _would_be_missed(override: Override, found: Iterable[Override]) -> bool:
    if override.key not in ("CPU", "CUDA") or not _op(override.op)._schema.is_mutable:
        return False
    name = override.op.partition(".")[0].removesuffix("_")
    others = (_op(x.op)._schema for x in found if x.key == override.key)
    return not any(schema.name == name and not schema.is_mutable for schema in others)


def _refuse(override: Override, *args: object, **kwargs: object) -> NoReturn:
    raise BrazeError(
        f"{override.file} overrides {override.op} for {override.key}, but a compiled function runs "
        "the op's functional form. Override that too, or call the op outside the function."
    )


@contextlib.contextmanager
def with_python_kernels(op: Any, kernels: dict[Any, Any]) -> Iterator[None]:
    before = op.py_kernels
    op._dispatch_cache.clear()
    op.py_kernels = kernels
    try:
        yield
    finally:
        op.py_kernels = before
        op._dispatch_cache.clear()


def likely(names: Iterable[str]) -> Iterator[Override]:
    """Of the ATen ops with these `names`, and of each op that has a kernel from Python."""
    found = (getattr(torch.ops.aten, name, None) for name in names)
    # `__eq__` and its like are methods of the namespace, and no ops.
    packets: Iterator[Any] = (x for x in found if isinstance(x, OpOverloadPacket))
    named = (getattr(packet, x).name() for packet in packets for x in packet.overloads())
    fakes = torch._library.simple_registry.singleton._data.copy()
    faked = (op for op in fakes if op.startswith("aten::") and fakes[op].fake_impl.kernel)
    for op in sorted({*named, *faked, *_registered_from_python(frozenset(torch.library._impls))}):
        yield from of(op)


def watch() -> Callable[[], bool]:
    """The result tells whether Python has since added one, or removed one that tracing ran.

    It asks the dispatcher only when the number of all kernels from Python has changed.
    """
    entries: set[str] = getattr(torch.library, "_impls", set())
    before = frozenset(entries)
    count, is_overridden = len(before), False

    def look() -> bool:
        nonlocal count, is_overridden
        if len(entries) != count:
            now = frozenset(entries)
            added = frozenset(x for x in now - before if not x.endswith("/Meta"))
            removed = frozenset(x for x in before - now if re.search("/Auto|Implicit", x))
            is_overridden = any(map(of, _registered_from_python(added)))
            is_overridden |= bool(_registered_from_python(removed))
            count = len(now)
        return is_overridden

    return look


def extensions() -> list[str]:
    """The identity of each loaded library that could have registered a kernel from C++."""
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        paths = {line[line.find("/") : -1] for line in maps if " r-xp " in line and ".so" in line}
    return sorted(filter(None, map(_extension, paths)))


def by_extensions() -> list[Override]:
    """Only the dispatcher records these, and asking it about every op takes a tenth of a second."""
    return _everywhere(loaded) if (loaded := tuple(extensions())) else []


@functools.lru_cache(maxsize=1)
def _everywhere(extensions: object) -> list[Override]:
    names = torch._C._dispatch_get_all_op_names()
    return [x for op in names if op.partition("::")[0] in _BUILTIN for x in of(op)]


@functools.cache
def _is_foreign(file: str, key: str) -> bool:
    is_torchs = _TORCHS_CPP.search(file) or file.startswith(_TRUSTED)
    return (not is_torchs or file == _REGISTRAR) and not _OTHER_DEVICES.search(key)


@functools.lru_cache(maxsize=1)
def _registered_from_python(entries: frozenset[str]) -> set[str]:
    """Tracing prefers torch's meta functions in Python to any kernel for the key `Meta`."""
    tables, meta = torch._decomp.global_decomposition_table.values(), torch._C.DispatchKey.Meta
    ops: Iterator[Any] = (op for table in tables for op in table)
    shadowed = {op.name() for op in ops if meta in op.py_kernels}
    kernels = (entry.replace("/", "::", 1).rpartition("/") for entry in entries)
    return {
        op
        for op, _, key in kernels
        if op.partition("::")[0] in _BUILTIN and not (key == "Meta" and op in shadowed)
    }


@functools.cache
def _extension(path: str) -> str:
    """The fingerprint of a library that links to torch's and is no part of it, and else nothing."""
    if path.startswith(_REAL_TORCH_FOLDER):
        return ""
    try:  # a symbol is sought in a library's dependencies too
        links_to_torch = hasattr(ctypes.CDLL(path, os.RTLD_NOLOAD), "aoti_torch_abi_version")
    except OSError:
        return ""
    return fingerprint(path) if links_to_torch else ""
