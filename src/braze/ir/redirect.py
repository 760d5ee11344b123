"""Has a step read some of its values in other places."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from braze.ir import expr as ex
from braze.ir.expr import Expr, Load, Value
from braze.ir.graph import Call, Stage, Window
from braze.ir.host import map_leaves
from braze.ir.kernel import Fused, Launch
from braze.ir.walk import Rewriter
from braze.sizes import Size

S = TypeVar("S", bound=Stage | Launch | Call)


class Place(Protocol):
    """Where a value's elements lie within another."""

    @property
    def value(self) -> Value: ...

    def coords(self, old: tuple[Size, ...]) -> tuple[Size, ...]: ...

    def window(self, old: Window) -> Window: ...


def redirected(step: S, places: Mapping[Value, Place]) -> S:
    """A call that reads such a value must be a library's."""
    if places.keys().isdisjoint(step.reads):
        return step

    def load(node: Expr) -> Expr:
        if not isinstance(node, Load) or (place := places.get(node.value)) is None:
            return node
        return ex.load(place.value, place.coords(node.coords), node.mask)

    def port(x: Any) -> Any:
        return places[x.value].window(x) if isinstance(x, Window) and x.value in places else x

    new: Any
    if isinstance(step, Stage):
        new = replace(step, store=step.store.rewritten(Rewriter(visit=load)))
    elif isinstance(step, Launch):
        new = step.running(step.kernel.rewritten({}, load))
    elif isinstance(step, Fused):
        new = Fused.of(step.kernel.rewritten({}, load), step.origins)
    else:
        assert isinstance(step, Call) and step.native is not None
        native = replace(step.native, arguments=map_leaves(port, step.native.arguments))
        new = replace(step, operands=tuple(map(port, step.operands)), native=native)
    result: S = new
    return result
