"""Finds the thermal conductivity inside a plate from a grid of thermometers, by differentiating a heat solver.

The plate's edge is kept cold, and heaters are switched on, one in each experiment. The solver is finite volumes in
space and backward Euler in time, written with SciPy's sparse matrices. Its gradient drives SciPy's L-BFGS.

Usage: python examples/conductivity.py [--cells N] [--iterations N] [--noise SHARE] [--output FILE]
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from scipy import optimize, sparse
from scipy.sparse.linalg import spsolve
from tqdm import tqdm

import tracejit

STEPS, TIME_STEP = 10, 0.008
HEATERS = np.array([(x, y) for x in (0.15, 0.5, 0.85) for y in (0.15, 0.5, 0.85)])
THERMOMETERS = np.array([(x, y) for x in np.linspace(0.08, 0.92, 8) for y in np.linspace(0.08, 0.92, 8)])
SMOOTHING = 150  # the weight of the total variation, beside a misfit that counts 1/2 for a reading's noise


class Plate:
    """The unit square, cut into cells. Fields on it are flat arrays."""

    def __init__(self, cells: int) -> None:
        self.cells = cells
        centres = (np.arange(cells) + 0.5) / cells
        self.x, self.y = (axis.ravel() for axis in np.meshgrid(centres, centres))
        # From cells to the faces between them. At the edge, the temperature falls to zero within half a cell.
        step = sparse.diags_array([1.0, -1.0], offsets=[0, -1], shape=(cells + 1, cells))
        same = sparse.eye_array(cells)
        self.gradient = sparse.vstack([sparse.kron(same, step), sparse.kron(step, same)], format="csr") * cells
        self.face_mean = abs(self.gradient) / (2 * cells)
        self.is_inner = self.face_mean.sum(axis=1) > 0.75
        self.heat = self.spots(HEATERS, 0.05) * cells**2
        self.readout = self.spots(THERMOMETERS, 0.02).T

    def spots(self, places: np.ndarray, radius: float) -> np.ndarray:
        """Return a column for each place, with weights that fall off around it and add up to 1."""
        distances = np.hypot(self.x[:, None] - places[:, 0], self.y[:, None] - places[:, 1])
        weights = np.exp(-0.5 * (distances / radius) ** 2)
        return weights / weights.sum(axis=0)


def simulate(log_conductivity: np.ndarray, plate: Plate) -> np.ndarray:
    """Return what the thermometers read, for each time step and each heater."""
    on_faces = 1 / (plate.face_mean @ np.exp(-log_conductivity))  # resistances in series add up
    stiffness = plate.gradient.T @ sparse.diags_array(on_faces) @ plate.gradient
    system = (sparse.eye_array(plate.cells**2) + TIME_STEP * stiffness).tocsc()
    temperature, readings = np.zeros_like(plate.heat), []
    for _ in range(STEPS):
        temperature = spsolve(system, temperature + TIME_STEP * plate.heat)
        readings.append(plate.readout @ temperature)
    return np.stack(readings)


def objective(log_conductivity: np.ndarray, plate: Plate, measured: np.ndarray, noise: float) -> tuple[float, float]:
    """Return what is minimised, and the misfit in it: the root mean square error, in units of the noise."""
    errors = (simulate(log_conductivity, plate) - measured) / noise
    slopes = np.where(plate.is_inner, plate.gradient @ log_conductivity, 0)
    variation = np.mean(np.sqrt(slopes**2 + 0.1))  # which favours patches with sharp edges
    return np.sum(errors**2) / 2 + SMOOTHING * variation, np.sqrt(np.mean(errors**2))


objective_and_gradient = tracejit.compile(tracejit.value_and_grad(objective, has_aux=True), strict=True)


def recover(plate: Plate, measured: np.ndarray, noise: float, iterations: int) -> tuple[np.ndarray, list[float]]:
    """Return the logarithm of the conductivity that explains the readings, and the misfit at each iteration."""
    misfits: list[float] = []
    latest = np.nan

    def evaluate(guess: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal latest
        (value, latest), gradient = objective_and_gradient(guess, plate, measured, noise)
        return value, gradient

    def report(_: np.ndarray) -> None:
        misfits.append(float(latest))
        progress.set_postfix_str(f"misfit {latest:.2f} times the noise", refresh=False)
        progress.update()

    with tqdm(total=iterations, desc="L-BFGS", unit="step") as progress:
        evaluate(uniform := np.zeros(plate.cells**2))
        misfits.append(float(latest))
        options = {"maxiter": iterations, "maxcor": 30}
        found = optimize.minimize(evaluate, uniform, jac=True, method="L-BFGS-B", callback=report, options=options)
    return found.x, misfits


def hidden_field(plate: Plate) -> np.ndarray:
    """Return the logarithm of the true conductivity: a disc that conducts well, and a slanted bar that insulates."""
    disc = np.hypot(plate.x - 0.32, plate.y - 0.68) < 0.17
    along, across = (plate.x - 0.63 + plate.y - 0.35) / 2**0.5, (plate.x - 0.63 - plate.y + 0.35) / 2**0.5
    return np.log(3) * disc - np.log(3) * ((abs(along) < 0.27) & (abs(across) < 0.085))


def plot(truth: np.ndarray, found: np.ndarray, misfits: list[float], cells: int, path: Path) -> None:
    figure = Figure(figsize=(13, 4.3), layout="constrained")
    grid = figure.add_gridspec(1, 2, wspace=0.05, width_ratios=(2.2, 1))
    maps, history = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    (left, middle), right = maps.subplots(1, 2), history.subplots()
    style = {"origin": "lower", "extent": (0, 1, 0, 1), "cmap": "RdBu_r", "vmin": -np.log(4), "vmax": np.log(4)}
    for axes, field, title in (left, truth, "True conductivity"), (middle, found, "Recovered from the thermometers"):
        image = axes.imshow(field.reshape(cells, cells), **style)
        axes.set(title=title, xlabel="x", xticks=[0, 0.5, 1], yticks=[0, 0.5, 1])
    left.set_ylabel("y")
    left.scatter(*THERMOMETERS.T, s=9, color="0.15", label="thermometer")
    left.scatter(*HEATERS.T, s=110, marker="*", color="gold", edgecolor="0.15", linewidth=0.6, label="heater")
    centres, edges = (np.arange(cells) + 0.5) / cells, [-np.log(3) / 2, np.log(3) / 2]
    middle.contour(centres, centres, truth.reshape(cells, cells), edges, colors="0.15", linewidths=0.8, linestyles="--")
    middle.plot([], [], "--", color="0.15", linewidth=0.8, label="true edge")
    for axes in left, middle:
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.13), ncols=2, frameon=False)
    bar = maps.colorbar(image, ax=middle, label="conductivity")
    bar.set_ticks(np.log([1 / 3, 1 / 2, 1, 2, 3]).tolist(), labels=["1/3", "1/2", "1", "2", "3"])

    right.semilogy(misfits, color="tab:blue")
    right.axhline(1, color="0.4", linestyle=":", linewidth=1)
    right.annotate("noise level", (len(misfits) - 1, 1), (0, 5), textcoords="offset points", color="0.4", ha="right")
    right.set(title="Misfit of the readings", xlabel="L-BFGS iteration", ylabel="RMS error / noise", xlim=(0, None))
    right.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    right.yaxis.set_major_formatter("{x:g}")
    right.yaxis.set_minor_formatter("")
    right.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description="Recover a plate's conductivity by differentiating a heat solver.")
    parser.add_argument("--cells", type=int, default=40, metavar="N", help="along each side (default: %(default)s)")
    parser.add_argument("--iterations", type=int, default=120, metavar="N", help="default: %(default)s")
    parser.add_argument(
        "--noise", type=float, default=0.01, metavar="SHARE", help="of a typical reading (default: %(default)s)"
    )
    parser.add_argument("--output", type=Path, default=Path("conductivity.png"), metavar="FILE")
    options = parser.parse_args()
    if options.cells < 8 or options.iterations < 1 or not 0 < options.noise < np.inf:
        parser.error("--cells must be at least 8, --iterations at least 1, and --noise above 0")
    if not options.output.parent.is_dir():
        parser.error(f"there is no folder {options.output.parent}")

    plate = Plate(options.cells)
    truth = hidden_field(plate)
    exact = simulate(truth, plate)
    noise = options.noise * float(np.sqrt(np.mean(exact**2)))
    measured = exact + np.random.default_rng(0).normal(0, noise, exact.shape)
    print(f"Recovering {truth.size:,} conductivities from {measured.size:,} noisy readings")
    found, misfits = recover(plate, measured, noise, options.iterations)
    plot(truth, found, misfits, plate.cells, options.output)
    print(f"The misfit fell from {misfits[0]:.1f} to {misfits[-1]:.2f} times the noise")
    print(f"Correlation with the true field: {np.corrcoef(truth, found)[0, 1]:.3f}")
    print(f"Wrote {options.output}")


if __name__ == "__main__":
    main()
