"""The architectures that a package can be built for, and which of them a machine can run."""

from __future__ import annotations

import platform
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from braze import hardware
from braze.errors import OptionError, Unreadable
from braze.hardware import Cpu, Gpu, Hardware

FIRST_WITH_OWN_CODE = 90  # from here on Triton emits code that only one generation runs
LATEST = 10_000
LEAST_SHARED_BYTES = 99 << 10  # of any card that may run the code of an earlier generation

# Best first. The number of cores and their caches are the packaging machine's.
_AVX512 = hardware.X86_LEVELS[0][1]
CPUS = {
    "amx": Cpu(64, (*_AVX512, *hardware.EXTENSIONS), cores=0),
    "avx512_bf16": Cpu(64, (*_AVX512, hardware.VNNI, hardware.BF16), cores=0),
    "avx512_vnni": Cpu(64, (*_AVX512, hardware.VNNI), cores=0),
    "avx512": Cpu(*hardware.X86_LEVELS[0], cores=0),
    "avx2": Cpu(*hardware.X86_LEVELS[1], cores=0),
    "baseline": Cpu(16, (), cores=0),
}

# The multiprocessors, the L2 cache in MB and a program's shared memory in KB, of a common card
# of each generation. The packaging machine's own card replaces its row.
GPUS = {
    "sm_80": (108, 40, 163),  # A100
    "sm_86": (84, 6, 99),  # A40
    "sm_89": (142, 96, 99),  # L40S
    "sm_90": (132, 50, 227),  # H100
    "sm_100": (148, 126, 227),  # B200
    "sm_120": (170, 96, 99),  # RTX 5090
}

COMMON = ("sm_80", "sm_90", "sm_100", "avx512", "avx2")


@dataclass(frozen=True)
class Choice:
    """One way to run a package: the kernels of `arch`, or their PTX."""

    arch: str
    capabilities: range = range(0)  # of the cards that it suits, such as 90 for an H100
    features: tuple[str, ...] = ()  # that it needs of a CPU
    from_ptx: bool = False

    def __str__(self) -> str:
        return f"{self.arch} as PTX" if self.from_ptx else self.arch


def checked(archs: Sequence[str] | None, device: torch.device, *, many: bool) -> list[str]:
    """With no `archs`: this machine's, or if `many` are wanted the common ones too."""
    is_x86 = platform.machine() == "x86_64"
    valid = [*GPUS] if device.type == "cuda" else [*CPUS] if is_x86 else ["baseline"]
    if archs is None:
        common = [arch for arch in COMMON if arch in valid]
        archs = [*common * many, local(device)]
    elif isinstance(archs, str) or not archs or not set(archs) <= {*valid, local(device)}:
        raise OptionError(
            f"archs is {archs!r}. For a model on {device} it is a list of some of {valid}."
        )
    return list(dict.fromkeys(archs))


def local(device: torch.device) -> str:
    if device.type == "cuda":
        return f"sm_{hardware.gpu(device.index).arch}"
    return next(name for name, cpu in CPUS.items() if cpu.features == hardware.host_cpu().features)


def target(arch: str, device: torch.device) -> Hardware:
    if arch in CPUS:
        here = hardware.host_cpu()
        return replace(CPUS[arch], cores=here.cores, l2_bytes=here.l2_bytes)
    if arch == local(device):
        gpu = hardware.gpu(device.index)
    else:
        cores, l2, shared = GPUS[arch]
        gpu = Gpu("cuda", _capability(arch), 32, cores, l2 << 20, shared << 10)
    if is_portable(arch):
        return replace(gpu, shared_bytes=min(gpu.shared_bytes, LEAST_SHARED_BYTES))
    return gpu


def is_portable(arch: str) -> bool:
    """Whether later cards can run its PTX."""
    return arch not in CPUS and _capability(arch) < FIRST_WITH_OWN_CODE


def choices(archs: Iterable[str]) -> list[Choice]:
    """Best first."""
    found = [Choice(arch, features=cpu.features) for arch, cpu in CPUS.items() if arch in archs]
    gpus = sorted((arch for arch in archs if arch not in CPUS), key=_capability, reverse=True)
    for arch in gpus:
        first = _capability(arch)
        end = first // 10 * 10 + 10 if is_portable(arch) else first + 1
        found.append(Choice(arch, range(first, end)))
    portable = filter(is_portable, gpus)
    return found + [Choice(a, range(_capability(a), LATEST), from_ptx=True) for a in portable]


def pick(archs: Sequence[str], machine: str, device: torch.device) -> Choice:
    """`machine` is the kind of processor that the package was built on."""
    offered = choices(archs)
    has = f"it has kernels for {', '.join(map(str, offered))} on {machine}"
    if device.type == "cuda" and (torch.version.hip or device.index >= torch.cuda.device_count()):
        raise Unreadable(f"{has}, and this machine has no CUDA device {device}")
    for choice in offered if machine == platform.machine() else ():
        if runs(choice, device):
            return choice
    raise Unreadable(
        f"{has}, and this machine needs {local(device)} on {platform.machine()}. "
        "Package the model again with that among `archs`"
    )


def runs(choice: Choice, device: torch.device) -> bool:
    if device.type == "cuda":
        return hardware.gpu(device.index).arch in choice.capabilities
    return set(choice.features) <= set(hardware.host_cpu().features)


def _capability(arch: str) -> int:
    if not re.fullmatch(r"sm_\d+", arch):
        raise Unreadable(f"{arch} is not an architecture that braze packages for")
    return int(arch.removeprefix("sm_"))
