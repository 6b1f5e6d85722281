"""The programs under `numba.njit`.

Each function is compiled as it stands, along with the helpers that it calls. Where numba refuses a statement, the
function is repeated here with that statement written as loops, as a user of numba would, and the rest left alone.
"""

import inspect
import re
import types
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numpy import ndarray

from benchmarks.science.differential_equations import LATTICE_WEIGHTS, LATTICE_X, LATTICE_Y, OPPOSITE
from benchmarks.whole_programs import PRANGE

OPPOSITES = tuple(OPPOSITE)


def jitted(function: Any, parallel: bool = False) -> Callable[..., Any]:
    """Decorate a function and its helpers with `numba.njit`, each in the form that this module gives it, if any."""
    function = globals().get(function.__name__, function)
    names = function.__globals__
    helpers = {
        name: jitted(names[name])
        for name in function.__code__.co_names
        if isinstance(names.get(name), types.FunctionType)
    }
    return numba.njit(types.FunctionType(function.__code__, names | helpers), parallel=parallel)


def with_prange(function: Any) -> Callable[..., Any]:
    """Compile a function with `parallel=True`, and `prange` in each loop that is marked for it."""
    names = function.__globals__ | {"prange": numba.prange}
    exec(re.sub(f"range(.*){PRANGE}", r"prange\1", inspect.getsource(function)), names)
    return jitted(names[function.__name__], parallel=True)


def periodic_laplacian(z: ndarray) -> ndarray:
    rows, columns = z.shape
    out = np.empty_like(z)
    for i in range(rows):
        for j in range(columns):
            # Counting from the end wraps round without a division.
            out[i, j] = z[i - 1, j] + z[i + 1 - rows, j] + z[i, j - 1] + z[i, j + 1 - columns] - 4 * z[i, j]
    return out


def split_step(psi: ndarray, potential: ndarray, length: float, dt: float, steps: int) -> ndarray:
    n = len(psi)
    with numba.objmode(k="float64[::1]"):
        k = 2 * np.pi * np.fft.fftfreq(n, d=length / n)
    kinetic = np.exp(-0.5j * dt * k**2)
    for _ in range(steps):
        psi = psi * np.exp(-0.5j * dt * (potential + np.abs(psi) ** 2))
        with numba.objmode(psi="complex128[::1]"):
            psi = np.fft.ifft(kinetic * np.fft.fft(psi))
        psi = psi * np.exp(-0.5j * dt * (potential + np.abs(psi) ** 2))
    return psi


def lattice_boltzmann(f: ndarray, obstacle: ndarray, tau: float, steps: int) -> ndarray:
    nx, ny = obstacle.shape
    for _ in range(steps):
        rho = f.sum(axis=0)
        ux = (f[1] + f[5] + f[8] - f[3] - f[6] - f[7]) / rho
        uy = (f[2] + f[5] + f[6] - f[4] - f[7] - f[8]) / rho
        speed_squared = ux**2 + uy**2
        collided = np.empty_like(f)
        for i in range(9):
            cu = 3 * (LATTICE_X[i] * ux + LATTICE_Y[i] * uy)
            equilibrium = LATTICE_WEIGHTS[i] * rho * (1 + cu + 0.5 * cu**2 - 1.5 * speed_squared)
            collided[i] = f[i] - (f[i] - equilibrium) / tau
        for i in range(9):
            for x in range(nx):
                for y in range(ny):
                    if obstacle[x, y]:
                        collided[i, x, y] = f[OPPOSITES[i], x, y]
        for i in range(9):
            for x in range(nx):
                for y in range(ny):
                    f[i, (x + LATTICE_X[i]) % nx, (y + LATTICE_Y[i]) % ny] = collided[i, x, y]
    return f.sum(axis=0)


def lu(matrix: ndarray) -> tuple[ndarray, ndarray, ndarray]:
    a = matrix.copy()
    n = len(a)
    order = np.arange(n)
    for k in range(n - 1):
        pivot = k + np.argmax(np.abs(a[k:, k]))
        for j in range(n):
            a[k, j], a[pivot, j] = a[pivot, j], a[k, j]
        order[k], order[pivot] = order[pivot], order[k]
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
    return order, np.tril(a, -1) + np.eye(n), np.triu(a)


