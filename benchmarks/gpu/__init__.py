"""The GPU suites. `programs` and `training` say what is computed, and `run` leads the other modules."""
