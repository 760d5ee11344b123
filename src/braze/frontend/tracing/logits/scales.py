"""Finds whether a region's gradients are values that the forward pass knows, times one scale.

A *seed* is an input of the region that depends on a tangent. If all seeds are linear in one node,
the *root*, the forward pass can find the gradients for a root of ones. A root with one number
scales any gradient. One with a number for each row scales only those that keep their rows.
"""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

import torch
from torch.fx import Node, map_arg

from braze.frontend.corrections.earlier_results import is_whole_gradient
from braze.frontend.nodes import overloads
from braze.frontend.tracing.logits import region as regions
from braze.frontend.tracing.logits.ops import widened
from braze.frontend.tracing.logits.region import Region, Slice, keeps_rows, operands
from braze.frontend.tracing.logits.writer import Writer, dtype_of, product, shape_of

aten = torch.ops.aten

_OF_THE_FIRST = (  # linear in their first operand, while the others are fixed
    regions.NARROW_RESHAPES
    | regions.TURNS
    | regions.SLICES
    | regions.NLL_BACKWARD
    | overloads("_to_copy expand neg mul.Scalar div.Scalar div.Tensor sum sum.dim_IntList")
    | overloads("tanh_backward sigmoid_backward _softmax_backward_data _log_softmax_backward_data")
)


class Scale(NamedTuple):
    root: Node
    path: list[Node]  # in order, the nodes from there to the seeds
    seeds: list[Node]
    rows: tuple[Slice, ...] | None  # if the root has a number for each of these


def seeds_of(region: Region, late: Container[Node]) -> list[tuple[Node, Node]]:
    """Each with the member that reads it."""
    return [(x, node) for node in region.members for x in region.inputs(node) if x in late]


def find(region: Region, late: Container[Node]) -> Scale | None:
    seeds = seeds_of(region, late)
    if not seeds or not all(_is_linear(x, late) for x in region.members if x in late):
        return None
    losses, starts = _downstream(region, late), sorted({x for x, _ in seeds})
    rows = {region.slices[user] for _, user in seeds}
    by_rows = not region.by_classes and len(rows) == 1
    by_rows &= all(_has_each_row(x, user, region) for x, user in seeds)
    frontier, path = set(starts), list[Node]()
    while frontier:
        node = max(frontier)
        if not _is_float(node) or node.meta["val"].device != region.head.meta["val"].device:
            break
        if len(frontier) == 1 and (by_rows or product(shape_of(node)) == 1):
            return Scale(node, path[::-1], starts, rows.pop() if by_rows else None)
        is_plain = node.target not in regions.SCATTERS | regions.SOFTMAXES  # for any dtypes
        if node in region.slices or is_whole_gradient(node) or not is_plain:
            break
        if not _is_linear(node, late) or any(map(losses.__contains__, node.all_input_nodes)):
            break
        earlier = [x for x in operands(node) if x in late]
        by_rows &= all(keeps_rows(node, x) for x in earlier)
        path.append(node)
        frontier = frontier.union(earlier) - {node}
    return None


def _has_each_row(seed: Node, user: Node, region: Region) -> bool:
    rows = [n for k, n in enumerate(shape_of(user)) if k != region.dims.get(user)]
    return user.target in regions.SCATTERS or product(shape_of(seed)) == product(rows)


def _downstream(region: Region, late: Container[Node]) -> set[Node]:
    """What the forward pass knows only after every chunk."""
    found = set(region.members)
    for node in region.head.graph.nodes:
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return {node for node in found if node not in late}


def _is_linear(node: Node, late: Container[Node]) -> bool:
    """In its operands that depend on a tangent."""
    op, varies = node.target, [isinstance(x, Node) and x in late for x in node.args]
    direct = [x for x in node.args if isinstance(x, Node) and _is_float(x)]
    if not _is_float(node) or any(x in late and x not in direct for x in node.all_input_nodes):
        return False
    if op in regions.ZEROS:
        return True
    scales = [is_late or _is_zero(x) for x, is_late in zip(node.args, varies, strict=True)]
    match op:
        case aten.mul.Tensor:
            return sum(varies) == 1
        case aten.add.Tensor | aten.sub.Tensor:
            return all(scales[:2])
        case aten.where.self:
            return not varies[0] and all(scales[1:])
        case aten.masked_fill.Scalar | aten.masked_fill.Tensor:
            return scales[0] and not varies[1] and scales[2]
        case aten.scatter_add.default:
            return scales[0] and not varies[2] and scales[3]
    return op in _OF_THE_FIRST and not any(varies[1:])


def _is_float(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor) and dtype_of(node).is_floating_point


def _is_zero(x: object) -> bool:
    if not isinstance(x, Node):
        return bool(x == 0)
    if x.target in (aten.scalar_tensor.default, aten.full.default):
        return _is_zero(x.args[-1])
    return x.target in regions.ZEROS or x.target is aten.zeros.default


def unit_seeds(w: Writer, scale: Scale) -> tuple[dict[Node, Node], Node | None]:
    """The seeds for a root of ones, and what they were then all divided by, if anything.

    The largest becomes 1. A mean's rows would otherwise all round the same fraction to 16 bits,
    which eager need not do once its tangent has multiplied that.
    """
    dtype = widened(dtype_of(scale.root))
    found = {scale.root: w.full(shape_of(scale.root), 1, dtype)}
    for node in scale.path:
        args = map_arg(node.args, lambda x: found.get(x, x))
        if node.target in regions.ZEROS:
            found[node] = w.full(shape_of(node), 0, dtype)
        elif node.target is aten._to_copy.default:
            found[node] = w.cast(found[node.all_input_nodes[0]], widened(dtype_of(node)))
        else:
            found[node] = w(node.target, *args, **node.kwargs)
    units, largest = {x: found[x] for x in scale.seeds}, None
    if scale.rows is None:
        sizes = [w(aten.amax.default, w(aten.abs.default, x), []) for x in units.values()]
        largest = sizes.pop()
        for size in sizes:
            largest = w(aten.maximum.default, largest, size)
        is_usable = w(aten.eq.Scalar, w(aten.div.Tensor, largest, largest), 1)  # finite, and not 0
        largest = w(aten.where.self, is_usable, largest, w.full((), 1, dtype_of(largest)))
        units = {x: w(aten.div.Tensor, unit, largest) for x, unit in units.items()}
    return {x: w.cast(unit, dtype_of(x)) for x, unit in units.items()}, largest
