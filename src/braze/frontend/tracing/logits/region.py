"""Finds the nodes that work on a product's result row by row, in both passes.

The product is the *head*, and its columns are the *classes*. A *wide* member has an element for
each row and class, and a *narrow* one has one for each row. Whatever its shape, a member's rows
keep their order, though slices may have left some out.
"""

from __future__ import annotations

import operator
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from braze.frontend import nodes, overrides, storage
from braze.frontend.corrections.earlier_results import is_whole_gradient
from braze.frontend.nodes import overloads
from braze.frontend.symbols import size_hint
from braze.frontend.tracing.logits.writer import Size, as_size, product, shape_of, symbols_of

aten = torch.ops.aten

MOST_MEMBERS = 128  # a loss has a few dozen, and the search is repeated for each large product


RESHAPES = overloads("view _unsafe_view alias detach clone unsqueeze squeeze.dim squeeze.dims")
TURNS = overloads("t transpose.int permute")
SLICES = overloads("slice.Tensor slice_backward")
ZEROS = overloads("new_zeros zeros_like")
SOFTMAXES = overloads("_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data")
REDUCTIONS = overloads("sum.dim_IntList mean.dim amax argmax logsumexp")
TOTALS = overloads("sum mean")
NLL = overloads("nll_loss_forward nll_loss2d_forward")
NLL_BACKWARD = overloads("nll_loss_backward nll_loss2d_backward")
PICKS = NLL | {aten.gather.default}
SCATTERS = NLL_BACKWARD | {aten.scatter_add.default}
# These count only if no element is lost.
NARROW_RESHAPES = RESHAPES | overloads("squeeze select.int select_backward")

_ELEMENTWISE = overloads("_to_copy masked_fill.Scalar masked_fill.Tensor rsub.Scalar")
_KEEPING = RESHAPES | TURNS | SLICES | ZEROS | SOFTMAXES | SCATTERS | {aten.expand.default}
_ENDING = REDUCTIONS | TOTALS | PICKS | {aten.mm.default, aten.sym_size.int}


class NotByRows(Exception):
    pass


class Slice(NamedTuple):
    """Of every `period` rows, it keeps `length` from the one at `first`."""

    period: Size
    first: Size
    length: Size


@dataclass(frozen=True)
class Region:
    head: Node
    members: list[Node]  # in order
    dims: dict[Node, int]  # of each wide member, the one along the classes
    slices: dict[Node, tuple[Slice, ...]]  # of each member, those that lead to its rows
    by_rows: list[Node]  # the narrow members and the products that others read
    by_classes: list[Node]  # the products and sums over all rows: gradients of weight and bias

    def source(self, result: Node) -> Node:
        """The member that a result is computed from, or the result itself if it is one."""
        return next(x for x in (result, *result.all_input_nodes) if x in self.slices)

    def inputs(self, node: Node) -> list[Node]:
        return [x for x in operands(node) if x not in self.slices]


def is_elementwise(node: Node) -> bool:
    is_known = nodes.is_pointwise(node.target) or node.target in _ELEMENTWISE
    return is_known and nodes.is_pure(node.target) and isinstance(node.meta["val"], Tensor)


def operands(node: Node) -> list[Node]:
    """The tensors whose elements it reads."""
    if node.target in ZEROS:
        return []
    if node.target is operator.getitem:
        return node.all_input_nodes
    return [x for x in node.all_input_nodes if isinstance(x.meta.get("val"), Tensor)]


def wide_members(head: Node, late: Container[Node]) -> dict[Node, int]:
    """With the dimension of their classes. `late` has the nodes that depend on a tangent."""
    classes, dims, stack = shape_of(head)[1], dict[Node, int](), [head]
    symbols = symbols_of(head.graph)
    while stack:
        if (node := stack.pop()) in dims:
            continue
        is_kept = node is head or node.target in _KEEPING or is_elementwise(node)
        if not is_kept or len(dims) > MOST_MEMBERS or shape_of(node).count(classes) != 1:
            raise NotByRows
        _require(_are_polynomials(shape_of(node), symbols))
        _require(size_hint(node.meta["val"].numel()) > size_hint(head.meta["val"].shape[1]))
        dims[node] = shape_of(node).index(classes)
        stack += (user for user in node.users if user.target not in _ENDING)
        if node is not head:
            stack += (x for x in operands(node) if x in late and classes in shape_of(x))
    return dims


