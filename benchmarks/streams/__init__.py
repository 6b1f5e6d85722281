"""Streams of calls, each with new data and new sizes, whose totals include compiling: `python -m benchmarks --streams`.

`stream` says what a stream is and how its calls are measured. `language`, `learning` and `functions` hold the streams,
and `workloads` lists them. `run` gives each engine a new process, and `report` shows the figures.
"""
