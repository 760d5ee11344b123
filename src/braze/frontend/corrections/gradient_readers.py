"""Gives hooks, `retain_grad` and `autograd.grad` the whole gradient of an earlier result.

The backward graph then runs in stages, each of which ends at such a result. A call of which nobody
asks that keeps its single node in autograd, and its whole backward graph.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from braze.frontend import private
from braze.frontend.corrections import detours, earlier_results
from braze.frontend.corrections.earlier_results import FEATURE, Earlier, Noted, refuse

_F = TypeVar("_F")

_skip_code = private.find("torch._dynamo.eval_frame.skip_code", id)
_wrappers = private.Module("torch._functorch._aot_autograd.runtime_wrappers")
_thread = threading.local()


def _uncompiled(function: _F) -> _F:
    """Autograd may be called from compiled code."""
    return torch.compiler.disable(function)  # type: ignore[no-untyped-call, no-any-return]


class _Withheld(NamedTuple):
    """Stands in for a hook, which autograd would call with a part of the gradient."""

    hook: Callable[[Tensor], Tensor | None]

    def __call__(self, gradient: Tensor | None) -> None:
        pass


class _Readers(dict[int, Any]):
    """Those of one result's gradient. `register_hook` fills this, and it outlives the tensor."""

    earlier: Earlier
    tensor: weakref.ref[Tensor]
    node: weakref.ref[Any]  # the graph's, in autograd
    is_registered = False
    captured: list[Tensor | None] | None = None  # takes the gradient, during `autograd.grad`

    @_uncompiled
    def __setitem__(self, key: int, hook: Any) -> None:
        is_withheld = self.earlier.tangent is not None and _reads_gradient(hook)
        super().__setitem__(key, _Withheld(hook) if is_withheld else hook)
        if not self.is_registered:
            x: Any = self.tensor()
            x.grad_fn._register_hook_dict(x)
            self.is_registered = True

    def hooks(self) -> list[Any]:
        return list(filter(_reads_gradient, self.values()))

    def retaining(self) -> Tensor | None:
        """An update in place gives the tensor another history, and other hooks."""
        x = self.tensor()
        return x if x is not None and x.retains_grad and x._backward_hooks is self else None


def _reads_gradient(hook: Any) -> bool:
    """FSDP's hooks only mark the time."""
    home = getattr(getattr(hook, "func", hook), "__module__", "")
    return not str(home).startswith("torch.distributed")


def served(call: Callable[..., Any], function: Any, noted: Sequence[Noted]) -> Callable[..., Any]:
    """`function` is AOTAutograd's, within `call`."""
    with private.optional(FEATURE):
        private.require(torch._C._FunctionBase, "_register_hook_dict")
        if earlier := list(earlier_results.among(noted, function)):
            _instrument(function)
            call = functools.wraps(call)(functools.partial(_watched, call, earlier))
            _intercept_captures()
    return call


def _watched(call: Callable[..., Any], earlier: Sequence[Earlier], *args: Any) -> Any:
    histories = {k: args[~k].grad_fn for k, _, _ in earlier if k < 0}
    results = call(*args)
    watched, node = _thread.latest
    for each in earlier:
        x = results[k] if (k := each.position) >= 0 else args[~k]
        if (history := x.grad_fn) is not histories.get(k) and x._backward_hooks is None:
            readers = x._backward_hooks = _Readers()
            history.metadata[FEATURE, x.output_nr] = weakref.ref(readers)
            readers.earlier, readers.tensor, readers.node = each, weakref.ref(x), node
            watched.append(readers)
    del _thread.latest
    return results


def _instrument(function: Any) -> None:
    forward, backward, key = function.forward, function.backward, function._compiled_autograd_key

    def noting(ctx: Any, *inputs: Any) -> Any:
        results = forward(ctx, *inputs)
        ctx.readers = []
        _thread.latest = ctx.readers, weakref.ref(ctx)
        return results

    def in_stages(ctx: Any, *tangents: Any) -> Any:
        if not (asking := _asking(ctx)):
            return backward(ctx, *tangents)
        if torch.is_grad_enabled():
            refuse("under create_graph=True")
        with detours.through(functools.partial(_run_stages, asking, function.metadata)):
            return backward(ctx, *tangents)

    def unless_asked(ctx: Any) -> Any:
        """Compiled autograd calls this, and not the backward."""
        return refuse("under compiled autograd") if _asking(ctx) else key(ctx)

    function.forward = staticmethod(noting)
    function.backward = staticmethod(_uncompiled(in_stages))
    function.only_backward = staticmethod(backward)
    function._compiled_autograd_key = staticmethod(unless_asked)


def _asking(node: Any) -> list[_Readers]:
    asking = [
        each
        for each in node.readers
        if each.captured is not None or (each and each.hooks()) or each.retaining() is not None
    ]
    for each in asking:
        if each.earlier.obstacle:
            refuse(each.earlier.obstacle)
    return asking


