"""Facts about the devices that kernels are scheduled for."""

from __future__ import annotations

import functools
import itertools
import os
import platform
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import torch

GPU_VECTOR_BYTES = 16  # of a thread's widest access
GPU_LINE_BYTES = 128  # of the caches


@dataclass(frozen=True)
class Cpu:
    """`features` are the compiler's names for the instruction sets that kernels may use."""

    vector_bytes: int
    features: tuple[str, ...]
    cores: int

    @property
    def arch(self) -> str:
        return {64: "avx512", 32: "avx2"}.get(self.vector_bytes, platform.machine())


@dataclass(frozen=True)
class Gpu:
    """`backend`, `arch` and `warp` are as Triton names a target."""

    backend: str
    arch: int | str
    warp: int
    cores: int  # multiprocessors
    l2_bytes: int
    shared_bytes: int  # that one program may use
    is_hosted: bool = False  # Python launches its kernels, since the executor knows only CUDA

    @property
    def has_tma(self) -> bool:
        """Whether it has the Tensor Memory Accelerator, which copies whole tiles."""
        return isinstance(self.arch, int) and self.arch >= 90

    @property
    def has_warp_groups(self) -> bool:
        """Whether groups of four warps start products that then run by themselves, as on Hopper."""
        return self.arch == 90

    @property
    def has_tensor_memory(self) -> bool:
        """Whether its matrix units keep their totals in a memory of their own."""
        return isinstance(self.arch, int) and 100 <= self.arch < 120


def has_matrix_units(arch: int | str) -> bool:
    """Before sm_80, Triton does not use them."""
    return not isinstance(arch, int) or arch >= 80


Hardware: TypeAlias = Cpu | Gpu

H100 = Gpu("cuda", 90, 32, cores=132, l2_bytes=50 << 20, shared_bytes=227 << 10)
MI300X = Gpu(
    "hip", "gfx942", 64, cores=304, l2_bytes=4 << 20, shared_bytes=64 << 10, is_hosted=True
)

X86_LEVELS = (
    (64, ("avx2", "fma", "f16c", "avx512f", "avx512vl", "avx512bw", "avx512dq")),
    (32, ("avx2", "fma", "f16c")),
)

# What may be added to AVX-512, in this order, and the name of each in /proc/cpuinfo.
VNNI, BF16 = "avx512vnni", "avx512bf16"
EXTENSIONS = {VNNI: "avx512_vnni", BF16: "avx512_bf16"}


@functools.cache
def host_flags() -> frozenset[str]:
    is_x86 = platform.machine() == "x86_64"
    return frozenset(Path("/proc/cpuinfo").read_text().split() if is_x86 else ())


@functools.cache
def host_cpu() -> Cpu:
    """The widest vectors of this machine. 16 bytes, SSE2 or NEON, are always there."""
    cores, flags = len(os.sched_getaffinity(0)), host_flags()
    for vector_bytes, features in X86_LEVELS:
        if flags.issuperset(features):
            added = itertools.takewhile(lambda name: EXTENSIONS[name] in flags, EXTENSIONS)
            return Cpu(vector_bytes, (*features, *(added if vector_bytes == 64 else ())), cores)
    return Cpu(16, (), cores)


@functools.cache
def gpu(index: int) -> Gpu:
    facts = torch.cuda.get_device_properties(index)
    arch: int | str
    if torch.version.hip:
        backend, arch = "hip", facts.gcnArchName.split(":")[0]
    else:
        backend, arch = "cuda", facts.major * 10 + facts.minor
    return Gpu(
        backend,
        arch,
        facts.warp_size,
        facts.multi_processor_count,
        facts.L2_cache_size,
        getattr(facts, "shared_memory_per_block_optin", 64 << 10),
        is_hosted=backend == "hip",
    )
