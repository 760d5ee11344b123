"""Finds the products that are worth a batch, and the ops between them that can join it."""

from __future__ import annotations

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from braze.frontend import nodes, overrides
from braze.lower import RULES
from braze.lower.batches.footprint import Footprint
from braze.lower.batches.order import BATCHED, levels, reorder
from braze.lower.batches.stacks import Place, Stacks, example, is_static
from braze.targets.protocol import Targets

aten = torch.ops.aten

FEWEST = 4  # products that start a batch; with fewer, their epilogues would not share a launch
TILE = 128  # the side of the results that keep one multiprocessor busy
LONGEST_SUM = 8  # times the longer side; beyond it a product gains more from split-K
STACK_BYTES = 32 << 20  # of one operand or result of a batch, and of what its members wait with


class _Member(NamedTuple):
    node: Node
    operands: list[Node]
    places: list[Place]
    are_loose: list[bool]  # whether an operand has yet to be written into a stack


def batch_products(graph: Graph, targets: Targets) -> None:
    """Products that leave most of the device idle become one, if no operand must be copied for it.

    Linear but for sorting. Sizes must be static.
    """
    if not _may_gain(graph, targets):
        return
    batcher, level = _Batcher(graph, targets), levels(graph, _goes_along)
    for _, independent in itertools.groupby(sorted(level, key=level.__getitem__), level.get):
        batcher.take(list(independent))
    if batcher.products:
        reorder(graph, batcher.products)


def _may_gain(graph: Graph, targets: Targets) -> bool:
    """A quick test, which spares most graphs the search."""
    found = [x for op in BATCHED for x in graph.find_nodes(op="call_function", target=op)]
    if len(found) < FEWEST:
        return False
    level, alike = levels(graph, lambda _: False), defaultdict(list)
    for node in (x for x in found if is_static(example(x))):
        alike[level[node], example(node).shape].append(node)
    enough = (x for group in alike.values() if len(group) >= FEWEST for x in group)
    return any(_fill(node, targets) > 1 for node in enough)


def _operands(node: Node) -> list[Node]:
    return [x for x in nodes.leaves((node.args, node.kwargs)) if isinstance(x, Node)]


def _is_batchable(product: Node, targets: Targets) -> bool:
    tensors = [example(x) for x in (*_operands(product), product)]
    if not all(map(is_static, tensors)) or len({(x.dtype, x.device) for x in tensors}) > 1:
        return False
    *_, b, out = tensors
    is_short = len(b) <= LONGEST_SUM * max(TILE, *out.shape)
    return is_short and out.is_floating_point() and targets(out.device).traits.joins_products


