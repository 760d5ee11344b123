"""Partitions: the runs of a plan's steps that CUDA graphs may record."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from braze.ir.expr import Value
from braze.ir.origin import Origin
from braze.sizes import Size


@dataclass(frozen=True)
class Partition:
    """Steps that need nothing of the host. A recording covers one or more `units` in a row.

    Storage is allocated before the first step and freed after the last. The exception is the
    `inner` homes, which libraries allocate. Each of those is born and dies within one unit. A
    result that must live longer is `copied` at once into storage of braze's. A step that only
    renames storage runs before the first step too.
    """

    units: tuple[range, ...]  # positions among the plan's steps
    inner: frozenset[Value]
    copied: frozenset[Value]
    device: torch.device
    lag: Size  # of the host behind the GPU; recording pays where this is positive

    @property
    def steps(self) -> range:
        return range(self.units[0].start, self.units[-1].stop)


@dataclass(frozen=True)
class Gap:
    """Why a partition ends at a step, or why none begins there."""

    origin: Origin
    reason: str
