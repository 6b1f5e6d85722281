"""Fit the polynomials of tracejit's vector math. Needs mpmath.

    python tools/fit_polynomials.py > tracejit/codegen/cpu/coefficients.py

Each fit minimises the largest error of the function that uses it, not of the polynomial itself.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import mpmath as mp
import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

mp.mp.dps = 60


@dataclass(frozen=True)
class Fit:
    """A fitting problem: choose P so that `offset(v) + factor(v) * P(v)` is close to `target(v)`, in units of
    `unit(v)`.
    """

    name: str
    formula: str
    target: Callable[[mp.mpf], mp.mpf]
    offset: Callable[[mp.mpf], mp.mpf]
    factor: Callable[[mp.mpf], mp.mpf]
    cases: dict[int, tuple[int, float, float]]  # bytes in a float: number of terms, interval
    unit: Callable[[mp.mpf], mp.mpf] | None = None  # by default, in proportion to the target's last place


def binade(value: mp.mpf) -> mp.mpf:
    return mp.ldexp(1, mp.frexp(value)[1])


def minimax(basis: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Lawson's iteration: least squares, with weight moved to wherever the error is largest."""
    weights = np.ones(len(values))
    for _ in range(60):
        root = np.sqrt(weights)
        solution = np.linalg.lstsq(basis * root[:, None], values * root, rcond=1e-15)[0]
        weights *= abs(basis @ solution - values)
        weights = weights / weights.max() + 1e-9
    return solution


def solve(fit: Fit, size: int) -> tuple[list[float], float]:
    """Return the coefficients and their error in ulp. Each is rounded in turn, and the later ones make up for it."""
    terms, low, high = fit.cases[size]
    dtype = np.dtype(f"f{size}")
    grid = low + (high - low) * (1 - np.cos(np.pi * (np.arange(400) + 0.5) / 400)) / 2
    points = [mp.mpf(v) for v in grid]
    units = [fit.unit(v) if fit.unit else binade(fit.target(v)) for v in points]
    wanted = [(fit.target(v) - fit.offset(v)) / unit for v, unit in zip(points, units)]
    factors = [fit.factor(v) / unit for v, unit in zip(points, units)]
    coefficients = [mp.mpf(0)] * terms

    def errors() -> np.ndarray:
        rows = zip(points, wanted, factors)
        return np.array([w - f * sum(c * v**i for i, c in enumerate(coefficients)) for v, w, f in rows], float)

    for first in range(terms):
        shapes = [Chebyshev.basis(i, [low, high]) for i in range(terms - first)]
        basis = np.array([np.array(factors, float) * grid**first * shape(grid) for shape in shapes]).T
        for _ in range(3):  # the solver works in float64, so it is only trusted with corrections
            step = Chebyshev(minimax(basis, errors()), [low, high]).convert(kind=Polynomial)
            for i, change in enumerate(step.coef):
                coefficients[first + i] += float(change)
        coefficients[first] = mp.mpf(float(dtype.type(float(coefficients[first]))))
    return [float(c) for c in coefficients], abs(errors()).max() * 2.0 ** (np.finfo(dtype).nmant + 1)


def log_ratio(z: mp.mpf) -> mp.mpf:
    return 2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z)


def erfc_root(t: mp.mpf) -> mp.mpf:
    return mp.root(mp.erfc(1 + t), 8)


def symmetric(single: int, double: int, end: float) -> dict[int, tuple[int, float, float]]:
    return {4: (single, -end, end), 8: (double, -end, end)}


def squared(single: int, double: int, end: float) -> dict[int, tuple[int, float, float]]:
    return {4: (single, 0, end**2), 8: (double, 0, end**2)}


HALF_LN2 = 0.3466
LOG_END = 0.1716  # (sqrt(2) - 1) / (sqrt(2) + 1)
QUARTER_PI = 0.7854

# fmt: off
FITS = [
    Fit("EXP", "exp(r) = 1 + r P(r)", mp.exp, lambda r: 1, lambda r: r, symmetric(5, 11, HALF_LN2)),
    Fit("EXP2", "2^r = 1 + r P(r)", lambda r: 2**r, lambda r: 1, lambda r: r, symmetric(6, 11, 0.5)),
    Fit("EXPM1", "expm1(r) = r + r^2 P(r)", mp.expm1, lambda r: r, lambda r: r * r,
        symmetric(5, 11, HALF_LN2)),
    Fit("TANH", "tanh(r) = r + r^3 P(r^2)", lambda z: mp.tanh(mp.sqrt(z)), mp.sqrt, lambda z: z**1.5,
        squared(2, 6, HALF_LN2 / 2)),
    Fit("LOG", "2 atanh(s) / s = 2 + s^2 P(s^2)", log_ratio, lambda z: 2, lambda z: z,
        squared(3, 7, LOG_END), lambda z: 2),
    Fit("SIN", "sin(r) = r + r^3 P(r^2)", lambda z: mp.sin(mp.sqrt(z)), mp.sqrt, lambda z: z**1.5,
        squared(3, 6, QUARTER_PI + 0.011) | {8: (6, 0, (QUARTER_PI + 0.001)**2)}),
    Fit("COS", "cos(r) = 1 + r^2 P(r^2)", lambda z: mp.cos(mp.sqrt(z)), lambda z: 1, lambda z: z,
        squared(4, 7, QUARTER_PI + 0.011)),
    Fit("ERF", "erf(x) = x + x P(x^2)", lambda z: mp.erf(mp.sqrt(z)), mp.sqrt, mp.sqrt, squared(7, 12, 1)),
    # The floor under erfc keeps the far end close enough for the error to stay linear in P.
    Fit("ERFC", "erfc(1 + t) = P(t)^8", erfc_root, lambda t: 0, lambda t: 1, {4: (8, 0, 3), 8: (21, 0, 5)},
        lambda t: erfc_root(t) / (8 * mp.erfc(1 + t))),
    Fit("POWER_LOG", "2 atanh(s) / s = 2 + 2/3 s^2 + s^4 P(s^2)", log_ratio, lambda z: 2 + 2 * z / 3,
        lambda z: z * z, {8: (8, 0, LOG_END**2)}, lambda z: 2),
    Fit("WIDENED_LOG2", "2 atanh(s) / (s ln 2) = P(s^2), for float32 results",
        lambda z: log_ratio(z) / mp.ln2, lambda z: 0, lambda z: 1, {8: (5, 0, LOG_END**2)}),
    Fit("WIDENED_EXP2", "2^r = 1 + r P(r), for float32 results", lambda r: 2**r, lambda r: 1, lambda r: r,
        {8: (6, -0.5, 0.5)}),
]
# fmt: on


def main() -> None:
    print('"""Written by tools/fit_polynomials.py. Keyed by the bytes in a float; lowest degree first."""')
    for fit in FITS:
        print(f"\n# {fit.formula}\n{fit.name} = {{")
        for size in fit.cases:
            coefficients, error = solve(fit, size)
            print(f"    {size}: [  # off by at most {error:.2g} ulp before rounding")
            print("".join(f"        {np.dtype(f'f{size}').type(c)!s},\n" for c in coefficients) + "    ],")
        print("}")


if __name__ == "__main__":
    main()
