"""Fits the polynomials of the CPU math functions, and prints `prelude/coefficients.h`.

With the argument `tail`, it prints the polynomials of the GPU's half-precision GELU instead.

Each fit minimises the largest weighted error. Coefficients are rounded one at a time from the
lowest, and the rest are fitted again, so that they make up for the rounding.
"""

import itertools
import math
import sys
import textwrap

import numpy as np

LN2, ROOT2 = math.log(2), math.sqrt(2)
SLACK = 1.002  # a reduced argument can be just outside its range


def nodes(low, high):
    """Chebyshev nodes. Their count is even, so none is at the middle."""
    return (low + high) / 2 + (high - low) / 2 * np.cos(np.pi * (np.arange(400) + 0.5) / 400)


def minimax(basis, target):
    """Lawson's algorithm: least squares, with ever more weight where the error is large."""
    emphasis, norms = np.ones(len(target)), np.abs(basis).max(axis=0)
    for _ in range(40):
        root = np.sqrt(emphasis)
        solution = np.linalg.lstsq(basis / norms * root[:, None], target * root)[0] / norms
        error = np.abs(basis @ solution - target) + 1e-300
        emphasis *= error / (emphasis @ error)
    return solution


def fit(x, y, weight, terms, dtype=np.float32):
    found = []
    for first in range(terms):
        basis = x[:, None] ** np.arange(first, terms) * weight[:, None]
        found.append(dtype(minimax(basis, y * weight)[0]))
        y = y - float(found[-1]) * x**first
    return found


def series(x, coefficient):
    """The tail of a function, summed directly because subtracting its head would cancel."""
    return np.polynomial.polynomial.polyval(x, [coefficient(k) for k in range(60)])


def polynomials():
    r = nodes(-LN2 / 2, LN2 / 2) * SLACK
    tail = series(r, lambda k: 1 / math.factorial(k + 2))
    yield "e^r = 1 + r + r^2 P(r)", "EXP", fit(r, tail, r * r / np.exp(r), 5)
    yield "The same, for float64", "EXP_F64", fit(r, tail, r * r / np.exp(r), 10, np.float64)
    yield "e^r - 1 = r + r^2 P(r)", "EXPM1", fit(r, tail, r * r / np.expm1(r), 6)

    r = nodes(-0.5, 0.5)
    yield "2^r = 1 + r P(r)", "EXP2", fit(r, np.expm1(r * LN2) / r, r / 2**r, 6)

    f = nodes(ROOT2 / 2 - 1, ROOT2 - 1)
    tail = series(-f, lambda k: -1 / (k + 2))
    yield "log(1 + f) = f + f^2 P(f)", "LOG", fit(f, tail, f * f / np.log1p(f), 9)

    z = nodes(0, (3 - 2 * ROOT2) ** 2) * SLACK
    tail = series(z, lambda k: 2 / (2 * k + 3))
    yield "2 atanh(s) = 2 s + s^3 P(s^2)", "LOG_F64", fit(z, tail, z, 7, np.float64)

    tail = series(z, lambda k: 2 / LN2 / (2 * k + 1))
    yield "2 atanh(s) / log(2) = s P(s^2)", "POW", fit(z, tail, 1 / tail, 5, np.float64)

    z = nodes(0, 0.8**2)  # beyond pi / 4, since the quadrant of a large angle is approximate
    tail = series(-z, lambda k: -1 / math.factorial(2 * k + 3))
    yield "sin(r) = r + r^3 P(r^2)", "SIN", fit(z, tail, z, 3)
    tail = series(-z, lambda k: -1 / math.factorial(2 * k + 2))
    yield "cos(r) = 1 + r^2 P(r^2)", "COS", fit(z, tail, z, 4)

    z = nodes(0, 1.5**2)
    tail = series(z, lambda k: 1 / math.factorial(2 * k + 3))
    yield "sinh(x) = x + x^3 P(x^2)", "SINH", fit(z, tail, z, 5)

    x = nodes(0, 1)
    yield "atan(x) = x + x^3 P(x^2)", "ATAN", fit(x * x, (np.arctan(x) - x) / x**3, x * x, 9)


def normal_tail():
    """log(erfc(x / sqrt(2)) / 2). Its error is the tail's relative error."""
    x = nodes(0, 6)
    return fit(x, np.log(np.vectorize(math.erfc)(x / ROOT2) / 2), np.ones_like(x), 8)


def gelu_slope():
    """log(GELU'(-x) / (zero - x)), and that zero. The error is the slope's relative error."""

    def slope(x):
        return math.erfc(x / ROOT2) / 2 - x * math.exp(-x * x / 2) / math.sqrt(2 * math.pi)

    zero, x = 0.75, nodes(0, 5)
    for _ in range(40):
        zero += 2 * slope(zero)
    return fit(x, np.log(np.vectorize(slope)(x) / (zero - x)), np.ones_like(x), 8), zero


def pieces(function, limit, binades, steep, count, degree):
    """Rows of a table for `sigmoidal`: the centres, then the coefficients from the lowest.

    Pieces are equal parts of the first `binades` of `2 + x * scale`, up to `x = limit`.
    If `steep`, the first piece holds the function minus x.
    """
    function = np.vectorize(function)
    scale = np.float32((2 ** (binades + 1) - 2) / limit * 0.9999)
    octave, part = np.divmod(np.arange(count + 1), count // binades)
    edges = (2.0 ** (octave + 1) * (1 + part * binades / count) - 2) / float(scale)
    columns = []
    for low, high in itertools.pairwise(edges):
        # Of the floats near the middle, the one where the function is closest to a float.
        near = np.float32((low + high) / 2 + np.linspace(-0.02, 0.02, 999) * (high - low))
        values = function(np.float64(near))
        centre = float(near[np.abs(values - np.float32(values)).argmin()]) if low else 0.0
        start = np.float32(function(centre))
        x = nodes(low, high)
        r, y = x - centre, function(x)
        ulp = 2 ** np.floor(np.log2(y)) if low else y
        base = x if steep and not low else float(start)
        columns.append([centre, start, *fit(r, (y - base) / r, r / ulp, degree)])
    shift = 23 - int(math.log2(count // binades))
    return f"{limit}f, {literal(scale)}, {shift}, {int(steep)}", np.float32(columns).T


def literal(number):
    return str(number) + "f" * isinstance(number, np.float32)


def braced(numbers):
    text = "{" + ", ".join(map(literal, numbers)) + "}"
    return textwrap.fill(text, 98, initial_indent="  ", subsequent_indent="   ")


def main():
    print("// Printed by tools/fit_coefficients.py. Coefficients are listed from the lowest.")
    for meaning, name, found in polynomials():
        element = "float" if isinstance(found[0], np.float32) else "double"
        print(f"\n// {meaning}\nstatic const {element} {name}[] =\n{braced(found)};")
    for directive, count, degrees in (("#if PIECES == 16", 16, (5, 6)), ("#else", 8, (7, 7))):
        print(f"\n{directive}")
        shapes = (("ERF", math.erf, 4.0, 1, True), ("TANH", math.tanh, 9.25, 4, False))
        for (name, *shape), degree in zip(shapes, degrees, strict=True):
            layout, rows = pieces(*shape, count, degree)
            print(f"#define {name}_LAYOUT {layout}\nstatic const float {name}[][PIECES] = {{")
            print(",\n".join(map(braced, rows)) + "};")
    print("#endif")


if __name__ == "__main__":
    if sys.argv[1:] == ["tail"]:
        slope, zero = gelu_slope()
        print(braced(normal_tail()), braced(slope), zero, sep="\n")
    else:
        main()
