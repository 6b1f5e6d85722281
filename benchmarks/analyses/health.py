"""An epidemic's forecast, and the validation of a clinical risk model."""

import functools
from typing import Any

import numpy as np
import pandas as pd
from numpy import ndarray
from scipy.integrate import solve_ivp
from scipy.special import expit, logit
from scipy.stats import gamma
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss, roc_auc_score
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.analyses.analysis import FITTED, Analysis

INCUBATION, INFECTIOUS = 4.0, 5.0  # days


def seir(t: float, state: ndarray, transmission: ndarray, people: ndarray) -> ndarray:
    susceptible, exposed, infectious = state.reshape(3, -1)
    distancing = 1 - 0.35 / (1 + np.exp(-(t - 50) / 4))
    infections = distancing * susceptible * (transmission @ (infectious / people))
    onsets = exposed / INCUBATION
    return np.concatenate([-infections, infections - onsets, onsets - infectious / INFECTIOUS])


def hospital_forecast(
    contacts: ndarray, people: ndarray, severity: ndarray, r0: float, days: int, rng: np.random.Generator
) -> dict[str, Any]:
    """Solve an SEIR model with age groups, and forecast the beds in use under uncertain severity and length of stay."""
    transmission = r0 / INFECTIOUS * contacts / np.abs(np.linalg.eigvals(contacts)).max()
    seeded = 1e-4 * people
    start = np.concatenate([people - seeded, seeded, np.zeros_like(people)])
    solution = solve_ivp(seir, (0, days), start, t_eval=np.arange(days + 1), args=(transmission, people), rtol=1e-6)
    infections = -np.diff(solution.y[: len(people)], axis=1)

    lag = np.arange(days)[None, :] - np.arange(days)[:, None]
    delay = np.diff(gamma.cdf(np.arange(days + 1), a=4, scale=2.5))
    draws = 2000
    risk = severity * rng.lognormal(0, 0.25, (draws, len(people)))
    admissions = risk @ infections @ np.where(lag >= 0, delay[np.abs(lag)], 0)
    staying = np.exp(-1 / rng.uniform(6, 11, draws))
    beds = np.zeros((draws, days))
    for day in range(1, days):
        beds[:, day] = staying * beds[:, day - 1] + admissions[:, day]
    return {
        "beds": np.percentile(beds, [5, 50, 95], axis=0),
        "overflow": np.mean(beds.max(axis=1) > 1e-3 * people.sum()),
        "peak_day": np.median(beds.argmax(axis=1)),
        "attack_rate": infections.sum(axis=1) / people,
    }


def region(rng: np.random.Generator, days: int) -> tuple[Any, ...]:
    age = np.arange(2.5, 80, 5)
    people = rng.uniform(4e4, 9e4, len(age))
    mixing = np.exp(-np.abs(age - age[:, None]) / 8) + rng.uniform(0.05, 0.15)
    return mixing * people / people.mean(), people, 0.001 * np.exp(age / 17), rng.uniform(1.9, 2.6), days, rng


MEASURES = ["age", "systolic", "cholesterol", "glucose", "bmi"]


def features_of(patients: pd.DataFrame) -> ndarray:
    measures = patients[MEASURES].to_numpy()
    measures = np.where(np.isnan(measures), np.nanmedian(measures, axis=0), measures)
    smokes = patients["smoking"].isin(["daily", "occasional"]).to_numpy()
    male = (patients["sex"] == "M").to_numpy()
    return np.column_stack([measures[:, 0], np.log(measures[:, 1:]), smokes, male])


def risk_validation(model: Pipeline, patients: pd.DataFrame, rng: np.random.Generator) -> dict[str, Any]:
    """Validate a fitted model on a new cohort: discrimination, calibration, and the net benefit of acting on it."""
    risk = model.predict_proba(features_of(patients))[:, 1]
    event = patients["event"].to_numpy()
    n = len(event)

    decile = np.digitize(risk, np.quantile(risk, np.linspace(0.1, 0.9, 9)))
    counts = np.bincount(decile)
    observed, expected = np.bincount(decile, weights=event), np.bincount(decile, weights=risk)
    hosmer_lemeshow = np.sum((observed - expected) ** 2 / (expected * (1 - expected / counts)))
    recalibration = LogisticRegression(C=1e6).fit(logit(risk)[:, None], event)

    thresholds = np.linspace(0.02, 0.5, 49)
    treated = risk >= thresholds[:, None]
    true, false = (treated & (event == 1)).sum(axis=1), (treated & (event == 0)).sum(axis=1)
    net_benefit = (true - false * thresholds / (1 - thresholds)) / n

    resamples = rng.integers(0, n, (200, n))
    ratios = event[resamples].sum(axis=1) / risk[resamples].sum(axis=1)
    return {
        "auc": roc_auc_score(event, risk),
        "brier": brier_score_loss(event, risk),
        "hosmer_lemeshow": hosmer_lemeshow,
        "slope": recalibration.coef_[0, 0],
        "observed_over_expected": np.percentile(ratios, [2.5, 97.5]),
        "net_benefit": net_benefit,
    }


def patients_of(rng: np.random.Generator, count: int) -> pd.DataFrame:
    scores = rng.standard_normal((count, len(MEASURES)))
    measures = np.array([58, 130, 5.4, 5.5, 27]) * np.exp(0.15 * scores)
    patients = pd.DataFrame(np.where(rng.random(scores.shape) < 0.03, np.nan, measures), columns=MEASURES)
    smoking = rng.choice(["never", "former", "occasional", "daily"], count, p=[0.5, 0.25, 0.1, 0.15])
    sex = rng.choice(["F", "M"], count)
    odds = -2.4 + scores @ [0.8, 0.4, 0.3, 0.25, 0.15] + 0.7 * (smoking == "daily") + 0.4 * (sex == "M")
    return patients.assign(smoking=smoking, sex=sex, event=(rng.random(count) < expit(odds)).astype(int))


@functools.cache
def fitted_model() -> Pipeline:
    patients = patients_of(np.random.default_rng(2**32), 3000)
    return make_pipeline(StandardScaler(), LogisticRegression()).fit(features_of(patients), patients["event"])


def cohort(rng: np.random.Generator, count: int) -> tuple[Any, ...]:
    return fitted_model(), patients_of(rng, count), rng


ANALYSES = [
    Analysis(hospital_forecast, region, range(150, 240), range(20, 30), FITTED),
    Analysis(risk_validation, cohort, range(15_000, 25_000), range(200, 300), FITTED),
]
