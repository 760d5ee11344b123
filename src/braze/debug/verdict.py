"""Tells rounding from a fault.

An element is right if it equals eager's, or lies as near to the float64 run as rounding explains:
that is eager's own error, and how far runs with noise stray from the one without.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from braze.debug.reference import Eager, Key, Wide
from braze.debug.snapshot import Snapshot
from braze.lower.stages import is_strided

MARGIN = 2
NOISY_RUNS = 32  # at most: they end when every element is explained


@dataclass(frozen=True)
class Verdict:
    error: float  # the largest distance of braze's result from float64
    eagers_error: float
    fault: str | None


def judge(
    module: GraphModule, start: Snapshot, got: Mapping[Key, Any], *, at_the_end: bool
) -> dict[Key, Verdict]:
    """What eager raises is raised."""
    with start.restored() as inputs:
        eager = Eager(module, got, at_the_end).results(inputs)

    def wide(seed: int | None) -> dict[Key, Any]:
        with start.restored() as inputs:
            return Wide(module, got, at_the_end, seed).results(inputs)

    try:
        truth = wide(None)
    except (RuntimeError, IndexError):  # it took a turn that eager did not
        truth = eager
    trials = {
        key: _Trial(got[key], eager[key], truth[key])
        for key in got
        if _is_comparable(eager.get(key))
    }
    for seed in range(NOISY_RUNS):
        if not (doubted := {key: trial for key, trial in trials.items() if trial.is_doubted}):
            break
        with contextlib.suppress(RuntimeError, IndexError):
            noisy = wide(seed)
            for key, trial in doubted.items():
                trial.allow(noisy[key])
    return {key: trial.verdict() for key, trial in trials.items()}


def _is_comparable(x: Any) -> bool:
    """Ops give empty tensors for the results that nobody asked for."""
    return isinstance(x, int | float) or (is_strided(x) and x.numel() > 0)


def _real(x: Any) -> Tensor:
    if not isinstance(x, Tensor):
        return torch.tensor(x, dtype=torch.float64 if isinstance(x, float) else torch.int64)
    x = torch.view_as_real(x.detach().resolve_conj()) if x.is_complex() else x.detach()
    real: Tensor = x.double() if x.is_floating_point() else x
    return real


def _distance(a: Tensor, b: Tensor) -> Tensor:
    """0 between two NaNs, and infinite between a NaN and a number."""
    same = (a == b) | (a.isnan() & b.isnan())
    apart = (a - b).abs().nan_to_num(math.inf, math.inf) if a.is_floating_point() else math.inf
    return torch.where(same, 0.0, apart)


def _largest(distances: Tensor) -> float:
    return float(distances.nan_to_num(0, 0).max())


class _Trial:
    """One result, and the elements of it that nothing has explained so far."""

    def __init__(self, got: Any, eager: Any, truth: Any) -> None:
        kinds = [f"{x.dtype}{[*x.shape]}" if isinstance(x, Tensor) else "" for x in (got, eager)]
        self._misfit = None if kinds[0] == kinds[1] else f"it is {kinds[0]}, not {kinds[1]}"
        self._got, self._eager = _real(eager if self._misfit else got), _real(eager)
        self._truth = _real(truth) if _real(truth).shape == self._eager.shape else self._eager
        self._error = _distance(self._got, self._truth)
        self._eagers_error = _distance(self._eager, self._truth)
        self._floor: Tensor | float = 0.0
        if self._got.is_floating_point():
            facts = torch.finfo(eager.dtype if isinstance(eager, Tensor) else torch.float64)
            rounding = facts.eps * (self._truth.abs().nan_to_num(0, 0) + facts.tiny)
            self._floor = MARGIN * _largest(self._eagers_error) + rounding
            overflows = self._got.isinf() & (self._truth * self._got.sign() > facts.max)
            self._error[overflows] = 0
        self._wrong = (_distance(self._got, self._eager) > 0) & (self._error > self._floor)

    @property
    def is_doubted(self) -> bool:
        return bool(self._wrong.any())

    def allow(self, noisy: Any) -> None:
        if (other := _real(noisy)).shape == self._truth.shape:
            self._wrong &= self._error > self._floor + MARGIN * _distance(other, self._truth)

    def verdict(self) -> Verdict:
        fault = self._misfit
        if self.is_doubted:
            worst = torch.where(self._wrong, self._error, -1.0).argmax()
            at = tuple(map(int, torch.unravel_index(worst, self._wrong.shape)))
            got, eager, truth = (x[at].item() for x in (self._got, self._eager, self._truth))
            fault = (
                f"{int(self._wrong.sum()):,} of {self._wrong.numel():,} elements are further off "
                f"than rounding explains. At {list(at)} braze gives {got:.9g}, eager {eager:.9g} "
                f"and float64 {truth:.9g}."
            )
        return Verdict(_largest(self._error), _largest(self._eagers_error), fault)
