"""The pass. It costs a walk over the graph for each large product that a loss follows.

A chunk's gradients are computed in the forward pass if `scales.py` finds that possible, which adds
no product. Otherwise the backward pass computes each chunk's logits again.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterable, Mapping, Sequence

import torch
from torch.fx import GraphModule, Node, map_arg

from braze.frontend import nodes
from braze.frontend.nodes import overloads
from braze.frontend.symbols import Symbolic
from braze.frontend.tracing.logits import ops, profit, scales
from braze.frontend.tracing.logits import region as regions
from braze.frontend.tracing.logits.chunk import Chunk, Inputs
from braze.frontend.tracing.logits.heads import is_large
from braze.frontend.tracing.logits.reductions import split_reductions
from braze.frontend.tracing.logits.region import NotByRows, Region
from braze.frontend.tracing.logits.rows import Rows, joined
from braze.frontend.tracing.logits.scales import Scale
from braze.frontend.tracing.logits.writer import Writer, as_size, dtype_of, product, shape_of
from braze.frontend.tracing.recompute import after_tangents, ancestors, has_effect

aten = torch.ops.aten

_NORMALISING = overloads("_log_softmax logsumexp amax")  # the last, of a log-softmax taken apart


def chunk_logits(module: GraphModule) -> None:
    for head in list(filter(is_large, module.graph.nodes)):
        if head.users and head.meta.get("partitioner_tag") != "is_backward":
            with contextlib.suppress(NotByRows):
                _try_chunks(head)


def _try_chunks(head: Node) -> None:
    """What it changes before it raises leaves the graph's meaning as it was."""
    if not any(x.target in _NORMALISING for x in _readers(regions.wide_members(head, ()))):
        return
    late = after_tangents(head.graph)
    wide = regions.wide_members(head, late)
    products = [x for x in _readers(wide) if x.target is aten.mm.default]
    count = profit.chunk_count(head, products)
    if count == 1 or any("recompute" in x.meta for x in wide):
        return
    split_reductions(wide, late)
    late = after_tangents(head.graph)
    region = regions.find(head, late)
    if not profit.stores_no_input(region):
        return
    results = [*region.by_rows, *region.by_classes]
    losses, gradients = ([x for x in results if (x in late) == k] for k in (False, True))
    if not losses:
        return
    _free_sizes(region)
    if not gradients:
        _Rewrite(region, count).in_place(losses, is_backward=False)
    elif (scale := scales.find(region, late)) and _may_scale(region, late):
        _Rewrite(region, count).ahead(losses, gradients, scale, scales.seeds_of(region, late))
    elif profit.may_recompute(head, products, count):
        rewrite = _Rewrite(region, count)
        rewrite.in_place(losses, is_backward=False)
        seeds = dict.fromkeys(x for x, _ in scales.seeds_of(region, late))
        rewrite.in_place(gradients, is_backward=True, earlier=[*seeds])
    else:
        return
    _erase(region)


def _readers(wide: Collection[Node]) -> set[Node]:
    return {user for node in wide for user in node.users}


def _may_scale(region: Region, late: Collection[Node]) -> bool:
    """Without the loss's scale, a gradient in float16 would underflow where eager's does not."""
    gradients = (x for x in region.members if x in late)
    return all(dtype_of(x) is not torch.float16 for x in gradients)


