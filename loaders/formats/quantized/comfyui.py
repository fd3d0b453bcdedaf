"""ComfyUI: each layer's format is named by JSON, in a `comfy_quant` tensor or in the file's metadata.

Its NVFP4 and MXFP8 have ModelOpt's names and another order, so a layer that is marked never goes to another scheme.

ComfyUI pads those two formats and does not store the original shape, so the padding counts as part of the weight.
"""

from functools import lru_cache

import msgspec
from msgspec import Struct

from tfdebug.loaders.formats.quantized import fp8
from tfdebug.loaders.formats.quantized.affine import Affine, Tiling
from tfdebug.loaders.formats.quantized.matrices import E2M1, PackedAcross, Plain
from tfdebug.loaders.formats.quantized.parts import (
    Parts,
    UnknownLayoutError,
    Weight,
    block_scales,
    global_factor,
    require,
    scale_matrix,
    stated_for,
    tiling_of,
    with_input_factor,
)

MARKERS = ("comfy_quant", "scaled_fp8")
"""The tensors that only say that a layer, or in older files the model, is quantized."""


class _Parameters(Struct, frozen=True):
    convrot: bool = False
    """Whether the weight was rotated before it was rounded."""


class _Layer(_Parameters, frozen=True):
    format: str = ""
    params: _Parameters = _Parameters()


class _Model(Struct):
    layers: dict[str, _Layer]


def recognise(parts: Parts) -> Weight | None:
    if parts.leaf != "weight" or (layer := _layer_of(parts)) is None:
        return None
    codes = parts.payload
    require(len(codes.shape) >= 2 and not layer.convrot and not layer.params.convrot)
    match layer.format, codes.dtype.name:
        case "float8_e4m3fn" | "float8_e5m2", "float8_e4m3fn" | "float8_e5m2":
            if parts.find("weight_scale") is None:  # a plain cast, unless its peers have scales
                return None
            encoding, decoder = fp8.encoding_of(codes), _one_code_a_byte(parts)
        case "int8_tensorwise", "int8":
            encoding, decoder = "comfy-int8", _one_code_a_byte(parts)
        case "mxfp8", "float8_e4m3fn":
            tiling = Tiling(codes.shape, 1, 32)
            scales = block_scales(parts.scale("weight_scale"), tiling, "float8_e8m0fnu", is_swizzled=True)
            encoding, decoder = "mxfp8", Affine(tiling, Plain(codes, codes.shape[-1]), scales)
        case "nvfp4", "uint8":
            encoding, decoder = "nvfp4", _nvfp4(parts)
        case _:
            raise UnknownLayoutError
    shape = (*codes.shape[:-1], decoder.unit)
    return Weight(codes.name, shape, encoding, with_input_factor(decoder, parts.find("pre_quant_scale")))


def _layer_of(parts: Parts) -> _Layer | None:
    try:
        text = parts.metadata.get("_quantization_metadata")
        if text and (layer := stated_for(parts.module.removesuffix("."), _layers_in(text))):
            return layer
        marker = parts.tensors.get(parts.module + "comfy_quant")
        return msgspec.json.decode(parts.read(marker).tobytes(), type=_Layer) if marker else None
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise UnknownLayoutError from error


@lru_cache(maxsize=1)
def _layers_in(metadata: str) -> dict[str, _Layer]:
    return msgspec.json.decode(metadata, type=_Model).layers


def _one_code_a_byte(parts: Parts) -> Affine:
    codes, scales = parts.payload, parts.scale("weight_scale")
    tiling = tiling_of(codes.shape, scales.shape)
    return Affine(tiling, Plain(codes, codes.shape[-1]), scale_matrix(scales, tiling.tiles_across))


def _nvfp4(parts: Parts) -> Affine:
    *rows, pairs = parts.payload.shape
    tiling = Tiling((*rows, 2 * pairs), 1, 16)
    return Affine(
        tiling,
        PackedAcross(parts.payload, 2 * pairs, E2M1, high_first=True),
        block_scales(parts.scale("weight_scale"), tiling, "float8_e4m3fn", is_swizzled=True),
        factors=(global_factor(parts.scale("weight_scale_2"), tiling.shape),),
    )
