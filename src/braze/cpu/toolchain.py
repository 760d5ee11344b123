"""From a kernel to its schedules, and from Tile code to a request for the C compiler."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from braze.build.toolchain import Variant
from braze.cpu.compiler import CSource
from braze.cpu.printer import lanes_of, print_c
from braze.cpu.schedule import schedules
from braze.hardware import Cpu
from braze.ir.tile import Schedule, TileCode
from braze.tile.anonymise import Binding


@dataclass(frozen=True)
class CToolchain:
    target: Cpu
    specialises = False

    def schedules(self, binding: Binding) -> Iterator[Schedule]:
        return schedules(binding.kernel, self.target)

    def source(self, code: TileCode, variant: Variant) -> str:
        return print_c(code)

    def request(self, code: TileCode, variant: Variant) -> CSource:
        return CSource(print_c(code), lanes_of(code), self.target.features)
