"""The graphs that DistributedDataParallel cuts a model into, one for each bucket of gradients.

DDP needs fake results of each, as the inputs of the next. If AOTAutograd has counted a graph, DDP
calls what was compiled, whose first call gives those. Otherwise, as for a graph from the cache, it
runs Dynamo's graph. So a graph is stored only if both ways give results of the same layouts.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch._guards import TracingContext
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from braze.frontend import nodes


def has_fake_call() -> bool:
    """Whether the graph at hand is such a one, whose first call is to give fake results."""
    return bool(getattr(TracingContext.try_get(), "fakify_first_call", False))


def plan_fake_call(module: GraphModule, traced: Sequence[Any]) -> None:
    """Keeps it only where braze has corrected a layout. `traced` are the inputs and the results."""
    graph = module.graph
    ends = (*graph.find_nodes(op="placeholder"), *nodes.leaves(graph.output_node().args[0]))
    examples = [nodes.example_value(x) if isinstance(x, Node) else x for x in ends]
    with disable_proxy_modes_tracing():
        is_alike = len(traced) == len(examples) and all(map(_is_alike, traced, examples))
    TracingContext.get().fakify_first_call = nodes.has_sizes_from_data() or not is_alike


def _is_alike(a: Any, b: Any) -> bool:
    if not isinstance(a, Tensor) or not isinstance(b, Tensor):
        return not isinstance(a, Tensor) and not isinstance(b, Tensor)
    layouts = ((*x.shape, *x.stride(), x.storage_offset()) for x in (a, b))
    return (a.dtype, a.ndim) == (b.dtype, b.ndim) and statically_known_true(sym_eq(*layouts))
