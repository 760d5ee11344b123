"""Frames: stages laid over common axes, and the one rule for when two frames may become one.

With axes unified, a consumer must read the position that its producer wrote, and every reduction
must run along the same axes, so that it completes within one program. A reduction along all the
other axes may join as a mix-order one, if nothing in the frame waits for it but its own epilogue.
It may leave out the axes of a batch, and then has totals for each of its members.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from braze import sizes
from braze.interning import derived
from braze.ir.expr import Load, Scan, Value, lookups_in
from braze.ir.graph import Stage
from braze.ir.moments import deviation
from braze.ir.walk import Rewriter, walk
from braze.sizes import Axis, Div, Leaf, Mod, Size

Access = tuple[Value, Size | None]
"""A value and the position in it; None where that depends on data or is not one-to-one."""

DIFFERENT_AXES = "they reduce along different axes"


@dataclass(frozen=True)
class Member:
    order: int
    stage: Stage
    mapping: Mapping[Leaf, Size]  # from the stage's axes to the frame's
    axes: frozenset[Axis]  # that it stores along
    folded: tuple[Axis, ...]
    mix_order: bool = False  # it is, or follows, a reduction along the frame's rows


@dataclass(frozen=True)
class Frame:
    axes: tuple[Axis, ...]
    members: tuple[Member, ...]
    reads: tuple[Access, ...]  # of values from outside
    writes: tuple[Access, ...]
    overwrites: tuple[Access, ...]

    @derived
    def nodes(self) -> int:
        return sum(len(member.stage.nodes) for member in self.members)

    @derived
    def folded(self) -> tuple[Axis, ...]:
        """In the order that a scan needs, if there is one."""
        return min(self.members, key=lambda m: (m.mix_order, not m.folded, not _scans(m))).folded

    @derived
    def rows(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.axes if axis not in self.folded)

    @derived
    def settled(self) -> frozenset[Value]:
        """What it writes that is, or follows, a finished reduction along its folded axes."""
        found: set[Value] = set()
        for member in (member for member in self.members if not member.mix_order):
            if (member.folded and not _scans(member)) or not found.isdisjoint(member.stage.reads):
                found.add(member.stage.store.out)
        return frozenset(found)

    @derived
    def revisits(self) -> list[Member]:
        """Those that sweep its folded axes again after a reduction has finished."""
        sweeping = (m for m in self.members if m.folded or not m.axes.isdisjoint(self.folded))
        return [m for m in sweeping if not (m.mix_order or self.settled.isdisjoint(m.stage.reads))]

    @property
    def revisits_for_variances(self) -> bool:
        """Whether only variances wait for a total. Programs can then still share a row."""
        pairs = [deviation(member.stage.store.body) for member in self.revisits]
        terms = walk(pair[0] for pair in pairs if pair)
        waits = any(isinstance(node, Load) and node.value in self.settled for node in terms)
        return all(pairs) and not waits and not any(map(_scans, self.members))

    @property
    def mixes_orders(self) -> bool:
        return any(member.mix_order for member in self.members)

    @derived
    def batch(self) -> frozenset[Axis]:
        """The rows that its mix-order reductions do not run along."""
        kept = (member.axes for member in self.members if member.mix_order)
        return next(kept, frozenset()).difference(self.folded)

    def as_mix_order(self) -> Frame | None:
        """Ready to join a frame whose rows are its folded axes, if it needs only one sweep."""
        if not (self.rows and self.folded) or self.mixes_orders or self.revisits:
            return None
        members = tuple(
            replace(m, mix_order=m.stage.store.out in self.settled) for m in self.members
        )
        if any(_scans(m) or not m.stage.is_dense for m in members if m.folded or m.mix_order):
            return None
        return replace(self, members=members)

    def renamed(self, mapping: Mapping[Leaf, Size]) -> Frame:
        if not any(axis in mapping for axis in self.axes):
            return self
        rewrite = Rewriter(mapping)

        def moved(accesses: Iterable[Access]) -> tuple[Access, ...]:
            return tuple(
                (value, None if at is None else rewrite.size(at)) for value, at in accesses
            )

        members = tuple(
            replace(
                member,
                mapping={own: rewrite.size(image) for own, image in member.mapping.items()},
                axes=frozenset(rewrite.axes(tuple(member.axes))),
                folded=rewrite.axes(member.folded),
            )
            for member in self.members
        )
        accesses = map(moved, (self.reads, self.writes, self.overwrites))
        return Frame(rewrite.axes(self.axes), members, *accesses)


def _scans(member: Member) -> bool:
    return bool(member.folded) and any(isinstance(node, Scan) for node in member.stage.nodes)


def frame_of(order: int, stage: Stage, strides: Mapping[Value, Sequence[Size]]) -> Frame:
    """A stage, with its axes split until its reshapes need no division."""

    def access(value: Value, coords: Sequence[Size]) -> Access:
        offset = sizes.dot(coords, strides.get(value) or sizes.dense_strides(value.shape))
        return value, None if lookups_in(offset) else sizes.recombine(offset)

    store = stage.store
    own = tuple(dict.fromkeys((*store.axes, *stage.folded)))
    member = Member(order, stage, {axis: axis for axis in own}, frozenset(store.axes), stage.folded)
    written = access(store.out, store.coords)
    frame = Frame(
        own,
        (member,),
        reads=tuple(dict.fromkeys(access(node.value, node.coords) for node in stage.loads)),
        writes=(written if stage.is_dense else (store.out, None),),
        overwrites=() if store.over is None else ((store.over, written[1]),),
    )
    numbers = _numbers_after(own)
    while (cut := _cut_that_removes_a_division(frame)) is not None:
        axis, outer, inner = cut
        frame = frame.renamed(
            {axis: Axis(next(numbers), outer) * inner + Axis(next(numbers), inner)}
        )
    return frame


def _numbers_after(axes: Iterable[Axis]) -> Iterator[int]:
    """Numbers are local to a frame, so equal layers do equal, and hence remembered, algebra."""
    return itertools.count(max((axis.number for axis in axes), default=-1) + 1)


def _cut_that_removes_a_division(frame: Frame) -> tuple[Axis, Size, Size] | None:
    pending = [at for _, at in frame.reads if at is not None]
    while pending:
        for atom in sizes.atoms_of(pending.pop()):
            if not isinstance(atom, Div | Mod) or sizes.varies(atom.right):
                continue
            pending.append(atom.left)
            for axis in frame.axes:
                step = sizes.stride_along(atom.left, axis)
                inner = None if step is None else sizes.exact_div(atom.right, step)
                if inner is None or inner == 1 or not sizes.proves_le(0, inner):
                    continue
                if (outer := sizes.exact_div(axis.extent, inner)) is not None and outer != 1:
                    return axis, outer, inner
    return None


@dataclass(frozen=True)
class _Unifier:
    """Two frames on their way to common axes."""

    left: Frame
    right: Frame
    mapping: Mapping[Leaf, Size]  # everything substituted so far
    numbers: Iterator[int]

    @derived
    def alone(self) -> tuple[list[Axis], list[Axis]]:
        """The axes that only the left frame has, and those that only the right has."""
        rewrite = Rewriter(self.mapping)
        left, right = rewrite.axes(self.left.axes), rewrite.axes(self.right.axes)
        return [a for a in left if a not in right], [a for a in right if a not in left]

    def equating(self, p: Size, q: Size) -> _Unifier | None:
        """With axes paired, and split where they must be, until `p` and `q` are the same."""
        state = self
        while (difference := sizes.substitute(p - q, state.mapping)) != 0:
            left, right = state.alone
            steps = {sizes.stride_along(-difference, axis): axis for axis in right}
            step = next(
                (
                    found
                    for axis in left
                    if (stride := sizes.stride_along(difference, axis)) not in (0, None)
                    and stride in steps
                    and (found := self._pairing(axis, steps[stride])) is not None
                ),
                None,
            )
            if step is None:
                return None
            mapping = {own: sizes.substitute(image, step) for own, image in state.mapping.items()}
            state = replace(state, mapping={**step, **mapping})
        return state

    def _pairing(self, a: Axis, b: Axis) -> dict[Leaf, Size] | None:
        for whole, part in ((b, a), (a, b)):
            if (rest := sizes.exact_div(whole.extent, part.extent)) is not None:
                outer = 0 if rest == 1 else Axis(next(self.numbers), rest)
                return {whole: outer * part.extent + part}
        return None


def unified(first: Frame, second: Frame, owners: Mapping[Value, frozenset[Value]]) -> Frame | str:
    """The frame that runs both, or the reason why there is none. `first` may feed `second`."""
    numbers = _numbers_after(first.axes)
    second = second.renamed({axis: Axis(next(numbers), axis.extent) for axis in second.axes})
    required = _dependencies(first, second, owners)
    if isinstance(required, str):
        return required
    state = _Unifier(first, second, {}, numbers)
    for p, q in required:
        if (unified := state.equating(p, q)) is None:
            return "one reads elements that the other writes at other coordinates"
        state = unified
    for _, p, q in sorted(_shared_reads(first, second), key=lambda read: -read[0].bytes):
        if all(state.alone):
            state = state.equating(p, q) or state
    left, right = state.alone
    if left and right:
        if (unified := state.equating(_position(left), _position(right))) is None:
            return "they run over different shapes"
        state = unified
    merged = _joined(first.renamed(state.mapping), second.renamed(state.mapping))
    return _misfit(merged) or merged


def _shared_reads(first: Frame, second: Frame) -> Iterator[tuple[Value, Size, Size]]:
    """Reads of one value from one start. No pairing of axes could make others the same."""
    others: dict[tuple[Value, Size], list[Size]] = defaultdict(list)
    for value, q in second.reads:
        if q is not None:
            others[value, sizes.fixed_part(q)].append(q)
    for value, p in first.reads:
        if p is not None:
            yield from ((value, p, q) for q in others.get((value, sizes.fixed_part(p)), ()))


def _dependencies(
    first: Frame, second: Frame, owners: Mapping[Value, frozenset[Value]]
) -> list[tuple[Size, Size]] | str:
    """The positions, in the first frame and in the second, that must be the same."""
    written = dict(first.writes)
    if any(value in written for value, _ in second.overwrites):
        return "a scatter needs all of its target written first"
    pairs = [(written[value], at) for value, at in second.reads if value in written]
    for target, at in second.overwrites:
        if any(target in owners.get(value, ()) for value, _ in first.reads):
            return "one overwrites what the other reads through a view"
        pairs += [(read, at) for value, read in first.reads if value is target]
    known = [(p, q) for p, q in pairs if p is not None and q is not None]
    return known if len(known) == len(pairs) else "where one reads or writes depends on data"


def _position(axes: Sequence[Axis]) -> Size:
    return sizes.flatten(axes, [axis.extent for axis in axes])


def _joined(first: Frame, second: Frame) -> Frame:
    inside = {value for value, _ in first.writes}
    reads = [read for read in (*first.reads, *second.reads) if read[0] not in inside]
    wider, other = (first, second) if len(first.axes) >= len(second.axes) else (second, first)
    return Frame(
        tuple(dict.fromkeys((*wider.axes, *other.axes))),
        tuple(sorted((*first.members, *second.members), key=lambda member: member.order)),
        tuple(dict.fromkeys(reads)),
        first.writes + second.writes,
        first.overwrites + second.overwrites,
    )


def _misfit(frame: Frame) -> str | None:
    everything, rows = set(frame.axes), set(frame.rows)
    late = {member.stage.store.out for member in frame.members if member.mix_order}
    for member in frame.members:
        waits = late and not late.isdisjoint(member.stage.reads)
        if waits and (member.folded or not member.mix_order):
            return "one needs a total over all rows of the other"
        if member.mix_order:
            is_kept = bool(frame.folded) and member.axes == frame.batch.union(frame.folded)
            if not is_kept or set(member.folded) not in (set(), rows - frame.batch):
                return DIFFERENT_AXES
            continue
        if member.folded and set(member.folded) != set(frame.folded):
            return DIFFERENT_AXES
        if member.folded != frame.folded and _scans(member):
            return "they scan in different orders"
        if member.axes not in (everything, rows):
            return "one would be computed again for each element of the other"
    return None
