"""The CUDA back end. Only `compiler` imports numba.cuda, so a warm start never loads it."""
