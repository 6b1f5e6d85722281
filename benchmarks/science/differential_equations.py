"""Time stepping for partial and ordinary differential equations."""

from typing import Any

import numpy as np
from numpy import ndarray

from benchmarks.science.application import Application


def heat(u: ndarray, alpha: float, steps: int) -> None:
    """Explicit diffusion on a plate whose edges keep their temperature."""
    for _ in range(steps):
        un = u.copy()
        u[1:-1, 1:-1] = un[1:-1, 1:-1] + alpha * (
            un[2:, 1:-1] + un[:-2, 1:-1] + un[1:-1, 2:] + un[1:-1, :-2] - 4 * un[1:-1, 1:-1]
        )


def heat_inputs(n: int, steps: int) -> tuple[Any, ...]:
    return np.random.default_rng(0).uniform(20, 100, (n, n)), 0.2, steps


def shallow_water(h: ndarray, q: ndarray, dx: float, steps: int) -> tuple[ndarray, ndarray, float]:
    """Depth and discharge in a ring-shaped channel: Lax-Friedrichs, with the step that the fastest wave allows."""
    g = 9.81
    t = 0.0
    for _ in range(steps):
        u = q / h
        dt = 0.9 * dx / np.max(np.abs(u) + np.sqrt(g * h))
        flux = q * u + 0.5 * g * h**2
        h_new = 0.5 * (np.roll(h, -1) + np.roll(h, 1)) - dt / (2 * dx) * (np.roll(q, -1) - np.roll(q, 1))
        q = 0.5 * (np.roll(q, -1) + np.roll(q, 1)) - dt / (2 * dx) * (np.roll(flux, -1) - np.roll(flux, 1))
        h = h_new
        t += dt
    return h, q, t


def shallow_water_inputs(n: int, steps: int) -> tuple[Any, ...]:
    x = np.linspace(0, 1, n, endpoint=False)
    return 1 + 0.4 * np.exp(-200 * (x - 0.5) ** 2), np.full(n, 0.1), 1 / n, steps


def periodic_laplacian(z: ndarray) -> ndarray:
    return np.roll(z, 1, axis=0) + np.roll(z, -1, axis=0) + np.roll(z, 1, axis=1) + np.roll(z, -1, axis=1) - 4 * z


def gray_scott(u: ndarray, v: ndarray, feed: float, kill: float, steps: int) -> None:
    """Two chemicals that react and diffuse on a torus."""
    for _ in range(steps):
        reaction = u * v * v
        u += 0.16 * periodic_laplacian(u) - reaction + feed * (1 - u)
        v += 0.08 * periodic_laplacian(v) + reaction - (feed + kill) * v


