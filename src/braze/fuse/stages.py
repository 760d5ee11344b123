"""Fuses stages: one priority queue of pairs that share data, merged in order of the bytes saved."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from braze import sizes
from braze.fuse.frames import DIFFERENT_AXES, Frame, frame_of, unified
from braze.fuse.fuser import Fuser, Place
from braze.fuse.ordering import VISIT_BUDGET
from braze.ir import expr as ex
from braze.ir.expr import Expr, Load, Ragged, Value
from braze.ir.graph import Graph, Stage
from braze.ir.kernel import Kernel, Launch, planned, runs_across_rows, traffic, volume
from braze.ir.plan import Plan
from braze.ir.walk import Rewriter
from braze.targets.protocol import Targets

LARGEST_KERNEL = 600  # nodes; compilers slow down, and registers run out, beyond this
MOST_BUFFERS = 48
NEAR = 64  # steps; siblings further apart would keep their results alive for too long
SIBLINGS = 6  # later readers of a value that each reader is paired with
SMALLEST_MEMBER = 48  # rows and columns, of a batch whose members each have mix-order totals
PROMPT_RETRIES = 8  # of a refused pair; after that many, it waits for all other pairs

_TOO_LARGE = "the kernel would be too large"


class _Pair(NamedTuple):
    """Sorts in the order to try: dataflow before siblings, then by bytes, then by position."""

    is_sibling: bool
    loss: int
    second: int
    first: int


def fuse_stages(graph: Graph, targets: Targets) -> Plan:
    """Each merge costs the size of two bounded frames and a bounded search, so this is linear."""
    return _Queue(graph, targets).run()


class _Queue:
    def __init__(self, graph: Graph, targets: Targets) -> None:
        self._graph = graph
        self._targets = targets
        stages = ((k, step) for k, step in enumerate(graph.steps) if isinstance(step, Stage))
        fuser = Fuser(graph.steps, {k: frame_of(k, step, graph.strides) for k, step in stages})
        self._fuser, self._frames, self._group = fuser, fuser.groups, fuser.group_of

    def run(self) -> Plan:
        """Mix-order reductions come last, since one takes no further consumers."""
        refused = self._contract(sorted(set(self._pairs())), may_mix=False)
        mixable = [pair for pair, reason in refused.items() if reason == DIFFERENT_AXES]
        refused |= self._contract(sorted(mixable), may_mix=True)
        graph, fuser = self._graph, self._fuser
        for pair, reason in sorted(refused.items(), reverse=True):
            fuser.refuse(pair.first, pair.second, reason)
        kept = ((k, graph.steps[k]) for k in fuser.in_order())
        steps = tuple(self._launch(k) if isinstance(step, Stage) else step for k, step in kept)
        return Plan(graph.interface, steps, graph.strides, fuser.refusals())

    def _contract(self, queue: list[_Pair], *, may_mix: bool) -> dict[_Pair, str]:
        """A refused pair is tried again once either group has grown. A group may grow hundreds of
        times, so a pair that keeps failing is put off until the queue is empty."""
        refused: dict[_Pair, str] = {}
        waiting: dict[int, list[_Pair]] = defaultdict(list)
        retries = Counter[_Pair]()
        put_off: list[_Pair] = []
        reasons: dict[Hashable, str | None] = {}  # many pairs may link the same two frames
        while queue or put_off:
            if not queue:
                queue, put_off = sorted(put_off), []
            pair = heapq.heappop(queue)
            groups = (self._group[pair.first], self._group[pair.second])
            a, b = sorted(groups, key=self._fuser.order.position.__getitem__)
            if a == b:
                continue
            if self._frames[a].nodes + self._frames[b].nodes > LARGEST_KERNEL:
                refused[pair] = _TOO_LARGE  # for good, since groups only grow
                continue
            key = (a, b, *(len(self._frames[k].members) for k in (a, b)), pair.is_sibling)
            if key not in reasons:
                reasons[key] = self._merge(a, b, pair.is_sibling, may_mix)
            if (reason := reasons[key]) is not None:
                refused[pair] = reason
                waiting[a].append(pair)
                waiting[b].append(pair)
                continue
            for again in (*waiting.pop(a, ()), *waiting.pop(b, ())):
                if refused.pop(again, None) is not None:
                    retries[again] += 1
                    heapq.heappush(queue if retries[again] <= PROMPT_RETRIES else put_off, again)
        return refused

    def _pairs(self) -> Iterator[_Pair]:
        writers = {frame.writes[0][0]: k for k, frame in self._frames.items()}
        for value, readers in self._fuser.readers.items():
            stages = [k for k in dict.fromkeys(readers) if k in self._frames]
            for n, k in enumerate(stages):
                if value in writers and not self._is_table(writers[value], k):
                    yield _Pair(False, -value.bytes, k, writers[value])
                for later in stages[n + 1 : n + 1 + SIBLINGS]:
                    if later - k <= NEAR:
                        yield _Pair(True, -value.bytes, later, k)

    def _is_table(self, writer: int, reader: int) -> bool:
        """A kept stage that a larger one reads. Fused, it would impose its axes on that one."""
        own, other = self._frames[writer], self._frames[reader]
        return own.members[0].stage.is_kept and volume(own.axes) < volume(other.axes)

    def _merge(self, a: int, b: int, siblings: bool, may_mix: bool) -> str | None:
        first, second, order = self._frames[a], self._frames[b], self._fuser.order
        if siblings and not _share_much(first, second):
            return "they share too little"

        def rule(first: Frame, second: Frame) -> Frame | str:
            frames = _mixed(first, second) if may_mix else (first, second)
            merged = unified(*frames, self._fuser.owners)
            return merged if isinstance(merged, str) else self._drawback(merged) or merged

        # The pieces of a stack at the end of a long loop lie further off than a search may go.
        is_far = order.position[b] - order.position[a] > VISIT_BUDGET
        place = Place.EARLY if _written(second) <= _written(first) else Place.LATE
        if is_far and _takes_no_storage(second) and order.can_hoist(a, b):
            place = Place.FIRST
        return self._fuser.try_merge((a, b), rule, place)

    def _drawback(self, frame: Frame) -> str | None:
        if len({value for value, _ in frame.reads}) > MOST_BUFFERS:
            return _TOO_LARGE
        target = self._targets(frame.writes[0][0].device)
        scatters = (member.stage.store.scatters for member in frame.members)
        if target.traits.keeps_order and frame.folded and any(scatters):
            return "threads cannot share a scatter, so it would slow the reduction"
        if _prolongs_ragged_loop(frame):
            return "a sum whose length depends on data has a loop of its own"
        if frame.mixes_orders:
            totals = sum(bool(member.folded) for member in frame.members if member.mix_order)
            if not target.reductions.holds_totals(frame.folded, totals):
                return "the rows are too long to keep a total for each column"
            if not target.traits.tiles_have_planes and _runs_across(frame):
                return "the rows are strided, so each would be gathered"
            if frame.batch and not (target.traits.tiles_have_planes and _has_large_members(frame)):
                return DIFFERENT_AXES
        elif frame.revisits and not (
            target.traits.splits_variances and frame.revisits_for_variances
        ):
            across = _runs_across(frame)
            rows, length = planned(frame.rows, frame.folded, across)
            if target.reductions.starves(rows, length if across else volume(frame.folded), across):
                return "the rows are too few to fill the device, so the reduction is split"
        return None

    def _launch(self, group: int) -> Launch:
        """The frame's stages as one kernel. A value that stays inside it is never stored."""
        frame = self._frames[group]
        inside: dict[Value, Expr] = {}

        def forward(node: Expr) -> Expr:
            return inside.get(node.value, node) if isinstance(node, Load) else node

        stores = []
        for member in frame.members:
            store = member.stage.store.rewritten(Rewriter(member.mapping, forward))
            out = store.out
            inside[out] = ex.rounded(store.body, out.dtype)
            leaves = any(self._group[k] != group for k in self._fuser.readers[out])
            if leaves or out in self._graph.interface.returned or not member.stage.is_dense:
                stores.append(store)
        origins = dict.fromkeys(o for member in frame.members for o in member.stage.origins)
        return Launch((Kernel(frame.rows, frame.folded, tuple(stores)),), tuple(origins))


