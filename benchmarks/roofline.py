"""The least time that a workload could take: its FLOPs and bytes, at the measured peak rates."""

import functools
import math
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.timing import rounds_us

COPY_BYTES = 1 << 29  # beyond any cache
SECONDS = 0.1  # for each rate; a longer load would lower a GPU's clock
PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "_scaled_mm", "_grouped_mm")


def peaks(device):
    """Bytes a second of a copy, and FLOPs a second of a large product in each dtype."""
    side = 8192 if device == "cuda" else 2048
    a, b = torch.randn(2, side, side, device=device)
    products = {torch.float32: functools.partial(torch.mm, a, b.t())}
    if device == "cuda":
        products[torch.bfloat16] = functools.partial(torch.mm, a.bfloat16(), b.bfloat16().t())
    if device == "cuda" and torch.cuda.get_device_capability() >= (8, 9):
        fp8, one = torch.float8_e4m3fn, torch.ones((), device=device)
        products[fp8] = functools.partial(
            torch._scaled_mm, a.to(fp8), b.to(fp8).t(), one, one, out_dtype=torch.bfloat16
        )
    rates = {str(dtype): _rate(2 * side**3, call, device) for dtype, call in products.items()}
    return rates | {"bytes": copy_rate(device)}


def copy_rate(device):
    """Bytes a second, read and written."""
    source = torch.ones(COPY_BYTES // 4, device=device)
    return _rate(2 * COPY_BYTES, functools.partial(torch.zeros_like(source).copy_, source), device)


def _rate(work, call, device):
    call()  # a library's first call sets it up
    return work / min(rounds_us(call, device, SECONDS)) * 1e6


def floor_us(counts, rates):
    """The longer of the arithmetic and the traffic. A dtype that has no rate costs nothing."""
    seconds = {kind: counts.get(kind, 0) / rate for kind, rate in rates.items()}
    return max(seconds.pop("bytes"), sum(seconds.values())) * 1e6


def count(call):
    """The FLOPs by dtype, and the fewest bytes, of an eager call."""
    work = call.work
    with call.grad_mode():
        if work.flops:
            output, flops = call(), {str(call.dtype): work.flops}
        else:
            with FlopCounter() as counter:
                output, flops = call(), counter.flops
    gradients = [leaf.grad for leaf in call.leaves if leaf.grad is not None]
    written = (output, *gradients, *(work.params if work.updates else ()))
    once_each = sum(tensor.nbytes for tensor in (*work.args, *work.params, *written))
    return {**flops, "bytes": work.bytes or once_each}


class FlopCounter(TorchDispatchMode):
    """Counts products, convolutions and attention.

    torch's own counter does not tell dtypes apart, skips grouped products, and counts all of a
    causal attention.
    """

    def __init__(self):
        super().__init__()
        self.flops = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        names = (argument.name for argument in op._schema.arguments)
        named = dict(zip(names, args, strict=False)) | (kwargs or {})
        if found := _flops(op.overloadpacket.__name__, named, result):
            operand, flops = found
            self.flops[str(operand.dtype)] += flops
        return result


def _flops(name, args, result):
    """The operand whose dtype sets the rate, and the count. It is None for any other op."""
    if name in PRODUCTS:
        operands = list(args.values())
        a, b = operands[1:3] if "add" in name else operands[:2]
        batch = len(a) if a.ndim == b.ndim == 3 else 1  # groups share a matrix's rows or its depth
        return a, 2 * batch * math.prod(a.shape[-2:]) * b.shape[-1]
    if name in ("convolution", "convolution_backward"):
        outputs = args["input"] if args["transposed"] else args.get("grad_output", result)
        passes = sum(args["output_mask"][:2]) if "output_mask" in args else 1
        return args["weight"], 2 * passes * outputs.numel() * math.prod(args["weight"].shape[1:])
    if name.startswith("_scaled_dot_product"):
        query, key, value = args["query"], args["key"], args["value"]
        scores = math.prod(query.shape[:-1]) * key.shape[-2] // (2 if args.get("is_causal") else 1)
        passes = 2 if name.endswith("backward") else 1
        return query, 2 * passes * scores * (query.shape[-1] + value.shape[-1])
    return None
