"""A planet's transits in a light curve, and the density of the universe from supernovae."""

from typing import Any

import numpy as np
from numpy import ndarray
from scipy.integrate import quad
from scipy.interpolate import CubicSpline, LSQUnivariateSpline
from scipy.optimize import minimize

from benchmarks.analyses.analysis import FITTED, Analysis

HUBBLE_DISTANCE = 299_792.458 / 70  # Mpc


def transit_search(time: ndarray, flux: ndarray, quality: ndarray, periods: ndarray, bins: int = 64) -> dict[str, Any]:
    """Clip the flares, divide out the star's slow variation, and fold at each period to look for a dip."""
    clipped = np.ma.array(flux, mask=(quality != 0) | ~np.isfinite(flux))
    for _ in range(3):
        clipped = np.ma.masked_greater(clipped, np.ma.median(clipped) + 3 * clipped.std())
    t, f = time[~clipped.mask], clipped.compressed()

    trend = LSQUnivariateSpline(t, f, np.linspace(t[0], t[-1], 20)[1:-1])
    residual = f / trend(t) - 1
    noise = 1.4826 * np.median(np.abs(residual - np.median(residual)))

    power, depth = np.zeros(len(periods)), np.zeros(len(periods))
    for i, period in enumerate(periods):
        phase_bin = (t / period % 1 * bins).astype(int)
        counts = np.maximum(np.bincount(phase_bin, minlength=bins), 1)
        folded = np.bincount(phase_bin, weights=residual, minlength=bins) / counts
        significance = -folded * np.sqrt(counts) / noise
        deepest = np.argmax(significance)
        power[i], depth[i] = significance[deepest], -folded[deepest]
    best = np.argmax(power)
    efficiency = (power[best] - power.mean()) / power.std()
    return {"period": periods[best], "depth": depth[best], "efficiency": efficiency, "power": power}


def light_curve(rng: np.random.Generator, samples: int) -> tuple[Any, ...]:
    time = rng.uniform(1300, 1400) + np.linspace(0, 27, samples)
    flux = 1e4 * (1 + 0.003 * np.sin(time / rng.uniform(1.5, 3)) + 0.001 * rng.standard_normal(samples))
    flux[(time - rng.uniform(0, 3.2)) % 3.2 < 0.12] *= 0.996
    flares = rng.random(samples) < 0.01
    flux[flares] += rng.exponential(300, flares.sum())
    flux[rng.random(samples) < 0.005] = np.nan
    quality = np.where(rng.random(samples) < 0.03, 128, 0)
    return time, flux, quality, np.linspace(2, 5, samples // 100)


def inverse_expansion(z: float, matter: float) -> float:
    return 1 / np.sqrt(matter * (1 + z) ** 3 + 1 - matter)


def distance_modulus(redshift: ndarray, matter: float) -> ndarray:
    nodes = np.linspace(0, 1.6, 17)
    comoving = [quad(inverse_expansion, 0, node, args=(matter,))[0] for node in nodes]
    return 5 * np.log10(HUBBLE_DISTANCE * (1 + redshift) * CubicSpline(nodes, comoving)(redshift)) + 25


def hubble_diagram(z: ndarray, peak: ndarray, stretch: ndarray, colour: ndarray, error: ndarray) -> dict[str, Any]:
    """Standardise the supernovae against a fiducial cosmology, then find the posterior of the density of matter."""
    fiducial = distance_modulus(z, 0.3)
    peculiar = 5 / np.log(10) * 0.001 / z
    measured = error**2 + peculiar**2

    def cost(parameters: ndarray) -> float:
        alpha, beta, absolute, log_scatter = parameters
        variance = measured + np.exp(2 * log_scatter)
        residual = peak + alpha * stretch - beta * colour - absolute - fiducial
        return np.mean(residual**2 / variance + np.log(variance))

    fit = minimize(cost, [0.1, 3.0, -19.0, -2.0], method="Nelder-Mead", options={"xatol": 1e-4, "fatol": 1e-6})
    alpha, beta, absolute, log_scatter = fit.x
    modulus = peak + alpha * stretch - beta * colour - absolute
    weights = 1 / (measured + np.exp(2 * log_scatter))

    densities = np.linspace(0.2, 0.4, 21)
    residuals = modulus - np.array([distance_modulus(z, matter) for matter in densities])
    offsets = residuals @ weights / weights.sum()  # the absolute magnitude is marginalised
    chi2 = np.sum(weights * (residuals - offsets[:, None]) ** 2, axis=1)
    posterior = np.exp(-0.5 * (chi2 - chi2.min()))
    posterior /= np.trapezoid(posterior, densities)
    mean = np.trapezoid(densities * posterior, densities)
    spread = np.sqrt(np.trapezoid((densities - mean) ** 2 * posterior, densities))
    pulls = residuals[np.argmin(chi2)] * np.sqrt(weights)
    return {"matter": mean, "spread": spread, "alpha": alpha, "beta": beta, "pulls": pulls}


def supernovae(rng: np.random.Generator, count: int) -> tuple[Any, ...]:
    z = 0.02 + 1.4 * rng.beta(1.5, 3, count)
    stretch, colour, error = rng.standard_normal(count), rng.normal(0, 0.08, count), 0.05 + 0.15 * z
    noise = np.hypot(error, 0.1) * rng.standard_normal(count)
    return z, distance_modulus(z, 0.3) - 19.3 - 0.14 * stretch + 3.1 * colour + noise, stretch, colour, error


ANALYSES = [
    Analysis(transit_search, light_curve, range(15_000, 20_000), range(600, 700)),
    Analysis(hubble_diagram, supernovae, range(4000, 6000), range(100, 150), FITTED),
]
