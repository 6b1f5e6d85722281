"""A map from weather stations, a year of air quality, and a pollutant in groundwater."""

from typing import Any

import numpy as np
import pandas as pd
from numpy import ndarray
from scipy import sparse
from scipy.sparse.linalg import splu
from scipy.spatial import KDTree
from sklearn.linear_model import LinearRegression
from sklearn.metrics import mean_absolute_error, r2_score

from benchmarks.analyses.analysis import Analysis


def inverse_distance(values: ndarray, distances: ndarray, neighbours: ndarray) -> ndarray:
    weights = 1 / (distances**2 + 1e-6)
    return np.sum(weights * values[neighbours], axis=1) / weights.sum(axis=1)


def frost_map(xy: ndarray, height: ndarray, temperature: ndarray, terrain: ndarray, cell: float) -> dict[str, Any]:
    """Interpolate the stations' temperatures over the terrain, and validate by leaving each station out."""
    lapse = LinearRegression().fit(height[:, None], temperature)
    anomaly = temperature - lapse.predict(height[:, None])

    tree = KDTree(xy)
    distances, neighbours = tree.query(xy, k=9)
    left_out = temperature - anomaly + inverse_distance(anomaly, distances[:, 1:], neighbours[:, 1:])

    rows, columns = terrain.shape
    x, y = np.meshgrid(np.arange(columns) * cell, np.arange(rows) * cell)
    distances, neighbours = tree.query(np.column_stack([x.ravel(), y.ravel()]), k=8)
    field = inverse_distance(anomaly, distances, neighbours).reshape(rows, columns)
    field += lapse.intercept_ + lapse.coef_[0] * terrain

    north, east = np.gradient(terrain, 1000 * cell)
    slope, aspect = np.arctan(np.hypot(east, north)), np.arctan2(-east, -north)
    field -= 4 * np.sin(slope) * np.cos(aspect)  # slopes that face north are colder
    return {
        "temperature": field,
        "frozen_area": np.count_nonzero(field < 0) * cell**2,
        "lapse_rate": 1000 * lapse.coef_[0],
        "error": mean_absolute_error(temperature, left_out),
        "r2": r2_score(temperature, left_out),
    }


def stations(rng: np.random.Generator, side: int) -> tuple[Any, ...]:
    cell, shift = 0.5, rng.uniform(0, 6, 2)

    def relief(x: ndarray, y: ndarray) -> ndarray:
        return 900 + 600 * np.sin(x / 7 + shift[0]) * np.cos(y / 5 + shift[1]) + 150 * np.sin(x / 2 + y / 3)

    xy = rng.uniform(0, side * cell, (3 * side, 2))
    height = relief(*xy.T)
    temperature = 7 - 0.0065 * height + 1.5 * np.sin(xy[:, 0] / 15) + rng.normal(0, 0.3, len(xy))
    return xy, height, temperature, relief(*np.meshgrid(np.arange(side + 20) * cell, np.arange(side) * cell)), cell


def air_quality(readings: pd.DataFrame, limit: float) -> dict[str, Any]:
    """Correct the sensors for humidity, remove the weather and the seasons, and summarise each site."""
    data = readings.dropna(subset=["pm25"])
    data = data[data["status"].str.lower() == "ok"]
    site = data["sensor"].str.slice(0, 3)

    celsius, dew_point = data["temperature"].to_numpy(), data["dew_point"].to_numpy()
    humidity = np.exp(17.625 * dew_point / (243.04 + dew_point) - 17.625 * celsius / (243.04 + celsius))
    humidity = np.clip(humidity, 0.05, 0.95)
    dry = data["pm25"].to_numpy() / (1 + 0.24 * humidity / (1 - humidity))

    hour = 2 * np.pi * data["time"].dt.hour.to_numpy() / 24
    season = 2 * np.pi * data["time"].dt.day_of_year.to_numpy() / 365.25
    weekend = (data["time"].dt.day_of_week >= 5).to_numpy()
    wind = np.log1p(np.hypot(data["u"].to_numpy(), data["v"].to_numpy()))
    cycles = [wave(angle) for angle in (hour, 2 * hour, season) for wave in (np.sin, np.cos)]
    design = np.column_stack([np.ones(len(dry)), wind, weekend, *cycles])
    effects = np.linalg.lstsq(design, np.log(dry), rcond=None)[0]
    adjusted = dry * np.exp(-(design - design.mean(axis=0)) @ effects)

    data = data.assign(site=site, dry=dry, adjusted=adjusted)
    daily = data.groupby(["site", data["time"].dt.floor("D")])["dry"].mean()
    summary = data.groupby("site").agg(hours=("dry", "size"), mean=("dry", "mean"), adjusted=("adjusted", "median"))
    summary["days_over"] = (daily > limit).groupby("site").sum()
    return {"sites": summary, "weekend_percent": 100 * np.expm1(effects[2]), "p98": np.percentile(dry, 98)}


