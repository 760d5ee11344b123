"""Stands in for Gluon's names under Triton's interpreter, which has none of them.

Each role is a thread that runs until it must wait. TMA writes as early as it may, and the matrix
units read as late as they may, so a buffer that is handed on too soon gives a wrong result.
"""

import ctypes
import math
import threading
import types

import numpy as np
import torch
import triton.language as tl

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
tl.block_type.layout = None


def tf32(x):
    """An array of float32, rounded to ten bits after the point."""
    rounded = (x.view(np.uint32) + 0x1000 & 0xFFFFE000).view(np.float32)
    return np.where(np.isnan(x), x, rounded)


class _Roles:
    def __init__(self):
        self._changed, self._awaited, self._errors = threading.Condition(), {}, []

    def run(self, roles):
        self._count = len(roles)
        threads = [threading.Thread(target=self._play, args=role) for role in roles]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        if self._errors:
            raise self._errors[0]

    def _play(self, function, args):
        with self._changed, np.errstate(all="ignore"):
            try:
                function.rewrite()(*args)
            except Exception as error:
                self._errors.append(error)
            self._count -= 1
            self._changed.notify_all()

    def wait(self, is_ready):
        self._awaited[me := threading.get_ident()] = is_ready
        while not is_ready():
            are_stuck = not any(each() for each in self._awaited.values())
            assert not (are_stuck and len(self._awaited) == self._count), "the roles deadlock"
            self._changed.notify_all()
            self._changed.wait()
        del self._awaited[me]


class _Barrier:
    def __init__(self):
        self.phase, self.bytes = 0, 0

    def init(self, count):
        self.count = self.missing = count

    def arrive(self, arrivals=1, bytes=0):
        self.missing, self.bytes = self.missing - arrivals, self.bytes + bytes
        if not (self.missing or self.bytes):
            self.phase, self.missing = self.phase ^ 1, self.count


class _Shared:
    """Tiles of floats, which are held as float32."""

    def __init__(self, language, dtype, data):
        self._language, self._dtype, self.data = language, dtype, data

    def _view(self, data):
        return _Shared(self._language, self._dtype, data)

    def index(self, k):
        return (
            self.data[_number(k)] if self._dtype is tl.int64 else self._view(self.data[_number(k)])
        )

    def reshape(self, shape):
        return self._view(self.data.reshape(shape))

    def _reinterpret(self, dtype, shape, layout):
        return self.reshape(shape)

    def permute(self, order):
        return self._view(self.data.transpose(order))

    def store(self, tile):
        self.data[...] = self._language.data(tile.to(tl.float32))

    def load(self, layout):
        return self._language.tensor(self.data.copy(), tl.float32).to(self._dtype)


class _Descriptor:
    layout = None

    def __init__(self, pointer, shape, strides, box, layout):
        shape, strides = ([_number(n) for n in x] for x in (shape, strides))
        address, length = _number(pointer), 1 + np.dot(np.subtract(shape, 1), strides)
        dtype = _DTYPES[pointer.dtype.element_ty.name]
        starts = [address, *(n * dtype.itemsize for n in strides[:-1])]
        assert all(n % 16 == 0 for n in starts) and max(box) <= 256
        memory = (ctypes.c_uint8 * int(length * dtype.itemsize)).from_address(address)
        self._tensor = torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)

    def fetch(self, corner, barrier, tile):
        box = zip(map(_number, corner), tile.data.shape, strict=True)
        found = self._tensor[tuple(slice(at, at + n) for at, n in box)]
        tile.data[...] = 0
        tile.data[tuple(map(slice, found.shape))] = tf32(found.float().numpy().copy())
        barrier.arrive(0, -found.itemsize * tile.data.size)


class _Sums:
    def __init__(self, total):
        self.total, self.running = total, []


def _number(x):
    return int(x.handle.data.item()) if isinstance(x, tl.tensor) else int(getattr(x, "value", x))


def names(plain):
    """The globals of a kernel. `plain` is the stand-in for `triton.language`."""
    roles = _Roles()

    def allocate(dtype, shape, layout):
        if dtype is tl.int64:
            return _Shared(plain, dtype, [_Barrier() for _ in range(shape[0])])
        return _Shared(plain, dtype, np.full(shape, math.nan, np.float32))

    def multiply(a, b, sums, is_async, use_acc=True):
        sums = sums if use_acc else _Sums(0)
        sums.running.append((a.data, b.data))
        return sums

    def finish(running, deps):
        (sums,) = deps
        while len(sums.running) > running:
            sums.total = sums.total + np.matmul(*sums.running.pop(0))
        return sums if running else plain.tensor(sums.total, tl.float32)

    language = type(plain)("tl")
    layouts = ("Slice", "Blocked", "NVMMADistributed", "NVMMAShared", "SwizzledShared")
    vars(language).update(
        {f"{name}Layout": lambda *args: None for name in layouts},
        arange=lambda start, end, layout: tl.arange(start, end),
        full=lambda shape, value, dtype, layout=None: tl.full(shape, value, dtype),
        zeros=lambda shape, dtype, layout=None: tl.full(shape, 0, dtype),
        to_tensor=lambda n: tl.full([], n, tl.int32),
        constexpr=lambda n: n,
        static_range=range,
        barrier=lambda: None,
        convert_layout=lambda x, layout: x,
        allocate_shared_memory=allocate,
        warp_specialize=lambda each, warps, registers: roles.run(each),
    )
    return {
        "tl": language,
        "hopper": types.SimpleNamespace(warpgroup_mma=multiply, warpgroup_mma_wait=finish),
        "tma": types.SimpleNamespace(
            make_tensor_descriptor=_Descriptor, async_copy_global_to_shared=_Descriptor.fetch
        ),
        "mbarrier": types.SimpleNamespace(
            MBarrierLayout=lambda: None,
            init=_Barrier.init,
            arrive=_Barrier.arrive,
            expect=lambda barrier, count: barrier.arrive(1, count),
            wait=lambda barrier, parity: roles.wait(lambda: barrier.phase != _number(parity)),
        ),
    }
