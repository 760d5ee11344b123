"""Gives the gradients of a compiled graph a history under `create_graph`, by running it uncompiled.

That needs the inputs of the call, as they were. Holding them would cost every training step
memory, so only weights are held, and the others are found again if they are still alive.
"""

from __future__ import annotations

import contextlib
import operator
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from braze.frontend import nodes, private
from braze.frontend.inputs import held
from braze.frontend.tensors import is_autocasting

_DEVICES = ("cpu", "cuda")
_version = operator.attrgetter("_version")


class Impossible(Exception):
    """Says what about the function or its call is in the way."""


def prepare(function: Any, load: Callable[[], GraphModule | None]) -> None:
    """Makes AOTAutograd's `function` note each call's inputs. `load` gives Dynamo's graph."""
    with private.optional("second derivatives"):
        forward, metadata = function.forward, function.metadata
        if any(info.mutates_data or info.mutates_metadata for info in metadata.input_info):
            function.obstacle = "it updates an input or a buffer in place"
        elif metadata.tokens or function.maybe_subclass_metadata is not None:
            function.obstacle = "it has tensor subclasses or ordered effects"
        else:
            static = set(metadata.static_input_indices)
            others = [k for k in range(len(metadata.input_info)) if k not in static]

            def noting(ctx: Any, *inputs: Any) -> Any:
                ctx.call = _noted(inputs, others)
                return forward(ctx, *inputs)

            function.forward, function.load = staticmethod(noting), staticmethod(load)


def _noted(inputs: Sequence[Any], others: Sequence[int]) -> tuple[Any, ...]:
    kept = list(inputs)
    for k in others:
        if isinstance(inputs[k], Tensor):
            kept[k] = weakref.ref(inputs[k])
    return kept, _writes(inputs), _autocast() if is_autocasting() else ()


def _writes(inputs: Sequence[Any]) -> int | None:
    """A count that rises with each update in place. An inference tensor keeps none."""
    try:
        return sum(map(_version, filter(Tensor.__instancecheck__, inputs)))
    except RuntimeError:
        return None


def _autocast() -> list[tuple[str, torch.dtype]]:
    return [(x, torch.get_autocast_dtype(x)) for x in _DEVICES if torch.is_autocast_enabled(x)]


def gradients(ctx: Any, tangents: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    """`ctx` is the graph's node in autograd. This raises `Impossible` before it has any effect."""
    function = ctx._forward_cls
    if not hasattr(ctx, "call"):
        raise Impossible(getattr(function, "obstacle", "this version of torch is not supported"))
    module, (kept, writes, autocast) = _module(function), ctx.call
    inputs: list[Any] = [x() if isinstance(x, weakref.ref) else x for x in kept]
    if any(x is None for x in inputs):
        raise Impossible("an input has been freed, which the caller could keep")
    if writes is None or writes != _writes(inputs):
        raise Impossible("an input may have been updated since the call")
    # One input may be computed from another, or have hooks, so each gets a node of its own.
    pairs = list(zip(inputs, ctx.needs_input_grad, strict=True))
    inputs = [x.view_as(x) if needs_gradient else x for x, needs_gradient in pairs]
    with _drawing_nothing(inputs), _under(autocast):
        results = list(module(*inputs))
    warnings.warn(
        "Under create_graph=True, a compiled function runs again uncompiled. To have a second "
        "derivative compiled, take the first with `torch.func.grad` inside the function.",
        stacklevel=1,
    )
    for k, info in enumerate(function.metadata.output_info):
        if info.output_type.name == "alias_of_intermediate_save_as_output":
            results.append(results[k]._base)
    used = [(y, t) for y, t in zip(results, tangents, strict=True) if t is not None]
    wanted = [x for x, needs in zip(inputs, ctx.needs_input_grad, strict=True) if needs]
    if not used:
        return (None,) * len(inputs)
    roots, weights = zip(*used, strict=True)
    found = iter(torch.autograd.grad(roots, wanted, weights, create_graph=True, allow_unused=True))
    return tuple(next(found) if needs else None for needs in ctx.needs_input_grad)


def _module(function: Any) -> GraphModule:
    module: GraphModule | None = function.load()
    if module is None:
        raise Impossible("it was compiled ahead of time")
    inputs = module.graph.find_nodes(op="placeholder")
    if held(module) or len(inputs) != len(function.metadata.input_info):
        raise Impossible("it holds tensors of its own, or takes one twice")
    for node in nodes.within(module):  # Dynamo traces a Function's backward without gradients
        if (name := nodes.higher_order_name(node.target)) is not None:
            raise Impossible(f"it calls {name}")
    return module


@contextlib.contextmanager
def _drawing_nothing(inputs: Sequence[Any]) -> Iterator[None]:
    gpus = {x.device.index for x in inputs if isinstance(x, Tensor) and x.is_cuda}

    def states() -> list[Tensor]:
        return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)]

    with torch.random.fork_rng(list(gpus)):
        before = states()
        yield
        if not all(map(torch.equal, before, states())):
            raise Impossible("it draws random numbers")


@contextlib.contextmanager
def _under(autocast: Sequence[tuple[str, torch.dtype]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for device, _ in _autocast():
            stack.enter_context(torch.autocast(device, enabled=False))
        for device, dtype in autocast:
            stack.enter_context(torch.autocast(device, dtype))
        yield
