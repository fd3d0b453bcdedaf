"""Quantized weights: payloads and scales, decoded into the weights that they stand for."""
