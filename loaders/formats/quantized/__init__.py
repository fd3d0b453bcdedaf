"""Decodes quantized weights from their payloads and scales.

Each scheme's module describes its layout as an `Affine` of a few matrices, and `replace` swaps those in for the
stored tensors.

Values are decoded in float32, and a Conv1D weight comes out as [out, in]. A scale of the layer's inputs that AWQ or
SmoothQuant left beside the weight is multiplied in, which gives the weight that the layer applies.
"""
