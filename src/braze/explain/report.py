"""The report that `braze.explain` returns. A warm start imports this, so the rest loads on use."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from braze.options import Options

if TYPE_CHECKING:
    from braze.explain.profile import Samples
    from braze.frontend.breaks import Break
    from braze.hardware.costs import Cost
    from braze.ir.origin import Origin
    from braze.ir.plan import Decision, Refusal
    from braze.pipeline import Compiled


@dataclass(frozen=True, kw_only=True)
class Work:
    """The least that a step must move and compute. The rest is known only with `profile`."""

    bytes: int = 0
    flops: int = 0
    seconds: float | None = None
    bandwidth_share: float | None = None  # of the device's peak
    flops_share: float | None = None
    _cost: Cost | None = field(default=None, repr=False, compare=False)

    @property
    def least_seconds(self) -> float:
        """What it would take at the device's peak rates."""
        if self._cost is None:
            return 0
        bandwidth, flops = self._cost.peaks
        return max(self.bytes / bandwidth, self.flops / flops)


@dataclass(frozen=True)
class KernelReport(Work):
    """One launch. Equal layers launch the same kernel, so a name can occur many times."""

    name: str
    source: str
    origins: tuple[Origin, ...]
    phase: str  # "inference", "forward" or "backward"
    schedule: str


@dataclass(frozen=True)
class CallReport(Work):
    """One op that runs in ATen or Python, or that splits CUDA graphs. Most have a `reason`."""

    origin: Origin
    phase: str
    reason: str | None

    @property
    def op(self) -> str:
        return self.origin.op


@dataclass(frozen=True)
class GraphReport:
    """One graph that Dynamo captured, and what the cache does with it under `torch.compile`."""

    phases: tuple[str, ...]
    cached: bool
    uncacheable: str | None  # why it is never stored


@dataclass(frozen=True)
class Report:
    """It prints as a summary. `details` has every step."""

    kernels: tuple[KernelReport, ...]
    """Each launch of a generated kernel."""

    library_calls: tuple[CallReport, ...]
    """The ops that run in a library by design."""

    fallbacks: tuple[CallReport, ...]
    """The ops that run in ATen for want of a lowering, each with its reason."""

    refusals: tuple[Refusal, ...]
    """Why neighbouring kernels stayed apart."""

    partitions: int
    """The runs of steps that CUDA graphs may record."""

    splits: tuple[CallReport, ...]
    """Where and why those end."""

    timings: dict[str, float]
    """Seconds by pass, over all graphs."""

    choices: tuple[Decision, ...]
    """How each matrix product runs."""

    peak_bytes: int
    """Of the graph that holds most, with its inputs."""

    _graphs: Sequence[Compiled] = field(repr=False, compare=False)
    _samples: Samples = field(repr=False, compare=False)
    graphs: tuple[GraphReport, ...] = ()
    """Those that Dynamo captured, and whether each is cached."""

    breaks: tuple[Break, ...] = ()
    """Dynamo's graph breaks."""

    options: Options = field(default_factory=Options)

    @property
    def steps(self) -> tuple[KernelReport | CallReport, ...]:
        """The kernels, the library calls and the fallbacks."""
        return (*self.kernels, *self.library_calls, *self.fallbacks)

    @staticmethod
    def of(graphs: Sequence[Compiled], samples: Samples | None = None) -> Report:
        """For braze's own use: `explain` calls it with the graphs that it has compiled."""
        from braze.explain.gather import gather

        return gather(graphs, samples or {})

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write one page that needs no other file and no network."""
        from braze.explain.page import page

        text = page(self, self._graphs, self._samples)
        Path(path).write_text(text, encoding="utf-8")

    def details(self) -> str:
        """Tables of all steps, and the compiler's decisions. Equal layers share a row."""
        from braze.explain.tables import plain

        return plain(self)

    def __str__(self) -> str:
        from braze.explain.summary import summary

        return "\n".join(summary(self))

    def __rich__(self) -> object:
        from rich.text import Text

        return Text(str(self))
