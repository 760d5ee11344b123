"""The functions that generated kernels call: single instructions, and random bits."""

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
    # The matrix units would cut off the low bits, with more than twice the library's error.
    "round_tf32": (80, "cvt.rna.tf32.f32 $0, $1;", "x", "x"),
}
# The matrix units' results lie in pairs. Triton also merges this with narrowing a factor.
_ROUND_PAIRS = (
    'tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,f,f", '
    "[x], tl.bfloat16, True, 2).to(tl.float32)"
)
# As `lower/random.py` describes it. A constant of more than 63 bits is unsigned.
_SPLITMIX = """
@triton.jit
def splitmix(key, position):
    key = key.to(tl.uint64)
    start = (key ^ key >> 30) * 0xBF58476D1CE4E5B9
    start = (start ^ start >> 27) * 0x94D049BB133111EB
    z = position.to(tl.uint64) * 0x9E3779B97F4A7C15 + start
    z = (z ^ z >> 33) * 0x62A9D9ED799705F5
    z = (z ^ z >> 28 ^ key) * 0xCB24D0A5C88C35B3
    return (z >> 32).to(tl.int32)
"""
# Each of a word's four signed bytes, plus 128, becomes the last bits of 2**23.
_PLACED = "".join(f"prmt.b32 ${k}, t, 0x4B000000, 0x765{k}; " for k in range(4))
_WIDEN_BYTES = f"""
@triton.jit
def widen_bytes(x):
    return tl.inline_asm_elementwise(
        "{{ .reg .b32 t; xor.b32 t, $4, 0x80808080; {_PLACED}}}",
        "=f,=f,=f,=f,r", [x.to(tl.int8)], tl.float32, True, 4,
    ) - {2.0**23 + 128}
"""
# Within each pair, the sum of the two bit patterns less one's own is the other's.
_PARTNER = """
@triton.jit
def partner(x, GAP: tl.constexpr):
    bits = tl.reshape(x.to(tl.int32, bitcast=True), [x.shape[0], x.shape[1] // (2 * GAP), 2, GAP])
    others = tl.reshape(tl.sum(bits, 2, keep_dims=True) - bits, x.shape)
    return {}.to(x.dtype, bitcast=True)
"""
# The same for several operands, with the parameters before the PTX.
_OF_SEVERAL = {
    # With two constants, ptxas would take two instructions.
    "mask_xor": (0, "a, b, c", "lop3.b32 $0, $1, $2, $3, 0x6A;", "a & b ^ c"),
    # Each number is the upper of a pair whose lower is zero, and so is their product.
    "mul_bf16": (90, "a, b", "mul.rn.bf16x2 $0, $1, $2;", "(a * b).to(tl.bfloat16).to(tl.float32)"),
}


def definitions(gpu: Gpu, multiplies: bool, has_layouts: bool) -> dict[str, str]:
    """The source of each function, by how a call of it begins."""
    found = {"splitmix(": _SPLITMIX, "widen_bytes(": _WIDEN_BYTES}
    others = "tl.convert_layout(others, x.type.layout)" if has_layouts else "others"
    found["partner("] = _PARTNER.format(others)
    for name, (first, ptx, operand, plain) in _FUNCTIONS.items():
        inline = f'tl.inline_asm_elementwise("{ptx}", "=f,f", [{operand}], tl.float32, True, 1)'
        inline = _ROUND_PAIRS if multiplies and name == "round_bf16" else inline
        body = inline if isinstance(gpu.arch, int) and gpu.arch >= first else plain
        found[f"{name}("] = f"\n@triton.jit\ndef {name}(x):\n    return {body}\n"
    for name, (first, args, ptx, plain) in _OF_SEVERAL.items():
        registers = "=r" + ",r" * len(args.split())
        inline = f'tl.inline_asm_elementwise("{ptx}", "{registers}", [{args}], a.dtype, True, 1)'
        body = inline if isinstance(gpu.arch, int) and gpu.arch >= first else plain
        found[f"{name}("] = f"\n@triton.jit\ndef {name}({args}):\n    return {body}\n"
    return found
