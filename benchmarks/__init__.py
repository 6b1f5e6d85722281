"""Side-by-side timings of tracejit and its peers. docs/reference/benchmarks.md has the commands and the method.

`workloads` lists what `python -m benchmarks` times. `engines` sets each library up, `worker` runs one engine in its own
process, `timing` decides who runs when, and `run` gathers each workload's figures. `results` keeps and merges them,
`report` and `chart` show them, and `tables` writes them into the manual.

`gpu` has the same parts for `--device cuda`. `streams`, `generic` and `analyses` serve the options of those names.
`importers`, `length`, `start`, `agreement` and `gpt_agreement` are commands of their own.
"""
