"""Filters for images and for time series."""

from typing import Any

import numpy as np
from numpy import ndarray

from benchmarks.science.application import Application


def correlate(image: ndarray, kernel: ndarray) -> ndarray:
    height, width = image.shape
    size = kernel.shape[0]
    padded = np.pad(image, size // 2, mode="edge")
    out = np.zeros_like(image)
    for i in range(size):
        for j in range(size):
            out += kernel[i, j] * padded[i : i + height, j : j + width]
    return out


def edge_filter(image: ndarray, sigma: float, size: int) -> ndarray:
    """The strength of the edges in an image: a Gaussian blur, then Sobel's gradient."""
    offsets = np.arange(size) - size // 2
    bell = np.exp(-(offsets**2) / (2 * sigma**2))
    smooth = correlate(image, np.outer(bell, bell) / bell.sum() ** 2)
    sobel = np.array([[-1.0, 0.0, 1.0], [-2.0, 0.0, 2.0], [-1.0, 0.0, 1.0]])
    strength = np.hypot(correlate(smooth, sobel), correlate(smooth, sobel.T))
    return strength / strength.max()


def edge_filter_inputs(height: int, width: int, size: int) -> tuple[Any, ...]:
    return np.random.default_rng(0).random((height, width)), size / 5, size


def kalman(measurements: ndarray, f: ndarray, h: ndarray, q: ndarray, r: ndarray) -> tuple[ndarray, ndarray]:
    """Each step's estimate of the state, and the last covariance."""
    n = f.shape[0]
    x = np.zeros(n)
    p = np.eye(n)
    estimates = np.zeros((len(measurements), n))
    for t, z in enumerate(measurements):
        x = f @ x
        p = f @ p @ f.T + q
        gain = p @ h.T @ np.linalg.inv(h @ p @ h.T + r)
        x = x + gain @ (z - h @ x)
        p = (np.eye(n) - gain @ h) @ p
        estimates[t] = x
    return estimates, p


def kalman_inputs(steps: int) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    track = np.cumsum(0.1 + 0.05 * rng.standard_normal((steps, 2)), axis=0)
    f = np.eye(4) + 0.1 * np.eye(4, k=2)
    return track + 0.5 * rng.standard_normal((steps, 2)), f, np.eye(2, 4), 0.01 * np.eye(4), 0.25 * np.eye(2)


def biquad(x: ndarray, b: ndarray, a: ndarray) -> ndarray:
    """A second-order recursive filter, a sample at a time."""
    y = np.zeros_like(x)
    for n in range(2, len(x)):
        y[n] = b[0] * x[n] + b[1] * x[n - 1] + b[2] * x[n - 2] - a[1] * y[n - 1] - a[2] * y[n - 2]
    return y


def biquad_inputs(n: int) -> tuple[Any, ...]:
    b, a = np.array([0.0675, 0.1349, 0.0675]), np.array([1, -1.143, 0.4128])
    return np.random.default_rng(0).standard_normal(n), b, a


APPLICATIONS = [
    Application(edge_filter, edge_filter_inputs, (480, 640, 9), (14, 19, 5)),
    Application(kalman, kalman_inputs, (1000,), (15,)),
    Application(biquad, biquad_inputs, (4000,), (30,)),
]
