"""The passes over a whole functional ATen graph, whichever tracer made it.

Those that few graphs need are imported behind a quick test.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator

from torch import Tensor
from torch.fx import GraphModule

from braze.frontend import nodes
from braze.frontend.tracing.grouped_heads import share_heads
from braze.frontend.tracing.logits.heads import is_large
from braze.frontend.windows import keep_between_windows

_logits_stay_whole = contextvars.ContextVar("logits_stay_whole", default=False)


@contextlib.contextmanager
def keeping_logits_whole(keeps: bool) -> Iterator[None]:
    """For what is traced meanwhile. Chunks round a loss and its gradients elsewhere than eager."""
    token = _logits_stay_whole.set(keeps)
    try:
        yield
    finally:
        _logits_stay_whole.reset(token)


def _split_complex(module: GraphModule) -> None:
    examples = (node.meta.get("val") for node in module.graph.nodes)
    if any(isinstance(x, Tensor) and x.is_complex() for x in examples):
        from braze.frontend.tracing.complex_pairs import split_complex

        split_complex(module)


def _drop_masks(module: GraphModule) -> None:
    if any("scaled_dot_product" in nodes.op_name(node.target) for node in module.graph.nodes):
        from braze.frontend.tracing.masks.dropping import drop_masks

        drop_masks(module)


def _chunk_logits(module: GraphModule) -> None:
    if not _logits_stay_whole.get() and any(map(is_large, module.graph.nodes)):
        from braze.frontend.tracing.logits.rewrite import chunk_logits

        chunk_logits(module)


PASSES: tuple[Callable[[GraphModule], None], ...] = (
    keep_between_windows,  # a write through `unfold` keeps the elements between the windows
    _split_complex,  # a complex tensor becomes two real ones
    lambda module: nodes.share_equal_nodes(module.graph),
    _drop_masks,  # attention gets `is_causal` for a mask that is proven to mean that
    share_heads,  # cuDNN gets grouped keys and values without their repeats
    _chunk_logits,  # a product and the loss after it run in chunks of rows
)


def run_passes(module: GraphModule) -> None:
    """For an inference graph, or a joint one before it is cut into forward and backward."""
    for each in PASSES:
        each(module)