class _Rewrite:
    def __init__(self, region: Region, count: int) -> None:
        self._region, self._count = region, count
        self._total = shape_of(region.head)[0]

    def in_place(
        self, results: list[Node], *, is_backward: bool, earlier: Sequence[Node] = ()
    ) -> None:
        """Computes `results` in the pass that they belong to."""
        place = self._place_for(results, [*self._inputs(results), *earlier], is_backward)
        w = Writer(place, self._region.head, is_backward=is_backward)
        pieces = self._chunks(w, results, {}, earlier, is_final=True)
        for result in results:
            self._replace(result, self._whole(w, result, pieces[result]))

    def ahead(
        self,
        losses: list[Node],
        gradients: list[Node],
        scale: Scale,
        seeds: list[tuple[Node, Node]],
    ) -> None:
        """Computes the `gradients` with the `losses`, and leaves the backward pass their scale."""
        region, results, varying = self._region, [*losses, *gradients], {scale.root, *scale.path}
        along = (x for node in scale.path for x in _needs(node))
        fixed = [x for x in (*self._inputs(results), *along) if x not in varying]
        w = Writer(self._place_for(results, fixed, False), region.head, is_backward=False)
        units, divisor = scales.unit_seeds(w, scale)
        pieces = self._chunks(w, results, units, (), is_final=False)
        held = [pieces[x][-1] for x in gradients]  # which keeps them in the forward pass
        for loss in losses:
            self._replace(loss, w(ops.after, self._whole(w, loss, pieces[loss]), *held))
        w = Writer(self._place_for(gradients, (), True), region.head, is_backward=True)
        for result, scaled in self._scaled(w, pieces, gradients, scale, divisor, seeds).items():
            self._replace(result, self._whole(w, result, scaled))

    def _inputs(self, results: list[Node]) -> list[Node]:
        """What they need from outside the region."""
        needed = (x for node in (*self._members(results), *results) for x in _needs(node))
        return [x for x in needed if x not in self._region.slices]

    def _place_for(self, results: list[Node], inputs: Iterable[Node], is_backward: bool) -> Node:
        """The first reader of `results`, or in the forward pass a write to an input if that is
        sooner. The `inputs` that came later are moved before it."""
        place = min(x for result in results for x in result.users if x not in self._region.slices)
        between = (x for x in place.graph.nodes if self._region.head < x < place)
        place = place if is_backward else next(filter(has_effect, between), place)
        needed = ancestors(inputs)
        moved = sorted(x for x in needed if x > place)
        if not (needed.isdisjoint((*results, place)) and all(map(_may_move, moved))):
            raise NotByRows
        for node in moved:
            place.prepend(node)
        return place

    def _members(self, results: list[Node]) -> list[Node]:
        region = self._region
        needed = set(map(region.source, results))
        for node in reversed(region.members):
            if node in needed:
                needed.update(regions.operands(node))
        return [node for node in region.members if node in needed]

    def _chunks(
        self,
        w: Writer,
        results: list[Node],
        changed: Mapping[Node, Node],
        earlier: Sequence[Node],
        *,
        is_final: bool,
    ) -> dict[Node, list[Node]]:
        """For each result its rows in each chunk, or else its one total."""
        region, members = self._region, self._members(results)
        inputs, pieces = Inputs(w, region, changed), {x: list[Node]() for x in results}
        for number in range(self._count):
            chunk = Chunk(w, region, inputs, Rows(w, self._total, number, self._count), earlier)
            chunk.compute(members, has_gradient=any(x not in region.slices for x in results))
            for result, found in pieces.items():
                if result in region.by_classes:
                    found[:] = [chunk.by_classes(result, next(iter(found), None))]
                else:
                    found.append(chunk.by_rows(result, is_final=is_final))
            earlier = [found[-1] for found in pieces.values()]
        return pieces

    def _scaled(
        self,
        w: Writer,
        pieces: Mapping[Node, list[Node]],
        gradients: list[Node],
        scale: Scale,
        divisor: Node | None,
        seeds: list[tuple[Node, Node]],
    ) -> dict[Node, list[Node]]:
        """A row whose seed is not finite becomes NaN. One that is ignored stays 0, whatever the
        scale, as when every row is and a mean divides by 0."""
        region = self._region
        factor = w.cast(scale.root, ops.widened(dtype_of(scale.root)))
        if divisor is not None:
            factor = w(aten.mul.Tensor, w.reshaped(factor, ()), divisor)
        factor = w.masked(factor, w(aten.lt.Scalar, w(aten.abs.default, factor), float("inf")))
        if scale.rows is not None:
            factor = w.reshaped(factor, [product(shape_of(factor)), 1])
        inputs, found = Inputs(w, region, {}), {x: list[Node]() for x in gradients}
        faults = []
        for number in range(self._count):
            rows = Rows(w, self._total, number, self._count)
            own = factor if scale.rows is None else rows.of(factor, scale.rows)
            terms = (self._fault(w, inputs, rows, x, user) for x, user in seeds)
            faults.append(functools.reduce(functools.partial(w, aten.add.Tensor), terms))
            for result in filter(region.by_rows.__contains__, gradients):
                scaled = w(aten.mul.Tensor, pieces[result][number], own)
                found[result].append(w(aten.add.Tensor, scaled, faults[-1]))
        for result in region.by_classes:
            fault = w(aten.sum.default, w(aten.cat.default, faults))
            scaled = w(aten.mul.Tensor, pieces[result][0], factor)
            found[result].append(w(aten.add.Tensor, scaled, fault))
        return found

    def _fault(self, w: Writer, inputs: Inputs, rows: Rows, seed: Node, user: Node) -> Node:
        """A column of zeros, with NaN where `seed` is not finite."""
        matrix, slices = inputs.matrix(seed, user), self._region.slices[user]
        own = matrix if shape_of(matrix)[0] == 1 else rows.of(matrix, slices)
        return w.masked(w(aten.sub.Tensor, own, own), rows.kept(slices))

    def _whole(self, w: Writer, result: Node, pieces: list[Node]) -> Node:
        region, w.origin = self._region, result
        source, shape = region.source(result), shape_of(result)
        pieces = [w.cast(x, dtype_of(result)) for x in pieces]
        if result in region.by_classes:
            (whole,), classes = pieces, shape_of(region.head)[1]
            if shape_of(whole)[0] != classes:
                whole = w(aten.slice.Tensor, whole, 0, 0, classes)
        elif source is result:
            whole = joined(w, pieces, product(shape), region.slices[result])
        else:
            whole = joined(w, pieces, self._total, ())
        if result.target is aten.mm.default and result.args[1] is source:
            whole = w(aten.t.default, whole)
        return w.reshaped(whole, shape)

    def _replace(self, result: Node, new: Node) -> None:
        result.replace_all_uses_with(new, lambda user: user not in self._region.slices)


def _is_number(node: Node) -> bool:
    return isinstance(node.meta.get("val"), Symbolic)


def _needs(node: Node) -> list[Node]:
    return [*regions.operands(node), *filter(_is_number, node.all_input_nodes)]


def _may_move(node: Node) -> bool:
    return nodes.is_pure(node.target) or _is_number(node) or node.op == "get_attr"


def _free_sizes(region: Region) -> None:
    """No size is then read off a member."""
    for query in (x for x in _readers(region.members) if x.target is aten.sym_size.int):
        size = Writer(query, region.head, is_backward=False).number(as_size(query))
        for user in list(query.users):
            user.args, user.kwargs = map_arg(
                (user.args, user.kwargs),
                lambda x: size if x is query else x,  # noqa: B023
            )
        query.graph.erase_node(query)


def _erase(region: Region) -> None:
    for node in sorted({*region.members, *region.by_rows, *region.by_classes}, reverse=True):
        node.graph.erase_node(node)
