"""Whole programs, written as scientists write NumPy and with no regard for any compiler.

Each module is one field. `APPLICATIONS` has every program with its inputs, at its timed size and at a small one.
"""

from benchmarks.science import differential_equations, graphs, learning, linear_algebra, signals, simulation
from benchmarks.science.application import Application

APPLICATIONS: dict[str, Application] = {
    application.name: application
    for field in (differential_equations, linear_algebra, simulation, graphs, signals, learning)
    for application in field.APPLICATIONS
}
