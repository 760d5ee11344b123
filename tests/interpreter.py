"""Runs braze's Triton kernels on CPU tensors, through Triton's interpreter.

The interpreter has no libdevice, rounds narrow floats and multiplies bfloat16 wrongly, rounds an
FMA twice, gives comparisons their operands' type, and folds with a custom function one element at
a time. Stand-ins for those are installed here; the kernel's text is unchanged.
"""

import ctypes
import functools
import linecache
import types
from dataclasses import dataclass, replace

import gluon
import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from braze.hardware import Gpu
from braze.ir.program import Entry
from braze.targets.gpu.hopper import HEADER as GLUON_HEADER
from braze.targets.gpu.printer import HEADER
from braze.targets.gpu.target import GpuTarget
from braze.targets.gpu.tiles import element

# Few cores, so that small tests reach the schedules that large inputs get on a real device.
SMALL_GPU = Gpu("cuda", 90, 32, cores=2, l2_bytes=1 << 20, shared_bytes=99 << 10)

errors = []  # what went wrong inside the interpreter, which cannot raise through the executor

_KERNEL = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.POINTER(ctypes.c_int64), ctypes.c_int64, ctypes.c_int64
)
_UFUNCS = {"sum": np.add, "product": np.multiply, "max": np.maximum, "min": np.minimum}
_FP8 = {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
_alive = []


def _tensor(data, scalar_type):
    data = np.asarray(data)
    handle = interpreter.TensorHandle(np.atleast_1d(data), scalar_type)
    return tl.tensor(
        handle, tl.block_type(scalar_type, list(data.shape)) if data.ndim else scalar_type
    )


def _data(x):
    return x.handle.data.reshape([int(n) for n in x.shape])


class _Libdevice:
    def __getattr__(self, name):
        def call(*args):
            function = getattr(torch, {"nearbyint": "round"}.get(name, name))
            result = function(*(torch.from_numpy(_data(x).copy()) for x in args))
            return _tensor(result.numpy(), args[0].dtype)

        return call


class _Assertion(Exception):
    pass


class _Language(types.ModuleType):
    tensor, data = staticmethod(_tensor), staticmethod(_data)  # for the stand-ins of Gluon

    def __getattr__(self, name):
        return getattr(tl, name)

    @staticmethod
    def reduce(x, axis, combine, keep_dims=False):
        ufunc, data = _UFUNCS[combine.__name__.split("_")[0]], _data(x)
        return _tensor(ufunc.reduce(data, axis, data.dtype, keepdims=keep_dims), x.dtype)

    @staticmethod
    def associative_scan(x, axis, combine):
        """As a GPU rounds: in log steps within a warp, and then from one warp to the next."""
        ufunc, data = _UFUNCS[combine.__name__.split("_")[0]], _data(x).swapaxes(axis, -1)
        lanes = min(SMALL_GPU.warp, data.shape[-1])
        warps = data.reshape(*data.shape[:-1], -1, lanes).copy()
        for step in (1 << k for k in range(lanes.bit_length() - 1)):
            warps[..., step:] = ufunc(warps[..., :-step], warps[..., step:])
        before = ufunc.accumulate(warps[..., :-1, -1:], -2, data.dtype)
        warps[..., 1:, :] = ufunc(before, warps[..., 1:, :])
        return _tensor(warps.reshape(data.shape).swapaxes(axis, -1), x.dtype)

    @staticmethod
    def dot(a, b, total=None, **precision):
        dtype = precision.get("out_dtype", tl.float32)
        left, right = (_data(x.to(dtype)) for x in (a, b))
        # In float32, the order of a BLAS's terms would depend on the row.
        products = (left.astype(np.float64) @ right).astype(left.dtype)
        return _tensor(products + (0 if total is None else _data(total)), dtype)

    @staticmethod
    def inline_asm_elementwise(asm, constraints, args, dtype, *_):
        if "griddepcontrol" in asm or "prefetch" in asm:
            return None  # kernels run in turn here, and there is no cache
        if asm.startswith("cvt.rn.bf16x2.f32"):
            return args[0].to(tl.bfloat16).to(dtype)
        if asm.startswith("cvt.rz.bf16x2.f32"):
            x = _data(args[0])
            cut = (x.view(np.uint32) & 0xFFFF0000).view(np.float32)
            return _tensor(np.where(np.isnan(x), x, cut), tl.float32).to(dtype)
        if asm.startswith("cvt.rna.tf32.f32"):
            return _tensor(gluon.tf32(_data(args[0])), tl.float32)
        if asm.startswith("lop3.b32") and asm.endswith("0x6A;"):
            return args[0] & args[1] ^ args[2]
        if asm.startswith("mul.rn.bf16x2"):
            assert not any((_data(x).view(np.uint32) & 0xFFFF).any() for x in args)
            return (args[0] * args[1]).to(tl.bfloat16).to(dtype)
        if "xor.b32 t, $4, 0x80808080" in asm:
            return args[0].to(dtype) + (2.0**23 + 128)
        if "div.rn.f32" in asm:
            return tl.div_rn(*args)
        function = {"ex2.approx.ftz.f32": np.exp2, "rcp.approx.ftz.f32": np.reciprocal}
        result = function[asm.split()[0]](_data(args[0]))
        return _tensor(result * (abs(result) >= np.finfo(np.float32).tiny), tl.float32)

    @staticmethod
    def device_assert(holds, message):
        if not holds.handle.data.all():
            raise _Assertion(message)


def _narrow(builder, x, to):
    if to.scalar != tl.bfloat16:
        return builder.cast_impl(x, to)
    bits = torch.from_numpy(x.data.copy()).bfloat16().view(torch.uint16)
    return interpreter.TensorHandle(bits.numpy(), to.scalar)


def _widen(builder, x, to):
    if x.dtype.scalar != tl.bfloat16:
        return builder.cast_impl(x, to)
    return interpreter.TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), to.scalar)


