"""Side-by-side timings of tracejit and its peers: `python -m benchmarks` and `python -m benchmarks.start`.

`workloads` says what is computed, `engines` how each library is set up, `worker` runs one engine in its own
process, `timing` decides who runs when, and `report` prints the outcome. `gpu` has the same parts for
`python -m benchmarks --device cuda`.
"""
