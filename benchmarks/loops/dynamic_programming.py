"""Tables that are filled from their own earlier entries."""

from typing import Any

import numpy as np
from numpy import ndarray

from benchmarks.science.application import Application


def edit_distance(a: ndarray, b: ndarray) -> int:
    table = np.zeros((len(a) + 1, len(b) + 1), dtype=np.int64)
    for i in range(len(a) + 1):
        table[i, 0] = i
    for j in range(len(b) + 1):
        table[0, j] = j
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            cost = 0 if a[i - 1] == b[j - 1] else 1
            table[i, j] = min(table[i - 1, j] + 1, table[i, j - 1] + 1, table[i - 1, j - 1] + cost)
    return table[-1, -1]


def edit_inputs(m: int, n: int, seed: int = 0) -> tuple[Any, ...]:
    rng = np.random.default_rng(seed)
    return rng.integers(0, 4, m, dtype=np.uint8), rng.integers(0, 4, n, dtype=np.uint8)


def knapsack(weights: ndarray, values: ndarray, capacity: int) -> float:
    best = np.zeros(capacity + 1)
    for i in range(len(weights)):
        for room in range(capacity, weights[i] - 1, -1):
            candidate = best[room - weights[i]] + values[i]
            if candidate > best[room]:
                best[room] = candidate
    return best[capacity]


def knapsack_inputs(items: int, capacity: int, seed: int = 0) -> tuple[Any, ...]:
    rng = np.random.default_rng(seed)
    return rng.integers(1, capacity // 10 + 2, items), rng.random(items), capacity


def time_warping(x: ndarray, y: ndarray, window: int) -> float:
    """The cost of the best alignment of two series that stays within a band."""
    n, m = len(x), len(y)
    previous, current = np.full(m + 1, np.inf), np.full(m + 1, np.inf)
    previous[0] = 0.0
    for i in range(1, n + 1):
        low, high = max(1, i - window), min(m, i + window)
        current[low - 1] = np.inf
        for j in range(low, high + 1):
            current[j] = abs(x[i - 1] - y[j - 1]) + min(previous[j], previous[j - 1], current[j - 1])
        previous, current = current, previous
    return previous[m]


def warping_inputs(n: int, window: int, seed: int = 0) -> tuple[Any, ...]:
    return *np.random.default_rng(seed).standard_normal((2, n)).cumsum(axis=1), window


def increasing_run(x: ndarray) -> int:
    """The length of the longest increasing subsequence."""
    lengths = np.ones(len(x), dtype=np.int64)
    for i in range(len(x)):
        best = 0
        for j in range(i):
            if x[j] < x[i] and lengths[j] > best:
                best = lengths[j]
        lengths[i] = best + 1
    return lengths.max()


def series(n: int, seed: int = 0) -> tuple[Any, ...]:
    return (np.random.default_rng(seed).random(n),)


APPLICATIONS = [
    Application(edit_distance, edit_inputs, (2000, 1800), (17, 14)),
    Application(knapsack, knapsack_inputs, (1000, 20_000), (14, 40)),
    Application(time_warping, warping_inputs, (10_000, 200), (25, 4)),
    Application(increasing_run, series, (5000,), (25,)),
]
