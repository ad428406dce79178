"""Model families: building, fitting and ONNX export."""
