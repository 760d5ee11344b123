"""What vendors publish about their GPUs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch


def _per_clock(half: int, single: int, double: int, quarter: int = 0) -> Mapping[torch.dtype, int]:
    rates = {
        torch.float16: half,
        torch.bfloat16: half,
        torch.float32: single,
        torch.float64: double,
        torch.int8: 2 * half,
    }
    return rates | {torch.float8_e4m3fn: quarter, torch.float8_e5m2: quarter} if quarter else rates


# Dense FLOPs of one multiprocessor in one clock, by architecture. float32 is without TF32.
FLOPS_PER_CLOCK: Mapping[int | str, Mapping[torch.dtype, int]] = {
    70: _per_clock(1024, 128, 64),
    75: _per_clock(1024, 128, 4),
    80: _per_clock(2048, 128, 128),
    86: _per_clock(1024, 256, 4),
    87: _per_clock(2048, 256, 4),
    89: _per_clock(1024, 256, 4, 2048),
    90: _per_clock(4096, 256, 256, 8192),
    100: _per_clock(8192, 256, 128, 16384),
    103: _per_clock(8192, 256, 4, 16384),
    120: _per_clock(1024, 256, 4, 2048),
    "gfx942": _per_clock(2048, 256, 256, 4096),
}


def flops_per_clock(arch: int | str) -> Mapping[torch.dtype, int]:
    """An architecture with no row counts as the latest before it, or as its vendor's first."""
    known = [each for each in FLOPS_PER_CLOCK if type(each) is type(arch)]
    earlier = (each for each in known if isinstance(each, int) and each <= int(arch))
    return FLOPS_PER_CLOCK[arch if arch in known else max(earlier, default=known[0])]


@dataclass(frozen=True)
class Datasheet:
    name: str  # a part of the device's name
    arch: int | str
    clock: float  # Hz
    bandwidth: float  # bytes a second


# The first row whose name matches counts. The first of an architecture stands for all of it.
DATASHEETS = (
    Datasheet("H100 80GB HBM3", 90, 1.98e9, 3.35e12),
    Datasheet("H100 PCIe", 90, 1.755e9, 2.0e12),
    Datasheet("H100 NVL", 90, 1.785e9, 3.9e12),
    Datasheet("NVIDIA H200", 90, 1.98e9, 4.8e12),
    Datasheet("A100-SXM4-80GB", 80, 1.41e9, 2.039e12),
    Datasheet("A100 80GB PCIe", 80, 1.41e9, 1.935e12),
    Datasheet("A100", 80, 1.41e9, 1.555e12),
    Datasheet("RTX A6000", 86, 1.8e9, 0.768e12),
    Datasheet("L40S", 89, 2.52e9, 0.864e12),
    Datasheet("NVIDIA B200", 100, 1.965e9, 7.7e12),
    Datasheet("MI300X", "gfx942", 2.1e9, 5.3e12),
)
