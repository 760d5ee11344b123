"""A stand-in for CUDA's driver, so that the executor records and replays graphs on a CPU.

The executor is built again with its symbols looked up here first. CPU kernels are launched as if
they were a GPU's. As on a GPU, captured work does not run, and a graph holds bare addresses.
"""

import contextlib
import ctypes
import functools
import importlib.util
import subprocess
import sysconfig
import threading
from collections import defaultdict
from ctypes import POINTER, byref, c_double, c_int, c_int64, c_void_p
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from braze.frontend import collectives
from braze.frontend.corrections import dispatch
from braze.ir.host import Invoke
from braze.ir.program import Step
from braze.memory import partitions, placement
from braze.runtime import assemble, host, loader, shim
from braze.targets.cpu.compiler import find_compiler

LOOKUP = """
#undef dlsym
void *dlsym(void *, const char *);
void *(*mock_lookup)(const char *);
void *mock_dlopen(const char *name, int flags) { return (void *)1; }
void *mock_dlsym(void *library, const char *name) {
  void *mock = mock_lookup(name);
  return mock ? mock : dlsym(library == (void *)1 ? 0 : library, name);
}
"""
KERNEL = ctypes.CFUNCTYPE(c_int, POINTER(c_int64), c_int64, c_int64)
WORD, OUT, INTS = c_int64, POINTER(c_int64), POINTER(c_int)
FAILED = 999

DTYPES = {
    shim.dtype_code(dtype): dtype
    for dtype in (torch.uint8, torch.int32, torch.int64, torch.float32, torch.complex64, torch.bool)
}
SYMBOLS = {}
TORCH = loader.torch_library()
KERNEL_NODE, COPY_NODE, HOST_MEMORY, DEVICE_MEMORY = 0, 1, 1, 2
PRIMARY, GREEN, OTHER_GPUS = 1, 2, 3  # contexts


class LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_int * 16))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_int * 3),
        ("block", c_int * 3),
        ("shared_bytes", c_int),
        ("stream", WORD),
        ("attributes", POINTER(LaunchAttribute)),
        ("count", c_int),
    )


class CopyEnd(ctypes.Structure):
    _fields_ = (("position", WORD * 4), ("memory_type", c_int), ("rest", WORD * 6))


def symbol(name, *parameters):
    """Exports a method of the present `Driver`."""

    def export(method):
        def call(*args):
            return method(Driver.present, *args) or 0

        SYMBOLS[name] = ctypes.CFUNCTYPE(c_int, *parameters)(call)
        return method

    return export


class Thread(threading.local):
    stream = 0
    pool = None
    context = 0
    device = 0  # torch's current one


class Captured(TorchDispatchMode):
    """Turns each op into work for a stream that is being captured."""

    def __init__(self, driver):
        super().__init__()
        self.driver = driver

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        driver, operands = self.driver, (args, kwargs or {})
        if op.is_view:
            return op(*args, **operands[1])
        if op is driver.refuses:
            raise RuntimeError("operation not permitted when stream is capturing")
        if collectives.is_wait(op):
            driver.submit(driver.thread.stream, driver.forked.pop(args[0].data_ptr()))
            return args[0]
        is_collective = collectives.name(op) is not None
        run = (
            (lambda *args: torch.ops._c10d_functional.wait_tensor(op(*args)))
            if is_collective
            else op
        )
        args, kwargs = tree_map_only(torch.Tensor, lambda x: bare(handle_of(x)), operands)
        zeros = tree_map_only(torch.Tensor, torch.zeros_like, operands)
        examples = None if op._schema.is_mutable else run(*zeros[0], **zeros[1])
        results = tree_map_only(
            torch.Tensor, lambda x: driver.allocate(x.shape, x.stride(), x.dtype), examples
        )
        targets = [bare(handle_of(x)) for x in tree_leaves(results) if x is not None]

        def work():
            found = (x for x in tree_leaves(run(*args, **kwargs)) if x is not None)
            for target, source in zip(targets, found, strict=False):
                target.copy_(source)

        work.reads_the_host = op is driver.reads_the_host
        if is_collective:
            driver.forked[results.data_ptr()] = work
        else:
            driver.submit(driver.thread.stream, work)
        return operands[0][0] if op._schema.is_mutable and op._schema.returns else results


