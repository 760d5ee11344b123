"""For `freeze`: a graph's setup runs once for each set of weights, and its results are kept."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from braze.frontend.phases import Executable
from braze.frontend.tensors import versions


class _Kept(NamedTuple):
    results: Sequence[Any]
    versions: list[tuple[int, int]]
    watched: list[weakref.ref[Tensor]]  # when a weight dies, the results go


class Frozen:
    """An executable. Dynamo gives one graph to all modules of a kind, so weights are told apart."""

    def __init__(self, setup: Executable, positions: Sequence[int], main: Executable) -> None:
        self._setup, self._positions, self._main = setup, positions, main
        self._kept: dict[tuple[int, ...], _Kept] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Frozen, (self._setup, self._positions, self._main)

    def run(self, inputs: list[Any]) -> Sequence[Any]:
        weights = [inputs[k] for k in self._positions]
        key, current = tuple(map(id, weights)), versions(weights)
        if (kept := self._kept.get(key)) is None or kept.versions != current:
            watched = [weakref.ref(x, lambda _: self._kept.pop(key, None)) for x in weights]
            kept = self._kept[key] = _Kept(self._set_up(weights), current, watched)
        inputs += kept.results
        return self._main.run(inputs)

    def _set_up(self, weights: Sequence[Tensor]) -> Sequence[Any]:
        """Later calls may come on other streams, so it waits for this one."""
        results = self._setup.run([*weights])
        for device in {x.device for x in results if x.is_cuda}:
            torch.cuda.current_stream(device).synchronize()
        return results
