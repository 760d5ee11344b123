"""`braze.size_hints`: marks on a tensor, and how they reach the symbols of its graph."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.fx import GraphModule

from braze.errors import OptionError

_MARKS = "_braze_size_hints"
_UNUSED = (
    "braze.size_hints has no effect on dimension {dim} of a tensor of shape {shape}, since Dynamo "
    "made it static. It does that to a size of 0 or 1, to a parameter, and where the function "
    "needs the exact size."
)
_noted: WeakKeyDictionary[Any, list[tuple[Any, tuple[int, ...]]]] = WeakKeyDictionary()


def size_hints(x: Tensor, dim: int, sizes: Iterable[int]) -> None:
    """Make the dimension `dim` of `x` dynamic, and have matrix products tuned for these `sizes`.

    Call it on an argument before the first call of a compiled function. Other sizes stay correct.
    """
    if not isinstance(x, Tensor):
        raise OptionError(f"size_hints takes a tensor, not {type(x).__name__}")
    if type(dim) is not int or not -x.ndim <= dim < x.ndim:
        raise OptionError(f"size_hints got dim={dim!r} for a tensor of {x.ndim} dimensions")
    try:
        hints = tuple(sorted(set(map(operator.index, sizes))))
    except TypeError:
        hints = ()
    if not hints or hints[0] < 1:
        raise OptionError(f"size_hints takes a list of positive integers, not {sizes!r}")
    # A plain mark would be an error if the function specialises the size, or the first one is 1.
    torch._dynamo.maybe_mark_dynamic(x, dim % x.ndim)
    setattr(x, _MARKS, {**marks(x), dim % x.ndim: hints})


def marks(x: object) -> Mapping[int, tuple[int, ...]]:
    return getattr(x, _MARKS, {})


def note(module: GraphModule, inputs: Sequence[Any]) -> None:
    """Remember the marks on the real `inputs` for as long as the graph's symbols live."""
    placeholders = module.graph.find_nodes(op="placeholder")
    note_examples([node.meta.get("example_value") for node in placeholders], inputs)


def note_examples(examples: Sequence[Any], inputs: Sequence[Any]) -> None:
    for example, real in zip(examples, inputs, strict=True):
        for dim, hints in marks(real).items():
            size = example.shape[dim]
            if isinstance(size, torch.SymInt) and size.node.expr.free_symbols:
                note_size(size.node.expr, size.node.shape_env, hints)
            else:
                warnings.warn(_UNUSED.format(dim=dim, shape=tuple(real.shape)), stacklevel=1)


def note_size(size: Any, env: Any, hints: tuple[int, ...]) -> None:
    _noted.setdefault(env, []).append((size, hints))


def hints_for(symbol: Any, env: Any) -> tuple[int, ...]:
    """Sizes that tracing found to be equal pool their hints."""
    found = {n for size, hints in _noted.get(env, ()) if env.replace(size) == symbol for n in hints}
    override = env.var_to_hint_override.get(symbol)
    return tuple(sorted(found)) or (() if override is None else (int(override),))