class Driver:
    present = None

    def __init__(self):
        Driver.present = self
        self.thread = Thread()
        self.captures = {}  # the work so far, by stream
        self.forked = {}  # captured collectives that await their waits, by the result's address
        self.graphs = {}
        self.blocks = defaultdict(list)  # by stream, pool and size
        self.refuses = None  # "capture", "library" or an op
        self.reads_the_host = None  # an op that copies from the host's memory
        self.nodes = {}
        self.copies = 0
        self.overlaps = False  # whether the kernels loaded from now on say so
        self.attributes = []  # of all launches so far
        self.contexts = []  # of all launches so far
        self.green_streams = set()
        self.lock = threading.Lock()

    def submit(self, stream, work):
        if stream in self.captures:
            self.captures[stream].append(work)
        else:
            work()

    def on_stream(self):
        return Captured(self) if self.thread.stream in self.captures else contextlib.nullcontext()

    def allocate(self, shape, strides, dtype):
        """Like torch's, this allocator uses a block again as soon as it is free."""
        length = 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
        length *= 0 not in shape
        with self.lock:
            blocks = self.blocks[self.thread.stream, self.thread.pool, length, dtype]
            free = (b for b in blocks if torch._C._storage_Use_Count(b._cdata) == 1)
            if (block := next(free, None)) is None:
                blocks.append(block := torch.UntypedStorage(length * dtype.itemsize))
            block.fill_(255)
            return torch.empty(0, dtype=dtype).set_(block, 0, shape, strides)

    @symbol("aoti_torch_empty_strided", WORD, OUT, OUT, c_int, c_int, c_int, OUT)
    def empty(self, rank, shape, strides, code, device, index, result):
        hand_over(self.allocate(shape[:rank], strides[:rank], DTYPES[code]), result)

    @symbol("torch_call_dispatcher", WORD, WORD, WORD, WORD)
    def dispatch(self, *arguments):
        with self.on_stream(), contextlib.suppress(SystemError):  # which a mode's error becomes
            return TORCH.torch_call_dispatcher(*map(c_void_p, arguments))
        return FAILED

    @symbol("aoti_torch_cpu_mm_out", WORD, WORD, WORD)
    def mm(self, out, a, b):
        if self.refuses == "library" and self.thread.stream in self.captures:
            return FAILED
        out, a, b = map(bare, (out, a, b))
        return self.submit(self.thread.stream, lambda: torch.mm(a, b, out=out))

    @symbol("aoti_torch_cpu_addmv", WORD, WORD, WORD, c_double, c_double, OUT)
    def addmv(self, bias, matrix, vector, beta, alpha, result):
        operands = list(map(bare, (bias, matrix, vector)))
        hand_over(self.allocate(operands[1].shape[:1], [1], torch.float32), result)
        out = bare(result[0])
        self.submit(self.thread.stream, lambda: torch.addmv(*operands, out=out))

    @symbol("cuLaunchKernel", WORD, *[c_int] * 7, WORD, OUT, WORD)
    def launch(self, function, programs, *rest):
        *_, stream, parameters, _ = rest
        frame, words = ctypes.addressof(parameters.contents), []
        while not is_on_stack(parameters[len(words)], frame):  # only scratch pointers lie there
            words.append(c_int64.from_address(parameters[len(words)]).value)
        args = (c_int64 * len(words))(*words)
        self.contexts.append(self.thread.context)
        self.submit(stream, lambda: KERNEL(function)(args, 0, programs))

    @symbol("cuLaunchKernelEx", POINTER(LaunchConfig), WORD, OUT, WORD)
    def launch_with(self, config, function, parameters, extra):
        config = config.contents
        self.attributes += [(a.id, a.value[0]) for a in config.attributes[: config.count]]
        self.launch(function, config.grid[0], config.stream, parameters, extra)

    @symbol("cuDriverGetVersion", INTS)
    def version(self, version):
        version[0] = 13000

    @symbol("cuMemcpyDtoDAsync_v2", WORD, WORD, WORD, WORD)
    def copy(self, target, source, length, stream):
        self.copies += 1
        self.submit(stream, lambda: ctypes.memmove(target, source, length))

    @symbol("aoti_torch_get_current_device_index", INTS)
    def current_device(self, device):
        device[0] = self.thread.device

    @symbol("aoti_torch_get_current_cuda_stream", c_int, OUT)
    def current_stream(self, device, stream):
        stream[0] = self.thread.stream

    @symbol("aoti_torch_create_cuda_stream_guard", WORD, c_int, OUT)
    def enter_stream(self, stream, device, guard):
        guard[0], self.thread.stream = self.thread.stream, stream

    @symbol("aoti_torch_delete_cuda_stream_guard", WORD)
    def leave_stream(self, guard):
        self.thread.stream = guard

    @symbol("cuStreamCreate", OUT, c_int)
    def new_stream(self, stream, flags):
        stream[0] = ctypes.addressof(stream.contents)

    @symbol("cuStreamIsCapturing", WORD, INTS)
    def is_capturing(self, stream, status):
        status[0] = stream in self.captures

    @symbol("cuStreamBeginCapture_v2", WORD, c_int)
    def begin_capture(self, stream, mode):
        self.captures[stream] = []

    @symbol("cuStreamEndCapture", WORD, OUT)
    def end_capture(self, stream, template):
        work = self.captures.pop(stream)
        unjoined, self.forked = self.forked, {}
        if self.refuses == "capture" or unjoined:
            return FAILED
        self.graphs[id(work)], template[0] = work, id(work)
        return 0

    @symbol("cuGraphInstantiateWithFlags", OUT, WORD, WORD)
    def instantiate(self, graph, template, flags):
        work = list(self.graphs[template])
        self.graphs[id(work)], graph[0] = work, id(work)

    @symbol("cuGraphGetNodes", WORD, OUT, OUT)
    def nodes_of(self, template, nodes, count):
        count[0] = len(self.graphs[template])
        self.nodes = {id(work): work for work in self.graphs[template]}
        for k, node in enumerate(self.nodes if nodes else ()):
            nodes[k] = node

    @symbol("cuGraphNodeGetType", WORD, INTS)
    def type_of(self, node, type):
        type[0] = COPY_NODE if hasattr(self.nodes[node], "reads_the_host") else KERNEL_NODE

    @symbol("cuGraphMemcpyNodeGetParams", WORD, POINTER(CopyEnd))
    def copy_of(self, node, ends):
        ends[0].memory_type = HOST_MEMORY if self.nodes[node].reads_the_host else DEVICE_MEMORY
        ends[1].memory_type = DEVICE_MEMORY

    @symbol("cuGraphLaunch", WORD, WORD)
    def replay(self, graph, stream):
        for work in self.graphs[graph]:
            work()

    @symbol("cuGraphDestroy", WORD)
    @symbol("cuGraphExecDestroy", WORD)
    def destroy(self, graph):
        self.graphs.pop(graph, None)

    @symbol("cuDevicePrimaryCtxRetain", OUT, c_int)
    def primary_context(self, context, device):
        context[0] = PRIMARY

    @symbol("cuCtxGetCurrent", OUT)
    def get_context(self, context):
        context[0] = self.thread.context

    @symbol("cuCtxSetCurrent", WORD)
    def set_context(self, context):
        self.thread.context = context

    @symbol("cuCtxGetDevice", INTS)
    def get_device(self, device):
        device[0] = self.thread.context == OTHER_GPUS

    @symbol("cuStreamGetCtx", WORD, OUT)
    def context_of(self, stream, context):
        context[0] = GREEN if stream in self.green_streams else PRIMARY

    @symbol("cuKernelGetFunction", OUT, WORD)
    def function_of(self, function, kernel):
        function[0] = kernel

    @symbol("cuThreadExchangeStreamCaptureMode")
    @symbol("cuPointerGetAttribute")
    @symbol("cudaGetLastError")
    def ignore(self):
        pass


