"""`_foreach_*` ops: the ordinary rule, applied to each tensor of the lists."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from braze.frontend.nodes import overload
from braze.lower import activations, factories, pointwise, reductions
from braze.lower.builder import Builder, Result, Rule, Rules, Unsupported, View

RULES = Rules()

_SINGLE = {**activations.RULES, **factories.RULES, **pointwise.RULES, **reductions.RULES}

_UNARY = (
    "abs acos asin atan ceil cos cosh erf erfc exp expm1 floor frac lgamma log log10 log1p log2 "
    "neg reciprocal round rsqrt sigmoid sign sin sinh sqrt tan tanh trunc"
)
_COUNTERPARTS = {
    **{name: name for name in _UNARY.split()},
    **{name: f"{name}.Tensor" for name in ("add", "sub", "mul", "div", "lerp")},
    **{name: name for name in ("clamp_min", "clamp_max", "maximum", "minimum", "copy", "zero")},
    "addcmul": "addcmul",
    "addcdiv": "addcdiv",
    "pow": "pow.Tensor_Scalar",
    "norm": "linalg_vector_norm",
}


def _each(single: Rule, scalars_in_tensor: bool) -> Rule:
    def rule(b: Builder, *args: Any, **kwargs: Any) -> Sequence[Result]:
        if scalars_in_tensor:
            raise Unsupported("its scalars come in a tensor")
        likes, results = b.likes, []
        for k, like in enumerate(likes):
            assert like is not None
            b.likes = [like]
            own = [arg[k] if isinstance(arg, list) else arg for arg in args]
            result: Any = single(b, *own, **kwargs)
            # A formula may look at `b.like`, so it is evaluated before that changes.
            formula = result.at if isinstance(result, View) else result
            results.append(b.compute(like.shape, formula, like.dtype))
        return results

    return rule


def _norm(b: Builder, x: View, order: float = 2, dtype: torch.dtype | None = None) -> Result:
    return reductions.vector_norm(b, x, order, dtype=dtype)


for _name, _counterpart in _COUNTERPARTS.items():
    _packet = getattr(torch.ops.aten, f"_foreach_{_name}")
    _single = _norm if _name == "norm" else _SINGLE[overload(_counterpart)]
    for _variant in _packet.overloads():
        if not _variant.endswith("out"):
            _in_tensor = _name.startswith("addc") and _variant == "Tensor"
            RULES[getattr(_packet, _variant)] = _each(_single, _in_tensor)
