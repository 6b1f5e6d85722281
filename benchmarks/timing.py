"""Check the engines' results on a workload, then time them in turns."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks.engines import OURS
from benchmarks.programs import Arrays, Program
from benchmarks.whole_programs import WholeProgram
from benchmarks.worker import EngineError, Worker, request_together
from benchmarks.workloads import Workload

# Many short turns spread a noisy neighbour's bursts over all the engines.
ROUNDS = 5
TURN_SECONDS = 0.15
# A peer that is this many times slower than another after two rounds cannot decide the ratio, and sits out the rest.
# None does for a whole program, whose ratio to each peer is reported.
OUTCLASSED = 2.5
# One round is enough to tell, if a call is too long for a burst of noise to have made it that much slower.
LONG_CALL_SECONDS = 0.5


@dataclass
class Measurement:
    """The figures of one engine on one workload."""

    round_seconds: list[float] = field(default_factory=list)  # the median call of each round
    error: float | None = None  # as a share of the reference's norm
    failure: str | None = None
    first_seconds: float | None = None  # compiling and the first call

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
    def ratios(self) -> dict[str, float]:
        """Each peer's time over ours."""
        times = self.times
        return {peer: seconds / times[OURS] for peer, seconds in times.items() if OURS in times and peer != OURS}

    @property
    def ratio(self) -> float | None:
        """The fastest peer's time over ours: above 1, tracejit is ahead."""
        times, peer = self.times, self.fastest_peer
        return times[peer] / times[OURS] if peer and OURS in times else None


def checked_error(
    result: np.ndarray, reference: np.ndarray, tolerance: float, dtype: Any = np.float32, norm: float = np.inf
) -> float:
    if result.shape != reference.shape or result.dtype != dtype:
        expected = f"{np.dtype(dtype)}{reference.shape}"
        raise EngineError(f"wrong result: {result.dtype}{result.shape}, expected {expected}")
    if np.array_equal(result, reference):
        return 0.0
    if reference.dtype.kind in "biu":
        raise EngineError(f"wrong result: {np.count_nonzero(result != reference)} whole numbers differ")
    error = float(np.linalg.norm(np.ravel(result - reference), norm) / np.linalg.norm(np.ravel(reference), norm))
    if not error <= tolerance:  # NaN must fail too
        raise EngineError(f"wrong result: its error is {error:.1e}, and {tolerance:.0e} is allowed")
    return error


def largest_error(outcome: Arrays, reference: Arrays, program: Program) -> float:
    """Return the largest error of an outcome.

    Raises EngineError unless every array of the reference is matched within its tolerance.
    """
    errors = []
    for name, expected in reference.items():
        if name not in outcome:
            raise EngineError(f"wrong result: {name} is missing")
        try:
            tolerance, dtype = program.tolerance_of(name), program.dtype or expected.dtype
            errors.append(checked_error(outcome[name], expected, tolerance, dtype, program.norm))
        except EngineError as error:
            raise EngineError(f"{error} ({name})") from None
    return max(errors)


def compare(
    program: Program, reference: Arrays, workers: dict[str, Worker], caches: Path, rounds: int, seconds: float
) -> dict[str, Measurement]:
    """Check and time each engine on a program.

    Each worker compiles into the folder of its label in `caches`, while the others are idle.
    """
    measurements = {label: Measurement() for label in workers}

    def healthy() -> list[str]:
        return [label for label in workers if not measurements[label].failure]

    def outclassed(label: str, rounds_done: int) -> bool:
        best = {peer: min(measurements[peer].round_seconds) for peer in healthy() if workers[peer].engine != OURS}
        is_known = rounds_done > 1 or best.get(label, 0) > LONG_CALL_SECONDS
        return is_known and label in best and best[label] > OUTCLASSED * min(best.values())

    @contextmanager
    def recording(label: str) -> Iterator[Measurement]:
        try:
            yield measurements[label]
        except EngineError as error:
            measurements[label].failure = str(error)

    for label, loaded in request_together(workers, lambda label: ("load", program, caches / label)).items():
        with recording(label) as measurement:
            loaded.result()
            measurement.first_seconds, outcome = workers[label].request("first_call")
            largest_error(outcome, reference, program)
    for round_number in range(rounds):
        # Alternating the order keeps any engine from always following the same one.
        for label in healthy()[:: -1 if round_number % 2 else 1]:
            if round_number == 0 or isinstance(program, WholeProgram) or not outclassed(label, round_number):
                with recording(label) as measurement:
                    measurement.round_seconds.append(workers[label].request("time_calls", seconds))
    # Later calls reuse buffers and cached programs, so they can go wrong where the first did not.
    for label in healthy():
        with recording(label) as measurement:
            measurement.error = largest_error(workers[label].request("finish"), reference, program)
    return measurements