def find(head: Node, late: Container[Node]) -> Region:
    dims = wide_members(head, late)
    ends = {user for node in dims for user in node.users if user not in dims}
    narrow = {x for x in ends if x.target in PICKS or _reduces_classes(x, dims)}
    results = {x for x in ends - narrow if x.target is not aten.sym_size.int}
    narrow |= {user for x in narrow if x.target in NLL for user in x.users}
    members = sorted({*dims, *narrow, *_between(narrow, dims)})
    slices = _slices(head, members, dims)
    region = Region(head, members, dims, slices, [], [])
    for node in members:
        _check(node, region)
        if node not in dims and any(user not in slices for user in node.users):
            _require(_is_packed(node))
            region.by_rows.append(node)
    for node in sorted(results):
        _require(node in late and _is_packed(node) and not is_whole_gradient(node))
        (region.by_classes if _sums_rows(node, region, late) else region.by_rows).append(node)
    _require(not _returns_aliases(region))
    touched = {x for node in (*members, *results) for x in (node, *operands(node))}
    sizes = [shape_of(x) for x in touched if x.target not in NLL], [*slices.values()]
    _require(_are_polynomials(nodes.leaves(sizes), symbols_of(head.graph)))
    return region


def _require(condition: object) -> None:
    if not condition:
        raise NotByRows


def _returns_aliases(region: Region) -> bool:
    """Whether two results that the graph returns share a storage. Each would get its own."""
    roots = storage.Roots()

    def is_returned(node: Node) -> bool:
        others = (x for x in node.users if x not in region.slices)
        return any(x.op == "output" or (roots[x] is roots[node] and is_returned(x)) for x in others)

    returned = [roots[x] for x in region.by_rows if is_returned(x)]
    return len(set(returned)) < len(returned)


def _is_packed(node: Node) -> bool:
    example = node.meta["val"]
    return storage.same_layout(example, nodes.example(example, example.shape))


def _are_polynomials(sizes: Iterable[Size], symbols: Container[Size]) -> bool:
    """In the graph's inputs, from which a `Writer` can compute them."""

    def is_known(n: Size) -> bool:
        is_op = n.is_Add or n.is_Mul or (n.is_Pow and n.exp.is_Integer and n.exp > 0)
        return all(map(is_known, n.args)) if is_op else bool(n.is_Integer or n in symbols)

    return all(isinstance(n, int) or is_known(n) for n in sizes)


def _dims_of(node: Node) -> list[int]:
    """Those that it works along."""
    given = nodes.named(node.target, node.args, node.kwargs)["dim"]
    rank = node.all_input_nodes[0].meta["val"].ndim
    return sorted(dim % rank for dim in nodes.leaves(given) if isinstance(dim, int))


def _reduces_classes(node: Node, dims: dict[Node, int]) -> bool:
    return node.target in REDUCTIONS and _dims_of(node) == [dims[node.all_input_nodes[0]]]


def keeps_rows(node: Node, operand: Node) -> bool:
    """Whether each element of a narrow `node` comes from that one of `operand`."""
    if node.target in NARROW_RESHAPES:
        return bool(product(shape_of(node)) == product(shape_of(operand)))
    return is_elementwise(node) and shape_of(node) == shape_of(operand)


def _between(starts: set[Node], wide: Container[Node]) -> set[Node]:
    """The narrow nodes on a way from `starts` back to a wide member, row by row."""
    reached, stack = set[Node](), [x for x in starts if x.target not in NLL]
    while stack:
        if (node := stack.pop()) not in reached:
            reached.add(node)
            stack += (x for x in node.users if x not in wide and keeps_rows(x, node))
    found: set[Node] = set()
    for node in sorted(reached, reverse=True):
        if any(node in operands(x) and (x in wide or x in found) for x in node.users):
            found.add(node)
    return found


def _slices(head: Node, members: list[Node], dims: dict[Node, int]) -> dict[Node, Any]:
    """A gradient starts from no member, so they spread from users to operands too."""
    found, stack, among = {head: tuple[Slice, ...]()}, [head], set(members)
    while stack:
        node = stack.pop()
        for other, slices in _neighbours(node, found[node], among, dims):
            if other not in found:
                stack.append(other)
            _require(found.setdefault(other, slices) == slices)
    _require(len(found) == len(members))
    return found


def _neighbours(
    node: Node, own: tuple[Slice, ...], members: set[Node], dims: dict[Node, int]
) -> Iterator[tuple[Node, tuple[Slice, ...]]]:
    users = (x for x in node.users if node in operands(x))
    for other in filter(members.__contains__, (*operands(node), *users)):
        user = max(node, other)
        if user.target not in SLICES or (taken := _slice(user, dims)) is None:
            yield other, own
        elif (other is user) == (user.target is aten.slice.Tensor):
            yield other, (*own, taken)
        else:
            _require(own[-1:] == (taken,))
            yield other, own[:-1]


