"""`braze.device_info`: what the cost models, and users' providers, know of a device."""

from __future__ import annotations

import functools
import platform
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch

from braze import hardware
from braze.errors import OptionError
from braze.hardware import Cpu, Gpu, Hardware, peaks
from braze.hardware.peaks import Peaks


@dataclass(frozen=True)
class DeviceInfo:
    """The rates are found on first use, since a CPU's take a measurement."""

    name: str
    kind: str
    """"cpu", "cuda" or "hip"."""

    arch: int | str
    """Such as 90, "gfx942" or "avx2"."""

    cores: int
    """Multiprocessors, or the CPUs that this process may use."""

    caches: Mapping[int, int] = field(hash=False)
    """The bytes of one data cache, by level. Of a CPU's second level, one core's share."""

    shared_bytes: int
    """The shared memory that one GPU program may use."""

    _peaks: Callable[[], Peaks] = field(repr=False, compare=False)

    features: tuple[str, ...] = ()
    """A CPU's instruction sets that braze uses, as GCC names them."""

    @property
    def flops(self) -> Mapping[torch.dtype, float]:
        """Peak FLOP/s of dense matrix products, by dtype. float32 is without TF32."""
        return self._peaks().flops

    @property
    def bandwidth(self) -> float:
        """Peak bytes a second to and from the main memory."""
        return self._peaks().bandwidth

    @property
    def source(self) -> str:
        """Where the rates are from: "NVML", "datasheet", "properties" or "measurement"."""
        return self._peaks().source

    def __str__(self) -> str:
        rates = (f"{str(d).removeprefix('torch.')} {x / 1e12:.3g}" for d, x in self.flops.items())
        caches = (f"L{level} {size >> 10:,} KiB" for level, size in self.caches.items())
        shared = [f"shared memory {self.shared_bytes >> 10} KiB"] * bool(self.shared_bytes)
        return (
            f"{self.name}: {', '.join([f'{self.cores} cores', *caches, *shared])}\n"
            f"From {self.source}: {self.bandwidth / 1e9:,.0f} GB/s; TFLOP/s in {', '.join(rates)}"
        )


def device_info(device: torch.device | str | int = "cuda") -> DeviceInfo:
    """The cores, caches and peak rates of a GPU or of the CPU. It changes no setting of theirs."""
    if isinstance(device, int):
        device = f"cuda:{device}"
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise OptionError(f"{device!r} names no device: {error}") from None
    if device.type == "cpu":
        return _of_cpu(hardware.host_cpu())
    count = torch.cuda.device_count()
    if device.type != "cuda" or (device.index or 0) >= count:
        known = ", ".join(["cpu", *(f"cuda:{index}" for index in range(count))])
        raise OptionError(f"there is no device {str(device)!r} here, only {known}")
    return _of_card(torch.cuda.current_device() if device.index is None else device.index)


def describe(chip: Hardware, device: torch.device) -> DeviceInfo:
    """The device that kernels are built for. That need not be the one that the tensors are on."""
    if isinstance(chip, Cpu):
        return _of_cpu(chip)
    if device.type == "cuda" and torch.cuda.is_available() and chip == hardware.gpu(device.index):
        return device_info(device)
    return _of_gpu(f"{chip.backend} {chip.arch}", chip, lambda: peaks.typical(chip))


@functools.cache
def _of_card(index: int) -> DeviceInfo:
    gpu, facts = hardware.gpu(index), torch.cuda.get_device_properties(index)

    def find() -> Peaks:
        reported = peaks.from_nvml(gpu, str(facts.uuid)) if gpu.backend == "cuda" else None
        if published := reported or peaks.from_datasheet(gpu, facts.name):
            return published
        with torch.cuda.device(index):  # torch reads the clocks of the current device
            return peaks.from_properties(gpu, facts) or peaks.typical(gpu)

    return _of_gpu(facts.name, gpu, find)


def _of_gpu(name: str, gpu: Gpu, find: Callable[[], Peaks]) -> DeviceInfo:
    caches, rates = {2: gpu.l2_bytes}, functools.cache(find)
    return DeviceInfo(name, gpu.backend, gpu.arch, gpu.cores, caches, gpu.shared_bytes, rates)


@functools.cache
def _of_cpu(cpu: Cpu) -> DeviceInfo:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    rates = functools.cache(lambda: peaks.measured(torch.device("cpu")))
    name = next(names, platform.machine())
    caches = {level: size for level, (size, _) in hardware.host_caches().items()}
    caches = dict(sorted((caches | {2: cpu.l2_bytes}).items()))
    return DeviceInfo(name, "cpu", cpu.arch, cpu.cores, caches, 0, rates, cpu.features)
