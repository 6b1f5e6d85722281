"""Particles, lattices of spins, random paths and a fractal."""

from typing import Any

import numpy as np
from numpy import ndarray

from benchmarks.science.application import Application


def gravity(position: ndarray, mass: ndarray, softening: float) -> ndarray:
    separation = position[np.newaxis, :, :] - position[:, np.newaxis, :]
    inverse_cube = (np.sum(separation**2, axis=2) + softening**2) ** -1.5
    return np.sum(separation * (mass * inverse_cube)[:, :, np.newaxis], axis=1)


def n_body(position: ndarray, velocity: ndarray, mass: ndarray, dt: float, steps: int) -> ndarray:
    """Leapfrog integration of a star cluster. Returns the kinetic energy after each step."""
    energy = np.zeros(steps)
    acceleration = gravity(position, mass, 0.1)
    for i in range(steps):
        velocity += 0.5 * dt * acceleration
        position += dt * velocity
        acceleration = gravity(position, mass, 0.1)
        velocity += 0.5 * dt * acceleration
        energy[i] = 0.5 * np.sum(mass * np.sum(velocity**2, axis=1))
    return energy


def n_body_inputs(n: int, steps: int) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    return rng.standard_normal((n, 3)), 0.3 * rng.standard_normal((n, 3)), rng.uniform(0.5, 1.5, n) / n, 0.01, steps


def lennard_jones(position: ndarray, box: float, cutoff: float) -> ndarray:
    d = position[:, None, :] - position[None, :, :]
    d -= box * np.round(d / box)
    r2 = (d**2).sum(axis=-1)
    np.fill_diagonal(r2, np.inf)
    inverse6 = 1 / r2**3
    strength = np.where(r2 < cutoff**2, 24 * inverse6 * (2 * inverse6 - 1) / r2, 0.0)
    return (strength[:, :, None] * d).sum(axis=1)


def molecular_dynamics(position: ndarray, velocity: ndarray, box: float, dt: float, steps: int) -> None:
    """Velocity Verlet for a liquid in a periodic box."""
    force = lennard_jones(position, box, 2.5)
    for _ in range(steps):
        position += dt * velocity + 0.5 * dt**2 * force
        position %= box
        new_force = lennard_jones(position, box, 2.5)
        velocity += 0.5 * dt * (force + new_force)
        force = new_force


def molecular_dynamics_inputs(side: int, steps: int) -> tuple[Any, ...]:
    position = 1.1 * (np.indices((side,) * 3).reshape(3, -1).T.copy() + 0.5)
    return position, np.random.default_rng(0).standard_normal(position.shape), 1.1 * side, 0.004, steps


def asian_option(
    rng: np.random.Generator, spot: float, strike: float, rate: float, volatility: float, paths: int, days: int
) -> tuple[float, float]:
    """The Monte Carlo price of a call on a year's average, and its standard error."""
    dt = 1 / days
    price = np.full(paths, spot)
    total = np.zeros(paths)
    for _ in range(days):
        z = rng.standard_normal(paths)
        price *= np.exp((rate - 0.5 * volatility**2) * dt + volatility * np.sqrt(dt) * z)
        total += price
    payoff = np.exp(-rate) * np.maximum(total / days - strike, 0)
    return payoff.mean(), payoff.std() / np.sqrt(paths)


def asian_option_inputs(paths: int, days: int) -> tuple[Any, ...]:
    return np.random.default_rng(0), 100.0, 100.0, 0.03, 0.2, paths, days


def ising(spins: ndarray, rng: np.random.Generator, beta: float, sweeps: int) -> ndarray:
    """Metropolis updates of one colour of a chequerboard at a time. Returns each sweep's magnetisation."""
    n = spins.shape[0]
    colours = (np.arange(n)[:, None] + np.arange(n)) % 2
    magnetisation = []
    for _ in range(sweeps):
        for colour in (0, 1):
            neighbours = np.roll(spins, 1, 0) + np.roll(spins, -1, 0) + np.roll(spins, 1, 1) + np.roll(spins, -1, 1)
            cost = 2 * spins * neighbours
            flip = (rng.random((n, n)) < np.exp(-beta * cost)) & (colours == colour)
            spins[flip] *= -1
        magnetisation.append(spins.mean())
    return np.array(magnetisation)


def ising_inputs(n: int, sweeps: int) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    return rng.choice([-1, 1], (n, n)), rng, 0.44, sweeps


def mandelbrot(x: ndarray, y: ndarray, iterations: int) -> ndarray:
    """For how many iterations each point stays within the circle of radius 2."""
    c = x + 1j * y[:, None]
    z = np.zeros_like(c)
    counts = np.zeros(c.shape, dtype=np.int64)
    for _ in range(iterations):
        inside = np.abs(z) <= 2
        z[inside] = z[inside] ** 2 + c[inside]
        counts += inside
    return counts


def mandelbrot_inputs(width: int, height: int, iterations: int) -> tuple[Any, ...]:
    return np.linspace(-2.1, 0.7, width), np.linspace(-1.2, 1.2, height), iterations


APPLICATIONS = [
    Application(n_body, n_body_inputs, (200, 50), (11, 14)),
    Application(molecular_dynamics, molecular_dynamics_inputs, (6, 40), (2, 14)),
    Application(asian_option, asian_option_inputs, (10_000, 250), (37, 15)),
    Application(ising, ising_inputs, (128, 100), (10, 14)),
    Application(mandelbrot, mandelbrot_inputs, (400, 300, 100), (15, 11, 16)),
]
