"""Loops that run for each element until its own test ends them."""

import math
from typing import Any

import numpy as np
from numpy import ndarray

from benchmarks.science.application import Application


def escape_time(x: float, y: float, most: int) -> int:
    re = im = 0.0
    for count in range(most):
        re, im = re * re - im * im + x, 2 * re * im + y
        if re * re + im * im > 4:
            return count
    return most


def fractal(xs: ndarray, ys: ndarray, most: int) -> ndarray:
    image = np.empty((len(ys), len(xs)), dtype=np.int32)
    for i in range(len(ys)):  # prange
        for j in range(len(xs)):
            image[i, j] = escape_time(xs[j], ys[i], most)
    return image


def fractal_inputs(height: int, width: int, most: int, seed: int = 0) -> tuple[Any, ...]:
    return np.linspace(-2, 1, width) + seed / 100, np.linspace(-1.2, 1.2, height), most


def collatz(starts: ndarray) -> ndarray:
    steps = np.zeros(len(starts), dtype=np.int64)
    for i in range(len(starts)):  # prange
        n = starts[i]
        while n != 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            steps[i] += 1
    return steps


def collatz_inputs(n: int, seed: int = 0) -> tuple[Any, ...]:
    return (np.random.default_rng(seed).integers(1, 10**6, n),)


def kepler(mean: ndarray, eccentricity: ndarray, tolerance: float) -> ndarray:
    """The eccentric anomalies of orbits, by Newton's method."""
    anomalies = np.empty_like(mean)
    for i in range(len(mean)):  # prange
        e, angle = eccentricity[i], math.pi
        while True:
            step = (angle - e * math.sin(angle) - mean[i]) / (1 - e * math.cos(angle))
            angle -= step
            if abs(step) < tolerance:
                break
        anomalies[i] = angle
    return anomalies


def orbits(n: int, seed: int = 0) -> tuple[Any, ...]:
    rng = np.random.default_rng(seed)
    return rng.uniform(0, 2 * np.pi, n), rng.uniform(0, 0.9, n), 1e-10


APPLICATIONS = [
    Application(fractal, fractal_inputs, (500, 700, 200), (13, 19, 30)),
    Application(collatz, collatz_inputs, (100_000,), (21,)),
    Application(kepler, orbits, (300_000,), (21,)),
]