def _run_stages(
    asking: Sequence[_Readers],
    metadata: Any,
    graph: detours.Parts,
    inputs: list[Any],
    finishes: bool = True,
) -> Sequence[Any]:
    """Later results come first. Each one's gradient then takes the place of its tangent."""
    given: detours.Given = ()
    for readers in asking:
        position, tangent, _ = readers.earlier
        (gradient,), outer = graph.run_part(list(inputs), given, position), None
        if gradient is not None and tangent is not None:
            gradient = functools.reduce(_hooked, readers.hooks(), gradient)
            place, meta = graph.tangents[tangent], metadata.subclass_tangent_meta[tangent]
            outer, given = inputs[place], (*given, (position, place))
            inputs[place] = _wrappers.coerce_to_expected_memory_format(gradient, meta.memory_format)
        elif gradient is not None and readers.hooks():
            refuse("to a hook, if it is a view of an input or of memory that another result shares")
        if gradient is not None and (x := readers.retaining()) is not None:
            x.grad = _sum(x.grad, _beyond(outer, gradient))
        if readers.captured is not None:
            readers.captured.append(gradient)
    for place in () if finishes else graph.tangents:
        inputs[place] = None
    return graph.run_part(inputs, given)


def _hooked(gradient: Tensor, withheld: _Withheld) -> Tensor:
    if (new := withheld.hook(gradient)) is None:
        return gradient
    if (new.shape, new.dtype, new.device) != (gradient.shape, gradient.dtype, gradient.device):
        raise RuntimeError("A hook has changed the size, the dtype or the device of a gradient.")
    return new


def _beyond(outer: Tensor | None, whole: Tensor) -> Tensor:
    """Autograd has already retained the `outer` part, which may be infinite."""
    return whole.clone() if outer is None else torch.where(whole == outer, 0, whole - outer)


def _sum(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first if second is None else first + second


def _intercept_captures() -> None:
    """`autograd.grad` takes a gradient before the node runs, if at all, and tells nobody."""
    autograd: Any = torch.autograd
    engine = autograd._engine_run_backward
    if getattr(engine, "is_intercepted", False):
        return

    def run(*args: Any, **kwargs: Any) -> Any:
        captures = kwargs == {"accumulate_grad": False} and len(args) == 6
        if captures and any(each is not None for each in _readers_of(args[4])):
            return _capture(functools.partial(engine, **kwargs), *args)
        return engine(*args, **kwargs)

    _skip_code(run.__code__)
    run.is_intercepted = True  # type: ignore[attr-defined]
    autograd._engine_run_backward = functools.wraps(engine)(run)


@_uncompiled
def _readers_of(inputs: Sequence[Any]) -> list[_Readers | None]:
    nodes: Any = (x.node if isinstance(x, GradientEdge) else x.grad_fn for x in inputs)
    pairs = zip(nodes, inputs, strict=True)
    found = (node and node.metadata.get((FEATURE, x.output_nr)) for node, x in pairs)
    return [reference and reference() for reference in found]


@_uncompiled
def _capture(engine: Callable[..., Any], *args: Any) -> tuple[Tensor | None, ...]:
    """It also takes every tangent of each graph, and runs the stages if the engine has not."""
    outputs, tangents, _, creates_graph, inputs, allows_unused = args
    wanted = {k: x for k, x in enumerate(_readers_of(inputs)) if x is not None and x.node()}
    if creates_graph:
        refuse("under create_graph=True")
    nodes: dict[Any, range] = {(node := x.node()): _slots(node) for x in wanted.values()}
    edges = [GradientEdge(node, k) for node, slots in nodes.items() for k in slots]
    try:
        for readers in wanted.values():
            readers.captured = []
        found = iter(engine(outputs, tangents, True, False, (*inputs, *edges), True))
        gradients = [next(found) for _ in inputs]
        for node, slots in nodes.items():
            _run_last_stages(node, [next(found) for _ in slots])
        for k, readers in wanted.items():
            outer = gradients[k] if readers.earlier.tangent is None else None
            gradients[k] = _sum(outer, next(iter(readers.captured or ()), None))
    finally:
        for readers in wanted.values():
            readers.captured = None
    if not allows_unused and any(x is None for x in gradients):
        raise RuntimeError(
            "One of the differentiated Tensors appears to not have been used in the graph. Set "
            "allow_unused=True if this is the desired behavior."
        )
    return tuple(gradients)


def _slots(node: Any) -> range:
    return range(node._forward_cls.metadata.num_forward_returns)


def _run_last_stages(node: Any, tangents: list[Tensor | None]) -> None:
    asking, function = _asking(node), node._forward_cls
    while asking and asking[-1].captured != []:
        asking.pop()
    stages = functools.partial(_run_stages, asking, function.metadata, finishes=False)
    if asking:
        with torch.no_grad(), detours.through(stages):
            is_boxed = getattr(function, "boxed_grads_call", False)
            function.only_backward(node, *([tangents] if is_boxed else tangents))
