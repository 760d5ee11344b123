"""The target for GPUs, whose kernels Triton builds."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from braze.hardware import Gpu, has_matrix_units
from braze.ir.kernel import Kernel
from braze.ir.program import ALIGNMENT
from braze.ir.template import Template
from braze.ir.tile import TileCode, likely_factor
from braze.ir.types import LOADABLE
from braze.options import Options
from braze.targets.gpu import shared_memory
from braze.targets.gpu.attention_tiles import AttentionTiles, FixedTiles
from braze.targets.gpu.compiler import TritonSource
from braze.targets.gpu.dependent_launch import is_dependent, starts_early
from braze.targets.gpu.fallback import fallback, retiled
from braze.targets.gpu.hopper import print_gluon
from braze.targets.gpu.printer import print_triton
from braze.targets.gpu.reductions import GpuReductions
from braze.targets.gpu.schedule import GpuSchedule
from braze.targets.gpu.scheduler import schedules
from braze.targets.protocol import Traits, Variant
from braze.tile.anonymise import Binding

_POINTEES = {"bool": "u8", "f16": "fp16", "f32": "fp32", "f64": "fp64"}


@dataclass(frozen=True)
class GpuTarget:
    hardware: Gpu
    keeps_ptx: bool = False
    fixes_tiles: bool = False
    specialises = True
    traits = Traits(
        accumulates_in_double=False,
        divides_by_reciprocal=True,
        keeps_order=False,
        rounds_before_bias=True,
        launch_cost=100_000_000,
        has_quick_math=True,
        tiles_have_planes=True,
        needs_aligned_rows=True,
        computes_operands=True,
        multiplies_bytes=False,
        joins_products=True,
        least_reduced_bytes=24 << 20,  # at 19 MB the library and a kernel win, and at 32 they lose
        templates_suit_any_size=False,
        splits_variances=True,
        unrolled_taps=(16, 16),  # 25 leave it short of registers
        unrolled_rows=16,
        has_ranges=True,
    )

    @property
    def reductions(self) -> GpuReductions:
        return GpuReductions(self.hardware)

    @property
    def flash(self) -> AttentionTiles:
        if self.fixes_tiles:
            return FixedTiles(self.hardware)
        return AttentionTiles(self.hardware, self.allows_tf32)

    @property
    def is_hosted(self) -> bool:
        return self.hardware.is_hosted

    @property
    def converts_fp8(self) -> bool:
        """Before sm_90, Triton rounds twice."""
        return isinstance(self.hardware.arch, int) and self.hardware.arch >= 90

    def batch_invariant(self) -> GpuTarget:
        return replace(self, fixes_tiles=True)

    @property
    def allows_tf32(self) -> bool:
        has_tf32 = isinstance(self.hardware.arch, int) and has_matrix_units(self.hardware.arch)
        return has_tf32 and torch.backends.cuda.matmul.fp32_precision == "tf32"

    def is_product_as_precise(self, dtype: torch.dtype) -> bool:
        """By default float32 convolutions use TF32, and products do not."""
        return dtype.is_floating_point and dtype is not torch.float32

    def blocked_chain(self, dtype: torch.dtype, options: Options) -> None:
        return None

    def has_room(self, template: Template, width: int, sums: int) -> bool:
        return shared_memory.of_template(template, width, sums) <= self.hardware.shared_bytes

    def starts_early(self, kernel: Kernel) -> bool:
        return starts_early(kernel, self.hardware)

    def packing(self, kernel: Kernel) -> None:
        return None

    def schedules(self, binding: Binding) -> Iterator[GpuSchedule]:
        return schedules(binding, self.hardware)

    def source(self, code: TileCode[GpuSchedule], variant: Variant) -> str:
        if (code := _suited(code, variant)).schedule.halves:
            return print_gluon(code, self.hardware)
        return print_triton(code, variant, self.hardware)

    def request(self, code: TileCode[GpuSchedule], variant: Variant) -> TritonSource:
        code = _suited(code, variant)
        request, second = self._request(code, variant), fallback(code.schedule, self.hardware)
        if second is None:
            return request
        return replace(request, fallback=self._request(retiled(code, second), variant))

    def _request(self, code: TileCode[GpuSchedule], variant: Variant) -> TritonSource:
        gpu = self.hardware
        signature = _signature(code, variant)
        options: dict[str, object] = {
            "num_warps": code.schedule.warps,
            "enable_fp_fusion": False,  # braze places every FMA itself
            "debug": any(fault.on_gpu for fault in code.faults),  # keeps the assertions
            "sanitize_overflow": False,  # integers wrap, as in eager
        }
        if code.schedule.halves:
            options["num_warps"] = code.schedule.halves[-1].warps  # the others start by themselves
        elif code.schedule.multiplies:
            options["num_stages"] = code.schedule.stages
        if gpu.backend == "cuda":
            options["enable_reflect_ftz"] = False  # keeps subnormals in libdevice
            options["maxnreg"] = code.schedule.registers
        return TritonSource(
            code.name,
            self.source(code, variant),
            {name: type for name, type, _ in signature},
            tuple((k, factor) for k, (*_, factor) in enumerate(signature) if factor),
            (gpu.backend, gpu.arch, gpu.warp),
            options,
            self.keeps_ptx,
            gpu.shared_bytes,
            is_dependent(code, gpu),
            bool(code.schedule.halves) and code.schedule.kernel.dots[0].dtype is torch.float32,
        )


def _suited(code: TileCode[GpuSchedule], variant: Variant) -> TileCode[GpuSchedule]:
    if code.schedule.halves and variant != Variant():
        return retiled(code, replace(code.schedule, halves=()))
    if code.schedule.unaligned is not None and not variant.aligned:
        return retiled(code, code.schedule.unaligned)
    held = code.schedule.held
    return code if held is None or not variant.short else retiled(code, held)


def _signature(code: TileCode[GpuSchedule], variant: Variant) -> list[tuple[str, str, int]]:
    """The name and type of each parameter, and what it is known to be a multiple of, or 0."""
    if code.packed:
        return [("table", "*i64", ALIGNMENT), ("rows", "i32", 0)]
    formats = {value: LOADABLE[value.dtype].name for value in code.buffers}
    index = "i32" if variant.narrow else "i64"
    multiples = code.schedule.multiples if variant.divisible else ()
    return [
        *(
            (str(v), f"*{_POINTEES.get(name, name)}", code.schedule.alignment(v) * variant.aligned)
            for v, name in formats.items()
        ),
        *(
            (str(symbol), index, likely_factor(symbol) * (symbol in multiples))
            for symbol in code.symbols
        ),
        *((str(symbol), "i64", 0) for symbol in code.scalars),
    ]
