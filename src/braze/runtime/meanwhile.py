"""`background=True`: calls run uncompiled for as long as a graph's kernels are being built.

Tracing cannot move to another thread. Dynamo builds its guards from objects that a call would be
changing, and torch's tracers patch `nn.Module` and reset the random generators for all threads.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule

from braze.build import jobs
from braze.frontend import nodes, private
from braze.frontend.tracing.traced import Traced

log = logging.getLogger("braze")

# Other higher-order ops are meant only to be compiled, as `flex_attention` is.
_AS_IN_EAGER = (None, "autograd_function_apply", "tag_activation_checkpoint")


def uncompiled_until_built(
    compiled: Callable[..., Any], traced: Traced, module: GraphModule
) -> Callable[..., Any]:
    """Call this when the graph's builds have been started."""
    if not (pending := jobs.busy()):
        return compiled
    if (obstacle := _obstacle(traced, module)) is not None:
        log.info("calls wait for this graph's kernels, since %s", obstacle)
        return compiled

    @functools.wraps(compiled)
    def run(*args: Any) -> Any:
        nonlocal pending
        if pending and (pending := pending & jobs.busy()) and _happens_once():
            log.debug("this call runs uncompiled, while %d kernels are built", len(pending))
            return module(*args)
        return compiled(*args)

    return run


def _obstacle(traced: Traced, module: GraphModule) -> str | None:
    examples = (nodes.example_value(node) for node in module.graph.output_node().all_input_nodes)
    if traced.sharing is not None and any(getattr(x, "requires_grad", False) for x in examples):
        # Eager's batch norm saves its statistics, and unlike compiled code hides their updates.
        return "it updates an input that an earlier call may have saved"
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return "all ranks must communicate in the same order"
    names = (nodes.higher_order_name(node.target) for node in nodes.within(module))
    return next((f"it calls {name}" for name in names if name not in _AS_IN_EAGER), None)


def _happens_once() -> bool:
    """A checkpoint repeats a call, which must then save the same tensors and draw the same numbers.

    One kind sets hooks for saved tensors. The other calls it from a Function, in both passes.
    """
    with private.optional("running uncompiled while kernels are built"):
        native: Any = torch._C
        is_in_forward = not native._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
        is_in_backward = native._current_graph_task_id() != -1
        has_hooks = native._autograd._top_saved_tensors_default_hooks(True) is not None
        return not (is_in_forward or is_in_backward or has_hooks)
    return False
