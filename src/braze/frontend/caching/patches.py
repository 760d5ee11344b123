"""Finds code from outside torch among the Python functions that tracing may run.

Dynamo's graph names only the outermost function, and tracing runs whatever that calls. A patch may
be older than braze's import, so each function is judged by where its code comes from.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import operator
import re
import sys
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, ValuesView
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket

from braze.frontend import nodes

# Modules of operators, which `import torch` always loads.
_OPERATORS = (
    *("torch", "torch._VF", "torch._tensor", "torch.functional", "torch.nn.functional"),
    *("torch.nn._reduction", "torch.nn.modules.utils", "torch.fft", "torch.linalg"),
    *("torch.special", "torch._C._nn", "torch._C._fft", "torch._C._linalg", "torch._C._special"),
    *("torch._refs", "torch._refs.nn.functional", "torch._prims", "torch._prims_common"),
)
# Prefixes of the other modules that decide what a trace holds.
_TRACING = (
    *("torch._refs.", "torch._prims_common.", "torch._decomp", "torch._meta_registrations"),
    *("torch._ops", "torch._subclasses", "torch._higher_order_ops", "torch.overrides"),
    *("torch.amp", "torch.nn.attention", "torch.utils.checkpoint"),
    *("torch.autograd.function", "torch.autograd.grad_mode", "torch.fx.experimental.proxy_tensor"),
    *(f"torch._functorch.{name}" for name in ("aot_", "_aot_", "partitioners", "predispatch")),
)
# Programs often replace these attributes of `torch` and `Tensor`, and no trace depends on them.
_UNTRACED = {"load", "save", "compile", "manual_seed", "seed", "__repr__", "__str__", "backward"}
# The globals that Dynamo adds to the module of a function that it compiles.
_GENERATED = re.compile(r"__.*[^_]|.*_\d+_c\d.*")
_TRUSTED = {"torch", "torchgen", "braze", "sympy", "typing_extensions", *sys.stdlib_module_names}
_NATIVE = {types.BuiltinFunctionType, types.MethodDescriptorType, OpOverload, OpOverloadPacket}
_PLAIN = {*_NATIVE, types.ModuleType, type(None), bool, int, str, tuple, dict}
# The attribute in which each of these types keeps the function that it calls.
_WRAPPERS: dict[type, str] = {
    **dict.fromkeys((staticmethod, classmethod, types.MethodType), "__func__"),
    type(functools.cache(id)): "__wrapped__",
    property: "fget",
}


class _Search:
    """Keeps its result for as long as each table that it read holds the very same items."""

    def __init__(self, find: Callable[[_Search], Iterable[str]]) -> None:
        self._views: list[ValuesView[Any]] = []
        self._values: list[Any] = []
        self.found = list(find(self))

    def read(self, table: Mapping[Any, Any]) -> dict[Any, Any]:
        """A copy, since another thread may be importing."""
        copy = dict(table)
        self._views.append(table.values())
        self._values += copy.values()
        return copy

    def is_current(self) -> bool:
        values = list(itertools.chain.from_iterable(self._views))
        return len(values) == len(self._values) and all(map(operator.is_, values, self._values))


_searches: dict[object, _Search] = {}


def _found(find: Callable[..., Iterable[str]], *args: Hashable) -> list[str]:
    """All searches together take about 25 ms, and checking them takes a quarter of that."""
    search = _searches.get((find, args))
    if search is None or not search.is_current():
        search = _searches[find, args] = _Search(functools.partial(find, *args))
    return search.found


def foreign(more: Iterable[str] = ()) -> list[str]:
    """The places that hold code from outside torch. `more` are prefixes of further modules."""
    prefixes = (*_TRACING, *more)
    modules = (*_OPERATORS, *(name for name in list(sys.modules) if name.startswith(prefixes)))
    loaded = filter(sys.modules.get, ("torch._C", *modules))
    in_modules = [place for name in loaded for place in _found(_in_module, name)]
    return [*in_modules, *_found(_in_registries), *_found(_in_ops)]


def bindings() -> str:
    """A digest of the function behind each operator, since one of torch's may replace another."""
    return hashlib.sha256("\n".join(_found(_bindings)).encode()).hexdigest()


