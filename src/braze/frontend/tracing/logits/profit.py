"""Whether chunks pay, and how many. These are hints and estimates, which decide no result."""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from braze.frontend import nodes, storage
from braze.frontend.symbols import size_hint
from braze.frontend.tracing.forecast import elements, nbytes
from braze.frontend.tracing.logits.ops import widened
from braze.frontend.tracing.logits.region import Region
from braze.frontend.tracing.logits.writer import dtype_of
from braze.frontend.tracing.recompute import has_budget
from braze.frontend.tracing.saved import LINE_BYTES, VECTOR_BYTES

aten = torch.ops.aten

FEWEST_ROWS = 1024  # of a chunk, so that reading the weight takes less time than multiplying by it
FEWEST_SUMMED_ROWS = 4096  # if each chunk also reads and writes the weight's gradient, in float32
FEWEST_RESULTS = 1 << 21  # of a chunk's input gradient: a tile of 128 x 128 for each of 128 SMs
MOST_CHUNKS = 8  # each adds its nodes to the graph
MOST_HELD = 2 / 3  # of the logits' bytes, that a chunk and the unrounded gradients may take

# Computing the logits a second time must add little to the graph's products, or else save much.
MOST_RECOMPUTED = 0.03
HUGE_SAVING = 4 << 30

_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)


def chunk_count(head: Node, gradients: list[Node]) -> int:
    """`gradients` are the products that read the logits' gradient. 1 stands for no chunks."""
    rows, classes = map(size_hint, head.meta["val"].shape)
    width = size_hint(_weight(head).meta["val"].shape[0])
    fewest = max(FEWEST_ROWS, FEWEST_RESULTS // max(width, 1) if gradients else 0)
    if any(classes in map(size_hint, x.meta["val"].shape) for x in gradients):
        fewest = max(fewest, FEWEST_SUMMED_ROWS)
    count = min(rows // fewest, MOST_CHUNKS)
    if count < 2 or (gradients and not has_wide_products(head)):
        return 1
    return count if _held(head, gradients, count) <= MOST_HELD * nbytes(head) else 1


def _held(head: Node, gradients: list[Node], count: int) -> int:
    unrounded = sum(map(elements, gradients)) * widened(dtype_of(head)).itemsize
    chunk = nbytes(head) // count
    copies = chunk + nbytes(_weight(head)) if gradients and padding(head, 1) else 0
    return chunk + unrounded + copies


def padding(x: Node, dim: int) -> int:
    """The classes to add along `dim`, without which a GPU's library would multiply slowly."""
    example = x.meta["val"]
    classes, width = example.shape[dim], example.dtype.itemsize
    is_odd = example.is_cuda and isinstance(classes, int) and classes * width % VECTOR_BYTES
    return int(-classes % (LINE_BYTES // width)) if is_odd else 0


def has_wide_products(head: Node) -> bool:
    """Whether the library gives products of that dtype unrounded, at its full rate.

    In float16 it depends on a setting that no guard covers. Such gradients also underflow unless
    the loss's scale has multiplied them, which the forward pass does not know.
    """
    example = head.meta["val"]
    if example.dtype is not torch.bfloat16 or not example.is_cuda:
        return bool(example.dtype.itemsize >= 4)
    return torch.version.hip is None and torch.cuda.get_device_capability(example.device) >= (8, 0)


def adds_in_library(factor: Node) -> bool:
    """A CPU's own kernel takes the total in as its epilogue, and outruns the library."""
    return bool(factor.meta["val"].is_cuda)


def stores_no_input(region: Region) -> bool:
    """One as large as the logits, such as a teacher's, would be stored whole for all chunks."""
    roots, least = storage.Roots(), elements(region.head) // 2
    members = (node for node in region.members if node is not region.head)
    inputs = (roots[x] for node in members for x in region.inputs(node))
    return all(x.op == "placeholder" or elements(x) < least for x in inputs)


def may_recompute(head: Node, gradients: list[Node], count: int) -> bool:
    saving = nbytes(head) - _held(head, gradients, count)
    is_cheap = _terms(head) <= MOST_RECOMPUTED * _all_terms(head.graph)
    return is_cheap or saving >= HUGE_SAVING or has_budget(head.graph)


def _terms(product: Node) -> int:
    return elements(product) * size_hint(_weight(product).meta["val"].shape[-2])


def _all_terms(graph: Graph) -> int:
    return sum(_terms(node) for node in graph.nodes if node.target in _PRODUCTS)


def _weight(product: Node) -> Node:
    return nodes.leaves(product.args)[-1]  # type: ignore[no-any-return]
