"""Small functions, where compiling has little to win and much to lose. Some cannot be compiled well."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from benchmarks.engines import OURS
from benchmarks.programs import normal
from benchmarks.streams.stream import Function, Meter, Stream

Random = np.random.Generator


def statistic(x: np.ndarray) -> Any:
    unit = (x - x.mean()) / x.std()
    return (unit * unit * unit).mean(), np.abs(np.diff(x)).max()


def softmax(x: np.ndarray) -> np.ndarray:
    powers = np.exp(x - x.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def logistic_loss(w: np.ndarray, x: np.ndarray, signs: np.ndarray) -> Any:
    return np.log1p(np.exp(-signs * (x @ w))).mean()


def logistic_gradient(w: np.ndarray, x: np.ndarray, signs: np.ndarray) -> np.ndarray:
    return -(signs / (1 + np.exp(signs * (x @ w)))) @ x / len(x)


def moving_average(x: np.ndarray, start: int, width: int) -> np.ndarray:
    totals = np.cumsum(x[start:])
    return (totals[width:] - totals[:-width]) / width


def outliers(x: np.ndarray) -> np.ndarray:
    return np.concatenate([np.sort(x[x < -1]), x[x > 1] - 1])


def histogram(labels: np.ndarray) -> Any:
    values, counts = np.unique(labels, return_counts=True)
    return values[counts > 1], counts / len(labels)


def branches(x: np.ndarray) -> np.ndarray:
    for position in range(8):
        if x[position] > 0:
            x = np.tanh(x) - 0.25
        elif x.mean() > 0:
            x = x[::-1] * 1.5
        else:
            x = 0.5 - x
    return x


def convergence(matrix: np.ndarray, b: np.ndarray) -> Any:
    x, steps = np.zeros(len(b)), 0
    while np.abs(residual := b - matrix @ x).max() > 1e-6:
        x, steps = x + residual / np.diag(matrix), steps + 1
    return x, steps


def smoothing(x: np.ndarray) -> np.ndarray:
    y = x.copy()
    for i in range(1, len(x)):
        y[i] = 0.9 * y[i - 1] + 0.1 * x[i]
    return y


CORRECTIONS = {n: math.sqrt(n / (n - 1)) for n in range(2, 2001)}


def corrected(x: np.ndarray) -> Any:
    return x.std() * CORRECTIONS[len(x)]


def whitened(x: np.ndarray, shift: float) -> np.ndarray:
    try:
        return np.linalg.solve(np.linalg.cholesky(x.T @ x / len(x) - shift * np.eye(x.shape[1])), x.T)
    except np.linalg.LinAlgError:
        return x.T / x.std()


def rejection(x: np.ndarray) -> np.ndarray:
    while (is_far := np.abs(x - x.mean()) > 2.5 * x.std()).any():
        x = x[~is_far]
    return x


def _vector(rng: Random, least: int = 10, most: int = 2000) -> np.ndarray:
    return rng.standard_normal(rng.integers(least, most + 1))


def _rows(rng: Random, columns: int) -> np.ndarray:
    return rng.standard_normal((rng.integers(20, 500), columns))


def _system(rng: Random) -> tuple[np.ndarray, np.ndarray]:
    b = _vector(rng, 10, 100)
    return rng.random((len(b), len(b))) + len(b) * rng.uniform(0.7, 3) * np.eye(len(b)), b


class Case(NamedTuple):
    function: Function
    arguments: Callable[[Random], tuple[Any, ...]]
    gradient_of: Function | None = None  # tracejit differentiates this, where NumPy runs `function`


CASES = {
    "statistic": Case(statistic, lambda rng: (_vector(rng, 10, 10_000),)),
    "softmax": Case(softmax, lambda rng: (rng.standard_normal((rng.integers(1, 65), rng.integers(2, 513))),)),
    "gradient": Case(
        logistic_gradient,
        lambda rng: (rng.standard_normal(16), x := _rows(rng, 16), rng.choice([-1.0, 1.0], len(x))),
        logistic_loss,
    ),
    "slices": Case(moving_average, lambda rng: (_vector(rng, 100), int(rng.integers(50)), int(rng.integers(1, 50)))),
    "masks": Case(outliers, lambda rng: (_vector(rng),)),
    "unique": Case(histogram, lambda rng: (rng.integers(300, size=rng.integers(10, 2000)),)),
    "branches": Case(branches, lambda rng: (_vector(rng),)),
    "convergence": Case(convergence, _system),
    "range": Case(smoothing, lambda rng: (_vector(rng, 10, 300),)),
    "dict-key": Case(corrected, lambda rng: (_vector(rng),)),
    "caught-error": Case(whitened, lambda rng: (_rows(rng, 4), rng.uniform(0.5, 1.1))),
    "shrinking": Case(rejection, lambda rng: (_vector(rng),)),
}


@dataclass(frozen=True)
class ColdCalls(Stream):
    """One of the `CASES`, called with new arguments each time."""

    name: str
    calls: int

    is_bounded = True

    def run(self, meter: Meter) -> None:
        case, rng = CASES[self.name], np.random.default_rng(0)
        function = case.function
        if case.gradient_of and meter.engine == OURS:
            import tracejit

            function = tracejit.grad(case.gradient_of)
        function = meter.timed(function)
        for _ in range(self.calls):
            meter.keep(function(*case.arguments(rng)))


@dataclass(frozen=True)
class ManyShapes(Stream):
    """Four dense layers on each pair of a batch size and a length, in random order. The resident size is read."""

    batches: int
    lengths: int
    is_frozen: bool

    tolerance = 1e-4
    reads_memory = True

    def run(self, meter: Meter) -> None:
        def layers(weights: list[np.ndarray], x: np.ndarray) -> np.ndarray:
            for w in weights:
                x = np.tanh(x @ w.T)
            return x.mean(axis=1)

        weights = [normal(layer, 384, 384) / math.sqrt(384) for layer in range(4)]
        weights = meter.frozen(weights) if self.is_frozen else weights
        function, values = meter.timed(layers, strict=True), normal(9, self.batches * self.lengths, 384)
        shapes = list(itertools.product(range(1, self.batches + 1), range(1, self.lengths + 1)))
        for count, (batch, length) in enumerate(np.random.default_rng(0).permutation(shapes), 1):
            meter.keep(function(weights, values[: batch * length].reshape(batch, length, -1)))
            if count == 1 or count % max(1, len(shapes) // 10) == 0:
                meter.read_memory()


@dataclass(frozen=True)
class Lookup(Stream):
    """A tiny function with many traces, called in random order. A string tells them apart, or else a pinned size."""

    traces: int
    by_size: bool

    def run(self, meter: Meter) -> None:
        keys: list[Any] = [8 + n if self.by_size else f"unit {n}" for n in range(self.traces)]
        scales = {key: 1.5 + n % 4 for n, key in enumerate(keys)}

        def scaled(x: np.ndarray, unit: str | None) -> np.ndarray:
            return x * scales[unit or len(x)]

        function, rng = meter.timed(scaled, strict=True), np.random.default_rng(0)
        calls = [(rng.random(key), None) if self.by_size else (rng.random(8), key) for key in keys]
        for arguments in calls:
            meter.keep(function(*arguments))
        for position in rng.integers(self.traces, size=5000).tolist():
            function(*calls[position])
