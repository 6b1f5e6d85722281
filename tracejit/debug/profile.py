"""Runs a call's program piece by piece, and none of what follows it, to time each kernel and library step."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tracejit import pipeline
from tracejit.debug.tables import Table, Tabulated, duration, figure
from tracejit.debug.timing import DeviceClock, on_host, rounds
from tracejit.debug.work import Work, WorkCounter, bytes_of
from tracejit.errors import TraceError
from tracejit.explain import KernelReport, StepReport, describe_steps
from tracejit.explain.words import Line
from tracejit.frontend.core.paths import Failed
from tracejit.frontend.effects import journal
from tracejit.frontend.library.generators import checkpoint
from tracejit.frontend.recording.finishing import Recording
from tracejit.ir.assumptions import assuming, present_values
from tracejit.ir.executable import Executable
from tracejit.ir.index import volume
from tracejit.ir.ops.library import routine_of
from tracejit.ir.plan import Launch, LibraryCall
from tracejit.ir.target import CudaTarget
from tracejit.runtime.copies import duplicate
from tracejit.runtime.loader import Counts
from tracejit.runtime.steps import Observer, Piece

_MOST_ROUNDS = 25
_MOST_LISTED = 40


@dataclass(frozen=True)
class Timing:
    """The time of one kernel or library step. Its figures are totals over the times that one call runs it."""

    kind: str  # as in `explain`, or "library"
    operations: tuple[str, ...]
    lines: tuple[Line, ...]
    description: str
    count: int
    seconds: float
    share: float  # of the profile's seconds, from 0 to 1
    flops: int | None  # None for a library step, whose arithmetic is not known
    bytes: int

    @property
    def gflop_per_second(self) -> float | None:
        return None if self.flops is None else self._rate(self.flops)

    @property
    def gb_per_second(self) -> float:
        return self._rate(self.bytes)

    def repeated(self, times: int) -> Timing:
        """Return the totals over several runs."""
        flops = self.flops and self.flops * times
        return replace(
            self, count=self.count * times, seconds=self.seconds * times, flops=flops, bytes=self.bytes * times
        )

    def _rate(self, amount: int) -> float:
        return amount / self.seconds / 1e9 if self.seconds else 0.0


@dataclass(frozen=True, repr=False)
class Profile(Tabulated):
    """Where the time of one call goes. The kernels and library steps are in the order in which they first run."""

    name: str
    device: str
    kernels: tuple[Timing, ...] = ()
    library_steps: tuple[Timing, ...] = ()
    fallback: str | None = None  # why the call runs in NumPy, if it does

    @staticmethod
    def of(name: str, device: str, timings: Sequence[Timing]) -> Profile:
        """Return the profile with these timings, whose shares it works out."""
        total = sum(timing.seconds for timing in timings)
        timings = [replace(timing, share=timing.seconds / total if total else 0.0) for timing in timings]
        kernels, steps = (tuple(t for t in timings if (t.flops is None) is is_step) for is_step in (False, True))
        return Profile(name, device, kernels, steps)

    @property
    def seconds(self) -> float:
        return sum(timing.seconds for timing in self.kernels + self.library_steps)

    def _table(self) -> Table:
        if self.fallback is not None:
            return Table(f"{self.name} runs in NumPy, so it has no kernels to time. {self.fallback}", "", ())
        timings = sorted(self.kernels + self.library_steps, key=lambda timing: -timing.seconds)
        if not timings:
            return Table(f"{self.name} runs no kernels.", "", ())
        parts = [_counted(self.kernels, "kernel"), _counted(self.library_steps, "library step")]
        title = f"{self.name} on {self.device}: {duration(self.seconds)} in {' and '.join(filter(None, parts))}"
        rows = [("time", "share", "count", "GFLOP/s", "GB/s", "kernel"), *map(_row, timings[:_MOST_LISTED])]
        if rest := timings[_MOST_LISTED:]:
            seconds, share, count = (sum(getattr(t, key) for t in rest) for key in ("seconds", "share", "count"))
            rows.append((duration(seconds), f"{share:.1%}", f"{count:,}", "", "", f"and {len(rest):,} more"))
        return Table(title, ">>>>><", rows)


def _counted(timings: Sequence[Timing], noun: str) -> str:
    return f"{len(timings):,} {noun}{'s' * (len(timings) > 1)}" if timings else ""


def _row(timing: Timing) -> tuple[str, ...]:
    rates = [figure(rate) if rate else "-" for rate in (timing.gflop_per_second, timing.gb_per_second)]
    return duration(timing.seconds), f"{timing.share:.1%}", f"{timing.count:,}", *rates, timing.description


@dataclass
class _Tally:
    """The running totals of one row. All but `samples` belong to the latest run."""

    report: KernelReport | StepReport
    samples: list[float] = field(default_factory=list)
    seconds: float = 0.0
    count: int = 0
    flops: int = 0
    bytes: int = 0


class _Profiler:
    def __init__(self) -> None:
        self._tallies: dict[Hashable, _Tally] = {}

    def observer(self, executable: Executable) -> Observer:
        plan, target = executable.plan, executable.target
        reports = dict(zip(map(id, plan.steps()), describe_steps(executable), strict=True))
        clock, work_of = DeviceClock() if isinstance(target, CudaTarget) else None, WorkCounter()

        @assuming(present_values())  # a program may make its pieces when it first runs
        def observe(step: Launch | LibraryCall, piece: Piece) -> Piece:
            report = reports[id(step)]
            if isinstance(step, LibraryCall):
                key: Hashable = step.source, getattr(step.op, "name", None)
                work, timed = Work(0, bytes_of(step)), _with_replayed(step, clock.step if clock else on_host)
            else:
                # The iterations of a short loop are planned one by one, and may differ in layout.
                kernel, depth = step.kernel, step.kernel.product.depth if step.kernel.product else ()
                key = report.description, volume(kernel.axes + kernel.inner + depth)
                work, timed = work_of(step), clock.launch if clock else on_host
            return _tallied(piece, timed, self._tallies.setdefault(key, _Tally(report)), work)

        return observe

    def run(self, program: Callable[..., Any], inputs: Sequence[Any]) -> list[Any]:
        for tally in self._tallies.values():
            tally.seconds = tally.count = tally.flops = tally.bytes = 0
        results = program(*inputs)
        for tally in self._tallies.values():
            tally.samples.append(tally.seconds)
        return results

    def profile(self, name: str, device: str) -> Profile:
        """Run the program repeatedly, and return its profile.

        The first run only warms up. A branch that is not taken has no row.
        """
        measured = [(tally, float(np.median(tally.samples[1:]))) for tally in self._tallies.values() if tally.count]
        return Profile.of(name, device, [_timing(tally, seconds) for tally, seconds in measured])


def _with_replayed(step: LibraryCall, timed: Callable[..., float]) -> Callable[..., float]:
    """Return a timer that adds the time of an opaque step's one real call."""
    routine = routine_of(step.op)
    seconds = getattr(getattr(routine, "routine", routine), "replayed_seconds", 0.0)
    return lambda *arguments: timed(*arguments) + seconds