def _convert_fp8(builder, x, to, rounding):
    """As the instruction does, it saturates."""
    if to.scalar.is_fp8():
        dtype = _FP8[to.scalar.name]
        largest = torch.finfo(dtype).max
        data = torch.from_numpy(x.data.copy()).clamp(-largest, largest).to(dtype).view(torch.uint8)
    else:
        data = torch.from_numpy(x.data.copy()).view(_FP8[x.dtype.scalar.name]).float()
    return interpreter.TensorHandle(data.numpy().astype(_numpy_dtype(to.scalar)), to.scalar)


def _fma(builder, *operands):
    a, b, c = (x.data.astype(np.float64) for x in operands)
    return interpreter.TensorHandle(
        (a * b + c).astype(operands[2].data.dtype), operands[2].dtype.scalar
    )


def _binary(builder, a, b, op, original=interpreter.InterpreterBuilder.binary_op):
    result = original(builder, a, b, op)
    return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


interpreter.InterpreterBuilder.binary_op = _binary


def _patch_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
    """Triton 3.6 takes `int` of an array for a loop's bounds, which NumPy 2.4 refuses."""
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda x: int(x.handle.data.item()))


interpreter._patch_lang_tensor = _patch_tensor
interpreter.InterpreterBuilder.create_fp_trunc = _narrow
interpreter.InterpreterBuilder.create_fp_ext = _widen
interpreter.InterpreterBuilder.create_fp_to_fp = _convert_fp8
interpreter.InterpreterBuilder.create_fma = _fma

# For speed: each integer op would check for overflow in vain, and rebuild a table of dtypes.
interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
_numpy_dtype = functools.cache(interpreter._get_np_dtype)
interpreter._get_np_dtype = lambda dtype: (
    np.dtype(np.uint64) if dtype.scalar.is_ptr() else _numpy_dtype(dtype.scalar)
)


@functools.cache
def _function(source, name):
    body = source.removeprefix(HEADER).removeprefix(GLUON_HEADER)
    file = f"<kernel {hash(source)}>"
    linecache.cache[file] = (len(body), None, body.splitlines(keepends=True), file)
    jit = types.SimpleNamespace(jit=interpreter.InterpretedFunction)
    scope = {"triton": jit, "tl": _Language("tl"), "language": tl, "libdevice": _Libdevice()}
    if source.startswith(GLUON_HEADER):
        scope |= {"gluon": jit, **gluon.names(scope["tl"])}
    exec(compile(body, file, "exec"), scope)
    return scope[name]


@dataclass(frozen=True)
class _Interpreted:
    entry: object

    def build(self):
        entry = self.entry()
        return lambda: entry


@dataclass(frozen=True)
class InterpreterTarget(GpuTarget):
    """Each kernel becomes a host function, which the executor launches like a CPU kernel."""

    hardware: Gpu = SMALL_GPU

    def schedules(self, binding):
        return (replace(each, grain=1 << 62) for each in super().schedules(binding))

    def request(self, code, variant):
        return _Interpreted(functools.partial(self._entry, code, variant))

    def _entry(self, code, variant):
        function = _function(self.source(code, variant), code.name)
        index = (np.int32, tl.int32) if variant.narrow else (np.int64, tl.int64)
        kinds = [index] * len(code.symbols) + [(np.int64, tl.int64)] * len(code.scalars)
        dtypes = [value.dtype for value in code.buffers]
        if code.packed:
            dtypes, kinds = [torch.int64], [(np.int32, tl.int32)]

        def launch(args, first, last):
            try:
                pointers = [_pointer(args[k], dtype, variant) for k, dtype in enumerate(dtypes)]
                numbers = [
                    _tensor(numpy_type(args[k]), triton_type)
                    for k, (numpy_type, triton_type) in enumerate(kinds, len(pointers))
                ]
                with np.errstate(all="ignore"):
                    function[(last,)](*pointers, *numbers)
            except Exception as error:
                cause = error.__cause__ or error
                if isinstance(cause, _Assertion):
                    return 1 + [fault.message for fault in code.faults].index(str(cause))
                errors.append(error)
            return 0

        _alive.append(_KERNEL(launch))
        return Entry(ctypes.cast(_alive[-1], ctypes.c_void_p).value)


def _pointer(address, dtype, variant):
    assert address % 16 == 0 or not variant.aligned, "the aligned variant got another pointer"
    name = element(dtype).removeprefix("tl.")
    return _tensor(np.uint64(address), triton.language.pointer_type(getattr(tl, name)))


def _call_inside_kernel(self, *args, **kwargs):
    """Lets a kernel call the functions of Triton's library, which were not made interpretable."""
    return interpreter.InterpretedFunction(self.fn)(*args, **kwargs)


triton.runtime.JITFunction.__call__ = _call_inside_kernel
