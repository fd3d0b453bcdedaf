"""Tells a quantized Keras layer's kernel and bias from the state that its quantization adds.

The orders are those of `variable_serialization_spec` in Keras's Dense, EinsumDense and Embedding.
"""

from collections.abc import Sequence

from tfdebug.loaders.tensors.tensor import Tensor

NOT_DECODED = "Keras's quantized weights are not decoded"

_FLOAT8_RANKS = [0, 1] * 3
"""A scale and a history of peaks for each of the inputs, the kernel and the gradients."""


def own_variables(variables: Sequence[Tensor], kernel: str) -> dict[int, str]:
    """Names a layer's kernel and bias by their positions. Empty if the layer is not quantized."""
    codes = next((at for at, tensor in enumerate(variables[:2]) if is_codes(tensor)), None)
    if codes is None:  # float8 keeps its kernel in floats
        count = len(variables) - len(_FLOAT8_RANKS)
        is_float8 = count in (1, 2) and [len(tensor.shape) for tensor in variables[count:]] == _FLOAT8_RANKS
        return dict(enumerate((kernel, "bias")[:count])) if is_float8 else {}
    if codes == 1:  # GPTQ and AWQ
        return {0: "bias", 1: kernel}
    has_bias = kernel == "kernel" and [tensor.dtype.kind for tensor in variables[1:3]] == ["float", "float"]
    return {0: kernel, 1: "bias"} if has_bias else {0: kernel}


def is_codes(tensor: Tensor) -> bool:
    return tensor.dtype.name in ("int8", "uint8") and len(tensor.shape) >= 2
