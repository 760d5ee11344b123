"""Describes a value that Dynamo has traced with, in terms that another process can compare.

Dynamo tells functions and classes apart by their addresses, and assumes that they do not change.
Here each is its name and its bytecode. An object of a kind that is not listed is refused.
"""

from __future__ import annotations

import builtins
import contextvars
import enum
import functools
import hashlib
import importlib.metadata
import importlib.util
import logging
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket

from braze.errors import Unstorable
from braze.frontend.caching.functions import CODE

SPELLED = {
    *(type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range),
    *(torch.Size, torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme),
    *(torch.finfo, torch.iinfo, torch.Tag, torch.nn.attention.SDPBackend, torch._C.DispatchKey),
}
_SEQUENCES = {tuple, list, type({}.keys())}
_NAMED = (OpOverload, OpOverloadPacket, HigherOrderOperator, logging.Logger)
_DESCRIPTORS = (
    *(types.MethodDescriptorType, types.ClassMethodDescriptorType, types.WrapperDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType),
)
# The attributes that say what an instance of each of these types does.
_PARTS: dict[type, tuple[str, ...]] = {
    **dict.fromkeys((staticmethod, classmethod), ("__func__",)),
    type(functools.cache(id)): ("__wrapped__",),
    property: ("fget", "fset", "fdel"),
    functools.cached_property: ("func",),
    **dict.fromkeys((functools.partial, functools.partialmethod), ("func", "args", "keywords")),
    types.MethodType: ("__func__", "__self__"),
    types.MethodWrapperType: ("__name__", "__self__"),
    slice: ("start", "stop", "step"),
    re.Pattern: ("pattern", "flags"),
    contextvars.ContextVar: ("name",),
    object: (),
}
# Dynamo calls these as it traces, and has no guard on what they return.
_FOLDED = (importlib.metadata.version, importlib.util.find_spec, sys.getrecursionlimit)
_BUILTINS = [name for name in vars(builtins) if not name.startswith("_")]
_IMMUTABLE_TYPE = 1 << 8


class Describer:
    """It remembers what it has seen, so it must not outlive a change to any of that."""

    def __init__(self) -> None:
        self.functions: list[types.FunctionType] = []  # all that it has met
        self.classes: list[type] = []
        self.modules: set[types.ModuleType] = set()
        self._digests: dict[int, tuple[str, object]] = {}  # an item is kept, and so is its id

    def exactly(self, item: Any) -> str:
        """Raises `Unstorable` unless the description holds all that Dynamo may have read."""
        if any(item is function for function in _FOLDED):
            raise Unstorable(f"Dynamo may have called {item.__name__}")
        return self._spelled(item, strict=True)

    def roughly(self, item: Any) -> str:
        """An unknown object is only its type's name. Dynamo guards on what it reads of one."""
        return self._spelled(item, strict=False)

    def _spelled(self, item: Any, strict: bool) -> str:
        kind, inner = type(item), self.exactly if strict else self.roughly
        if kind in SPELLED:
            return repr(item)
        if kind in _SEQUENCES or (kind is dict and strict):
            parts = item.items() if kind is dict else item
            return f"{kind.__name__}({','.join(map(inner, parts))})"
        if kind in (set, frozenset):
            return f"{kind.__name__}({','.join(sorted(map(inner, item)))})"
        if kind is types.CodeType:
            return self.digest(item)
        if kind is types.FunctionType or issubclass(kind, type):
            return f"{item.__qualname__} {self.digest(item)}"
        if kind in _PARTS:
            return kind.__name__ + inner(tuple(getattr(item, name) for name in _PARTS[kind]))
        if issubclass(kind, enum.Enum):
            return inner((kind, item._name_, item._value_))
        if issubclass(kind, types.ModuleType):
            self.modules.add(item)
            return _versioned(item.__name__)
        if kind is types.BuiltinFunctionType:
            is_bound = not type(item.__self__).__name__.startswith(("pybind11", "PyCapsule"))
            return f"{item.__module__}.{item.__qualname__} {is_bound and inner(item.__self__)}"
        if kind is torch._library.custom_ops.CustomOpDef:
            return str(item._opoverload)
        if issubclass(kind, (*_NAMED, *_DESCRIPTORS)) or _is_spelled_by_library(item):
            return str(item)
        if strict:
            raise Unstorable(f"it depends on which {kind.__qualname__} an object is")
        return kind.__qualname__

    def digest(self, item: Any) -> str:
        """Of a code object, a function or a class."""
        if id(item) not in self._digests:
            self._digests[id(item)] = "itself", item
            text = "\n".join(self._content(item)).encode(errors="surrogateescape")
            self._digests[id(item)] = hashlib.sha256(text).hexdigest()[:32], item
            if type(item) is types.FunctionType:
                self.functions.append(item)
            elif isinstance(item, type):
                self.classes.append(item)
        return self._digests[id(item)][0]

    def home(self, scope: dict[str, Any]) -> str:
        """Of a function's globals. Dynamo's guard on a builtin misses a global that hides it."""
        if id(scope) not in self._digests:
            hidden = sorted(name for name in _BUILTINS if name in scope)
            self._digests[id(scope)] = f"{_versioned(scope.get('__name__'))} {hidden}", scope
        return self._digests[id(scope)][0]

    def _content(self, item: Any) -> Iterator[str]:
        if type(item) is types.CodeType:
            yield repr([getattr(item, name) for name in CODE])
            yield self.exactly(item.co_consts)
        elif type(item) is types.FunctionType:
            yield self.home(item.__globals__)
            yield self.digest(item.__code__)
            yield self.roughly((item.__defaults__, [*(item.__kwdefaults__ or {}).items()]))
            yield self.roughly(_wrapped(item))
        else:
            yield f"{_versioned(item.__module__)} {item.__qualname__}"
            if not item.__flags__ & _IMMUTABLE_TYPE:
                yield self.roughly((type(item), item.__bases__))
                for name, member in sorted(vars(item).items()):
                    if not name.startswith("_") or hasattr(type(member), "__get__"):
                        yield f"{name} {self.roughly(member)}"
                    elif not name.startswith("__"):  # it may be a counter, and a read is guarded
                        yield name


def closed_over(function: types.FunctionType) -> list[object]:
    return [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]


def _wrapped(function: types.FunctionType) -> list[object]:
    """The functions that a decorator's wrapper may call."""
    inner = (*closed_over(function), vars(function).get("__wrapped__"))
    return [x for x in inner if type(x) is types.FunctionType or type(x) in _PARTS]


def _versioned(module: object) -> str:
    package = sys.modules.get(str(module).partition(".")[0])
    version = vars(package).get("__version__") if package else None
    return f"{module} {version if isinstance(version, str) else ''}"


def _is_spelled_by_library(item: object) -> bool:
    """A type annotation, or a dtype, a ufunc or a number of NumPy's."""
    numpy = sys.modules.get("numpy")
    if numpy and issubclass(type(item), (numpy.dtype, numpy.ufunc, numpy.generic)):
        return True
    return type(item).__module__ == "typing" or type(item) in (types.UnionType, types.GenericAlias)
