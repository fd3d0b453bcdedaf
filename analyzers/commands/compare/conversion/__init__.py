"""Checks a conversion to GGUF or ONNX against its source."""
