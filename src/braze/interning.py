"""Immutable nodes that exist once, so that equality is identity and hashing is constant time."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")

_nodes: WeakValueDictionary[tuple[object, ...], Any] = WeakValueDictionary()
_creating = threading.RLock()


class Interned(type):
    """Metaclass: calling the class with the fields of a live node returns that node.

    Fields are given by position, all of them, and are hashable.
    """

    def __call__(cls, *fields: Any) -> Any:
        key = (cls, *fields)
        node = _nodes.get(key)
        if node is None:
            with _creating:
                node = _nodes.setdefault(key, super().__call__(*fields))
        return node


class derived(Generic[T]):
    """A property computed once. Unlike `functools.cached_property` on 3.11, it takes no lock."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, node: object, owner: type | None = None) -> T:
        if node is None:
            return self  # type: ignore[return-value]
        value = node.__dict__[self._compute.__name__] = self._compute(node)
        return value


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Compiling allocates many small nodes, and a collection would walk all of torch's objects.

    Afterwards one collection of both young generations walks what is new, in place of one for each.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.collect(1)
            gc.enable()
