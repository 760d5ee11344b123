"""When braze's own kernels stand in for a CPU's library of products."""

from __future__ import annotations

from typing import Any

import torch

from braze.hardware import Cpu, Target
from braze.options import Options


def has_own_products(target: Target, options: Options) -> bool:
    """Whether braze's kernels are sure to take a CPU's float32 products."""
    is_x86 = isinstance(target, Cpu) and bool(target.features)
    return is_x86 and options.matmul_provider is None and is_full_precision()


def has_slow_halves(arch: int | str) -> bool:
    """Whether the library multiplies 16-bit floats in plain loops. From AVX-512 on it need not."""
    return arch == "avx2"


def is_full_precision() -> bool:
    """If it may round to bfloat16, a CPU's library has faster instructions than braze uses."""
    library: Any = torch.backends.mkldnn
    return "bf16" not in (library.matmul.fp32_precision, library.conv.fp32_precision)
