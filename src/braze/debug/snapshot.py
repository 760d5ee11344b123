"""What a call starts from, kept so that it can be made again without the user's noticing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from braze.frontend import nodes
from braze.lower.stages import is_strided


class Snapshot:
    def __init__(self, module: GraphModule, inputs: Sequence[Any]) -> None:
        self.inputs = copies(inputs)
        examples = nodes.leaves([node.meta.get("val") for node in module.graph.nodes])
        self.gpus = {x.device for x in examples if isinstance(x, Tensor) and x.is_cuda}
        self._cpu_state = torch.get_rng_state()
        self._gpu_states = {gpu: torch.cuda.get_rng_state(gpu) for gpu in self.gpus}

    @contextlib.contextmanager
    def restored(self) -> Iterator[list[Any]]:
        """Gives fresh inputs, with the generators as they were."""
        with torch.random.fork_rng([gpu.index for gpu in self.gpus]), torch.no_grad():
            torch.set_rng_state(self._cpu_state)
            for gpu, state in self._gpu_states.items():
                torch.cuda.set_rng_state(state, gpu)
            yield copies(self.inputs)


def is_repeatable(module: GraphModule) -> bool:
    """A collective must run equally often on every rank."""
    targets: list[Any] = [node.target for node in nodes.within(module)]
    return not any(nodes.is_overload(x) and "c10d" in x.namespace for x in targets)


def copies(
    items: Sequence[Any], dtype_of: Callable[[Tensor], torch.dtype] = lambda x: x.dtype
) -> list[Any]:
    """The copies have the same strides and offsets, and share storage as `items` do."""
    storages: dict[tuple[int, torch.dtype], Tensor] = {}

    def copy(x: Any) -> Any:
        if not is_strided(x) or x.is_conj() or not x.numel():
            return x.detach().to(dtype_of(x), copy=True) if isinstance(x, Tensor) else x
        storage = x.untyped_storage()
        if (key := (storage.data_ptr(), x.dtype)) not in storages:
            whole = x.detach().as_strided((storage.nbytes() // x.itemsize,), (1,), 0)
            storages[key] = whole.to(dtype_of(x), copy=True)
        return storages[key].as_strided(x.shape, x.stride(), x.storage_offset())

    return list(map(copy, items))
