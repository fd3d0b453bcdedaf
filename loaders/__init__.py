"""Bytes to named tensors. One module a format; a loader describes what it finds and knows no rule."""
