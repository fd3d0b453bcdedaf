"""ONNX models: their weights and their graphs."""
