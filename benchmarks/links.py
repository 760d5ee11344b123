"""Makes a process's functional collectives on the CPU take as long as on a slower link.

The data still travel as usual. A wait then sleeps until the link would have delivered them.
"""

import contextlib
import functools
import time
from dataclasses import dataclass, field

import torch

NAMESPACE = "_c10d_functional"
COLLECTIVES = (
    *("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor"),
    *("all_to_all_single", "broadcast"),
)


@dataclass
class Link:
    """It carries one collective at a time."""

    latency: float = 0.0  # seconds
    bandwidth: float = float("inf")  # bytes a second
    carried: list = field(default_factory=list)  # each collective's name and bytes
    stalled: float = 0.0  # the seconds that waits have slept
    idle_from: float = 0.0
    arrivals: dict = field(default_factory=dict)  # by the address of a result

    def start(self, name, kernel, x, *args):
        result = kernel(x, *args)
        self.carried.append((name, size := max(x.nbytes, result.nbytes)))
        begins = max(time.perf_counter(), self.idle_from)
        self.idle_from = begins + self.latency + size / self.bandwidth
        self.arrivals[result.data_ptr()] = self.idle_from
        return result

    def wait(self, name, kernel, x):
        if (left := self.arrivals.pop(x.data_ptr(), 0) - time.perf_counter()) > 0:
            self.stalled += left
            time.sleep(left)
        return kernel(x)

    @contextlib.contextmanager
    def installed(self):
        library = torch.library.Library(NAMESPACE, "IMPL")
        for name in (*COLLECTIVES, "wait_tensor"):
            # Unlike `torch.library.get_kernel`, this lets go of the GIL, which gloo's threads need.
            op = getattr(getattr(torch.ops, NAMESPACE), name).default
            kernel = functools.partial(op._op_dk, torch.DispatchKey.CompositeExplicitAutograd)
            wrapper = self.start if name in COLLECTIVES else self.wait
            library.impl(name, functools.partial(wrapper, name, kernel), "CPU")
        try:
            yield self
        finally:
            library._destroy()
