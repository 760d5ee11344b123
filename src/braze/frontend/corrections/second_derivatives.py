"""Makes a second derivative through a compiled graph raise, where `replays.py` cannot give it.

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

from braze.frontend.corrections import replays

_REFUSAL = (
    "This compiled function does not support double backward, which create_graph=True prepares "
    "for, since {}. Take the first derivative with `torch.func.grad` inside the function, or call "
    "the uncompiled function."
)


@contextlib.contextmanager
def guarded() -> Iterator[list[Any]]:
    """Applies to the autograd Functions that AOTAutograd defines within this, and lists them."""
    before, defined = set(Function.__subclasses__()), list[Any]()
    yield defined
    for function in set(Function.__subclasses__()) - before:
        if hasattr(function, "compiled_bw"):
            function.backward = staticmethod(_guarded(function))  # type: ignore[method-assign]
            defined.append(function)


def _guarded(function: Any) -> Callable[..., Any]:
    torchs, is_boxed = function.backward, getattr(function, "boxed_grads_call", False)
    replay: Any = torch.compiler.disable(replays.gradients)  # type: ignore[no-untyped-call]

    def backward(ctx: Any, *tangents: Any) -> Any:
        if not is_grad_enabled():
            return torchs(ctx, *tangents)
        try:
            return replay(ctx, tangents[0] if is_boxed else tangents)
        except replays.Impossible as reason:
            refusal = _REFUSAL.format(reason)
        return _linked(ctx, torchs(ctx, *tangents), refusal)

    return backward


def _linked(forward: Any, gradients: Sequence[Any], refusal: str) -> tuple[Any, ...]:
    """`forward` is the graph's node in autograd. Of its inputs, only leaves can be had from it."""
    histories = {x.grad_fn for x in gradients if isinstance(x, Tensor) and x.grad_fn}
    linked = {node for history in histories for node, _ in history.next_functions}
    earlier = () if forward in linked else forward.next_functions
    missing = {node for node, _ in earlier if node is not None} - linked
    if not all(hasattr(node, "variable") for node in missing):
        raise RuntimeError(refusal)
    leaves = [node.variable for node in missing]
    refusing = _Refusing.apply
    return tuple(refusing(x, refusal, *leaves) if isinstance(x, Tensor) else x for x in gradients)


class _Refusing(Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor, refusal: str, *inputs: Tensor) -> Tensor:
        ctx.refusal = refusal
        return torch.clone(gradient)  # a view would forbid updating the gradient in place

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor) -> None:
        raise RuntimeError(ctx.refusal)
