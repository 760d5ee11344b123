"""What a target says of products. Providers know a device by its `DeviceInfo`, and so does this.

A warm start loads it, so it is apart from `protocol.py`, which needs the IR.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import torch

from braze.hardware.info import DeviceInfo
from braze.ir.template import Template
from braze.options import Options
from braze.targets.choices import Choice, Problem
from braze.targets.cpu import templates as cpu
from braze.targets.gpu import templates as gpu


class Templates(Protocol):
    def offered(self, problem: Problem, device: DeviceInfo, options: Options) -> list[Template]:
        """The one that is likely to be fastest or, to be timed, the best few."""

    def in_order(self, problem: Problem, device: DeviceInfo, options: Options) -> list[Template]:
        """Those whose results have the same bits, whatever the sizes but K."""

    def best(self, candidates: Sequence[Choice], problem: Problem, device: DeviceInfo) -> Choice:
        """Without timing any."""

    def obstacle(self, t: Template, problem: Problem, device: DeviceInfo) -> str | None:
        """Why `t` cannot run, if it cannot."""

    def is_worth_padding(self, problem: Problem) -> bool:
        """Whether the library may gain from aligned copies of the operands."""

    def gives_float32(self, dtype: torch.dtype, device: DeviceInfo) -> bool:
        """Whether torch accepts a product of this 16-bit dtype with a float32 result."""

    def shared_template(
        self, apart: Sequence[tuple[Problem, Choice]], device: DeviceInfo, options: Options
    ) -> Template | None:
        """One for products of one input in one launch, if that beats their own choices."""


def templates_of(device: DeviceInfo) -> Templates:
    if device.kind == "cpu":
        return cpu
    return gpu
