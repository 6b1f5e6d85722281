"""Loops over elements, written as numba's users write them.

Each module is one kind of loop. A loop that ends in the comment `# prange` becomes one for `numba.njit(parallel=True)`.
"""

from benchmarks.loops import counting, dynamic_programming, escape_times, grids, particles, recurrences, sparse
from benchmarks.science.application import Application

APPLICATIONS: dict[str, Application] = {
    application.name: application
    for kind in (recurrences, dynamic_programming, particles, sparse, escape_times, counting, grids)
    for application in kind.APPLICATIONS
}
