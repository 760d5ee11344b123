"""The target for CPUs, whose kernels a C compiler builds."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from braze.hardware import EXTENSIONS, Cpu
from braze.hardware.blas import has_bfloat16_words, is_full_precision
from braze.ir.kernel import Kernel
from braze.ir.product import Packing
from braze.ir.template import Template
from braze.ir.tile import TileCode
from braze.options import Options
from braze.targets.cpu.compiler import CSource
from braze.targets.cpu.printer import lanes_of, print_c
from braze.targets.cpu.products import packing
from braze.targets.cpu.reductions import CpuReductions
from braze.targets.cpu.schedule import CpuSchedule
from braze.targets.cpu.scheduler import schedules
from braze.targets.cpu.templates import DEPTH
from braze.targets.protocol import WIDEST_HEAD, Traits, Variant
from braze.tile.anonymise import Binding


@dataclass(frozen=True)
class CpuTarget:
    hardware: Cpu
    specialises = False
    allows_tf32 = False
    is_hosted = False
    converts_fp8 = True
    flash = None
    traits = Traits(
        accumulates_in_double=True,
        divides_by_reciprocal=False,
        keeps_order=True,
        rounds_before_bias=False,
        launch_cost=50_000,
        has_quick_math=False,
        tiles_have_planes=False,
        needs_aligned_rows=False,
        computes_operands=False,
        multiplies_bytes=True,
        joins_products=False,
        least_reduced_bytes=math.inf,
        templates_suit_any_size=True,
        splits_variances=False,
        unrolled_taps=(15, math.inf),
        unrolled_rows=3,
        has_ranges=False,
    )

    @property
    def reductions(self) -> CpuReductions:
        return CpuReductions(self.hardware)

    def batch_invariant(self) -> CpuTarget:
        return self

    def is_product_as_precise(self, dtype: torch.dtype) -> bool:
        library: Any = torch.backends.mkldnn
        is_alike = library.matmul.fp32_precision == library.conv.fp32_precision
        return dtype.is_floating_point and (is_alike or dtype is not torch.float32)

    def blocked_chain(self, dtype: torch.dtype, options: Options) -> Template | None:
        """Only where braze's kernels are sure to take the products anyway."""
        if options.batch_invariant:
            in_order = Template(256, WIDEST_HEAD, DEPTH, in_order=True)
            return in_order if dtype is torch.float32 else None
        is_ours = self.hardware.features and options.matmul_provider is None and is_full_precision()
        suits = dtype is torch.float32 or has_bfloat16_words(dtype, self.hardware.features)
        return Template(256, WIDEST_HEAD, DEPTH) if is_ours and suits else None

    def has_room(self, template: Template, width: int, sums: int) -> bool:
        return sums == 1

    def starts_early(self, kernel: Kernel) -> bool:
        return False

    def packing(self, kernel: Kernel) -> Packing | None:
        return packing(kernel, self.hardware)

    def schedules(self, binding: Binding) -> Iterator[CpuSchedule]:
        return schedules(binding.kernel, self.hardware)

    def source(self, code: TileCode[CpuSchedule], variant: Variant) -> str:
        return print_c(code)

    def request(self, code: TileCode[CpuSchedule], variant: Variant) -> CSource:
        """An older compiler, which knows no extension, still builds the kernels that need none."""
        unused = set(EXTENSIONS) - code.schedule.features
        features = tuple(name for name in self.hardware.features if name not in unused)
        return CSource(print_c(code), lanes_of(code), features)
