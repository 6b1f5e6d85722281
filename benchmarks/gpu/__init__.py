"""The GPU suites. `workloads` lists what is computed, `timing` decides who runs when, and `run` leads them."""
