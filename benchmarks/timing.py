"""Check the engines' results on a workload, then time them in turns."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import median

import numpy as np

from benchmarks.engines import OURS
from benchmarks.worker import EngineError, Worker
from benchmarks.workloads import Workload

# Many short turns spread a noisy neighbour's bursts over all the engines.
ROUNDS = 7
TURN_SECONDS = 0.2
# Idle thread pools spin before they sleep, and would take cores from the next engine.
REST_SECONDS = 0.3


@dataclass
class Measurement:
    """One engine on one workload."""

    round_seconds: list[float] = field(default_factory=list)  # the median call of each round
    error: float | None = None  # as a share of the reference's largest magnitude
    failure: str | None = None

    @property
    def seconds(self) -> float | None:
        return None if self.failure else median(self.round_seconds)


@dataclass
class Comparison:
    workload: Workload
    measurements: dict[str, Measurement]

    @property
    def times(self) -> dict[str, float]:
        """The median call, in seconds, of each engine that gave the right result."""
        times = {engine: measurement.seconds for engine, measurement in self.measurements.items()}
        return {engine: seconds for engine, seconds in times.items() if seconds is not None}

    @property
    def fastest_peer(self) -> str | None:
        times = self.times
        return min(times.keys() - {OURS}, key=times.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        """The fastest peer's time over ours: above 1, tracejit is ahead."""
        times, peer = self.times, self.fastest_peer
        return times[peer] / times[OURS] if peer and OURS in times else None


def checked_error(result: np.ndarray, reference: np.ndarray, tolerance: float) -> float:
    if result.shape != reference.shape or result.dtype != np.float32:
        raise EngineError(f"wrong result: {result.dtype}{result.shape}, expected float32{reference.shape}")
    error = float(np.abs(result - reference).max() / np.abs(reference).max())
    if not error <= tolerance:  # NaN must fail too
        raise EngineError(f"wrong result: its error is {error:.1e}, and {tolerance:.0e} is allowed")
    return error


def compare(workload: Workload, workers: list[Worker], rounds: int) -> Comparison:
    program = workload.program
    reference = program.reference()
    measurements = {worker.engine: Measurement() for worker in workers}

    def healthy() -> list[Worker]:
        return [worker for worker in workers if not measurements[worker.engine].failure]

    @contextmanager
    def recording(worker: Worker) -> Iterator[Measurement]:
        try:
            yield measurements[worker.engine]
        except EngineError as error:
            measurements[worker.engine].failure = str(error)

    for worker in workers:
        with recording(worker):
            worker.request("prepare", program)
            checked_error(worker.request("result"), reference, program.tolerance)
    for round_number in range(rounds):
        # Alternating the order keeps any engine from always following the same one.
        for worker in healthy()[:: -1 if round_number % 2 else 1]:
            time.sleep(REST_SECONDS)
            with recording(worker) as measurement:
                measurement.round_seconds.append(median(worker.request("time_calls", TURN_SECONDS)))
    # Later calls reuse buffers and cached programs, so they can go wrong where the first did not.
    for worker in healthy():
        with recording(worker) as measurement:
            measurement.error = checked_error(worker.request("result"), reference, program.tolerance)
    return Comparison(workload, measurements)
