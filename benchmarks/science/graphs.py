"""Paths and ranks in graphs."""

from typing import Any

import numpy as np
from numpy import ndarray

from benchmarks.science.application import Application


def floyd_warshall(weights: ndarray) -> ndarray:
    """The shortest distance between every two vertices. A missing edge has infinite weight."""
    distance = weights.copy()
    for k in range(len(distance)):
        distance = np.minimum(distance, distance[:, k, None] + distance[None, k, :])
    return distance


def floyd_warshall_inputs(n: int) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    weights = np.where(rng.random((n, n)) < 0.1, rng.uniform(1, 10, (n, n)), np.inf)
    weights[np.arange(n), np.arange(1, n + 1) % n] = 10
    np.fill_diagonal(weights, 0)
    return (weights,)


def pagerank(source: ndarray, target: ndarray, n: int, damping: float, tolerance: float) -> ndarray:
    """Power iteration over a list of links. A page without links shares its rank among all."""
    degree = np.bincount(source, minlength=n)
    dangling = degree == 0
    rank = np.ones(n) / n
    for _ in range(200):
        share = rank / np.maximum(degree, 1)
        received = np.zeros(n)
        np.add.at(received, target, share[source])
        new_rank = (1 - damping) / n + damping * (received + rank[dangling].sum() / n)
        change = np.abs(new_rank - rank).sum()
        rank = new_rank
        if change < tolerance:
            break
    return rank


def pagerank_inputs(pages: int, links: int) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    source = np.sort(rng.integers(pages, size=links))
    # Most links stay near their page, which makes the iteration converge as slowly as it does on the web.
    target = (source + np.rint(3 * rng.standard_cauchy(links)).astype(np.int64)) % pages
    return source, target, pages, 0.85, 1e-9


def viterbi(observations: ndarray, start: ndarray, transition: ndarray, emission: ndarray) -> tuple[ndarray, float]:
    """The likeliest path through a hidden Markov model, and its log probability."""
    length, states = len(observations), len(start)
    log_transition, log_emission = np.log(transition), np.log(emission)
    best = np.log(start) + log_emission[:, observations[0]]
    previous = np.zeros((length, states), dtype=np.int64)
    for t in range(1, length):
        scores = best[:, None] + log_transition
        previous[t] = np.argmax(scores, axis=0)
        best = np.max(scores, axis=0) + log_emission[:, observations[t]]
    path = np.zeros(length, dtype=np.int64)
    path[-1] = np.argmax(best)
    for t in range(length - 1, 0, -1):
        path[t - 1] = previous[t, path[t]]
    return path, best.max()


def viterbi_inputs(length: int, states: int) -> tuple[Any, ...]:
    rng, symbols = np.random.default_rng(0), 20
    start, transition = rng.dirichlet(np.ones(states)), rng.dirichlet(np.ones(states), states)
    return rng.integers(symbols, size=length), start, transition, rng.dirichlet(np.ones(symbols), states)


APPLICATIONS = [
    Application(floyd_warshall, floyd_warshall_inputs, (400,), (18,)),
    Application(pagerank, pagerank_inputs, (20_000, 100_000), (23, 70)),
    Application(viterbi, viterbi_inputs, (2000, 32), (17, 5)),
]
