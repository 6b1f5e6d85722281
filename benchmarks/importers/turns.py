"""Times several engines in one process, in turns."""

import time
from collections.abc import Callable, Mapping
from statistics import median
from typing import Any

from benchmarks.worker import settle


def seconds_of(call: Callable[[], Any]) -> float:
    """Return the time of a call, which starts once every thread pool is asleep."""
    settle()
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def in_turns(calls: Mapping[str, Callable[[], Any]], rounds: int, seconds: float) -> dict[str, float]:
    """Return each engine's median call. The order of the engines alternates, and a turn is one call or more."""
    turns: dict[str, list[float]] = {engine: [] for engine in calls}
    for number in range(rounds):
        for engine in list(calls)[:: -1 if number % 2 else 1]:
            times = [seconds_of(calls[engine])]
            while sum(times) < seconds:
                start = time.perf_counter()
                calls[engine]()
                times.append(time.perf_counter() - start)
            turns[engine].append(median(times))
    return {engine: median(times) for engine, times in turns.items()}
