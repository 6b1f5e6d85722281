"""Dual numbers, which carry derivatives through NumPy code that runs inside a library step.

They serve where the amount of work depends on the data, as it does in a series that is summed until it converges.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


class Dual:
    """An array and its slope in one direction. Each is a dual number again if there are more directions."""

    __slots__ = ("slope", "value")
    __array_ufunc__ = None  # an array leaves the arithmetic to this class

    def __init__(self, value: Any, slope: Any) -> None:
        self.value, self.slope = value, slope

    def __add__(self, other: Any) -> Dual:
        if type(other) is Dual:
            return Dual(self.value + other.value, self.slope + other.slope)
        return Dual(self.value + other, self.slope)

    def __mul__(self, other: Any) -> Dual:
        if type(other) is Dual:
            return Dual(self.value * other.value, self.slope * other.value + self.value * other.slope)
        return Dual(self.value * other, self.slope * other)

    def __truediv__(self, other: Any) -> Dual:
        return self * (1 / other)

    def __rtruediv__(self, other: Any) -> Dual:
        inverse = 1 / self.value
        quotient = other * inverse
        return Dual(quotient, -quotient * inverse * self.slope)

    def __neg__(self) -> Dual:
        return Dual(-self.value, -self.slope)

    def __sub__(self, other: Any) -> Dual:
        return self + -other

    def __rsub__(self, other: Any) -> Dual:
        return -self + other

    def sum(self) -> Dual:
        return Dual(self.value.sum(), self.slope.sum())

    __radd__, __rmul__ = __add__, __mul__


def exp(x: Any) -> Any:
    return Dual(value := exp(x.value), value * x.slope) if type(x) is Dual else np.exp(x)


def log(x: Any) -> Any:
    return Dual(log(x.value), x.slope / x.value) if type(x) is Dual else np.log(x)


def log1p(x: Any) -> Any:
    return Dual(log1p(x.value), x.slope / (1 + x.value)) if type(x) is Dual else np.log1p(x)


def gammaln(x: Any, order: int = 0) -> Any:
    """Return the logarithm of the gamma function, or its derivative of some order."""
    if type(x) is Dual:
        return Dual(gammaln(x.value, order), gammaln(x.value, order + 1) * x.slope)
    special = importlib.import_module("scipy.special")
    return special.polygamma(order - 1, x) if order > 1 else special.psi(x) if order else special.gammaln(x)


def components(x: Any, depth: int) -> list[Any]:
    """Return the value and all the slopes of a dual number with `depth` directions. The value comes first."""
    if not depth:
        return [x]
    value, slope = (x.value, x.slope) if type(x) is Dual else (x, 0.0)
    return components(value, depth - 1) + components(slope, depth - 1)


def partial_derivative(function: Callable[..., Any], positions: Sequence[int], *args: Any) -> Any:
    """Return function(*args), differentiated once with respect to the argument at each of `positions`."""
    for position in positions:
        args = tuple(Dual(x, float(n == position)) if n in positions else x for n, x in enumerate(args))
    return components(function(*args), len(positions))[-1]
