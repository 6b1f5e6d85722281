"""Side-by-side timings of tracejit and its peers: `python -m benchmarks` and `python -m benchmarks.start`.

`workloads` lists the programs of `programs`, `fusion`, `products`, `training`, `networks`, `transforms`,
`transformers`, `checkpointing` and `science`, which `whole_programs` adapts. `engines` sets each library up, `worker`
runs one engine in its own process, `timing` decides who runs when, and `run` gathers each workload's figures. `results`
keeps and merges them, and `report` and `chart` show them. `gpu` has the same parts for
`python -m benchmarks --device cuda`, and `streams` for `--streams`. `generic` is `--generic`, and `analyses` is
`--analyses`.
"""
