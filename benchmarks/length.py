"""How the time to trace and compile a program grows with the number of NumPy operations that it performs.

The exit status is 1 if a result is wrong.
"""

import argparse
import copy
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import tracejit
from benchmarks.report import describe_machine
from benchmarks.science import APPLICATIONS
from benchmarks.timing import checked_error
from benchmarks.whole_programs import outcome
from benchmarks.worker import EngineError

COUNTS = 1_000, 100_000, 10_000_000
# The sizes at which a program performs about so many operations. Each operator, call, subscript and store is one.
SIZES: dict[str, Callable[[int], tuple[int, ...]]] = {
    "heat": lambda count: (64, count // 15),
    "runge-kutta": lambda count: (40, count // 42),
    "biquad": lambda count: (count // 20,),
    "viterbi": lambda count: (count // 14, 8),
}


class Cost(NamedTuple):
    seconds: float  # of tracing and compiling: a first call's, less a second's
    kernels: int


def first_call(name: str, count: int) -> Cost:
    """Time a program's first call, with an empty cache. Raises EngineError for a wrong result."""
    application = APPLICATIONS[name]
    ours, theirs = (list(application.make(*SIZES[name](count))) for _ in range(2))
    function = tracejit.compile(application.function, strict=True)
    with (
        tempfile.TemporaryDirectory(prefix="tracejit-length-") as cache,
        mock.patch.dict(os.environ, TRACEJIT_CACHE_DIR=cache),
    ):
        again, start = copy.deepcopy(ours), time.perf_counter()
        result, middle = function(*ours), time.perf_counter()
        function(*again)
        seconds = 2 * middle - start - time.perf_counter()
    actual = outcome(result, ours)
    for key, expected in outcome(application.function(*theirs), theirs).items():
        checked_error(actual[key], expected, application.tolerance, expected.dtype)
    return Cost(seconds, function.cache_info().compiled)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.length", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(SIZES), default=list(SIZES), help="default: all")
    parser.add_argument("--counts", nargs="+", type=int, default=COUNTS, metavar="N", help="default: %(default)s")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the measurements here")
    options = parser.parse_args()
    if not all(100 <= count <= 10_000_000 for count in options.counts):
        parser.error("--counts must be from 100 to 10,000,000")

    print(f"{'':14}{'operations':>12}{'compiling':>12}{'kernels':>9}")
    programs: dict[str, dict[int, dict[str, float]]] = {name: {} for name in options.only}
    try:
        first_call("heat", 100)  # starts the compiler, so that no row pays for that
        for name in options.only:
            for count in options.counts:
                seconds, kernels = first_call(name, count)
                programs[name][count] = Cost(seconds, kernels)._asdict()
                print(f"{name:14}{count:12,}{seconds:10.2f} s{kernels:9}", flush=True)
    except EngineError as error:
        sys.exit(f"error: {error}")
    if options.json:
        options.json.write_text(json.dumps(describe_machine() | {"programs": programs}) + "\n")


if __name__ == "__main__":
    main()
