"""Runs ONNX models, as an interpreter over NumPy and `nn` that is traced like any other function."""