def ising(spins: ndarray, rng: np.random.Generator, beta: float, sweeps: int) -> ndarray:
    n = spins.shape[0]
    colours = (np.arange(n)[:, None] + np.arange(n)) % 2
    magnetisation = []
    for _ in range(sweeps):
        for colour in (0, 1):
            neighbours = np.empty_like(spins)
            for i in range(n):
                for j in range(n):
                    neighbours[i, j] = spins[i - 1, j] + spins[i + 1 - n, j] + spins[i, j - 1] + spins[i, j + 1 - n]
            cost = 2 * spins * neighbours
            flip = (rng.random((n, n)) < np.exp(-beta * cost)) & (colours == colour)
            for i in range(n):
                for j in range(n):
                    if flip[i, j]:
                        spins[i, j] *= -1
        magnetisation.append(spins.mean())
    return np.array(magnetisation)


def mandelbrot(x: ndarray, y: ndarray, iterations: int) -> ndarray:
    c = x + 1j * y[:, None]
    z = np.zeros_like(c)
    counts = np.zeros(c.shape, dtype=np.int64)
    for _ in range(iterations):
        inside = np.abs(z) <= 2
        for i in range(len(y)):
            for j in range(len(x)):
                if inside[i, j]:
                    z[i, j] = z[i, j] ** 2 + c[i, j]
        counts += inside
    return counts


def pagerank(source: ndarray, target: ndarray, n: int, damping: float, tolerance: float) -> ndarray:
    degree = np.bincount(source, minlength=n)
    dangling = degree == 0
    rank = np.ones(n) / n
    for _ in range(200):
        share = rank / np.maximum(degree, 1)
        received = np.zeros(n)
        for link in range(len(source)):
            received[target[link]] += share[source[link]]
        new_rank = (1 - damping) / n + damping * (received + rank[dangling].sum() / n)
        change = np.abs(new_rank - rank).sum()
        rank = new_rank
        if change < tolerance:
            break
    return rank


def viterbi(observations: ndarray, start: ndarray, transition: ndarray, emission: ndarray) -> tuple[ndarray, float]:
    length, states = len(observations), len(start)
    log_transition, log_emission = np.log(transition), np.log(emission)
    best = np.log(start) + log_emission[:, observations[0]]
    previous = np.zeros((length, states), dtype=np.int64)
    for t in range(1, length):
        scores = best[:, None] + log_transition
        previous[t] = np.argmax(scores, axis=0)
        for state in range(states):
            best[state] = scores[:, state].max() + log_emission[state, observations[t]]
    path = np.zeros(length, dtype=np.int64)
    path[-1] = np.argmax(best)
    for t in range(length - 1, 0, -1):
        path[t - 1] = previous[t, path[t]]
    return path, best.max()


def correlate(image: ndarray, kernel: ndarray) -> ndarray:
    height, width = image.shape
    size = kernel.shape[0]
    padded = np.empty((height + size - 1, width + size - 1))
    for i in range(padded.shape[0]):
        for j in range(padded.shape[1]):
            padded[i, j] = image[min(max(i - size // 2, 0), height - 1), min(max(j - size // 2, 0), width - 1)]
    out = np.zeros_like(image)
    for i in range(size):
        for j in range(size):
            out += kernel[i, j] * padded[i : i + height, j : j + width]
    return out


def k_means(points: ndarray, k: int, iterations: int) -> tuple[ndarray, ndarray]:
    centres = points[:k].copy()
    for _ in range(iterations):
        distances = np.zeros((len(points), k))
        for i in range(len(points)):
            for j in range(k):
                for axis in range(points.shape[1]):
                    distances[i, j] += (points[i, axis] - centres[j, axis]) ** 2
        labels = np.sqrt(distances).argmin(axis=1)
        for j in range(k):
            members = points[labels == j]
            for axis in range(points.shape[1]):
                centres[j, axis] = members[:, axis].mean()
    return centres, labels
