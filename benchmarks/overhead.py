"""Measure the host's time for a call of a graph with one tiny kernel.

"empty" is the same function under a backend whose graphs only hand back ready tensors. So that is
what Dynamo costs, and in training AOTAutograd's wrappers and autograd as well.
"""

import argparse
import statistics
import sys
import time
import types

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

from benchmarks.targets import OVERHEAD_US
from braze.backend import braze

ROUNDS = 101
CALLS = 50


def empty(module, inputs):
    """The backend. Every result has the shape of the last input."""
    ready = inputs[-1].detach().clone()
    if not inputs[-1].requires_grad:
        return lambda *args: (ready,)

    def compile_graph(graph, example_inputs):
        results = graph.graph.output_node().args[0]
        return make_boxed_func(lambda *args: [ready.detach() for _ in results])

    return aot_autograd(fw_compiler=compile_graph)(module, inputs)


def add(x, y):
    return (x + y).relu()


def add_in_place(x, y):
    x.add_(y)
    return x.relu()


def compiled(fn, backend, **settings):
    """With code of its own, since Dynamo tries all that it has compiled for a code object."""
    copy = types.FunctionType(fn.__code__.replace(), fn.__globals__)
    return torch.compile(copy, backend=backend, fullgraph=True, **settings)


def inference(fn, **settings):
    def case(backend, device):
        run, (x, y) = compiled(fn, backend, **settings), torch.zeros(2, 64, device=device)
        x, y = x.clone(), y.clone()
        return lambda: run(x, y)

    return case


def training(backend, device):
    run, upstream = compiled(add, backend), torch.ones(64, device=device)
    x, y = (torch.zeros(64, device=device, requires_grad=True) for _ in range(2))

    def step():
        x.grad = y.grad = None
        run(x, y).backward(upstream)

    return step


CASES = {
    "static": inference(add),
    "dynamic": inference(add, dynamic=True),
    "mutating": inference(add_in_place),
    "training": training,
}


def microseconds(calls, clock):
    """The median of each. They take turns, so that a busy machine slows them alike."""
    times = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, found in zip(calls, times, strict=True):
            start = clock()
            for _ in range(CALLS):
                call()
            found.append((clock() - start) / CALLS * 1e6)
    return map(statistics.median, times)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.overhead", description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cpu")
    device = parser.parse_args().device
    # For a GPU, autograd has a thread of its own.
    clock = time.thread_time if device == "cpu" else time.perf_counter
    print(f"{'us a call':10}{'empty':>8}{'braze':>8}{'added':>8}")
    for name, case in CASES.items():
        floor, ours = microseconds([case(backend, device) for backend in (empty, braze)], clock)
        verdict = ""
        if device == "cpu" and case is not training:
            verdict = f"  {'met' if ours - floor <= OVERHEAD_US else 'missed'}: {OVERHEAD_US} us"
        print(f"{name:10}{floor:8.1f}{ours:8.1f}{ours - floor:8.1f}{verdict}")


if __name__ == "__main__":
    sys.exit(main())
