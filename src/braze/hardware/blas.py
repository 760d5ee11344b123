"""When braze's own kernels stand in for a CPU's library of products."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import torch

from braze.hardware import BF16
from braze.hardware.info import DeviceInfo


def has_tuned_library(device: DeviceInfo) -> bool:
    """MKL keeps its best kernels for Intel. Those are level with braze's, others half as fast."""
    return "Intel" in device.name


def has_slow_halves(arch: int | str) -> bool:
    """Whether the library multiplies 16-bit floats in plain loops. From AVX-512 on it need not."""
    return arch == "avx2"


def has_byte_instructions(arch: int | str) -> bool:
    """Whether braze multiplies bytes faster than anything multiplies floats."""
    return arch in ("avx2", "avx512")


def has_bfloat16_words(dtype: torch.dtype, features: Container[str]) -> bool:
    """Whether braze has the library's instructions, which take subnormal numbers for zeros."""
    library: Any = torch.backends.mkldnn
    is_flushed = bool(library.is_available() and library.enabled)
    return dtype is torch.bfloat16 and BF16 in features and is_flushed


def is_full_precision() -> bool:
    """If it may round to bfloat16, a CPU's library has faster instructions than braze uses."""
    library: Any = torch.backends.mkldnn
    return "bf16" not in (library.matmul.fp32_precision, library.conv.fp32_precision)
