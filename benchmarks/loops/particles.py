"""Loops over pairs of points."""

import math
from typing import Any

import numpy as np
from numpy import ndarray

from benchmarks.science.application import Application


def cutoff_forces(positions: ndarray, box: float, cutoff: float) -> ndarray:
    """Soft repulsion between the particles that are near each other in a periodic box."""
    n = len(positions)
    forces = np.zeros((n, 3))
    for i in range(n):  # prange
        for j in range(n):
            if i == j:
                continue
            dx = positions[i, 0] - positions[j, 0]
            dy = positions[i, 1] - positions[j, 1]
            dz = positions[i, 2] - positions[j, 2]
            dx -= box * np.rint(dx / box)
            dy -= box * np.rint(dy / box)
            dz -= box * np.rint(dz / box)
            squared = dx * dx + dy * dy + dz * dz
            if squared < cutoff * cutoff:
                strength = cutoff / math.sqrt(squared) - 1
                forces[i, 0] += strength * dx
                forces[i, 1] += strength * dy
                forces[i, 2] += strength * dz
    return forces


def box_inputs(n: int, seed: int = 0) -> tuple[Any, ...]:
    return 10 * np.random.default_rng(seed).random((n, 3)), 10.0, 2.5


def pair_energy(positions: ndarray, box: float, cutoff: float) -> float:
    """One sum over all the pairs within the cutoff."""
    energy = 0.0
    for i in range(len(positions)):  # prange
        for j in range(i):
            squared = 0.0
            for k in range(3):
                gap = abs(positions[i, k] - positions[j, k])
                gap = min(gap, box - gap)
                squared += gap * gap
            if squared < cutoff * cutoff:
                energy += (1 - math.sqrt(squared) / cutoff) ** 2
    return energy


def nearest_centre(points: ndarray, centres: ndarray) -> ndarray:
    labels = np.empty(len(points), dtype=np.int64)
    for i in range(len(points)):  # prange
        least, label = np.inf, 0
        for j in range(len(centres)):
            distance = 0.0
            for k in range(points.shape[1]):
                distance += (points[i, k] - centres[j, k]) ** 2
            if distance < least:
                least, label = distance, j
        labels[i] = label
    return labels


def cluster_inputs(n: int, centres: int, features: int, seed: int = 0) -> tuple[Any, ...]:
    rng = np.random.default_rng(seed)
    return rng.random((n, features)), rng.random((centres, features))


APPLICATIONS = [
    Application(cutoff_forces, box_inputs, (2500,), (21,)),
    Application(pair_energy, box_inputs, (3000,), (21,)),
    Application(nearest_centre, cluster_inputs, (50_000, 30, 16), (21, 13, 3)),
]
