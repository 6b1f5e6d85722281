"""A map of Raman spectra, a protein's trajectory, and spikes in a recording from a nerve."""

from typing import Any

import numba
import numpy as np
from numpy import ndarray
from scipy import signal
from scipy.optimize import curve_fit
from scipy.spatial.transform import Rotation
from sklearn.decomposition import PCA
from sklearn.mixture import GaussianMixture

from benchmarks.analyses.analysis import FITTED, Analysis


def lorentzian(x: ndarray, centre: float, width: float) -> ndarray:
    return 1 / (1 + ((x - centre) / width) ** 2)


def carbon_bands(x: ndarray, d: float, d_at: float, d_width: float, g: float, g_at: float, g_width: float) -> ndarray:
    return d * lorentzian(x, d_at, d_width) + g * lorentzian(x, g_at, g_width)


def raman_map(shift: ndarray, counts: ndarray) -> dict[str, Any]:
    """Remove cosmic rays and fluorescence, fit the mean spectrum's two bands, and give their ratio at each point."""
    smooth = signal.savgol_filter(counts, 11, 2, axis=1)
    spectra = np.where(counts - smooth > 6 * np.sqrt(np.abs(smooth)), np.roll(smooth, 8, axis=1), counts)

    # A polynomial is fitted again and again, to the spectrum with whatever rose above the last fit cut off.
    basis = np.vander((shift - shift.mean()) / np.ptp(shift), 3)
    projection = np.linalg.pinv(basis)
    floor = smooth
    for _ in range(12):
        baseline = floor @ projection.T @ basis.T
        floor = np.minimum(floor, baseline)
    spectra = spectra - baseline

    mean = spectra.mean(axis=0)
    guess = [mean.max() / 2, 1350, 30, mean.max(), 1580, 20]
    fitted, covariance = curve_fit(carbon_bands, shift, mean, p0=guess)
    bands = np.stack([lorentzian(shift, *fitted[1:3]), lorentzian(shift, *fitted[4:6])])
    heights = np.linalg.solve(bands @ bands.T, bands @ spectra.T)
    misfit = np.sqrt(np.mean((spectra - heights.T @ bands) ** 2, axis=1))
    return {"bands": fitted, "errors": np.sqrt(np.diag(covariance)), "ratio": heights[0] / heights[1], "misfit": misfit}


def raman_spectra(rng: np.random.Generator, points: int) -> tuple[Any, ...]:
    shift = np.linspace(1000, 2000, 1024)
    d, g, glow = rng.uniform([100, 600, 200], [500, 900, 600], (points, 3)).T[:, :, None]
    clean = d * lorentzian(shift, 1346, 24) + g * lorentzian(shift, 1584, 14) + glow * np.exp(shift / 1500)
    return shift, rng.poisson(clean) + 3000.0 * (rng.random(clean.shape) < 2e-4)


def protein_motion(frames: ndarray, native: ndarray, masses: ndarray) -> dict[str, Any]:
    """Superpose each frame on the native structure, and measure fluctuations, contacts and the principal motions."""
    weights = masses / masses.sum()
    reference = native - weights @ native
    centred = frames - np.einsum("a,fax->fx", weights, frames)[:, None]
    aligned, angles = np.empty_like(centred), np.empty(len(frames))
    for i, frame in enumerate(centred):
        rotation, _ = Rotation.align_vectors(reference, frame, weights=weights)
        aligned[i] = rotation.apply(frame)
        angles[i] = rotation.magnitude()

    rmsd = np.sqrt(np.sum((aligned - reference) ** 2, axis=2) @ weights)
    gyration = np.sqrt(np.sum(aligned**2, axis=2) @ weights)
    deviations = aligned - aligned.mean(axis=0)
    rmsf = np.sqrt(np.mean(np.sum(deviations**2, axis=2), axis=0))

    separations = np.linalg.norm(reference[:, None] - reference[None], axis=-1)
    first, second = np.nonzero(np.triu(separations < 8, k=4))
    distances = np.linalg.norm(aligned[:, first] - aligned[:, second], axis=-1)
    contacts = np.mean(1 / (1 + np.exp(5 * (distances - 1.2 * separations[first, second]))), axis=1)

    modes = PCA(3, svd_solver="randomized", random_state=0).fit(deviations.reshape(len(frames), -1))
    return {
        "rmsd": rmsd,
        "rmsf": rmsf,
        "gyration": gyration,
        "contacts": contacts,
        "tumbling": np.degrees(angles),
        "explained": modes.explained_variance_ratio_,
    }


