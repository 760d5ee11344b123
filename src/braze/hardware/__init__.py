"""Facts about the devices that kernels are scheduled for."""

from __future__ import annotations

import ctypes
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
USUAL_L2_BYTES, LEAST_L2_BYTES = 1 << 20, 256 << 10


@dataclass(frozen=True)
class Cpu:
    """`features` are the compiler's names for the instruction sets that kernels may use."""

    vector_bytes: int
    features: tuple[str, ...]
    cores: int
    l2_bytes: int = USUAL_L2_BYTES  # that one of them has to itself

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

# What may be added to AVX-512, in this order, and the names of each in /proc/cpuinfo.
VNNI, BF16, AMX = "avx512vnni", "avx512bf16", "amx-tile"
EXTENSIONS = {VNNI: "avx512_vnni", BF16: "avx512_bf16", AMX: "amx_tile amx_bf16 amx_int8"}
_REQUEST_TILES = (158, 0x1023, 18)  # arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)


@functools.cache
def host_flags() -> frozenset[str]:
    is_x86 = platform.machine() == "x86_64"
    return frozenset(Path("/proc/cpuinfo").read_text().split() if is_x86 else ())


@functools.cache
def host_caches() -> dict[int, tuple[int, int]]:
    """By level, the bytes of a data cache and how many CPUs share it. A sandbox may not say."""
    found = {}
    for folder in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")):
        files = [folder / name for name in ("type", "level", "size", "shared_cpu_map")]
        if all(file.exists() for file in files):
            kind, level, size, mask = (file.read_text().strip() for file in files)
            if kind != "Instruction":
                sharers = int(mask.replace(",", "") or "0", 16).bit_count()
                found[int(level)] = int(size.removesuffix("K")) << 10, max(sharers, 1)
    return found


def request_tiles() -> bool:
    """Linux kills a process that uses AMX unasked. Its permission holds for all threads."""
    return not ctypes.CDLL(None).syscall(*map(ctypes.c_long, _REQUEST_TILES))


def _may_use(extension: str) -> bool:
    is_present = host_flags().issuperset(EXTENSIONS[extension].split())
    return is_present and (extension != AMX or request_tiles())


@functools.cache
def host_cpu() -> Cpu:
    """The widest vectors of this machine. 16 bytes, SSE2 or NEON, are always there."""
    cores, flags = len(os.sched_getaffinity(0)), host_flags()
    size, sharers = host_caches().get(2, (USUAL_L2_BYTES, 1))
    l2_bytes = max(size // sharers, LEAST_L2_BYTES)
    for vector_bytes, features in X86_LEVELS:
        if flags.issuperset(features):
            added = itertools.takewhile(_may_use, EXTENSIONS)
            usable = (*features, *(added if vector_bytes == 64 else ()))
            return Cpu(vector_bytes, usable, cores, l2_bytes)
    return Cpu(16, (), cores, l2_bytes)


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
