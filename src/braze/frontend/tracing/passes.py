"""The passes over a whole functional ATen graph, whichever tracer made it."""

from __future__ import annotations

from collections.abc import Callable

from torch.fx import GraphModule

from braze.frontend import nodes
from braze.frontend.tracing.complex_pairs import split_complex
from braze.frontend.tracing.grouped_heads import share_heads
from braze.frontend.tracing.logits.rewrite import chunk_logits
from braze.frontend.tracing.masks.dropping import drop_masks
from braze.frontend.windows import keep_between_windows

PASSES: tuple[Callable[[GraphModule], None], ...] = (
    keep_between_windows,  # a write through `unfold` keeps the elements between the windows
    split_complex,  # a complex tensor becomes two real ones
    lambda module: nodes.share_equal_nodes(module.graph),
    drop_masks,  # attention gets `is_causal` for a mask that is proven to mean that
    share_heads,  # cuDNN gets grouped keys and values without their repeats
    chunk_logits,  # a product and the loss after it run in chunks of rows
)


def run_passes(module: GraphModule) -> None:
    """For an inference graph, or a joint one before it is cut into forward and backward."""
    for each in PASSES:
        each(module)
