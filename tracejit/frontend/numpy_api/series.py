"""Series of the special functions that have a derivative with no closed form, such as that of `gammainc` in `a`.

They are summed in dual numbers, inside a library step. One that does not converge, or that cancels to noise, gives NaN.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tracejit.frontend.numpy_api.duals import Dual, components, exp, gammaln, log, log1p, partial_derivative
from tracejit.ir.ops.library import Routine

_MOST_TERMS = 20_000
_BLOCK = 4096  # elements that are summed together, for as long as the slowest of them needs
_EPSILON = float(np.finfo(float).eps)
_MOST_CANCELLED = 1e8  # the greatest ratio of the terms' magnitudes to their sum
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798, -174611 / 330)


def _depth(x: Any) -> int:
    return 1 + _depth(x.value) if type(x) is Dual else 0


def _magnitudes(x: Any, depth: int) -> np.ndarray:
    return np.abs(np.broadcast_arrays(*components(x, depth)))


def _summed(terms: Iterator[Any], least: float = 0) -> Any:
    """Return the sum of a series. It ends once no term changes a value or slope, but has at least `least` terms."""
    total = next(terms) + next(terms)
    depth = _depth(total)
    sizes = _magnitudes(total, depth)
    for count in range(2, _MOST_TERMS, 4):
        for term in itertools.islice(terms, 4):
            total = total + term
        sizes = np.maximum(sizes, _magnitudes(total, depth))
        if not (is_open := (_magnitudes(term, depth) > sizes * (_EPSILON / 16)).any(0) | (count < least)).any():
            break
    is_noise = sizes.sum(0) > _MOST_CANCELLED * _magnitudes(total, depth).sum(0)
    return total * np.where(is_open | is_noise, np.nan, 1)


def _products(ratio: Callable[[int], Any]) -> Iterator[Any]:
    """Yield 1, and then each term as the one before it times ratio(n), from n = 0."""
    term: Any = 1.0
    for n in itertools.count():
        yield term
        term = term * ratio(n)


def _fraction(first: Any, parts: Iterable[tuple[Any, Any]]) -> Any:
    """Return 1 / (first + a1 / (b1 + a2 / (b2 + ...))), as the sum of the differences between its convergents."""

    def differences() -> Iterator[Any]:
        change = inverse = 1 / first
        for a, b in parts:
            yield change
            scaled = a * inverse
            inverse = 1 / (b + scaled)
            change = -change * scaled * inverse

    return _summed(differences())


def _lower_gamma(a: Any, x: Any) -> Any:
    return exp(a * log(x) - x - gammaln(a + 1)) * _summed(_products(lambda n: x / (a + (n + 1))))


def _upper_gamma(a: Any, x: Any) -> Any:
    gap = x - a
    parts = (((a - n) * n, gap + (2 * n + 1)) for n in itertools.count(1))
    return exp(a * log(x) - x - gammaln(a)) * _fraction(gap + 1, parts)


def _beta_fraction(a: Any, b: Any, x: Any) -> Any:
    """Return the continued fraction of the incomplete beta function, which converges quickly below the mean."""

    def parts() -> Iterator[tuple[Any, int]]:
        for n in itertools.count():
            yield -(a + n) * (a + b + n) * x / ((a + 2 * n) * (a + (2 * n + 1))), 1
            yield (b - (n + 1)) * (n + 1) * x / ((a + (2 * n + 1)) * (a + (2 * n + 2))), 1

    return _fraction(1.0, parts())


def _lower_beta(a: Any, b: Any, x: Any) -> Any:
    return _beta_from_logarithms(a, b, x, log(x), log1p(-x))


def _upper_beta(a: Any, b: Any, x: Any) -> Any:
    return _beta_from_logarithms(b, a, 1 - x, log1p(-x), log(x))


def _beta_from_logarithms(a: Any, b: Any, x: Any, of_x: Any, of_rest: Any) -> Any:
    return exp(a * of_x + b * of_rest + gammaln(a + b) - gammaln(a + 1) - gammaln(b)) * _beta_fraction(a, b, x)


def _student_middle(df: Any, t: Any) -> Any:
    """Return Student's distribution function less a half."""
    scale = exp(gammaln(df / 2 + 0.5) - gammaln(df / 2) - (df + 1) / 2 * log1p(t * t / df) - log(df * math.pi) / 2)
    return t * scale * _beta_fraction(0.5, df / 2, t * t / (df + t * t))


def _student_tail(df: Any, t: Any) -> Any:
    return _beta_from_logarithms(df / 2, 0.5, df / (df + t * t), -log1p(t * t / df), -log1p(df / (t * t))) / 2


