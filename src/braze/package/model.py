"""A loaded package, and the states that share its weights."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from braze.errors import InputError
from braze.frontend.corrections.dispatch import refuse_tangents
from braze.frontend.tensors import is_autocasting, without_autocast
from braze.frontend.tracing import trees
from braze.package.contents import Contents
from braze.package.inputs import Inputs, packed_copy
from braze.runtime import loader


@dataclass(frozen=True)
class _Weights:
    """A call holds on to this for as long as it runs."""

    tensors: Sequence[Tensor | None]
    initial: Mapping[int, Tensor]  # what each buffer that calls mutate starts as, by position
    missing: Sequence[str]

    def require_all(self) -> None:
        if self.missing:
            raise InputError(
                f"The model lacks {_some(self.missing)}. Give it weights with load_state_dict."
            )


class Model:
    """Call it as the exported program was called, from any number of threads and streams."""

    def __init__(self, contents: Contents) -> None:
        ((arch, program),) = contents.programs.items()
        self.arch = arch
        """Which of the package's kernels this machine runs."""
        self._device = contents.device
        self._signature = contents.signature
        self._inputs = Inputs(contents.signature)
        self._run = loader.load(program)
        self._operands = (*contents.signature.weights, *contents.signature.inputs)
        mutated = bytes(operand.mutated for operand in self._operands)
        self._find_overlaps = loader.overlap_finder(mutated) if any(mutated) else None
        self._replacing = threading.Lock()
        self._weights = _Weights([None] * len(contents.weights), {}, ())
        self._replace({k: x for k, x in enumerate(contents.weights) if x is not None})

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call({}, args, kwargs)

    def new_state(self) -> State:
        """Another conversation, which starts from the buffers as they were loaded."""
        return State(self)

    def _call(
        self, buffers: Mapping[int, Tensor], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """`buffers` stand in for the model's own at their positions."""
        if is_autocasting():  # the dtypes were fixed by the export
            with without_autocast():
                return self._call(buffers, args, kwargs)
        weights = self._weights
        weights.require_all()
        held = list(weights.tensors)
        for k, buffer in buffers.items():
            held[k] = buffer
        given = self._flatten(args, kwargs)
        sizes, operands = self._inputs.prepare(given)
        refuse_tangents(given, "A package")
        if self._find_overlaps and (pairs := self._find_overlaps((*held, *given))):
            one, other = (self._operands[k].name for k in pairs[0])
            raise InputError(f"{one} and {other} share memory, and the model mutates one of them.")
        outputs = self._run([*sizes, *held, *operands])
        for k in self._inputs.mutated:
            if operands[k] is not given[k]:
                given[k].detach().copy_(operands[k])
            elif not given[k].is_inference():
                torch.autograd.graph.increment_version(given[k])
        return trees.unflatten(self._signature.results, iter(outputs))

    def state_dict(self) -> dict[str, Tensor]:
        """The tensors that calls read and mutate, not copies."""
        held = {name: self._weights.tensors[k] for name, k in self._signature.state.items()}
        return {name: tensor for name, tensor in held.items() if tensor is not None}

    def load_state_dict(self, state: Mapping[str, Tensor], strict: bool = True) -> None:
        """Take copies of `state`: all of it, or on an error none. A running call keeps the old.

        Unless `strict`, weights that `state` lacks stay, and keys that the model lacks are ignored.
        """
        known, operands = self._signature.state, self._signature.weights
        given = {known[name]: (name, x) for name, x in state.items() if name in known}
        if strict and (unknown := [name for name in state if name not in known]):
            raise InputError(f"The model has no weight named {_some(unknown)}.")
        if strict and (absent := [name for name, k in known.items() if k not in given]):
            raise InputError(f"The state dict lacks {_some(absent)}.")
        for k, (name, x) in given.items():
            if not isinstance(x, Tensor):
                raise InputError(f"{name} is a {type(x).__name__}, but must be {operands[k]}.")
            if (x.dtype, x.shape) != (operands[k].dtype, operands[k].shape):
                raise InputError(f"{name} is {x.dtype}{list(x.shape)}, but must be {operands[k]}.")
        self._replace({k: packed_copy(x, operands[k]) for k, (_, x) in given.items()})

    def _replace(self, new: Mapping[int, Tensor]) -> None:
        operands = self._signature.weights
        initial = {k: x.clone() for k, x in new.items() if operands[k].mutated}
        _settle(self._device)
        with self._replacing:
            old = self._weights
            tensors = [new.get(k, x) for k, x in enumerate(old.tensors)]
            missing = [w.name for w, x in zip(operands, tensors, strict=True) if x is None]
            self._weights = _Weights(tensors, {**old.initial, **initial}, missing)
        # The old tensors outlive the last call that has them, and the work that it has queued.
        weakref.finalize(old, _settle, self._device, old.tensors, old.initial).atexit = False

    def _flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        given: list[Any] = []
        try:
            trees.flatten(self._signature.arguments, (args, kwargs), given)
        except InputError as error:
            names = (operand.name for operand in self._signature.inputs)
            usage = trees.spell_call(self._signature.arguments, names)
            raise InputError(f"The model was exported to take {usage}, and {error}.") from None
        return given


class State:
    """A model's weights, with copies of its own of the buffers that calls mutate.

    Call it as the model is called. Calls of one state take turns, and different states run at once.
    """

    def __init__(self, model: Model) -> None:
        weights = model._weights
        weights.require_all()
        self._model = model
        self._turn = threading.Lock()
        self._buffers = {k: x.clone() for k, x in weights.initial.items()}
        _settle(model._device)
        weakref.finalize(self, _settle, model._device, self._buffers).atexit = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._turn:
            return self._model._call(self._buffers, args, kwargs)

    def reset(self) -> None:
        """Make it as good as new, in the memory that it has."""
        weights = self._model._weights
        with self._turn, torch.inference_mode():  # which may write to any tensor
            for k, buffer in self._buffers.items():
                buffer.copy_(weights.initial[k])

    def buffers(self) -> dict[str, Tensor]:
        """The tensors that its calls mutate, by name. They are not copies."""
        operands = self._model._signature.weights
        return {operands[k].name: buffer for k, buffer in self._buffers.items()}


def _settle(device: torch.device, *kept: object) -> None:
    """Waits until no stream has work left. What is `kept` lives until then."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _some(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"