def is_on_stack(address, frame):
    """A thread's stack ends at its descriptor, and a heap may begin right after that."""
    return abs(address - frame) <= 1 << 16 and not frame < threading.get_ident() <= address


def handle_of(tensor):
    return id(tensor) + object.__basicsize__


def hand_over(tensor, result):
    TORCH.aoti_torch_new_tensor_handle(c_void_p(handle_of(tensor)), result)


def bare(handle):
    """A tensor that, like a kernel's argument, keeps no memory alive."""
    shim, handle = TORCH, c_void_p(handle)
    address, rank, shape, strides = c_void_p(), c_int64(), OUT(), OUT()
    shim.aoti_torch_get_data_ptr(handle, byref(address))
    shim.aoti_torch_get_dim(handle, byref(rank))
    shim.aoti_torch_get_sizes(handle, byref(shape))
    shim.aoti_torch_get_strides(handle, byref(strides))
    shim.aoti_torch_get_dtype(handle, byref(code := c_int()))
    memory = (ctypes.c_byte * (1 << 30)).from_address(address.value or ctypes.addressof(code))
    flat = torch.frombuffer(memory, dtype=DTYPES[code.value])
    return flat.as_strided(shape[: rank.value], strides[: rank.value])


@ctypes.CFUNCTYPE(c_void_p, ctypes.c_char_p)
def lookup(name):
    return ctypes.cast(SYMBOLS.get(name.decode()), c_void_p).value


