"""Forms of NumPy's linear algebra that cannot fail, for derivatives. Where there is no answer, they return NaN."""

from __future__ import annotations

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
