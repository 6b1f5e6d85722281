"""Forms of linear algebra that cannot fail, for derivatives. Where there is no answer, they return NaN."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np


def solution(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    try:
        return np.linalg.solve(a, b)
    except np.linalg.LinAlgError:
        return np.full_like(b, np.nan) if a.ndim == 2 else np.stack([*map(solution, a, b)])


def eigenpairs(a: np.ndarray, UPLO: Any) -> tuple[np.ndarray, ...]:
    try:
        return tuple(np.linalg.eigh(a, UPLO))
    except np.linalg.LinAlgError:
        return tuple(part * np.nan for part in np.linalg.eigh(np.zeros_like(a)))


def singular_triples(a: np.ndarray) -> tuple[np.ndarray, ...]:
    try:
        return tuple(np.linalg.svd(a, full_matrices=False))
    except np.linalg.LinAlgError:
        return tuple(part * np.nan for part in np.linalg.svd(np.zeros_like(a), full_matrices=False))


def eigenvectors(a: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the eigenvectors of complex matrices, in the order of `values`, which another routine has computed."""
    try:
        own, vectors = np.linalg.eig(a)
    except np.linalg.LinAlgError:
        return np.full_like(a, np.nan) if a.ndim == 2 else np.stack([*map(eigenvectors, a, values)])
    distances, order = abs(values[..., :, None] - own[..., None, :]), np.empty(own.shape, int)
    for row in range(own.shape[-1]):  # each vector is taken once, since values may be repeated
        order[..., row] = nearest = distances[..., row, :].argmin(-1)
        np.put_along_axis(distances.mT, nearest[..., None, None], np.inf, -2)
    return np.take_along_axis(vectors, order[..., None, :], -1)


def each_matrix(name: str, a: np.ndarray, b: np.ndarray, before: Sequence[Any] = (), **options: Any) -> np.ndarray:
    """Return scipy.linalg.name(*before, a, b) for each pair of matrices in two stacks. Each result is like its b."""
    function, results = getattr(sys.modules["scipy.linalg"], name), np.empty(b.shape, b.dtype)
    for place in np.ndindex(b.shape[:-2]) if b.size else ():
        try:
            with np.errstate(all="ignore"):
                results[place] = function(*before, a[place], b[place], check_finite=False, **options)
        except (ValueError, OverflowError):  # a singular matrix, or one that is not finite
            results[place] = np.nan
    return results
