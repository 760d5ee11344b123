"""Gives every value a home: new storage, or that of a value which dies where it is born."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from braze import sizes
from braze.ir.expr import Value, lookups_in
from braze.ir.graph import Call, Join, Number
from braze.ir.kernel import Kernel, Launch
from braze.ir.plan import Arena, Dispatch, Plan
from braze.ir.store import Store
from braze.memory.arena import Life, pack
from braze.memory.pace import BYTES_PER_LAUNCH
from braze.memory.partitions import library_results


def place(plan: Plan, owns_inputs: bool = False) -> Plan:
    """Guarantees what `braze.memory.checker` checks. A plan that `owns_inputs` frees them."""
    plan = replace(plan, homes=_homes(plan))
    lives = _lives(plan)
    arenas = pack(lives | _inputs(plan, lives, owns_inputs), _may_join_arena(plan, lives))
    frees: dict[int, list[Value | Arena]] = defaultdict(list)
    lodgers = {value for arena in arenas for value in arena.values}
    for home, life in lives.items():
        if home not in lodgers:
            frees[life.last].append(home)
    for arena in arenas:
        frees[max(lives[value].last for value in arena.values)].append(arena)
    frees.pop(len(plan.steps), None)
    return replace(plan, arenas=arenas, frees={k: tuple(freed) for k, freed in frees.items()})


def _exposed(plan: Plan) -> set[Value]:
    """Values that code outside braze may keep a reference to."""
    calls = [s for s in plan.all_steps if isinstance(s, Call) and not isinstance(s, Join)]
    found = {value for call in calls if call.aliases for value in (*call.reads, *call.writes)}
    return found.union(*(call.reads for call in calls if call.native is None))


def _may_be_recorded(result: Value) -> bool:
    """If so, it should die soon, since no CUDA graph can end while a library's result lives."""
    return result.device.type == "cuda" and result.bytes < BYTES_PER_LAUNCH


def _homes(plan: Plan) -> dict[Value, Value]:
    last_read = {value: k for k, step in enumerate(plan.steps) for value in step.reads}
    taken = _exposed(plan) | plan.interface.returned | plan.interface.mutated
    taken |= plan.interface.given - plan.donated
    results = (value for step in plan.steps for value in library_results(step))
    taken |= set(filter(_may_be_recorded, results))
    joins = (step for step in plan.steps if isinstance(step, Join))
    homes = {piece: join.writes[0] for join in joins for piece in join.reads}
    for k, step in enumerate(plan.steps):
        if isinstance(step, Dispatch):
            launches = (s for case in step.cases for s in case if isinstance(s, Launch))
            homes |= {s.out: s.over for launch in launches for s in launch.stores if s.over}
        if not isinstance(step, Launch):
            continue
        taken.update(step.overwrites)
        reads = step.reads if len(step.kernels) == 1 else ()  # a pack's parameters are settled
        dying = [value for value in reads if last_read[value] == k and value not in taken]
        dying.sort(key=plan.donated.__contains__)  # a temporary is never copied first
        for store in (store for store in step.stores if store.out not in homes):
            old = store.over or next((v for v in dying if _fits(plan, step.kernel, store, v)), None)
            if old is not None:
                homes[store.out] = homes.get(old, old)
                dying = [value for value in dying if value is not old]
    return homes


def _fits(plan: Plan, kernel: Kernel, store: Store, old: Value) -> bool:
    """Whether `store` writes each element of `old` just where the kernel last reads it.

    A chain stores what lies between its products before the second of them reads anything.
    Beside other stores, one in place needs a barrier, and across that a persistent product could
    load nothing ahead, unless other warps do its loading.
    """
    if (t := kernel.template) and t.tma and not t.specialised and len(kernel.stores) > 1:
        return False
    points = sizes.product(axis.extent for axis in store.axes)
    has_padding = store.mask is None and not store.scatters and {*store.axes} == {*kernel.axes}
    return (
        old.dtype is store.out.dtype
        and (not kernel.is_chain or kernel.roles.n in store.axes)
        and plan.elements(old) == plan.elements(store.out)
        and (plan.elements(old) == points or has_padding)
        and not lookups_in(store.coords[0])
        and all(node.coords == store.coords for node in kernel.loads if node.value is old)
    )


def _lives(plan: Plan) -> dict[Value, Life]:
    """For each home, the steps that it spans. What is returned outlives the last step."""
    first: dict[Value, int] = {}
    last: dict[Value, int] = {}
    for k, step in enumerate(plan.steps):
        for value in (*step.reads, *step.writes):
            first.setdefault(plan.home(value), k)
            last[plan.home(value)] = k
    last.update((plan.home(value), len(plan.steps)) for value in plan.interface.returned)
    return {
        home: Life(k, last[home], home.bytes if home not in plan.interface.given else 0)
        for home, k in first.items()
    }


def _inputs(plan: Plan, lives: dict[Value, Life], owns_inputs: bool) -> dict[Value, Life]:
    """Those that count towards a GPU's peak. A CPU keeps its arena between calls anyway."""
    interface = plan.interface
    counted = interface.given - interface.borrowed if owns_inputs else interface.given
    return {
        value: Life(0, life.last if owns_inputs else len(plan.steps), value.bytes)
        for value, life in lives.items()
        if value in counted and value.device.type != "cpu"
    }


def _may_join_arena(plan: Plan, lives: dict[Value, Life]) -> list[Value]:
    """Temporaries that braze allocates, and whose sizes are known before the first step."""
    calls = [step for step in plan.steps if isinstance(step, Call)]
    learned = {
        leaf
        for call in calls
        for port in call.results
        if isinstance(port, Number)
        for leaf in sizes.leaves(port.size)
    }
    barred = {plan.home(value) for value in _exposed(plan) | plan.interface.returned}
    barred |= plan.interface.given
    barred |= {v for call in calls if not call.given for v in call.writes}
    return [
        home
        for home in lives
        if home not in barred and learned.isdisjoint(sizes.leaves(plan.elements(home)))
    ]
