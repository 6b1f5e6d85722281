"""Analyses that mix NumPy with SciPy, pandas, scikit-learn and numba: `python -m benchmarks --analyses`.

They are written as scientists write them, with no regard for any compiler. `astronomy`, `earth`, `health` and
`laboratory` hold them with their synthetic data, and `workloads` lists them. `run` times each beside plain Python, and
`report` shows the figures.
"""
