"""The CPU back end. Only `compiler` imports numba, so a warm start never loads it."""
