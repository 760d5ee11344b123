"""The tables of several families of ops as one, which imports only those that are asked about."""

from __future__ import annotations

import importlib
import re
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from braze.frontend import nodes


class Families(MutableMapping[Any, Any]):
    """`patterns` has, for each module of `lower` with that `table`, what its ops' names contain.

    Of two families that have one op, the first counts.
    """

    def __init__(self, table: str, patterns: Mapping[str, str]) -> None:
        self.patterns, self._table = patterns, table
        self._found: dict[Any, Any] = {}  # None for an op that no family has

    def of(self, family: str) -> Mapping[Any, Any]:
        return getattr(importlib.import_module(f"braze.lower.{family}"), self._table)  # type: ignore[no-any-return]

    def __getitem__(self, op: Any) -> Any:
        if op not in self._found:
            name = nodes.op_name(op)
            tables = (self.of(x) for x, part in self.patterns.items() if re.search(part, name))
            self._found[op] = next((table[op] for table in tables if op in table), None)
        if (rule := self._found[op]) is None:
            raise KeyError(op)
        return rule

    def __setitem__(self, op: Any, rule: Any) -> None:
        self._found[op] = rule

    def __delitem__(self, op: Any) -> None:
        self._found[op] = None

    def __iter__(self) -> Iterator[Any]:
        listed = (op for family in self.patterns for op in self.of(family))
        return filter(self.__contains__, dict.fromkeys([*listed, *self._found]))

    def __len__(self) -> int:
        return sum(1 for _ in self)
