"""Loops in which each iteration needs the last."""

import math
from typing import Any

import numpy as np
from numpy import ndarray

from benchmarks.science.application import Application


def recursive_filter(x: ndarray, b: ndarray, a: ndarray) -> ndarray:
    y = np.zeros_like(x)
    for n in range(2, len(x)):
        y[n] = b[0] * x[n] + b[1] * x[n - 1] + b[2] * x[n - 2] - a[1] * y[n - 1] - a[2] * y[n - 2]
    return y


def filter_inputs(n: int, seed: int = 0) -> tuple[Any, ...]:
    b, a = np.array([0.0675, 0.1349, 0.0675]), np.array([1, -1.143, 0.4128])
    return np.random.default_rng(seed).standard_normal(n), b, a


def garch(returns: ndarray, omega: float, alpha: float, beta: float, gamma: float) -> float:
    """The negative log-likelihood of a model of volatility in which losses count for more."""
    variance, total = 1.0, 0.0
    for r in returns:
        total += math.log(variance) + r * r / variance
        weight = alpha + gamma if r < 0 else alpha
        variance = omega + weight * r * r + beta * variance
    return 0.5 * total


def garch_inputs(n: int, seed: int = 0) -> tuple[Any, ...]:
    return np.random.default_rng(seed).standard_normal(n), 0.05, 0.05, 0.85, 0.08


def acceleration(x: float, v: float, mu: float) -> float:
    return mu * (1 - x * x) * v - x


def oscillator(start: ndarray, mu: float, dt: float, steps: int) -> ndarray:
    """The path of Van der Pol's oscillator, by the midpoint rule."""
    path = np.empty((steps, 2))
    x, v = start[0], start[1]
    for i in range(steps):
        half_x, half_v = x + 0.5 * dt * v, v + 0.5 * dt * acceleration(x, v, mu)
        x += dt * half_v
        v += dt * acceleration(half_x, half_v, mu)
        path[i, 0] = x
        path[i, 1] = v
    return path


def oscillator_inputs(steps: int, seed: int = 0) -> tuple[Any, ...]:
    return np.random.default_rng(seed).random(2), 1.5, 1e-4, steps


def tridiagonal(lower: ndarray, diagonal: ndarray, upper: ndarray, right: ndarray) -> ndarray:
    n = len(right)
    c, x = np.empty(n), np.empty(n)
    c[0], x[0] = upper[0] / diagonal[0], right[0] / diagonal[0]
    for i in range(1, n):
        pivot = diagonal[i] - lower[i] * c[i - 1]
        c[i] = upper[i] / pivot
        x[i] = (right[i] - lower[i] * x[i - 1]) / pivot
    for i in range(n - 2, -1, -1):
        x[i] -= c[i] * x[i + 1]
    return x


def tridiagonal_inputs(n: int, seed: int = 0) -> tuple[Any, ...]:
    lower, diagonal, upper, right = np.random.default_rng(seed).random((4, n))
    return lower, diagonal + 3, upper, right


APPLICATIONS = [
    Application(recursive_filter, filter_inputs, (2_000_000,), (30,)),
    Application(garch, garch_inputs, (2_000_000,), (30,)),
    Application(oscillator, oscillator_inputs, (1_000_000,), (30,)),
    Application(tridiagonal, tridiagonal_inputs, (1_000_000,), (30,)),
]
