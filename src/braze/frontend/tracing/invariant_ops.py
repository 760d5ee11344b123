"""For `batch_invariant`: one spelling for the ops among which torch picks by sizes and strides."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from braze.frontend import nodes
from braze.frontend.tracing import fragments
from braze.frontend.tracing.inserting import laid_out

aten = torch.ops.aten


def _addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """A linear layer whose input is not contiguous rounds before its bias, so all must."""
    is_linear = beta == alpha == 1 and bias.dtype is a.dtype
    return torch.mm(a, b) + bias if is_linear else aten.addmm(bias, a, b, beta=beta, alpha=alpha)


def _mv(a: Tensor, x: Tensor) -> Tensor:
    return torch.mm(a, x[:, None])[:, 0]


def _addmv(bias: Tensor, a: Tensor, x: Tensor, **factors: Any) -> Tensor:
    return _addmm(bias[..., None], a, x[:, None], **factors)[:, 0]


def _sort(x: Tensor, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    return torch.sort(x, dim=dim, descending=descending, stable=True)


def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """A GPU's library picks its algorithm, and so among ties, by the number of rows."""
    return [y.narrow(dim, 0, k).clone() if x.ndim else y for y in _sort(x, dim, largest)]


SPELLINGS: Mapping[Any, Callable[..., Any]] = {
    aten.addmm.default: _addmm,
    aten.mv.default: _mv,
    aten.addmv.default: _addmv,
    aten.dot.default: lambda x, y: _mv(x[None], y)[0],
    aten.sort.default: _sort,
    aten.sort.stable: _sort,
    aten.topk.default: _topk,
}


def respell(module: GraphModule) -> None:
    for node in [node for node in nodes.within(module) if node.target in SPELLINGS]:
        _respell(node)


def _respell(node: Node) -> None:
    sources, traced = node.all_input_nodes, node.meta["val"]

    def spelled(*inputs: Any) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), lambda x: inputs[sources.index(x)])
        found = SPELLINGS[node.target](*args, **kwargs)
        if isinstance(found, Tensor):
            return laid_out(found, traced)
        return tuple(map(laid_out, found, traced))

    mode = nodes.leaves(traced)[0].fake_mode
    with mode.shape_env.suppress_guards():
        fragment = fragments.trace(spelled, [source.meta["val"] for source in sources], mode)
    fragments.inline(node, fragment)