def _fill(product: Node, targets: Targets) -> int:
    """How many such products it takes to fill the device, or 1 if one fills over half of it."""
    if not _is_batchable(product, targets):
        return 1
    out = example(product)
    cores, tiles = (
        targets(out.device).hardware.cores,
        -(-len(out) // TILE) * -(-out.shape[1] // TILE),
    )
    return -(-cores // tiles) if 2 * tiles <= cores else 1


def _is_elementwise(node: Node) -> bool:
    is_formula = nodes.is_pointwise(node.target) or node.target is aten._to_copy.default
    if not (is_formula and node.target in RULES and nodes.is_pure(node.target)):
        return False
    tensors = [example(x) for x in (node, *node.all_input_nodes)]
    return all(is_static(x) and x.device == tensors[0].device for x in tensors)


def _goes_along(node: Node) -> bool:
    """Whether the op can work on a whole batch, and so stay an epilogue or part of a chain."""
    return node.target is aten._softmax.default or _is_elementwise(node)


def _layout(node: Node) -> Hashable:
    x = example(node)
    return x.shape, x.stride(), x.dtype, x.device


class _Batcher:
    def __init__(self, graph: Graph, targets: Targets) -> None:
        self.products: set[Node] = set()
        self._targets = targets
        self._stacks, self._footprint = Stacks(graph), Footprint(graph)
        self._is_overridden = functools.cache(overrides.on_device)
        self._cohorts: dict[Node, int] = {}  # the number of the latest batch that a node needs

    def take(self, level: Sequence[Node]) -> None:
        """Batches what it can of one level. All earlier ones have been taken."""
        self._inherit(level)
        candidates = {node: places for node in level if (places := self._places(node))}
        readers = Counter(x for places in candidates.values() for x in {p.owner for p in places})
        families: dict[Hashable, list[_Member]] = defaultdict(list)
        for node, places in candidates.items():
            are_loose = [
                readers[place.owner] < FEWEST and self._is_free_to_stack(place.owner, node, k)
                for k, place in enumerate(places)
            ]
            member = _Member(node, _operands(node), places, are_loose)
            families[self._likeness(member)].append(member)
        for family in families.values():
            for run in _evenly_spaced(family):
                for members in self._portions(run):
                    self._batch(members)
        self._inherit(level)

    def _inherit(self, level: Sequence[Node]) -> None:
        for node in level:
            known = (self._cohorts.get(x, 0) for x in (node, *node.all_input_nodes))
            self._cohorts[node] = max(known)

    def _places(self, node: Node) -> list[Place]:
        """Of its operands. There are none unless it could be a member of a batch."""
        is_product = node.target in BATCHED
        if not (_is_batchable(node, self._targets) if is_product else _goes_along(node)):
            return []
        # What both passes compute must come out the same in both.
        if node.meta.get(nodes.RECOMPUTED) or not self._stacks.may_hold(node):
            return []
        x, ops = example(node), (node.target, BATCHED.get(node.target), aten.stack.default)
        if not x.is_contiguous() or any(self._is_overridden(op, x.device.type) for op in ops):
            return []
        places = [self._stacks.place(operand) for operand in _operands(node)]
        found = [place for place in places if place is not None]
        follows = any(place.owner in self._stacks.made for place in found)
        return found if found == places and (is_product or follows) else []

    def _is_free_to_stack(self, source: Node, reader: Node, position: int) -> bool:
        """Whether it is stored anyway. A product with few rows would compute it as it reads."""
        if reader.target not in BATCHED or source in self._stacks.made:
            return False
        if not (_is_elementwise(source) and self._stacks.may_hold(source)):
            return False
        m, n = example(reader).shape
        other_side = (TILE, n, m)[position - len(_operands(reader))]
        return self._stacks.reads[source] > 1 or other_side >= TILE

    def _likeness(self, member: _Member) -> Hashable:
        node = member.node
        homes = (
            (_layout(place.owner), place.offset) if is_loose else place.owner
            for place, is_loose in zip(member.places, member.are_loose, strict=True)
        )
        others = repr(
            map_arg((node.args, node.kwargs), lambda _: "tensor")
        )  # 1, 1.0 and True differ
        layouts = map(_layout, (node, *member.operands))
        return node.target, others, self._cohorts[node], *layouts, *homes

    def _portions(self, run: Sequence[_Member]) -> Iterator[Sequence[_Member]]:
        """Just enough to fill the device. What reads a batch's results stays together."""
        first, count = run[0], len(run)
        if count < 2:
            return
        owners = (place.owner for place in itertools.compress(first.places, first.are_loose))
        tensors = map(example, (first.node, *first.operands, *owners))
        wanted, held = count, max(x.numel() * x.itemsize for x in tensors)
        steps = zip(first.places, _steps(*run[:2]), strict=True)
        if not any(step and place.owner in self._stacks.made for place, step in steps):
            fill = _fill(first.node, self._targets) if first.node.target in BATCHED else 1
            if fill == 1 or count < FEWEST:
                return
            wanted, held = max(fill, FEWEST), max(held, self._footprint.held([x.node for x in run]))
        most = STACK_BYTES // held
        if most >= min(count, FEWEST):
            parts = max(count // wanted, -(-count // most))
            yield from (run[k * count // parts : (k + 1) * count // parts] for k in range(parts))

    def _batch(self, members: Sequence[_Member]) -> None:
        first, stacks = members[0], self._stacks
        columns = zip(*([place.owner for place in x.places] for x in members), strict=True)
        loose = dict.fromkeys(itertools.compress(columns, first.are_loose))
        sources = [source for column in loose for source in column]
        if len(set(sources)) < len(sources):
            return
        fresh = [column for column in loose if all(map(stacks.may_hold, column))]
        if not all(self._are_in_step(column) for column in loose if column not in fresh):
            return
        for column in fresh:
            stacks.gather(column, first.node)
        is_product = first.node.target in BATCHED
        if batch := (self._multiplied if is_product else self._mapped)(members):
            stacks.replace([x.node for x in members], batch)
            self._cohorts.update((x.node, len(stacks.made)) for x in members)

    def _are_in_step(self, sources: Sequence[Node]) -> bool:
        """Whether another batch of this level has stacked them in the same order."""
        start, size = self._stacks.place(sources[0]), example(sources[0]).numel()
        return start is not None and all(
            self._stacks.place(x) == (start.owner, start.offset + k * size)
            for k, x in enumerate(sources)
        )

    def _multiplied(self, members: Sequence[_Member]) -> Node:
        node, columns = members[0].node, zip(*(x.operands for x in members), strict=True)
        joined = (self._stacks.joined(column, 2, node) for column in columns)
        args, kwargs = map_arg((node.args, node.kwargs), lambda _: next(joined))
        result = nodes.example(example(node), (len(members), *example(node).shape))
        self.products.add(batch := nodes.insert(node, BATCHED[node.target], args, result, kwargs))
        return batch

    def _mapped(self, members: Sequence[_Member]) -> Node | None:
        """None if the op would give the batch another layout, or promote its operands otherwise."""
        node, columns = members[0].node, zip(*(x.operands for x in members), strict=True)
        x, op = example(node), node.target
        steps = list(zip(columns, _steps(*members[:2]), strict=True))
        if any(step and example(column[0]).ndim == 0 for column, step in steps):
            return None
        if node.kwargs.get("memory_format") in (torch.channels_last, torch.channels_last_3d):
            return None  # each is for one rank, and a batch has another
        joined = (self._stacks.joined(c, x.ndim, node) if step else c[0] for c, step in steps)
        args: Any
        args, kwargs = map_arg((node.args, node.kwargs), lambda _: next(joined))
        if op is aten._softmax.default:
            args = (args[0], args[1] % x.ndim + 1, *args[2:])
        assert callable(op)
        with x.fake_mode:
            result: Tensor = op(*map_arg(args, example), **map_arg(kwargs, example))
        is_alike = result.is_contiguous() and result.dtype is x.dtype
        return nodes.insert(node, op, args, result, kwargs) if is_alike else None


def _steps(first: _Member, second: _Member) -> list[int]:
    return [b.offset - a.offset for a, b in zip(first.places, second.places, strict=True)]


def _evenly_spaced(family: Sequence[_Member]) -> Iterator[list[_Member]]:
    """The runs in which each operand moves on by a fixed step, or stays."""
    run = [family[0]]
    for member in family[1:]:
        steps = _steps(run[-1], member)
        if min(steps) < 0 or (len(run) > 1 and steps != _steps(*run[:2])):
            yield run
            run = []
        run.append(member)
    yield run
