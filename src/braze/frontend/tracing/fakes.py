"""Traced tensors and symbols for a graph that comes from text, and not from Dynamo."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._guards import TracingContext
from torch.fx import Graph, GraphModule
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    ShapeEnv,
    free_symbols,
    free_unbacked_symbols,
)
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from torch.types import py_sym_types

from braze.frontend import hints, private
from braze.frontend.nodes import is_ragged

ConstantSource = private.find("torch._dynamo.source.ConstantSource")
FakeTensorMode = private.find("torch._subclasses.FakeTensorMode")
enable_python_dispatcher = private.find("torch._dispatch.python.enable_python_dispatcher")
_without_modes = private.find(
    "torch.utils._python_dispatch._disable_current_modes", contextlib.nullcontext
)

DTYPE_NAMES: Mapping[torch.dtype, str] = private.find(  # as in a printed graph
    "torch.utils._dtype_abbrs.dtype_abbrs",
    {x: str(x).removeprefix("torch.") for x in vars(torch).values() if type(x) is torch.dtype},
)


@dataclass(frozen=True)
class Extent:
    """A symbol: its `value` in one call, the size that it was traced with, and its range."""

    value: int
    hint: int
    low: int = 2
    high: int | None = None
    tuned: tuple[int, ...] = ()  # its size hints


class Fakes:
    def __init__(self) -> None:
        self._env = ShapeEnv()
        self._mode = FakeTensorMode(shape_env=self._env, allow_non_fake_inputs=True)

    def symbol(self, name: str, extent: Extent) -> Any:
        source = ConstantSource(name)
        symbol = self._env.create_symbol(
            extent.hint,
            source,
            DimDynamic.DYNAMIC,
            positive=True if extent.low > 1 else None,
            do_not_specialize_zero_one=extent.low < 2,
        )
        limits = self._env.var_to_range.get(symbol)
        if limits is not None:
            high = limits.upper if extent.high is None else extent.high
            self._env.constrain_symbol_range(symbol, extent.low, high)
        hints.note_size(symbol, self._env, extent.tuned)
        return self._env.create_symintnode(symbol, hint=extent.hint, source=source)

    @contextlib.contextmanager
    def making(self) -> Iterator[None]:
        """Within this, new tensors are fake."""
        with enable_python_dispatcher(), self._mode:
            yield

    def propagate(self, module: GraphModule, inputs: Sequence[Any]) -> None:
        """Gives each node its traced result."""
        with enable_python_dispatcher(), torch.no_grad():
            runner: Any = FakeTensorProp(module, self._mode)
            runner.propagate_dont_convert_inputs(*inputs)

    def context(self) -> contextlib.AbstractContextManager[Any]:
        """What Dynamo has in force while it calls a backend."""
        return torch._guards.tracing(TracingContext(self._mode))


@contextlib.contextmanager
def resumed(graph: Graph) -> Iterator[None]:
    """For a graph that is rewritten and compiled after Dynamo's call has returned."""
    examples = (node.meta.get("val") for node in graph.nodes)
    mode = next(x.fake_mode for x in examples if hasattr(x, "fake_mode"))
    with _without_modes(), torch._guards.tracing(TracingContext(mode)), enable_python_dispatcher():
        yield


def has_sizes_from_data(graph: Graph) -> bool:
    """Such a size is an input's, or else a node binds it."""
    examples = [node.meta.get("val") for node in graph.find_nodes(op="placeholder")]
    numbers = (n for x in examples for n in _all_numbers(x) if isinstance(n, py_sym_types))
    binds = any(node.meta.get("unbacked_bindings") for node in graph.nodes)
    return binds or any(map(free_unbacked_symbols, numbers))


def spelled(number: Any) -> str:
    return _text(number.node.expr) if hasattr(number, "node") else str(number)


@functools.lru_cache(maxsize=1024)
def _text(expr: Any) -> str:
    return str(expr)  # which takes sympy a tenth of a millisecond


def extents(examples: Sequence[Any], values: Mapping[str, int]) -> dict[str, Extent]:
    """The integer symbols of `examples` that have a hint, or are among `values`."""
    found: dict[str, Extent] = {}
    for number in (n for example in examples for n in _numbers(example)):
        env = number.node.shape_env
        for symbol in free_symbols(number):
            hint = env.backed_var_to_val.get(symbol, values.get(symbol.name))
            if hint is not None and symbol.name not in found:
                limits = env.var_to_range[symbol]
                low = int(limits.lower) if limits.lower.is_Integer else min(int(hint), 0)
                high = int(limits.upper) if limits.upper.is_Integer else None
                value = values.get(symbol.name, int(hint))
                found[symbol.name] = Extent(
                    value, int(hint), low, high, hints.hints_for(symbol, env)
                )
    return found


def values_of(examples: Sequence[Any], reals: Sequence[Any]) -> dict[str, int]:
    """What each symbolic size, stride or number of `examples` is in `reals`, by its spelling."""
    found: dict[str, int] = {}
    for example, real in zip(examples, reals, strict=True):
        pairs = zip(_all_numbers(example), _all_numbers(real), strict=False)
        found |= {spelled(a): b for a, b in pairs if isinstance(a, torch.SymInt)}
    return found


def _numbers(example: Any) -> list[Any]:
    return [n for n in _all_numbers(example) if isinstance(n, torch.SymInt) and not is_ragged(n)]


def _all_numbers(x: Any) -> Sequence[Any]:
    if not isinstance(x, torch.Tensor):
        return [x]
    return [*x.shape, *x.stride()] if x.layout is torch.strided and not x.is_nested else []
