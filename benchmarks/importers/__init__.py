"""Times models that come from PyTorch or from ONNX files."""
