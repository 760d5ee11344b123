"""What Dynamo may have read of classes and functions, where it has no source to put a guard on.

That is so through `super()` or a metaclass, for an attribute that is missing, and for the closure
of a method whose object the traced code has made. It also lets Python answer `isinstance`.
"""

from __future__ import annotations

import abc
import builtins
import enum
import sys
import types
from collections.abc import Collection, Iterator
from typing import Any

import torch

from braze.frontend.caching.values import SPELLED, Describer, closed_over

DEPTH = 8  # of containers and objects within each other

# Where code spells the first of these, Python reads the second.
_IMPLIED = {
    "signature": "__signature__",
    **dict.fromkeys(("annotation", "return_annotation", "get_type_hints"), "__annotations__"),
    **dict.fromkeys(("fields", "asdict", "astuple", "replace"), "__dataclass_fields__"),
}
# Dynamo calls these methods, and does not trace them.
_CALLED = (
    *("__instancecheck__", "__subclasscheck__", "__subclasshook__"),
    *("__class_getitem__", "_missing_"),
)
# Dynamo knows an object of these types without meeting its class.
_BASIC = (*SPELLED, tuple, list, dict, set, torch.Tensor, torch.nn.Parameter)
_KEPT_BY_PYTHON = {"__slotnames__", "_abc_impl", "_value2member_map_"}  # which change with use


def is_fixed(module: str | None) -> bool:
    """Whether the versions of Python and torch say what it defines."""
    return str(module).partition(".")[0] in ("torch", *sys.stdlib_module_names)


class Members:
    """`names` are those that the traced code spells."""

    def __init__(self, describer: Describer, names: set[str]) -> None:
        self._describer = describer
        self._names = names | {_IMPLIED[name] for name in names & _IMPLIED.keys()}

    def lines(self, unsourced: Collection[str]) -> Iterator[str]:
        """One for each class and function that the describer has met, or meets on the way.

        `unsourced` has the digests of the functions that Dynamo has traced without a source.
        """
        describer = self._describer
        yield f"builtins {self._deeply(_among(builtins, self._names))}"
        for function in list(describer.functions):
            read = [_among(function, self._names)]
            read += [_kept_by(function)] if describer.digest(function) in unsourced else []
            annotations = "__annotations__" in self._names and function.__annotations__
            yield f"{function.__qualname__} {self._deeply(read)} {annotations}"
        for kind in describer.classes:
            yield f"{kind.__qualname__} {self._deeply(list(self._of_class(kind)))}"
        for base in describer.classes:
            if isinstance(base, abc.ABCMeta) and not getattr(base, "_is_protocol", False):
                found = (x for x in (*_BASIC, *describer.classes) if issubclass(x, base))
                yield f"{base.__qualname__} {sorted(x.__qualname__ for x in found)}"

    def _of_class(self, kind: type) -> Iterator[object]:
        data = {k: x for k, x in _among(kind, vars(kind)) if not hasattr(type(x), "__get__")}
        if is_fixed(kind.__module__):
            yield [pair for pair in data.items() if pair[0] in self._names and pair[0][:2] != "__"]
            return
        yield list(data), list(data.get("__annotations__", ()))
        seen: list[object] = []
        for name in _CALLED:
            yield from self._run_by(vars(kind).get(name), seen)
        for name, item in data.items():
            if name in self._names or type(item) in SPELLED or isinstance(item, enum.Enum):
                yield None if name in ("__doc__", "__firstlineno__") else item

    def _run_by(self, method: Any, seen: list[object]) -> Iterator[object]:
        """All that it may read."""
        function = getattr(method, "__func__", method)
        is_new = isinstance(function, types.FunctionType) and function not in seen
        if is_new and not is_fixed(function.__module__):
            seen.append(function)
            self._names.update(function.__code__.co_names)
            outer = [function.__globals__.get(name) for name in function.__code__.co_names]
            yield function, outer
            for item in outer:
                yield from self._run_by(item, seen)

    def _deeply(self, item: Any, depth: int = DEPTH) -> str:
        if type(item) in SPELLED or not depth:
            return self._describer.roughly(item)
        kind = self._describer.roughly(type(item) if isinstance(item, list | tuple) else item)
        return f"{kind}({','.join(self._deeply(x, depth - 1) for x in self._held_by(item))})"

    def _held_by(self, item: Any) -> Iterator[object]:
        """Dynamo takes no tensor or `nn.Module` without a source."""
        if isinstance(item, dict | types.MappingProxyType):
            yield from (part for pair in item.items() for part in pair)
        elif isinstance(item, list | tuple):
            yield from item
        elif isinstance(item, types.ModuleType):
            found = () if is_fixed(item.__name__) else _among(item, self._names)
            yield from (pair for pair in found if not isinstance(pair[1], types.ModuleType))
        elif isinstance(item, types.FunctionType):
            if not is_fixed(item.__globals__.get("__name__")):
                yield from (*_kept_by(item), *_among(item, self._names))
        elif not isinstance(item, type | torch.Tensor | torch.nn.Module):
            home = type(item).__module__
            if home in ("dataclasses", "inspect", "types") or not is_fixed(home):
                yield from self._held_by(getattr(item, "__dict__", {}))
                yield from (getattr(item, x, None) for x in getattr(item, "__slots__", ()))


def _among(owner: object, names: Collection[str]) -> list[tuple[str, Any]]:
    """Python may add an empty `__annotations__` when that is first read."""
    table = vars(owner)
    found = sorted((table.keys() & names) - _KEPT_BY_PYTHON)
    return [(name, table[name]) for name in found if name != "__annotations__" or table[name]]


def _kept_by(function: Any) -> list[Any]:
    return [closed_over(function), function.__defaults__, function.__kwdefaults__]