def _tallied(piece: Piece, timed: Callable[..., float], tally: _Tally, work: Work) -> Piece:
    def run(*arguments: Any) -> None:
        tally.seconds += timed(piece, *arguments)
        tally.count += 1
        tally.flops += work.flops
        tally.bytes += work.bytes

    return run


def _timing(tally: _Tally, seconds: float) -> Timing:
    report = tally.report
    if isinstance(report, KernelReport):
        kind, operations, flops = report.kind, report.operations, tally.flops
    else:
        kind, operations, flops = "library", (report.operation,), None
    return Timing(
        kind,
        operations,
        report.lines,
        report.description,
        tally.count,
        seconds,
        0.0,
        flops,
        tally.bytes,
    )


class _Measured(Exception):
    """Leaves a call's guard function before it replays the function's effects. Its argument is the profile."""


def profile(name: str, recording: Recording, placement: pipeline.Placement, call: tuple) -> Profile:
    """Return the profile of a recorded call.

    `call` is the function, arguments and keywords that were recorded. Bad data in them raises `Failed`.
    """
    if (boundary := recording.boundary) is None:
        return Profile(name, placement.device, fallback=str(recording.refusal))
    if not boundary.graph.outputs:
        return Profile(name, placement.device)

    def measure(*inputs: Any) -> Any:
        raise _Measured(_measure(name, recording, placement, inputs))

    try:
        with journal.alone():
            recording.bind(measure)(*call)
    except _Measured as measured:
        return measured.args[0]
    raise TraceError("what the function reads keeps changing while it is traced. Pass it in as an argument.")


def _measure(name: str, recording: Recording, placement: pipeline.Placement, inputs: Sequence[Any]) -> Profile:
    """Time each step of the program.

    Every run starts from the same contents and draws the same numbers, so it does the same work.
    """
    profiler, boundary, rewind = _Profiler(), recording.boundary, checkpoint(*recording.generators)
    assert boundary is not None
    with pipeline.working_on(name):
        program = pipeline.build(boundary, placement._replace(keeps_results=True), Counts(), profiler.observer)

    def run() -> int:
        """Return how many of the recording's tests hold."""
        rewind()
        results = profiler.run(program, [duplicate(x) if n in boundary.written else x for n, x in enumerate(inputs)])
        return int(results[recording.results.index("passed")]) if recording.tests else 0

    if (passed := run()) < len(recording.tests) and recording.tests[passed] is None:
        raise Failed
    for _ in rounds(_MOST_ROUNDS):
        run()
    return profiler.profile(name, placement.device)
