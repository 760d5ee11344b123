"""What a first call spends inside braze and before it, and how that grows with a model's depth."""

import contextlib
import gc
import importlib
import tempfile
import time
import tracemalloc
from unittest import mock

import psutil
import torch
import torch.nn.functional as F

from benchmarks.field import WORKLOADS, cast, causal_lm, tokens
from benchmarks.models import over
from benchmarks.workloads import rand, workload

__all__ = ["WORKLOADS"]  # with the two Llamas added

DEPTH = "depth"  # stands among the workloads
LAYERS = (2, 20)
WIDTH = 64
LLAMAS = ("llama_4_layers", "llama_32_layers")


def _llama_step(device, layers):
    """It is narrow, so that its first call is nearly all compiling."""
    module = causal_lm(
        device, "llama", hidden_size=256, intermediate_size=768, num_hidden_layers=layers,
        num_attention_heads=4, num_key_value_heads=2, use_cache=False,
    )  # fmt: skip
    ids = tokens(device, 1, 64)
    return over(cast(device, module), lambda m, i: m(i, labels=i).loss, (ids,), True)


@workload
def llama_4_layers(device):
    return _llama_step(device, 4)


@workload
def llama_32_layers(device):
    return _llama_step(device, 32)


class Stopwatch:
    def __init__(self, clock=time.perf_counter):
        self.seconds, self._clock, self._depth = 0.0, clock, 0

    def around(self, function):
        def timed(*args, **kwargs):
            start = self._clock()
            self._depth += 1
            try:
                return function(*args, **kwargs)
            finally:
                self._depth -= 1
                self.seconds += 0 if self._depth else self._clock() - start

        return timed


@contextlib.contextmanager
def importing():
    """Gives the processor time of this process so far, and adds that of each further import."""
    watch, machinery = Stopwatch(time.process_time), importlib._bootstrap
    watch.seconds = time.process_time()
    with mock.patch.object(machinery, "_find_and_load", watch.around(machinery._find_and_load)):
        yield watch


def processor_seconds():
    """Of this process and of the compilers that it has started."""
    total, own = 0.0, psutil.Process()
    for process in (own, *own.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


@contextlib.contextmanager
def inside_braze():
    """Times braze's import, its calls as a backend, and the loading of its kernels."""
    watch = Stopwatch()
    importlib.import_module("torch._dynamo.backends.common")  # Dynamo does so for any backend
    backend = watch.around(importlib.import_module)("braze.backend").Backend
    loader = importlib.import_module("braze.runtime.loader")
    with (
        mock.patch.object(backend, "__call__", watch.around(backend.__call__)),
        mock.patch.object(loader, "load_kernel", watch.around(loader.load_kernel)),
    ):
        yield watch


def growth(device):
    """The deep model's figures over the shallow one's, for a training step.

    Time is the processor's, in the backend and so with AOTAutograd. Memory is the peak of braze's
    own passes.
    """
    _compile(1, device)  # imports, and whatever else happens once
    (time_0, memory_0), (time_1, memory_1) = (_compile(layers, device) for layers in LAYERS)
    return {"time_growth": time_1 / time_0, "memory_growth": memory_1 / memory_0}


def _compile(layers, device):
    from braze import cold
    from braze.backend import braze

    shapes = (WIDTH,), (3 * WIDTH, WIDTH), (4 * WIDTH, WIDTH), (WIDTH, 4 * WIDTH)
    weights = [[rand(device, *shape, grad=True) for shape in shapes] for _ in range(layers)]
    watch = Stopwatch(time.thread_time)
    torch._dynamo.reset()
    gc.collect()
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty,
        mock.patch.dict("os.environ", BRAZE_CACHE_DIR=empty),
        mock.patch.object(cold, "compile_graph", wraps=cold.compile_graph) as spy,
    ):
        compiled = torch.compile(_transformer, backend=watch.around(braze), dynamic=False)
        compiled(rand(device, 2, 16, WIDTH), weights).sum().backward()
        return watch.seconds, max(_peak_bytes(call) for call in spy.call_args_list)


def _peak_bytes(call):
    from braze.pipeline import compile_graph

    gc.collect()
    tracemalloc.start()
    try:
        compile_graph(*call.args, **call.kwargs)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def _transformer(x, weights):
    for scale, qkv, up, down in weights:
        heads = F.linear(F.layer_norm(x, (WIDTH,), scale), qkv).unflatten(-1, (3, 4, -1))
        attended = F.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4))
        x = x + attended.transpose(1, 2).flatten(2)
        x = x + F.linear(F.gelu(F.linear(F.layer_norm(x, (WIDTH,)), up)), down)
    return x
