"""Loops that store wherever the data says."""

from typing import Any

import numpy as np
from numpy import ndarray

from benchmarks.science.application import Application


def histogram(x: ndarray, low: float, high: float, bins: int) -> ndarray:
    counts = np.zeros(bins, dtype=np.int64)
    scale = bins / (high - low)
    for value in x:
        if low <= value < high:
            counts[int((value - low) * scale)] += 1
    return counts


def histogram_inputs(n: int, bins: int, seed: int = 0) -> tuple[Any, ...]:
    return np.random.default_rng(seed).standard_normal(n), -3.0, 3.0, bins


def group_means(labels: ndarray, x: ndarray, groups: int) -> ndarray:
    totals, counts = np.zeros(groups), np.zeros(groups)
    for label, value in zip(labels, x):
        if value >= 0:  # a negative value marks a gap
            totals[label] += value
            counts[label] += 1
    return totals / np.maximum(counts, 1)


def group_inputs(n: int, groups: int, seed: int = 0) -> tuple[Any, ...]:
    rng = np.random.default_rng(seed)
    return rng.integers(0, groups, n), np.where(rng.random(n) < 0.02, -1.0, rng.random(n)), groups


def sieve(limit: int) -> int:
    """How many primes lie below the limit."""
    is_prime = np.ones(limit, dtype=np.bool_)
    count = 0
    for n in range(2, limit):
        if is_prime[n]:
            count += 1
            for multiple in range(n * n, limit, n):
                is_prime[multiple] = False
    return count


APPLICATIONS = [
    Application(histogram, histogram_inputs, (5_000_000, 100), (40, 7)),
    Application(group_means, group_inputs, (5_000_000, 1000), (40, 7)),
    Application(sieve, lambda limit, seed=0: (limit + seed,), (3_000_000,), (60,)),
]
