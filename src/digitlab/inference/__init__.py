"""ONNX graphs, and the code that runs inside a logged model."""
