"""Derives the polynomials of `vector_math/coefficients.py`, and writes that file: python tests/fit_polynomials.py

Each minimizes the greatest relative error of the function that it serves, by Lawson's reweighted least squares. The
coefficients are rounded one at a time, from the lowest, and the others are fitted again to make up for it.
"""

import textwrap
from pathlib import Path

import mpmath as mp
import numpy as np

TARGET = Path(__file__).parent.parent / "src/kernfold/_core/codegen/vector_math/coefficients.py"
mp.mp.dps = 60
LN2, ROOT2 = mp.log(2), mp.sqrt(2)
# The greatest square of (m - 1) / (m + 1), for m between 1 / √2 and √2.
S2 = ((ROOT2 - 1) / (ROOT2 + 1)) ** 2


def series(function, head, power, in_squares=False):
    """What P must be if function(x) = head(x) + x^power P(t), and its weight. t is x, or x²."""

    def target(t):
        x = mp.sqrt(t) if in_squares else t
        return (function(x) - head(x)) / x**power, abs(x**power / function(x))

    return target


def odd(function, slope=1):
    return series(function, lambda x: slope * x, 3, in_squares=True)


def scaled_erfc(t):
    x = 3 * (0.5 + t) / (0.5 - t)
    value = mp.erfc(x) * mp.exp(x * x) * (x + 3)
    return value, 1 / value


def log_ratio(s):
    return 2 * mp.atanh(s)


def nothing(x):
    return 0


# For each name: its equation, the target, the interval, and the number of terms in float32 and in float64.
# An angle's interval has a margin, since the multiple that is taken from a large angle may not be the nearest.
FITS = {
    "EXP": ("exp(x) = 1 + x + x² P(x)", series(mp.expm1, lambda x: x, 2), (-LN2 / 2, LN2 / 2), (5, 10)),
    "EXP2": ("2^x = 1 + x P(x)", series(lambda x: 2**x, lambda x: 1, 1), (-0.5, 0.5), (6, 11)),
    "LOG1P": ("log(1 + x) = x + x² P(x)", series(mp.log1p, lambda x: x, 2), (-0.227, 0.293), (6,)),
    "LOG": ("2 atanh(s) = 2s + s³ P(s²)", odd(log_ratio, 2), (0, S2), (3, 7)),
    "LOG2": (
        "2 atanh(s) / ln 2 = s P(s²)",
        series(lambda s: log_ratio(s) / LN2, nothing, 1, in_squares=True),
        (0, S2),
        (4, 8),
    ),
    "LONG_LOG": (
        "2 atanh(s) = 2s + 2s³ / 3 + s⁵ P(s²)",
        series(log_ratio, lambda s: 2 * s + 2 * s**3 / 3, 5, in_squares=True),
        (0, S2),
        (0, 7),
    ),
    "SINH": ("sinh(x) = x + x³ P(x²)", odd(mp.sinh), (0, 1), (4, 7)),
    "SIN": ("sin(x) = x + x³ P(x²)", odd(mp.sin), (0, (mp.pi / 4 + 0.045) ** 2), (3, 6)),
    "WIDE_SIN": ("sin(x) = x + x³ P(x²)", odd(mp.sin), (0, (mp.pi / 2 + 0.075) ** 2), (4, 8)),
    "COS": ("cos(x) = 1 + x² P(x²)", series(mp.cos, lambda x: 1, 2, True), (0, (mp.pi / 4 + 0.045) ** 2), (4, 7)),
    "ASIN": ("asin(x) = x + x³ P(x²)", odd(mp.asin), (0, 0.25), (5, 12)),
    "ATAN": ("atan(x) = x + x³ P(x²)", odd(mp.atan), (0, 1), (8, 20)),
    "ERF": ("erf(x) = x + x P(x²)", series(mp.erf, lambda x: x, 1, in_squares=True), (0, 1), (7, 12)),
    "ERFC": ("erfc(x) = exp(-x²) P(t) / (x + 3), with t = x / (x + 3) - 1/2", scaled_erfc, (-0.5, 0.402), (10, 22)),
    "LGAMMA": ("lgamma(2 + x) = x P(x)", series(lambda x: mp.loggamma(2 + x), nothing, 1), (-0.5, 0.5), (9, 18)),
}


def fitted(target, interval, terms, dtype):
    """The coefficients from the lowest, and their greatest error in units of the dtype's epsilon."""
    low, high = interval
    points = [low + (high - low) * (1 - mp.cospi((at + mp.mpf(0.5)) / 160)) / 2 for at in range(160)]
    values, weights = zip(*map(target, points), strict=True)
    basis = np.array([[float(w * t**k) for k in range(terms)] for t, w in zip(points, weights, strict=True)])
    norms, coefficients = np.linalg.norm(basis, axis=0), [mp.mpf(0)] * terms

    def errors():
        each = zip(points, values, weights, strict=True)
        return np.array([float((value - mp.polyval(coefficients[::-1], t)) * w) for t, value, w in each])

    for first in range(terms):
        free, triangle = np.linalg.qr((basis / norms)[:, first:])
        # float64 finds only a correction to the coefficients, so the first fit takes several.
        for _ in range(1 if first else 4):
            left, shares = errors(), np.ones(len(points))
            for _ in range(100):
                step = np.linalg.lstsq(free * shares[:, None] ** 0.5, left * shares**0.5)[0]
                shares *= abs(left - free @ step)
                shares = shares / shares.max() + 1e-12
            for at, change in enumerate(np.linalg.solve(triangle, step) / norms[first:], first):
                coefficients[at] += change
        coefficients[first] = mp.mpf(float(np.dtype(dtype).type(float(coefficients[first]))))
    return [np.dtype(dtype).type(float(each)) for each in coefficients], abs(errors()).max() / np.finfo(dtype).eps


def main():
    lines = ['"""Minimax polynomials P by dtype, from the lowest power. tests/fit_polynomials.py writes this file."""']
    lines += ["", "# fmt: off"]
    for name, (equation, target, (low, high), counts) in FITS.items():
        lines += ["", f"# {equation}. P takes {float(low):.4g} to {float(high):.4g}.", f"{name} = {{"]
        for dtype, terms in zip(("float32", "float64"), counts, strict=False):
            if terms:
                coefficients, error = fitted(target, (low, high), terms, dtype)
                text = f'"{dtype}": ({", ".join(map(str, coefficients))}),'
                lines += textwrap.wrap(text, 120, initial_indent=" " * 4, subsequent_indent=" " * 16)
                print(f"{name} in {dtype} is within {error:.2g} epsilons")
        lines.append("}")
    TARGET.write_text("\n".join([*lines, ""]))


if __name__ == "__main__":
    main()
