"""The distinct kernels of one program. Each is scheduled, printed and built once."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from braze.interning import derived
from braze.ir.kernel import Kernel, Launch
from braze.ir.origin import Origin
from braze.ir.plan import Plan
from braze.ir.program import ALIGNMENT, Binary, Entry, KernelSlot
from braze.ir.tile import Schedule, TileCode
from braze.options import Options
from braze.runtime.variants import Conditions, conditions
from braze.targets.gpu import table
from braze.targets.protocol import MISALIGNED, Target, Targets, Variant
from braze.tile.anonymise import Binding
from braze.tile.binding import bind_launches
from braze.tile.tiler import tile

NAMED_OPS = 4  # how many of a kernel's ops its name lists

Pick = Callable[[str, Binding, Target], Schedule]
"""Finds a better schedule than the preferred one, for the kernel of that name."""


@dataclass(frozen=True)
class Listing:
    code: TileCode[Schedule]
    target: Target
    first: int  # the position of variant 0 among the program's kernels
    conditions: Conditions | None  # None: it has no other variant

    @property
    def likely(self) -> int:
        return self.conditions.likely if self.conditions else 0

    @derived
    def source(self) -> str:
        return self.target.source(self.code, Variant.numbered(self.likely))


class Catalogue:
    def __init__(self, targets: Targets, options: Options, pick: Pick | None = None) -> None:
        self.slots: list[KernelSlot] = []
        self._targets = targets
        self._options = options
        self._pick = pick
        self._bindings: dict[Launch, list[Binding]] = {}
        self._listings: dict[tuple[Kernel, bool], Listing] = {}
        self._started: dict[int, tuple[Sequence[Origin], Callable[[], Binary | Entry]]] = {}

    def bindings(self, launch: Launch, plan: Plan) -> list[Binding]:
        """One for each of its kernels. A plan's launches are bound together, to share kernels."""
        if launch not in self._bindings:
            self._bindings |= bind_launches(plan, self._alignment)
        return self._bindings[launch]

    def _alignment(self, kernel: Kernel) -> int:
        return ALIGNMENT if self._targets(kernel.device).specialises else 1

    def listing(self, binding: Binding, origins: Sequence[Origin]) -> Listing:
        """The first time a kernel is seen, its likely variant starts to build."""
        key = (binding.kernel, binding.packed)
        if key not in self._listings:
            target = self._targets(binding.kernel.device)
            code = self._code(_name(origins), binding, target)
            checks = conditions(code) if target.specialises else None
            self._listings[key] = Listing(code, target, len(self.slots), checks)
            possible, likely = (checks.possible, checks.likely) if checks else ([0], 0)
            for number in range(max(possible) + 1):
                variant = Variant.numbered(number)
                request = target.request(code, variant) if number in possible else None
                ahead = request is not None and (number == likely or self._options.build_ahead)
                if request and ahead:
                    self._started[len(self.slots)] = (origins, request.build())
                device = binding.kernel.device.index or 0
                general = max(possible) - number if request and number & MISALIGNED else None
                slot = KernelSlot(code.name, code.faults, request, None, device, ahead, general)
                self.slots.append(slot)
        return self._listings[key]

    def is_hosted(self, device: torch.device) -> bool:
        return self._targets(device).is_hosted

    def table_writer(self, capacity: int, device: torch.device) -> int:
        """The position among the program's kernels of one that writes `capacity` words."""
        binary = table.writer(capacity)
        self.slots.append(KernelSlot(table.NAME, binary=binary, device=device.index or 0))
        return len(self.slots) - 1

    def _code(self, name: str, binding: Binding, target: Target) -> TileCode[Schedule]:
        if self._pick is None or binding.packed:
            return tile(name, binding, next(target.schedules(binding)))
        return tile(name, binding, self._pick(name, binding, target))

    def built(self) -> tuple[KernelSlot, ...]:
        """Waits for the builds that were started. A failed one is blamed on its `_origins`."""
        for k, (_origins, build) in self._started.items():
            self.slots[k] = replace(self.slots[k], binary=build())
        return tuple(self.slots)


def _name(origins: Sequence[Origin]) -> str:
    """The last few ops, which are usually the ones that the kernel is for."""
    ops = (re.sub(r"[^a-z0-9]+", "_", o.short_op.lower()).strip("_") for o in origins)
    return "_".join(["braze", *list(dict.fromkeys(ops))[-NAMED_OPS:]])
