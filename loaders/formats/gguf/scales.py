"""Multiplies a GGUF weight by the factor that llama.cpp keeps beside it, as `NAME.scale`.

There is one factor for the tensor, or one for each expert. NVFP4 and FP8 have them, and so do early BitNet files and
whatever was quantized again from those.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from tfdebug.loaders.formats.quantized.affine import Affine, Tiling
from tfdebug.loaders.formats.quantized.matrices import Plain
from tfdebug.loaders.tensors.decoded import Decode, Decoder, decoded_tensor
from tfdebug.loaders.tensors.dtypes import DTYPES
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Tensor

ACTIVATION_SCALE = re.compile(r".*\.(input|k|v)_scale")
"""Matches the scales of a layer's input and of the KV cache, which leave the weight as it is."""

_FP8 = "float8_e4m3fn"
_LEARNED_GAINS = {"gemma4": ("ffn_down_exps.scale",), "talkie": ("attn_output.scale", "ffn_down.scale")}
"""The parameters that an architecture's converter stores under a scale's name. They are the source's own tensors."""


class _Scaled(Struct, frozen=True):
    """Decodes a weight of any type, with a factor for each of its equal parts."""

    weight: Tensor
    scale: Tensor
    unit: int = 1

    def open(self, reader: Reader) -> Decode:
        size = self.weight.count // self.scale.count

        def decode(start: int, stop: int) -> NDArray[Any]:
            values = Plain(self.weight, 1).rows(reader, start, stop)
            parts = range(start // size, -(-stop // size))
            for part, factor in zip(parts, Plain(self.scale, 1).rows(reader, parts.start, parts.stop), strict=True):
                values[max(part * size - start, 0) : (part + 1) * size - start] *= factor
            return np.asarray(values)

        return decode


def needs_scale(tensor: Tensor) -> bool:
    """Whether a tensor is of a type that the converter writes with a scale, unless that would be 1."""
    return tensor.name.endswith(".weight") and (tensor.encoding == "NVFP4" or tensor.dtype.name == _FP8)


def scale_of(weight: Tensor, tensors: Mapping[str, Tensor], architecture: str) -> Tensor | None:
    """Returns the tensor that llama.cpp multiplies this one by, if there is one."""
    module = weight.name.removesuffix(".weight")
    scale = tensors.get(f"{module}.scale") if module != weight.name and len(weight.shape) > 1 else None
    if scale is None or needs_scale(weight):
        return scale
    return scale if _fits(weight, scale) and not scale.name.endswith(_LEARNED_GAINS.get(architecture, ())) else None


def scaled(weight: Tensor, scale: Tensor) -> Tensor:
    """Returns a tensor of the weight's real values."""
    encoding = weight.encoding or ("F8_E4M3" if weight.dtype.name == _FP8 else f"scaled {weight.dtype.name}")
    if not _fits(weight, scale):
        return without_values(weight, f"{scale.name} holds neither a single factor nor one for each expert")
    if reason := weight.unreadable or scale.unreadable:
        return without_values(weight, reason)
    decoder: Decoder = _Scaled(weight, scale)
    if weight.dtype.name == _FP8:  # as an `Affine`, from which `compare` knows the error to expect
        width = weight.shape[-1]
        rows = weight.count // width
        decoder = Affine(Tiling((rows, width), rows // scale.count, width), Plain(weight, width), Plain(scale, 1))
    return decoded_tensor(weight.name, weight.shape, decoder, weight.path, encoding)


def without_values(weight: Tensor, reason: str) -> Tensor:
    if weight.dtype.name == _FP8:
        weight = structs.replace(weight, dtype=DTYPES["float32"], encoding="F8_E4M3")
    return structs.replace(weight, boxes=(), unreadable=reason)


def _fits(weight: Tensor, scale: Tensor) -> bool:
    is_for_experts = len(weight.shape) == 3 and scale.shape == weight.shape[:1]
    return scale.dtype.kind == "float" and weight.count > 0 and (scale.count == 1 or is_for_experts)