def _prolongs_ragged_loop(frame: Frame) -> bool:
    sweeping = [m for m in frame.members if m.folded or not m.axes.isdisjoint(frame.folded)]
    nodes = (node for member in sweeping if member.folded for node in member.stage.nodes)
    return len(sweeping) > 1 and any(isinstance(node, Ragged) for node in nodes)


def _runs_across(frame: Frame) -> bool:
    accesses = [(value, at) for value, at in frame.reads if at is not None]
    return runs_across_rows(frame.rows, frame.folded, accesses)


def _has_large_members(frame: Frame) -> bool:
    """Whether each member of the batch has enough contiguous rows to keep a program busy."""
    rows = [axis for axis in frame.rows if axis not in frame.batch]
    exists = all(sizes.proves_le(1, axis.extent) for axis in frame.batch)
    is_large = min(volume(rows), volume(frame.folded)) >= SMALLEST_MEMBER
    return exists and is_large and not _runs_across(frame)


def _mixed(first: Frame, second: Frame) -> tuple[Frame, Frame]:
    """The two frames, with the one that suits it best made the other's mix-order reduction."""
    a, b = first.as_mix_order(), second.as_mix_order()
    if b is not None and (a is None or _runs_across(second) or not _runs_across(first)):
        return first, b
    return a or first, second


def _written(frame: Frame) -> int:
    return sum(value.bytes for value, _ in frame.writes)


def _takes_no_storage(frame: Frame) -> bool:
    """Whether it writes only into parts of other values, so that running early costs little."""
    return not any(member.stage.is_dense for member in frame.members)


def _size(frame: Frame) -> int:
    """Its points, or the elements that it adds into. Fused, all such targets are alive at once."""
    stores = (member.stage.store for member in frame.members)
    totals = (s.out.bytes // s.out.dtype.itemsize for s in stores if s.combine is not None)
    return max([volume(frame.axes), *totals])


def _share_much(first: Frame, second: Frame) -> bool:
    others = Counter(value for value, at in second.reads if at is not None)
    shared = (traffic(v, at) * others[v] for v, at in first.reads if at is not None and v in others)
    points = min(_size(first), _size(second))
    same_device = first.writes[0][0].device == second.writes[0][0].device
    return same_device and any(
        total * 2 >= points for total in itertools.accumulate(shared, initial=0)
    )