@functools.cache
def build_executor(folder):
    (folder / "lookup.c").write_text(LOOKUP)
    sources = [*Path(loader.__file__).parent.glob("*.c"), folder / "lookup.c"]
    flags = ["-shared", "-fPIC", "-Wl,-Bsymbolic", "-Ddlsym=mock_dlsym", "-Ddlopen=mock_dlopen"]
    path, include = folder / "_native.so", sysconfig.get_path("include")
    subprocess.run([*find_compiler(), *flags, f"-I{include}", *sources, "-o", path], check=True)
    c_void_p.in_dll(ctypes.CDLL(path), "mock_lookup").value = ctypes.cast(lookup, c_void_p).value
    module = importlib.util.module_from_spec(
        importlib.util.spec_from_file_location("_native", path)
    )
    assert module.bind(TORCH._handle, *dispatch.key_layout()) is None
    return module


class Library:
    def __getattr__(self, name):
        return SYMBOLS.get(name) or getattr(TORCH, name)


def install(monkeypatch, folder):
    """Until the test ends, braze takes the CPU for a GPU with this driver."""
    driver, load_kernel = Driver(), loader._Host.load_kernel

    def as_a_gpus(host, index):
        return load_kernel(host, index)[0], 1, 0, driver.overlaps

    def invoke(call, *operands):
        with driver.on_stream():
            return host._invoke(call, *operands)

    def open_pool(device, stream, runs_python):
        driver.thread.pool = stream + 1
        return functools.partial(setattr, driver.thread, "pool", None)

    patches = [
        (loader, "_native", build_executor(folder)),
        (loader, "torch_library", Library),
        (loader._Host, "load_kernel", as_a_gpus),
        (loader._Host, "open_pool", staticmethod(open_pool)),
        (host, "_RUNNERS", {**host._RUNNERS, Invoke: invoke}),
        (partitions, "can_record", lambda *_: True),
        (placement, "_may_be_recorded", lambda _: True),
        (assemble._Assembler, "_select", lambda self, _: self._out.emit(Step.DEVICE, 0)),
    ]
    for patch in patches:
        monkeypatch.setattr(*patch)
    return driver
