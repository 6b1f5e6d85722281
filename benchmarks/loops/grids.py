"""Stencils, an element at a time."""

from typing import Any

import numpy as np
from numpy import ndarray

from benchmarks.science.application import Application


def jacobi(boundary: ndarray, tolerance: float) -> tuple[ndarray, int]:
    """Laplace's equation, relaxed until no value changes by the tolerance."""
    u, new = boundary.copy(), boundary.copy()
    sweeps, change = 0, np.inf
    while change > tolerance:
        change = 0.0
        for i in range(1, u.shape[0] - 1):  # prange
            for j in range(1, u.shape[1] - 1):
                new[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])
                change = max(change, abs(new[i, j] - u[i, j]))
        u, new = new, u
        sweeps += 1
    return u, sweeps


def gauss_seidel(u: ndarray, tolerance: float) -> int:
    """The same in place, so that each value uses its new neighbours."""
    for sweep in range(10_000):
        change = 0.0
        for i in range(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                value = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])
                change = max(change, abs(value - u[i, j]))
                u[i, j] = value
        if change < tolerance:
            return sweep
    return -1


def plate(height: int, width: int, seed: int = 0) -> tuple[Any, ...]:
    u = np.zeros((height, width))
    u[0] = 1 + np.random.default_rng(seed).random(width)
    return u, 1e-2


def life(board: ndarray, generations: int) -> ndarray:
    """Conway's game, on a torus."""
    height, width = board.shape
    for _ in range(generations):
        following = np.zeros_like(board)
        for i in range(height):  # prange
            for j in range(width):
                neighbours = -board[i, j]
                for di in range(-1, 2):
                    for dj in range(-1, 2):
                        neighbours += board[(i + di) % height, (j + dj) % width]
                if neighbours == 3 or (neighbours == 2 and board[i, j] == 1):
                    following[i, j] = 1
        board = following
    return board


def life_inputs(height: int, width: int, generations: int, seed: int = 0) -> tuple[Any, ...]:
    return np.random.default_rng(seed).integers(0, 2, (height, width)), generations


APPLICATIONS = [
    Application(jacobi, plate, (500, 500), (14, 17)),
    Application(gauss_seidel, plate, (500, 500), (14, 17)),
    Application(life, life_inputs, (300, 400, 15), (14, 17, 13)),
]