def gray_scott_inputs(n: int, steps: int) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    u, v = 1 - 0.02 * rng.random((n, n)), 0.02 * rng.random((n, n))
    middle = slice(2 * n // 5, 3 * n // 5)
    u[middle, middle], v[middle, middle] = 0.5, 0.25
    return u, v, 0.035, 0.06, steps


def relax_pressure(p: ndarray, source: ndarray, h: float, sweeps: int) -> None:
    for _ in range(sweeps):
        pn = p.copy()
        p[1:-1, 1:-1] = (pn[1:-1, 2:] + pn[1:-1, :-2] + pn[2:, 1:-1] + pn[:-2, 1:-1] - h**2 * source[1:-1, 1:-1]) / 4
        p[:, 0] = p[:, 1]
        p[:, -1] = p[:, -2]
        p[0, :] = p[1, :]
        p[-1, :] = 0


def cavity_flow(u: ndarray, v: ndarray, p: ndarray, h: float, dt: float, nu: float, steps: int, sweeps: int) -> None:
    """Incompressible flow in a square box whose lid slides."""
    source = np.zeros_like(p)
    for _ in range(steps):
        un = u.copy()
        vn = v.copy()
        dudx = (un[1:-1, 2:] - un[1:-1, :-2]) / (2 * h)
        dudy = (un[2:, 1:-1] - un[:-2, 1:-1]) / (2 * h)
        dvdx = (vn[1:-1, 2:] - vn[1:-1, :-2]) / (2 * h)
        dvdy = (vn[2:, 1:-1] - vn[:-2, 1:-1]) / (2 * h)
        source[1:-1, 1:-1] = (dudx + dvdy) / dt - dudx**2 - 2 * dudy * dvdx - dvdy**2
        relax_pressure(p, source, h, sweeps)

        uc = un[1:-1, 1:-1]
        vc = vn[1:-1, 1:-1]
        u[1:-1, 1:-1] = uc + dt * (
            -uc * dudx
            - vc * dudy
            - (p[1:-1, 2:] - p[1:-1, :-2]) / (2 * h)
            + nu * (un[1:-1, 2:] + un[1:-1, :-2] + un[2:, 1:-1] + un[:-2, 1:-1] - 4 * uc) / h**2
        )
        v[1:-1, 1:-1] = vc + dt * (
            -uc * dvdx
            - vc * dvdy
            - (p[2:, 1:-1] - p[:-2, 1:-1]) / (2 * h)
            + nu * (vn[1:-1, 2:] + vn[1:-1, :-2] + vn[2:, 1:-1] + vn[:-2, 1:-1] - 4 * vc) / h**2
        )
        u[0, :] = 0
        u[:, 0] = 0
        u[:, -1] = 0
        u[-1, :] = 1
        v[0, :] = 0
        v[-1, :] = 0
        v[:, 0] = 0
        v[:, -1] = 0


def cavity_flow_inputs(n: int, steps: int, sweeps: int) -> tuple[Any, ...]:
    return np.zeros((n, n)), np.zeros((n, n)), np.zeros((n, n)), 2 / (n - 1), 0.001, 0.1, steps, sweeps


def fdtd(ez: ndarray, hx: ndarray, hy: ndarray, permittivity: ndarray, steps: int) -> ndarray:
    """Maxwell's equations on Yee's grid, with a point source. Returns the field at a probe over time."""
    nx, ny = ez.shape
    probe = np.zeros(steps)
    for t in range(steps):
        hx[:, :-1] -= 0.5 * (ez[:, 1:] - ez[:, :-1])
        hy[:-1, :] += 0.5 * (ez[1:, :] - ez[:-1, :])
        ez[1:, 1:] += 0.5 / permittivity[1:, 1:] * (hy[1:, 1:] - hy[:-1, 1:] - hx[1:, 1:] + hx[1:, :-1])
        ez[nx // 2, ny // 2] += np.sin(2 * np.pi * t / 20)
        probe[t] = ez[nx // 3, ny // 2]
    return probe


def fdtd_inputs(n: int, steps: int) -> tuple[Any, ...]:
    permittivity = np.ones((n, n))
    permittivity[:, 2 * n // 3 :] = 4
    return np.zeros((n, n)), np.zeros((n, n)), np.zeros((n, n)), permittivity, steps


def split_step(psi: ndarray, potential: ndarray, length: float, dt: float, steps: int) -> ndarray:
    """The nonlinear Schrödinger equation, with the kinetic term applied in Fourier space."""
    n = len(psi)
    k = 2 * np.pi * np.fft.fftfreq(n, d=length / n)
    kinetic = np.exp(-0.5j * dt * k**2)
    for _ in range(steps):
        psi = psi * np.exp(-0.5j * dt * (potential + np.abs(psi) ** 2))
        psi = np.fft.ifft(kinetic * np.fft.fft(psi))
        psi = psi * np.exp(-0.5j * dt * (potential + np.abs(psi) ** 2))
    return psi


def split_step_inputs(n: int, steps: int) -> tuple[Any, ...]:
    x = np.linspace(-10, 10, n, endpoint=False)
    return np.exp(-((x - 1) ** 2) / 2 + 2j * x), x**2 / 2, 20.0, 0.002, steps


LATTICE_X = np.array([0, 1, 0, -1, 0, 1, -1, -1, 1])
LATTICE_Y = np.array([0, 0, 1, 0, -1, 1, 1, -1, -1])
LATTICE_WEIGHTS = np.array([4 / 9, 1 / 9, 1 / 9, 1 / 9, 1 / 9, 1 / 36, 1 / 36, 1 / 36, 1 / 36])
OPPOSITE = [0, 3, 4, 1, 2, 7, 8, 5, 6]


def lattice_boltzmann(f: ndarray, obstacle: ndarray, tau: float, steps: int) -> ndarray:
    """Flow round an obstacle, with nine velocities in the plane. Returns the density."""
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
            collided[i, obstacle] = f[OPPOSITE[i], obstacle]
        for i in range(9):
            f[i] = np.roll(np.roll(collided[i], LATTICE_X[i], axis=0), LATTICE_Y[i], axis=1)
    return f.sum(axis=0)


def lattice_boltzmann_inputs(nx: int, ny: int, steps: int) -> tuple[Any, ...]:
    x, y = np.meshgrid(np.arange(nx), np.arange(ny), indexing="ij")
    f = (LATTICE_WEIGHTS * (1 + 0.15 * LATTICE_X))[:, None, None] * np.ones((nx, ny))
    return f, (x - nx / 4) ** 2 + (y - ny / 2) ** 2 < (ny / 5) ** 2, 0.7, steps


def lorenz_rate(x: ndarray, forcing: float) -> ndarray:
    return (np.roll(x, -1) - np.roll(x, 2)) * np.roll(x, 1) - x + forcing


def runge_kutta(x: ndarray, forcing: float, dt: float, steps: int) -> ndarray:
    """The trajectory of Lorenz's 1996 model, by the classical fourth-order method."""
    trajectory = np.empty((steps + 1, len(x)))
    trajectory[0] = x
    for i in range(steps):
        k1 = lorenz_rate(x, forcing)
        k2 = lorenz_rate(x + 0.5 * dt * k1, forcing)
        k3 = lorenz_rate(x + 0.5 * dt * k2, forcing)
        k4 = lorenz_rate(x + dt * k3, forcing)
        x = x + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        trajectory[i + 1] = x
    return trajectory


def runge_kutta_inputs(n: int, steps: int) -> tuple[Any, ...]:
    return 8 + np.random.default_rng(0).standard_normal(n), 8.0, 0.005, steps


APPLICATIONS = [
    Application(heat, heat_inputs, (256, 200), (19, 15)),
    Application(shallow_water, shallow_water_inputs, (4000, 500), (50, 15)),
    Application(gray_scott, gray_scott_inputs, (128, 300), (13, 15)),
    Application(cavity_flow, cavity_flow_inputs, (61, 40, 50), (11, 3, 14)),
    Application(fdtd, fdtd_inputs, (200, 300), (17, 15)),
    Application(split_step, split_step_inputs, (2048, 300), (32, 15)),
    Application(lattice_boltzmann, lattice_boltzmann_inputs, (200, 50, 50), (12, 9, 3)),
    Application(runge_kutta, runge_kutta_inputs, (40, 500), (9, 15)),
]
