"""The functions that generated kernels call where a single instruction does the job."""

from __future__ import annotations

from braze.hardware import Gpu

# By name: the first architecture that has the instruction, its PTX, its operand, and plain Triton.
_FUNCTIONS = {
    "quick_exp": (0, "ex2.approx.ftz.f32 $0, $1;", "x * 1.4426950408889634", "tl.exp(x)"),
    "quick_reciprocal": (0, "rcp.approx.ftz.f32 $0, $1;", "x", "1 / x"),
    # Beside a zero, the rounded number is a float32 already. Converting one alone is far slower.
    "round_bf16": (
        80,
        "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;",
        "x",
        "x.to(tl.bfloat16).to(tl.float32)",
    ),
}


def definitions(gpu: Gpu, multiplies: bool) -> dict[str, str]:
    """The source of each function, by how a call of it begins.

    A kernel that `multiplies` rounds in plain Triton, which merges that with narrowing a factor.
    """
    found = {}
    for name, (first, ptx, operand, plain) in _FUNCTIONS.items():
        inline = f'tl.inline_asm_elementwise("{ptx}", "=f,f", [{operand}], tl.float32, True, 1)'
        exists = isinstance(gpu.arch, int) and gpu.arch >= first
        body = inline if exists and not (multiplies and name == "round_bf16") else plain
        found[f"{name}("] = f"\n@triton.jit\ndef {name}(x):\n    return {body}\n"
    return found
