"""Runs CUDA programs. Nothing here imports `cuda.bindings` until a GPU is asked for."""
