"""A float32 power, within 1 ulp.

libdevice's is over 6 ulp off without contraction, and its float64 one takes several times as long.
This finds `y * log2(x)` as the sum of two floats, since that has up to 7 bits before the point.
"""

POWER = """
@triton.jit
def log2_in_two(x):
    is_tiny = x < 1.1754943508222875e-38
    bits = tl.where(is_tiny, x * 16777216.0, x).to(tl.int32, bitcast=True)
    scale = (bits - 0x3F3504F3) >> 23  # which leaves a number between sqrt(1/2) and sqrt(2)
    d = (bits - (scale << 23)).to(tl.float32, bitcast=True) - 1.0
    whole = (scale - tl.where(is_tiny, 24, 0)).to(tl.float32)
    # ln(1 + d) = 2 * (s + s**3 / 3 + s**5 / 5 + ...) for s = d / (2 + d).
    inverse = quick_reciprocal(d + 2.0)
    s = d * inverse
    s_rest = tl.fma(-s, d, d - 2.0 * s) * inverse
    square = s * s
    cube = square * s
    cube_rest = tl.fma(tl.fma(s, s, -square), s, tl.fma(square, s, -cube))
    third = cube * 0.9617967009544373
    series = tl.fma(tl.fma(square, 0.3325327, 0.4120655), square, 0.5770782)
    rest = tl.fma(cube, 0.9617967009544373, -third)
    rest = tl.fma(cube_rest, 0.9617967009544373, rest)
    rest = tl.fma(cube, tl.fma(series, square, -7.028462e-09), rest)
    first = s * 2.885390043258667
    rest += tl.fma(s, 3.851926e-08, tl.fma(s, 2.885390043258667, -first))
    rest = tl.fma(s_rest, tl.fma(square, 2.97, 2.885390043258667), rest)
    fraction = first + third
    rest += (first - fraction) + third
    total = whole + fraction
    rest += (whole - total) + fraction
    high = total + rest
    return high, (total - high) + rest

@triton.jit
def exp2_of_two(high, low):
    shifted = high + 12582912.0  # its last place is 1, so it is rounded to an integer
    whole = shifted.to(tl.int32, bitcast=True) - 0x4B400000
    f = high - (shifted - 12582912.0)
    both = f + low
    series = tl.fma(tl.fma(both, 0.00015454165, 0.0013382268), both, 0.00961808)
    series = tl.fma(tl.fma(series, both, 0.055503797), both, 0.2402265)
    rest = tl.fma(both, tl.fma(series, both, -1.9046542e-09), low * 0.6931471824645996)
    near_one = tl.fma(f, 0.6931471824645996, rest) + 1.0
    half = whole >> 1  # two factors reach the subnormal numbers, and infinity
    first = ((half + 127) << 23).to(tl.float32, bitcast=True)
    return near_one * first * ((whole - half + 127) << 23).to(tl.float32, bitcast=True)

@triton.jit
def power(x, y):
    x, y = tl.broadcast(x, y)
    size = tl.abs(x)
    high, low = log2_in_two(size)
    high = tl.where(size == 0, float("-inf"), tl.where(size < float("inf"), high, size))
    product = y * high
    found = exp2_of_two(product, tl.fma(y, low, tl.fma(y, high, -product)))
    found = tl.where(product > 200, float("inf"), tl.where(product < -200, 0.0, found))
    found = tl.where((y == 0) | (x == 1) | ((x == -1) & (y == y)), 1.0, found)
    is_whole = tl.floor(y) == y
    is_odd = is_whole & (tl.floor(y * 0.5) != y * 0.5)
    found = tl.where(is_odd & (x.to(tl.int32, bitcast=True) < 0), found * -1, found)
    return tl.where((x < 0) & (size < float("inf")) & ~is_whole, float("nan"), found)
"""
