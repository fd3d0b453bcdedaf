"""Decodes quantized weights from their payloads and scales.

Each scheme's module describes its layout as an `Affine` of a few matrices, and `replace` swaps those in for the
stored tensors.
"""