def _last_pole(b: Any) -> float:
    """Return how many terms come before the last small divisor, after which a series that seemed to end may grow."""
    values = np.ravel(components(b, _depth(b))[0])
    return -values.min(initial=0, where=np.isfinite(values)) + 2


def _kummer(a: Any, b: Any, x: Any) -> Any:
    return _summed(_products(lambda n: (a + n) * x / ((b + n) * (n + 1))), _last_pole(b))


def _gauss(a: Any, b: Any, c: Any, x: Any) -> Any:
    return _summed(_products(lambda n: (a + n) * (b + n) * x / ((c + n) * (n + 1))), _last_pole(c))


def _hurwitz(s: Any, q: Any) -> Any:
    """Return the zeta function by the formula of Euler and Maclaurin."""
    far = q + len(_BERNOULLI)
    tail, term = far / (s - 1) + 0.5, s / (2 * far)
    for n, number in enumerate(_BERNOULLI, 1):
        tail, term = (
            tail + term * number,
            term * (s + (2 * n - 1)) * (s + 2 * n) / (far * far * (2 * n + 1) * (2 * n + 2)),
        )
    return sum((exp(-s * log(q + n)) for n in range(len(_BERNOULLI))), tail * exp(-s * log(far)))


def _reflected_zeta(s: Any, q: Any) -> Any:
    """Return Riemann's zeta function by its functional equation."""
    sine = exp(s * (0.5j * math.pi)) * -0.5j + exp(s * (-0.5j * math.pi)) * 0.5j
    return exp(s * math.log(math.tau) + gammaln(1 - s)) / math.pi * sine * _hurwitz(1 - s, 1.0)


def _negated(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: -function(*args)


def _flat(*args: Any) -> Any:
    return 0.0


# Each function's pieces, as the condition for a piece and what the function equals there, but for a constant. The first
# condition that holds decides.
_PIECES: dict[str, list[tuple[Callable[..., Any], Callable[..., Any]]]] = {
    "gammainc": [
        (lambda a, x: (a > 0) & ((x == 0) | (x == math.inf)), _flat),
        (lambda a, x: (a > 0) & (x < a + 1), _lower_gamma),
        (lambda a, x: a > 0, _negated(_upper_gamma)),
    ],
    "betainc": [
        (lambda a, b, x: (a > 0) & (b > 0) & ((x == 0) | (x == 1)), _flat),
        (lambda a, b, x: (a > 0) & (b > 0) & (x < (a + 1) / (a + b + 2)), _lower_beta),
        (lambda a, b, x: (a > 0) & (b > 0), _negated(_upper_beta)),
    ],
    "stdtr": [
        (lambda df, t: np.isinf(t) | (df == math.inf), _flat),
        (lambda df, t: t * t * (df + 2) < 3 * df, _student_middle),
        (lambda df, t: t < 0, _student_tail),
        (lambda df, t: t > 0, _negated(_student_tail)),
    ],
    "hyp1f1": [
        (lambda a, b, x: x >= 0, _kummer),
        (lambda a, b, x: x < 0, lambda a, b, x: exp(x) * _kummer(b - a, b, -x)),
    ],
    "hyp2f1": [
        (lambda a, b, c, x: (x >= 0) & (x < 1), _gauss),
        (lambda a, b, c, x: x < 0, lambda a, b, c, x: exp(-a * log1p(-x)) * _gauss(a, c - b, c, x / (x - 1))),
    ],
    "zeta": [(lambda s, q: s > -1, _hurwitz), (lambda s, q: q == 1, _reflected_zeta)],
    "i0": [(np.isfinite, lambda x: _summed(_products(lambda n: x * x / (4 * (n + 1) ** 2))))],
}


@dataclass(frozen=True)
class SeriesSlope(Routine):
    """The routine that differentiates a function once with respect to its argument at each of `positions`."""

    name: str
    positions: tuple[int, ...]

    def run(self, *operands: np.ndarray) -> np.ndarray:
        arrays = np.broadcast_arrays(*operands)
        args = [x.astype(float).ravel() for x in arrays]
        slopes, is_left = np.full(args[0].size, np.nan), np.ones(args[0].size, bool)
        with np.errstate(all="ignore"):
            for condition, piece in _PIECES[self.name]:
                chosen = np.flatnonzero(is_left & condition(*args))
                is_left[chosen], slope = False, partial(partial_derivative, piece, self.positions)
                for block in np.split(chosen, range(_BLOCK, chosen.size, _BLOCK)) if chosen.size else ():
                    slopes[block] = np.real(slope(*[x[block] for x in args]))
            return slopes.reshape(arrays[0].shape).astype(operands[-1].dtype)

    def vectorized(self, is_batched: tuple[bool, ...], size: int) -> Callable[..., Any]:
        return self.run
