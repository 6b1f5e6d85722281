"""Loops over the rows of a sparse matrix, whose lengths come from the data."""

from typing import Any

import numpy as np
from numpy import ndarray

from benchmarks.science.application import Application


def sparse_product(starts: ndarray, columns: ndarray, values: ndarray, x: ndarray) -> ndarray:
    y = np.zeros(len(starts) - 1)
    for row in range(len(y)):  # prange
        total = 0.0
        for k in range(starts[row], starts[row + 1]):
            total += values[k] * x[columns[k]]
        y[row] = total
    return y


def graph(n: int, entries: int, seed: int = 0) -> tuple[Any, ...]:
    rng = np.random.default_rng(seed)
    starts = np.concatenate([[0], np.sort(rng.integers(0, entries, n - 1)), [entries]])
    return starts.astype(np.int32), rng.integers(0, n, entries, dtype=np.int32)


def matrix_and_vector(n: int, entries: int, seed: int = 0) -> tuple[Any, ...]:
    rng = np.random.default_rng(seed)
    return *graph(n, entries, seed), rng.random(entries), rng.random(n)


def breadth_first(starts: ndarray, neighbours: ndarray) -> ndarray:
    """Each vertex's distance from the first, or -1."""
    n = len(starts) - 1
    distance, queue = np.full(n, -1), np.zeros(n, dtype=np.int64)
    distance[0] = 0
    head, tail = 0, 1
    while head < tail:
        vertex = queue[head]
        head += 1
        for k in range(starts[vertex], starts[vertex + 1]):
            other = neighbours[k]
            if distance[other] < 0:
                distance[other] = distance[vertex] + 1
                queue[tail] = other
                tail += 1
    return distance


APPLICATIONS = [
    Application(sparse_product, matrix_and_vector, (100_000, 3_000_000), (21, 90)),
    Application(breadth_first, graph, (200_000, 3_000_000), (21, 190)),
]
