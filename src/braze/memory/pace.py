"""Estimates how far the host is ahead of the GPU. Time is counted in the bytes that a GPU moves.

The GPU's time is only that of the memory traffic that is certain, so an error leads to a recording
that was not needed, and never to a GPU that waits.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from braze import sizes
from braze.ir.graph import Call, Number, Window
from braze.ir.kernel import Launch
from braze.ir.plan import Dispatch, Plan
from braze.sizes import Size

# An H100 moves this much in 5 us. Its host takes 4 to launch a kernel, 14 to call cuBLAS, and 25 to
# 80 for cuDNN or another op that allocates its results.
BYTES_PER_LAUNCH = 16 << 20
BYTES_PER_PRODUCT = 3 * BYTES_PER_LAUNCH
BYTES_PER_CALL = 8 * BYTES_PER_LAUNCH
BYTES_PER_REPLAY = 2 * BYTES_PER_LAUNCH
# Around a call, Dynamo guards each input, and autograd saves or accumulates each output.
BYTES_PER_INPUT = BYTES_PER_LAUNCH // 8
BYTES_PER_OUTPUT = BYTES_PER_LAUNCH // 2
MARGIN = 2  # hosts differ by this factor, and have the caller's own work to do as well


def host_time(step: Launch | Call) -> int:
    if isinstance(step, Launch):
        return BYTES_PER_LAUNCH
    if isinstance(step, Dispatch):
        return BYTES_PER_PRODUCT
    if step.run is None or step.unless is not None:
        return 0
    return BYTES_PER_PRODUCT if step.given else BYTES_PER_CALL


def gpu_time(plan: Plan, step: Launch | Call) -> Size:
    """A kernel reads no more of a table than it has points. A fallback may read little of one."""
    if not host_time(step):
        return 0
    limits: Sequence[Size] = ()
    if isinstance(step, Launch) and len(step.kernels) == 1:
        limits = [sizes.product(axis.extent for axis in step.kernel.axes)]
    is_fallback = isinstance(step, Call) and step.reason is not None
    values = step.writes if is_fallback else (*step.reads, *step.writes)
    counts = (min([plan.elements(value), *limits], key=sizes.hint) for value in values)
    return sizes.dot(counts, (value.dtype.itemsize for value in values))


def lag(plan: Plan, steps: Iterable[Launch | Call], margin: int = 1) -> Size:
    """How much longer the host takes to start `steps` than the GPU takes to run them."""
    return sum((margin * host_time(step) - gpu_time(plan, step) for step in steps), start=0)


def lags_of_the_call(plan: Plan) -> list[Size]:
    """For each step, the lag of the whole call.

    Where the host waits for a number the GPU loses its backlog, so the count begins again. That
    also keeps a lag free of sizes that are not yet known.
    """
    cuts = [k + 1 for k, step in enumerate(plan.steps) if _learns(step)]
    found: list[Size] = []
    for start, stop in itertools.pairwise([0, *cuts, len(plan.steps)]):
        steps = (step for step in plan.steps[start:stop] if not _learns(step))
        whole = lag(plan, steps, MARGIN) + (0 if start else MARGIN * _time_around(plan))
        found += [whole] * (stop - start)
    return found


def largest_result_to_record(plan: Plan) -> int:
    """In bytes, by the hints. The host has the time to make the calls that allocate more.

    Recording a large result costs memory in the pool or a copy, and saves no more than recording a
    small one does.
    """
    spare = sum(sizes.hint(gpu_time(plan, step)) for step in plan.steps) - _time_around(plan)
    calls = (step for step in plan.steps if isinstance(step, Call) and step.run is not None)
    results = ([x.value.bytes for x in call.results if isinstance(x, Window)] for call in calls)
    for largest in sorted((max(each) for each in results if each), reverse=True):
        spare -= BYTES_PER_CALL + BYTES_PER_REPLAY
        if spare < 0 and 2 * largest < BYTES_PER_CALL:  # or else its copy outlasts the call
            return largest
    return 0


def _time_around(plan: Plan) -> int:
    interface = plan.interface
    return BYTES_PER_INPUT * len(interface.inputs) + BYTES_PER_OUTPUT * len(interface.outputs)


def _learns(step: Launch | Call) -> bool:
    return isinstance(step, Call) and any(isinstance(port, Number) for port in step.results)