def _slice(node: Node, dims: dict[Node, int]) -> Slice | None:
    """None if it keeps every row."""
    given, (dim,) = nodes.named(node.target, node.args, node.kwargs), _dims_of(node)
    pair = shape_of(node.all_input_nodes[0]), shape_of(node)
    whole, part = pair if node.target is aten.slice.Tensor else pair[::-1]
    if whole == part:
        return None
    first = as_size(given["start"] or 0)
    first = as_size(whole[dim] + first) if isinstance(first, int) and first < 0 else first
    env = node.meta["val"].fake_mode.shape_env
    is_inside = (first if isinstance(first, int) else env.bound_sympy(first).lower) >= 0
    _require(given["step"] == 1 and dim != dims[node] and is_inside)
    inner = [n for k, n in enumerate(whole) if k > dim and k != dims[node]]
    return Slice(*(product([n, *inner]) for n in (whole[dim], first, part[dim])))


def _check(node: Node, region: Region) -> None:
    """That no element of `node` depends on another row."""
    op, dims = node.target, region.dims
    _require("recompute" not in node.meta and not is_whole_gradient(node))
    if op is operator.getitem:
        return _require(node.args[1] == 0)
    example, device = nodes.leaves(node.meta["val"])[0], region.head.meta["val"].device
    _require(example.device == device and not example.is_complex())
    _require(overrides.on_device(op, device.type) is None)
    inner = [x for x in operands(node) if x in region.slices]
    if node is region.head or op in ZEROS:
        return _require(not inner)
    if op in PICKS | SCATTERS:
        return _check_indices(node, region)
    if node not in dims:
        return _require(op in REDUCTIONS or all(keeps_rows(node, x) for x in inner))
    shape, dim = shape_of(node), dims[node]
    if op in RESHAPES | TURNS | SLICES:
        (x,) = operands(node)
        return _require(x in dims and _keeps_order(node, x, dims))
    _require(op not in SOFTMAXES or _dims_of(node) == [dim])
    for x in inner:
        _require(shape_of(x) == (shape if x in dims else [*shape[:dim], 1, *shape[dim + 1 :]]))
    return None


def _keeps_order(node: Node, x: Node, dims: dict[Node, int]) -> bool:
    if node.target in RESHAPES:
        return bool(product(shape_of(node)[: dims[node]]) == product(shape_of(x)[: dims[x]]))
    if node.target in SLICES:
        return dims[node] == dims[x]
    order = list(range(len(shape := shape_of(x))))
    if node.target is aten.permute.default:
        order = [order[k] for k in nodes.leaves(node.args[1])]
    else:
        a, b = nodes.leaves(node.args[1:]) or (0, -1)
        order[a], order[b] = order[b], order[a]
    rows = [k for k in order if k != dims[x] and shape[k] != 1]
    return rows == sorted(rows)


def _check_indices(node: Node, region: Region) -> None:
    """Each row has one index, into the classes."""
    given = nodes.named(node.target, node.args, node.kwargs)
    x = given["self"]
    _require(x in region.dims)
    shape, dim = shape_of(x), region.dims[x]
    if "target" in given:
        is_plain = dim == 1 and given["weight"] is None and given["reduction"] == 0
        wanted, per_row = [shape[0], *shape[2:]], ("target", "grad_output")
    else:
        is_plain = _dims_of(node) == [dim]
        wanted, per_row = [*shape[:dim], 1, *shape[dim + 1 :]], ("index", "src")
    _require(is_plain and all(_has_shape(given[k], wanted) for k in per_row if k in given))


def _has_shape(x: Node, shape: list[Size]) -> bool:
    """Targets may have symbols of their own, which one of Dynamo's guards ties to the rows."""
    env = x.meta["val"].fake_mode.shape_env
    equations = (g.expr for g in (env.guards if env else ()) if isinstance(g.expr, sympy.Eq))
    zeros = {0, *(as_size(sign * (e.lhs - e.rhs)) for e in equations for sign in (1, -1))}
    own = shape_of(x)
    return len(own) == len(shape) and all(
        as_size(a - b) in zeros for a, b in zip(own, shape, strict=True)
    )


def _sums_rows(result: Node, region: Region, late: Container[Node]) -> bool:
    """Or else it is a product that sums over the classes."""
    x, dims = region.source(result), region.dims
    if result.target is aten.sum.dim_IntList:
        _require(_dims_of(result) == [k for k in range(len(shape_of(x))) if k != dims[x]])
        return True
    _require(result.target is aten.mm.default and not region.slices[x])
    others = region.inputs(result)
    _require(len(others) == 1 and others[0] not in late)
    return dims[x] == result.args.index(x)
