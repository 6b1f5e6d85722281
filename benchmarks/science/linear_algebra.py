"""Factorisations and solvers, a row or a column at a time."""

from typing import Any

import numpy as np
from numpy import ndarray

from benchmarks.science.application import Application


def random_matrix(rows: int, columns: int) -> tuple[ndarray]:
    return (np.random.default_rng(0).standard_normal((rows, columns)),)


def lu(matrix: ndarray) -> tuple[ndarray, ndarray, ndarray]:
    """Gaussian elimination with partial pivoting: `matrix[order] = lower @ upper`."""
    a = matrix.copy()
    n = len(a)
    order = np.arange(n)
    for k in range(n - 1):
        pivot: Any = k + np.argmax(np.abs(a[k:, k]))
        a[[k, pivot]] = a[[pivot, k]]
        order[[k, pivot]] = order[[pivot, k]]
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
    return order, np.tril(a, -1) + np.eye(n), np.triu(a)


def cholesky(a: ndarray) -> ndarray:
    n = a.shape[0]
    lower = np.zeros_like(a)
    for j in range(n):
        lower[j, j] = np.sqrt(a[j, j] - np.dot(lower[j, :j], lower[j, :j]))
        lower[j + 1 :, j] = (a[j + 1 :, j] - lower[j + 1 :, :j] @ lower[j, :j]) / lower[j, j]
    return lower


def cholesky_inputs(n: int) -> tuple[Any, ...]:
    points = np.linspace(0, 10, n)
    return (np.exp(-np.abs(points[:, None] - points)) + 0.1 * np.eye(n),)


def gram_schmidt(a: ndarray) -> tuple[ndarray, ndarray]:
    """The modified Gram-Schmidt process: `a = q @ r`."""
    m, n = a.shape
    q = np.zeros((m, n))
    r = np.zeros((n, n))
    for j in range(n):
        v = a[:, j].copy()
        for i in range(j):
            r[i, j] = q[:, i] @ v
            v -= r[i, j] * q[:, i]
        r[j, j] = np.linalg.norm(v)
        q[:, j] = v / r[j, j]
    return q, r


def triangular_solve(factors: ndarray, b: ndarray) -> ndarray:
    """Forward and back substitution, with both factors of an LU decomposition in one matrix."""
    n = len(b)
    y = np.zeros(n)
    for i in range(n):
        y[i] = b[i] - factors[i, :i] @ y[:i]
    x = np.zeros(n)
    for i in range(n - 1, -1, -1):
        x[i] = (y[i] - factors[i, i + 1 :] @ x[i + 1 :]) / factors[i, i]
    return x


def triangular_solve_inputs(n: int) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    return rng.standard_normal((n, n)) / n + 2 * np.eye(n), rng.standard_normal(n)


def poisson_operator(x: ndarray) -> ndarray:
    y = 4 * x
    y[1:, :] -= x[:-1, :]
    y[:-1, :] -= x[1:, :]
    y[:, 1:] -= x[:, :-1]
    y[:, :-1] -= x[:, 1:]
    return y


def conjugate_gradients(b: ndarray, tolerance: float, most_iterations: int) -> tuple[ndarray, int]:
    """Poisson's equation on a grid, without forming its matrix. Also returns the number of iterations."""
    x = np.zeros_like(b)
    r = b.copy()
    p = r.copy()
    rr = np.sum(r * r)
    iterations = 0
    while np.sqrt(rr) > tolerance and iterations < most_iterations:
        ap = poisson_operator(p)
        alpha = rr / np.sum(p * ap)
        x += alpha * p
        r -= alpha * ap
        rr_new = np.sum(r * r)
        p = r + rr_new / rr * p
        rr = rr_new
        iterations += 1
    return x, iterations


def conjugate_gradients_inputs(n: int) -> tuple[Any, ...]:
    return *random_matrix(n, n), 1e-8, 1000


APPLICATIONS = [
    Application(lu, random_matrix, (400, 400), (17, 17)),
    Application(cholesky, cholesky_inputs, (800,), (18,)),
    Application(gram_schmidt, random_matrix, (500, 100), (21, 15)),
    Application(triangular_solve, triangular_solve_inputs, (2000,), (19,)),
    Application(conjugate_gradients, conjugate_gradients_inputs, (100,), (6,)),
]