def trajectory(rng: np.random.Generator, frames: int) -> tuple[Any, ...]:
    residues = 160
    bonds = rng.standard_normal((residues, 3))
    native = np.cumsum(3.8 * bonds / np.linalg.norm(bonds, axis=1, keepdims=True), axis=0)
    shapes = np.sin(np.outer([1, 2, 3], np.linspace(0, np.pi, residues)))[:, :, None] * np.eye(3)[:, None]
    moved = native + np.tensordot(rng.normal(0, [2, 1.2, 0.7], (frames, 3)), shapes, 1)
    moved += rng.normal(0, 0.3, moved.shape)
    turns = Rotation.from_rotvec(np.cumsum(rng.normal(0, 0.05, (frames, 3)), axis=0)).as_matrix()
    return moved @ turns + rng.normal(0, 5, (frames, 1, 3)), native, rng.uniform(57, 186, residues)


@numba.njit
def troughs(trace: ndarray, threshold: float, dead_time: int) -> ndarray:
    """The position of the minimum after each crossing of the threshold."""
    found = []
    i = dead_time
    while i < len(trace) - 2 * dead_time:
        if trace[i] < threshold:
            i += int(np.argmin(trace[i : i + dead_time]))
            found.append(i)
            i += dead_time
        else:
            i += 1
    return np.array(found)


def spike_sorting(recording: ndarray, rate: float) -> dict[str, Any]:
    """Find the spikes on a tetrode, sort them into two units by their shape, and describe each unit's firing."""
    volts = 0.195 * recording
    volts -= volts.mean(axis=1, keepdims=True)
    filtered = signal.sosfiltfilt(signal.butter(3, [300, 6000], "bandpass", fs=rate, output="sos"), volts, axis=1)
    scores = filtered / (np.median(np.abs(filtered), axis=1, keepdims=True) / 0.6745)
    times = troughs(scores.min(axis=0), -5.0, 30)

    waveforms = scores[:, times[:, None] + np.arange(-10, 22)].transpose(1, 0, 2)
    features = np.hstack([waveforms.min(axis=2), np.sqrt(np.mean(waveforms**2, axis=2))])
    unit = GaussianMixture(2, random_state=0).fit_predict(features)

    templates, variation = [], []
    for label in range(2):
        intervals = np.diff(times[unit == label]) / rate
        templates.append(waveforms[unit == label].mean(axis=0))
        variation.append(intervals.std() / intervals.mean())
    lags = (times[:, None] - times[None, :]).ravel() / rate
    correlogram, _ = np.histogram(lags[lags != 0], bins=50, range=(-0.05005, 0.05005))
    return {
        "times": times,
        "rates": np.bincount(unit) * rate / recording.shape[1],
        "templates": np.array(templates),
        "variation": np.array(variation),
        "correlogram": correlogram,
    }


def tetrode(rng: np.random.Generator, samples: int) -> tuple[Any, ...]:
    rate, t = 30_000.0, np.arange(-15, 30)
    shape = 0.35 * np.exp(-(((t - 10) / 7) ** 2)) - np.exp(-((t / 3) ** 2))
    recording = rng.normal(0, 40, (4, samples)) + 300 * np.sin(2 * np.pi * 8 * np.arange(samples) / rate)
    for gains in [600, 350, 150, 100], [120, 200, 500, 420]:
        for time in rng.integers(50, samples - 50, samples // 1000):
            recording[:, time + t] += np.outer(gains, shape)
    return recording.astype(np.int16), rate


ANALYSES = [
    Analysis(raman_map, raman_spectra, range(400, 700), range(4, 9), FITTED),
    Analysis(protein_motion, trajectory, range(200, 400), range(14, 20)),
    Analysis(spike_sorting, tetrode, range(200_000, 300_000), range(12_000, 15_000)),
]
