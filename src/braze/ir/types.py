"""The five types that kernels compute in, and the dtypes that they load and store."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass

import torch


class Type(enum.Enum):
    BOOL = "bool"
    I32 = "i32"
    I64 = "i64"
    F32 = "f32"
    F64 = "f64"

    @property
    def is_float(self) -> bool:
        return self is F32 or self is F64

    @property
    def bits(self) -> int:
        """The width of a lane that holds it."""
        return 64 if self is I64 or self is F64 else 32

    def __repr__(self) -> str:
        return self.value


BOOL, I32, I64, F32, F64 = Type


@dataclass(frozen=True)
class Format:
    """How a dtype lies in memory. `name` is its spelling in generated code."""

    name: str
    type: Type

    @property
    def is_narrow(self) -> bool:
        """Whether storing loses bits of the type that it is computed in."""
        return self.name != self.type.value


FORMATS: Mapping[torch.dtype, Format] = {
    torch.bool: Format("bool", BOOL),
    torch.uint8: Format("u8", I32),
    torch.int8: Format("i8", I32),
    torch.int16: Format("i16", I32),
    torch.int32: Format("i32", I32),
    torch.int64: Format("i64", I64),
    torch.float16: Format("f16", F32),
    torch.bfloat16: Format("bf16", F32),
    torch.float32: Format("f32", F32),
    torch.float64: Format("f64", F64),
}

HALVES = (torch.float16, torch.bfloat16)
THIN = 64  # the longest M or N of a float32 product that mostly waits for its larger factor

# A matrix product can read the 8-bit floats, and some targets convert them. No other op is lowered.
LOADABLE: Mapping[torch.dtype, Format] = {
    **FORMATS,
    torch.float8_e4m3fn: Format("fp8e4nv", F32),
    torch.float8_e5m2: Format("fp8e5", F32),
}

DTYPES: Mapping[Type, torch.dtype] = {
    form.type: dtype for dtype, form in FORMATS.items() if not form.is_narrow
}


def type_of(dtype: torch.dtype) -> Type:
    return LOADABLE[dtype].type
