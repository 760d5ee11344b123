"""An op's schema as text, by which a stored Program tells whether the op is still the same."""

from __future__ import annotations

from typing import Any

import torch


def of(op: Any) -> str:
    return str(op._schema)


def name_and_overload(schema: str) -> tuple[str, str]:
    name, _, overload = schema.partition("(")[0].partition(".")
    return name, overload


def is_current(schema: str) -> bool:
    """Whether this torch has an op with just that schema."""
    name, _ = name_and_overload(schema)
    return schema in map(str, torch._C._jit_get_schemas_for_operator(name))
