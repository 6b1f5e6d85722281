"""The sizes of a program's calls: `n` and `m` are extents of its arrays, and `k` is a position that it is given."""

import math
import re
from typing import NamedTuple

from tests.random_programs.statements import pick

CALLS = 6
BOUNDARIES = [4, 8, 16, 16, 32, 64, 64, 128, 256, 256, 1024, 4096, 4096]  # of size classes
MOST_TRIPS = 40  # of a Python loop


class Sizes(NamedTuple):
    n: int
    m: int
    k: int


def probes(rng, has_loops):
    """The sizes at which each statement must work while the program is written.

    In the first, `n` and `m` and their neighbours are unlike any constant extent. The next two double one each.
    """
    n, m = pick(rng, [(14, 20), (20, 14), (24, 14)] if has_loops else [(11, 14), (14, 11), (20, 11), (11, 23)])
    found = [Sizes(n, m, 3), Sizes(2 * n, m, 5), Sizes(n, 2 * m, 2)]
    return found if has_loops else [*found, Sizes(6, 7, 1)]


def elements(sizes, first, measured):
    """Estimate the largest array at these sizes, from the largest of each statement at the first three probes."""

    def grown(usual, with_n, with_m):
        powers = [max(math.log2((1 + doubled) / (1 + usual)), 0) for doubled in (with_n, with_m)]
        return usual * math.prod(max(new / old, 1) ** power for new, old, power in zip(sizes, first, powers))

    return max(grown(*each) for each in measured)


def sequence(rng, body, first, measured, most_elements, uses_m):
    """Choose the sizes of each call. Most change one extent, so that the other stays a constant for a while."""
    tests = [int(limit) for limit in re.findall(r"(?:size|\.shape\[-?\d\]|len\(\w+\)|\b[kpq]) [<>=!]=? (\d+)", body)]
    most = MOST_TRIPS if "range(" in body.replace("arange(", "") else most_elements

    def fits(sizes):
        return max(sizes) <= most and elements(sizes, first, measured) <= most_elements

    def extent():
        kind = rng.integers(10)
        if kind < 2:
            return int(kind)
        if kind < 5:
            return int(rng.integers(2, 40))
        if kind in (5, 6) and most_elements > 100_000:  # enough for several tasks, and for a sum to be split
            return int(rng.integers(4000, 90_000))
        return max(pick(rng, tests if tests and kind == 7 else BOUNDARIES) + int(rng.integers(-1, 2)), 0)

    def after(last):
        kind, new = rng.integers(10 if uses_m else 6), extent()
        if kind == 0:  # the other side of whatever the last was near
            new = last.n + 1 if last.n in BOUNDARIES + tests else max(last.n - 1, 0)
        n, m = (new, last.m) if kind < 6 else (last.n, new) if kind == 6 else (new, new if kind == 7 else extent())
        return Sizes(n, m, pick(rng, [0, 1, n, max(n - 1, 0), *rng.integers(n + 1, size=4).tolist(), *tests[:2]]))

    calls = [first]
    for _ in range(100):
        if len(calls) < CALLS and (sizes := after(calls[-1]))[:2] not in [each[:2] for each in calls] and fits(sizes):
            calls.append(sizes)
    # Some programs meet an empty axis, a large one or two equal ones first.
    if rng.random() < 0.4:
        calls.insert(0, calls.pop(rng.integers(len(calls))))
    return [tuple(each) for each in calls]
