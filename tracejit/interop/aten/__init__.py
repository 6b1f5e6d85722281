"""The back end for `torch.compile`: an interpreter of ATen graphs over NumPy and `nn`, traced like any function."""