def sensor_readings(rng: np.random.Generator, hours: int) -> tuple[Any, ...]:
    sensors = [f"{site}-{unit}" for site in ("HBR", "OLD", "PRK", "RNG", "UNI") for unit in (1, 2)]
    count = hours * len(sensors)
    time = pd.date_range("2024-01-01", periods=hours, freq="h").repeat(len(sensors))
    winter = np.cos(2 * np.pi * time.day_of_year.to_numpy() / 365.25)
    temperature, (u, v) = 11 - 8 * winter + rng.normal(0, 3, count), rng.normal(0, 2.5, (2, count))
    level = np.tile(rng.uniform(2.9, 3.6, len(sensors)), hours) + 0.3 * winter - 0.2 * (time.day_of_week >= 5)
    pm25 = rng.lognormal(level - 0.3 * np.log1p(np.hypot(u, v)), 0.4)
    columns = {
        "time": time,
        "sensor": sensors * hours,
        "status": rng.choice(["ok", "OK", "calibrating", "fault"], count, p=[0.8, 0.15, 0.03, 0.02]),
        "pm25": np.where(rng.random(count) < 0.04, np.nan, pm25),
        "temperature": temperature,
        "dew_point": temperature - rng.gamma(3, 2, count),
        "u": u,
        "v": v,
    }
    return pd.DataFrame(columns), 15.0


def groundwater_plume(spill: ndarray, vx: ndarray, vy: ndarray, dx: float, dt: float, steps: int) -> dict[str, Any]:
    """Carry a pollutant downstream while bacteria consume it and the oxygen. Dispersion is implicit."""
    n = len(spill)
    second = sparse.diags([1.0, -2.0, 1.0], [-1, 0, 1], shape=(n, n)) / dx**2
    solver = splu((sparse.identity(n * n) - 0.5 * dt * sparse.kronsum(second, second)).tocsc())

    def transported(c: ndarray) -> ndarray:
        padded = np.pad(c, 1)
        along_x = np.where(vx > 0, c - padded[1:-1, :-2], padded[1:-1, 2:] - c)
        along_y = np.where(vy > 0, c - padded[:-2, 1:-1], padded[2:, 1:-1] - c)
        carried = c - dt / dx * (vx * along_x + vy * along_y)
        return solver.solve(carried.ravel()).reshape(n, n)

    pollutant, deficit = spill.copy(), np.zeros_like(spill)
    mass, at_well = [], []
    for _ in range(steps):
        pollutant, deficit = transported(pollutant), transported(deficit)
        oxygen = 8 - deficit
        consumed = dt * 0.05 * pollutant / (2 + pollutant) * oxygen / (0.5 + oxygen)
        pollutant -= consumed
        deficit += 3.1 * consumed
        mass.append(pollutant.sum() * dx**2)
        at_well.append(pollutant[n // 2, n // 2])
    return {"pollutant": pollutant, "oxygen": 8 - deficit, "mass": np.array(mass), "at_well": np.array(at_well)}


def aquifer(rng: np.random.Generator, side: int) -> tuple[Any, ...]:
    x, y = np.meshgrid(np.linspace(0, 1, side), np.linspace(0, 1, side))
    across, phase = rng.uniform(0.45, 0.55), rng.uniform(0, 6)
    spill = rng.uniform(20, 60) * np.exp(-((x - 0.25) ** 2 + (y - across) ** 2) / 0.004)
    return spill, 0.8 + 0.3 * np.cos(9 * y + phase), 0.25 * np.sin(7 * x + phase), 2.0, 1.0, 60


ANALYSES = [
    Analysis(frost_map, stations, range(160, 240), range(10, 20)),
    Analysis(air_quality, sensor_readings, range(7000, 8784), range(170, 200)),
    Analysis(groundwater_plume, aquifer, range(80, 81), range(9, 10)),
]