def _bindings(search: _Search) -> list[str]:
    owners = (*filter(None, map(sys.modules.get, _OPERATORS)), torch.Tensor)
    return sorted(
        f"{name} {getattr(item, '__module__', '')} {item.__name__}"
        for owner in owners
        for name, item in search.read(vars(owner)).items()
        if type(item) in _NATIVE or type(item) is types.FunctionType
        if name not in _UNTRACED and not _GENERATED.fullmatch(name)
    )


def _in_module(module: str, search: _Search) -> Iterator[str]:
    owners: list[tuple[str, object]] = [(module, sys.modules[module])]
    for path, owner in owners:  # which grows by the module's classes
        for name, item in search.read(vars(owner)).items():
            if type(item) in _PLAIN:
                continue
            if _is_foreign(item):
                is_untraced = name in _UNTRACED and path in ("torch", "torch.Tensor")
                if not is_untraced and not _GENERATED.fullmatch(name):
                    yield f"{path}.{name}"
            elif isinstance(item, type) and item.__module__ == path != "torch._C":
                owners.append((f"{path}.{name}", item))


def _in_registries(search: _Search) -> Iterator[str]:
    """Of decompositions, meta functions, fake kernels and the rules of higher-order ops."""
    fakes = torch._subclasses.fake_impls.op_implementations_dict
    for table in (*torch._decomp.global_decomposition_table.values(), fakes):
        for op, rule in search.read(table).items():
            if _is_foreign_rule(rule) and nodes.is_builtin(op):
                yield f"a rule for {op}"
    for op in search.read(torch._ops._higher_order_ops).values():
        if not _is_foreign(op):
            yield from _in_rules(search, op)


def _in_ops(search: _Search) -> Iterator[str]:
    """`torch.ops` makes each attribute when it is first read, and then keeps it."""
    for namespace in (torch.ops.aten, torch.ops.prims):
        for name, packet in search.read(vars(namespace)).items():
            if type(packet) is OpOverloadPacket and packet.__name__ == name:
                yield from _in_overloads(search, packet)
            elif callable(packet):
                yield f"torch.ops.{namespace.name}.{name}"


def _in_overloads(search: _Search, packet: Any) -> Iterator[str]:
    kept = search.read(vars(packet))
    for overload in packet._overload_names:
        if (op := kept.get(name := overload or "default")) is None:
            continue
        if isinstance(op, OpOverload) and op.__name__ == f"{packet.__name__}.{name}":
            yield from _in_rules(search, op)
        else:
            yield f"torch.ops.{packet}.{name}"


def _in_rules(search: _Search, op: Any) -> Iterator[str]:
    """What `py_impl` registers. A rule for someone else's mode or subclass runs only under that."""
    for table in (op.py_kernels, op.python_key_table):
        for key, rule in search.read(table).items():
            if _is_foreign_rule(rule) and not _is_foreign(key):
                yield f"a rule for {op}"


def _is_foreign_rule(rule: object) -> bool:
    return type(rule) in _NATIVE or _is_foreign(rule)


def _is_foreign(item: Any) -> bool:
    """A function may copy the `__module__` of the one that it replaces, but not its globals."""
    kind = type(item)
    if kind is types.FunctionType:
        wraps_foreign = hasattr(item, "__wrapped__") and _is_foreign(item.__wrapped__)
        return wraps_foreign or _is_outside(item.__globals__.get("__name__"))
    if kind in _WRAPPERS:
        return _is_foreign(getattr(item, _WRAPPERS[kind]))
    if kind in (functools.partial, functools.partialmethod):  # torch makes none of an operator
        home = getattr(item.func, "__module__", None) or "torch"
        return home in _OPERATORS or _is_foreign(item.func)
    if isinstance(item, type):
        return _is_outside(item.__module__)
    return callable(item) and (_is_outside(kind.__module__) or kind.__module__ == "unittest.mock")


@functools.cache
def _is_outside(module: str | None) -> bool:
    package = str(module).partition(".")[0]
    return package not in _TRUSTED and not package.startswith("namedtuple_")
