"""8-bit floats with a scale for the tensor, each row or each block. Despite its name, `_scale_inv` multiplies."""

from tfdebug.loaders.formats.quantized import compressed_tensors
from tfdebug.loaders.formats.quantized.affine import Affine
from tfdebug.loaders.formats.quantized.matrices import E2M1, PackedAcross, Plain
from tfdebug.loaders.formats.quantized.mxfp4 import MX_TILE
from tfdebug.loaders.formats.quantized.parts import Parts, Weight, require, scale_matrix, tiling_of
from tfdebug.loaders.tensors.tensor import Tensor
from tfdebug.loaders.tensors.views import reshaped

_USUAL_BLOCK = [128, 128]


def recognise(parts: Parts) -> Weight | None:
    codes = parts.payload
    is_float = codes.dtype.name.startswith(("float8_e4m3", "float8_e5m2"))
    if not parts.allows("fp8", "mxfp8", "fbgemm_fp8", "modelopt", "compressed-tensors"):
        return None
    if not (is_float or codes.dtype.name == "int8") or (scales := _find_scales(parts)) is None:
        return None
    require("weight_scale_semantics" not in parts.config)  # GPTQModel's own layout, which divides
    if not is_float:
        return _four_bit(codes, scales) if _has_exponents(scales) or scales.name.endswith("_scale_inv") else None
    if len(codes.shape) == 2 and scales.shape[1::2] == (1, 1) and len(scales.shape) == 4 and not scales.unreadable:
        scales = reshaped(scales, scales.shape[::2])  # ModelOpt keeps an axis of 1 for each side of a block
    tiling = tiling_of(codes.shape, scales.shape, _tiles(parts, scales))
    zeros = parts.find("weight_zero_point") if parts.leaf == "weight" else None
    require(zeros is None or (zeros.shape == scales.shape and zeros.dtype.kind in ("int", "float")))
    zero_points = Plain(zeros, tiling.tiles_across) if zeros else None
    decoder = Affine(tiling, Plain(codes, codes.shape[-1]), scale_matrix(scales, tiling.tiles_across), zero_points)
    return Weight(codes.name, codes.shape, encoding_of(codes), decoder)


def encoding_of(codes: Tensor) -> str:
    return "fp8-e5m2" if "e5m2" in codes.dtype.name else "fp8-e4m3"


def _find_scales(parts: Parts) -> Tensor | None:
    leaves = [f"{parts.leaf}_scale_inv", f"{parts.leaf}_scale"]
    if parts.leaf == "weight":
        leaves += ["scale_weight", "qscale_weight"]  # ComfyUI's and Mistral's names
        leaves += ["scale"] if parts.config else []  # DeepSeek's
    else:
        leaves.append(f"{parts.leaf}_weight_scale")  # ModelOpt's, for stacked experts
    return next((parts.find(leaf) for leaf in leaves if parts.module + leaf in parts.tensors), None)


def _has_exponents(scales: Tensor) -> bool:
    return scales.dtype.name in ("uint8", "float8_e8m0fnu")


def _tiles(parts: Parts, scales: Tensor) -> list[object]:
    """Returns the tile sizes that the config or the format's habits allow, or none if they are to be inferred."""
    block = parts.config.get("weight_block_size")
    tiles = [block] if block else compressed_tensors.declared_tiles(parts)
    if tiles:
        return [*tiles, MX_TILE] if _has_exponents(scales) else tiles
    in_usual_blocks = scales.shape[-2:] == tuple(-(-size // _USUAL_BLOCK[0]) for size in parts.payload.shape[-2:])
    return [_USUAL_BLOCK] if in_usual_blocks else []


def _four_bit(codes: Tensor, scales: Tensor) -> Weight:
    """Describes MXFP4 with two codes to each int8, as which an FP8 model may hold its experts."""
    require(codes.shape and scales.shape[-1:] == (codes.shape[-1] // 16,) and len(scales.shape) == len(codes.shape))
    shape = (*codes.shape[:-1], 2 * codes.shape[-1])
    tiling = tiling_of(shape, scales.shape, [MX_TILE])
    decoder = Affine(tiling, PackedAcross(codes, shape[-1], E2M1), scale_matrix(scales, tiling.tiles_across))
    return Weight(codes.name, shape, "mxfp4", decoder)
