"""Makes a second derivative through a compiled graph raise, where it would be left out.

A compiled backward pass cannot be differentiated. Under `create_graph`, AOTAutograd gives its
results a history that raises, but links that only to the saved tensors that need a gradient.
Autograd skips a history that does not lead to the tensors it is asked about, so a gradient penalty
would silently count as a constant. Here that history leads to every input of the forward graph.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import Function

_REFUSAL = (
    "A function compiled by braze does not support double backward{}. Call the uncompiled "
    "function where a second derivative is needed, and elsewhere pass create_graph=False."
)


@contextlib.contextmanager
def refused() -> Iterator[list[Any]]:
    """Applies to the autograd Functions that AOTAutograd defines within this, and lists them."""
    before, defined = set(Function.__subclasses__()), list[Any]()
    yield defined
    for function in set(Function.__subclasses__()) - before:
        if hasattr(function, "compiled_bw"):
            function.backward = staticmethod(_guarded(function.backward))  # type: ignore[method-assign]
            defined.append(function)


def _guarded(backward: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(ctx: Any, *tangents: Any) -> Any:
        gradients = backward(ctx, *tangents)
        return _linked(ctx, gradients) if is_grad_enabled() else gradients

    return guarded


def _linked(forward: Any, gradients: Sequence[Any]) -> tuple[Any, ...]:
    """`forward` is the graph's node in autograd. Of its inputs, only leaves can be had from it."""
    histories = {x.grad_fn for x in gradients if isinstance(x, Tensor) and x.grad_fn}
    linked = {node for history in histories for node, _ in history.next_functions}
    if forward in linked:
        return tuple(gradients)
    missing = {node for node, _ in forward.next_functions if node is not None} - linked
    if not all(hasattr(node, "variable") for node in missing):
        raise RuntimeError(_REFUSAL.format(", which create_graph=True prepares for"))
    leaves = [node.variable for node in missing]
    return tuple(_Refusing.apply(x, *leaves) if isinstance(x, Tensor) else x for x in gradients)


class _Refusing(Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *inputs: Tensor) -> Tensor:
        return torch.clone(gradient)  # a view would forbid updating the gradient in place

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor) -> None:
        raise RuntimeError(_REFUSAL.format(""))
