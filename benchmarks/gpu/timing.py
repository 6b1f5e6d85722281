"""Prepare the engines all at once, check their results, then time them one at a time."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from benchmarks.engines import OURS
from benchmarks.gpu.programs import GpuProgram
from benchmarks.gpu.worker import GpuWorker, OutOfTime
from benchmarks.programs import Arrays
from benchmarks.timing import Comparison, Measurement, checked_error
from benchmarks.worker import EngineError
from benchmarks.workloads import Workload

BUDGET_SECONDS = 240
TURN_SECONDS = 0.04


def checked_outcome(outcome: Arrays, expected: Arrays, program: GpuProgram) -> float:
    """Check an outcome against the expected one, and return the largest error of any array."""
    errors = []
    for name, reference in expected.items():
        try:
            tolerance = program.tolerance if name == "result" else program.state_tolerance
            errors.append(checked_error(outcome[name], reference, tolerance))
        except EngineError as error:
            raise EngineError(f"{error} ({name})") from None
    return max(errors)


def compare(workload: Workload, workers: list[GpuWorker], reference: GpuWorker, rounds: int) -> Comparison:
    """Check and time each engine on a workload.

    Raises OutOfTime if the budget ends first, unless tracejit had failed by then.
    """
    program = workload.program
    assert isinstance(program, GpuProgram)
    measurements = {worker.engine: Measurement() for worker in workers}

    def healthy() -> list[GpuWorker]:
        return [worker for worker in workers if not measurements[worker.engine].failure]

    @contextmanager
    def recording(worker: GpuWorker) -> Iterator[Measurement]:
        try:
            yield measurements[worker.engine]
        except EngineError as error:
            if isinstance(error, OutOfTime) and not measurements[OURS].failure:
                raise
            measurements[worker.engine].failure = str(error)

    with ThreadPoolExecutor(len(workers)) as pool:
        outcomes = [pool.submit(worker.request, "prepare", program) for worker in workers]
        expected = reference.request("expected", program)
    for worker, outcome in zip(workers, outcomes):
        with recording(worker):
            checked_outcome(outcome.result(), expected, program)
    for round_number in range(rounds):
        # Alternating the order keeps any engine from always inheriting the same one's heat.
        for worker in healthy()[:: -1 if round_number % 2 else 1]:
            with recording(worker) as measurement:
                measurement.round_seconds.append(worker.request("time_calls", TURN_SECONDS))
    for worker in healthy():
        with recording(worker) as measurement:
            measurement.error = checked_outcome(worker.request("outcome"), expected, program)
    return Comparison(workload, measurements)
