"""Correctly rounded float32 division, for four elements of a thread at a time.

`div.rn` branches for each element, and takes a slow path for a numerator of 0, as after a ReLU or
beyond a row's end. This is the sequence of its fast path, with one branch for all four. A divisor
that they share is refined only once.
"""

from __future__ import annotations

PACK = 4

# Between 2**-60 and 2**60, neither the quotient nor the remainder overflows or loses a bit.
_LOW, _HIGH = 127 - 60 << 24, 127 + 60 << 24  # their bits, doubled to drop the sign
_FAST = (
    f"mov.b32 u, {{b}}; mad.lo.u32 u, u, 2, -{_LOW}; setp.gt.or.u32 odd, u, {_HIGH - _LOW}, odd; "
    f"mov.b32 u, {{a}}; mad.lo.u32 u, u, 2, -1; setp.lt.or.u32 far, u, {_LOW}, far; "  # 0 wraps
    f"abs.f32 t, {{a}}; setp.gt.or.f32 far, t, 0f{_HIGH >> 1:08X}, far; "
    # With the divisor's sign moved to the numerator, a quotient of 0 keeps its own.
    "copysign.f32 n, {b}, 0f3F800000; mul.rn.f32 n, n, {a}; abs.f32 d, {b}; "
    "rcp.approx.ftz.f32 r, d; neg.f32 t, d; fma.rn.f32 t, t, r, 0f3F800000; fma.rn.f32 r, r, t, r; "
    "mul.rn.f32 {q}, n, r; neg.f32 n, n; neg.f32 r, r; "
    "fma.rn.f32 t, d, {q}, n; fma.rn.f32 {q}, t, r, {q}; "
)
_SLOW = "div.rn.f32 {q}, {a}, {b}; "


def _for_each(text: str) -> str:
    names = ({"q": f"${k}", "a": f"${k + PACK}", "b": f"${k + 2 * PACK}"} for k in range(PACK))
    return "".join(text.format(**each) for each in names)


_PTX = (
    "{ .reg .f32 t, r, n, d; .reg .b32 u; .reg .pred far, odd; mov.pred far, 0; mov.pred odd, 0; "
    f"{_for_each(_FAST)}or.pred far, far, odd; @!far bra done; {_for_each(_SLOW)}done: }}"
)
_CONSTRAINTS = ",".join(["=&f"] * PACK + ["f"] * 2 * PACK)

DIVIDE = f"""
@triton.jit
def divide(a, b):
    return tl.inline_asm_elementwise("{_PTX}", "{_CONSTRAINTS}", [a, b], tl.float32, True, {PACK})
"""
