"""The distributions and descriptive statistics of `scipy.stats`, and their derivatives."""
