"""When braze's own kernels stand in for a CPU's library of products."""

from __future__ import annotations

from typing import Any

import torch

from braze.hardware import host_flags


def has_slow_halves(arch: int | str) -> bool:
    """Whether the library multiplies 16-bit floats in plain loops. From AVX-512 on it need not."""
    return arch == "avx2"


def has_byte_instructions(arch: int | str) -> bool:
    """Whether braze multiplies bytes faster than anything multiplies floats."""
    return arch in ("avx2", "avx512")


def has_matrix_tiles() -> bool:
    """Whether the library has AMX for bytes and bfloat16, which braze's kernels do not use."""
    return "amx_tile" in host_flags()


def flushes_bfloat16() -> bool:
    """Whether the library, given AVX-512 BF16, takes subnormal numbers for zeros as that does."""
    library: Any = torch.backends.mkldnn
    return bool(library.is_available() and library.enabled)


def is_full_precision() -> bool:
    """If it may round to bfloat16, a CPU's library has faster instructions than braze uses."""
    library: Any = torch.backends.mkldnn
    return "bf16" not in (library.matmul.fp32_precision, library.conv.fp32_precision)
