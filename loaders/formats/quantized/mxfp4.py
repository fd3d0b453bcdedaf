"""MXFP4 as gpt-oss stores it: `blocks` [..., groups, 16] of two codes a byte, and `scales` [..., groups]."""

from tfdebug.loaders.formats.quantized.affine import Affine, Tiling
from tfdebug.loaders.formats.quantized.matrices import E2M1, PackedAcross, PackedDown
from tfdebug.loaders.formats.quantized.parts import Parts, Weight, require, scale_matrix
from tfdebug.loaders.tensors.views import reshaped, transposed

MX_TILE = [1, 32]

_STORED_TRANSPOSED = ("gate_up_proj_blocks", "down_proj_blocks")
"""transformers holds these as [experts, in, out] when they are not quantized."""


def recognise(parts: Parts) -> Weight | None:
    blocks = parts.payload
    is_named = blocks.name.endswith(("_blocks", ".blocks")) and parts.allows("mxfp4")
    if not is_named or blocks.dtype.name != "uint8" or len(blocks.shape) < 3 or blocks.shape[-1] != 16:
        return None
    scales = parts.scale(parts.leaf.removesuffix("blocks") + "scales")
    require(scales.shape == blocks.shape[:-1] and scales.dtype.name in ("uint8", "float8_e8m0fnu"))
    *stack, outputs, groups = scales.shape
    if parts.leaf in _STORED_TRANSPOSED and len(stack) == 1:
        tiling = Tiling((*stack, 32 * groups, outputs), 32, 1)
        codes = transposed(reshaped(blocks, (*stack, outputs, 16 * groups)), (0, 2, 1))
        decoder = Affine(tiling, PackedDown(codes, E2M1), scale_matrix(transposed(scales, (0, 2, 1)), outputs))
    else:
        tiling = Tiling((*stack, outputs, 32 * groups), 1, 32)
        decoder = Affine(tiling, PackedAcross(blocks, 32 * groups, E2M1), scale_matrix(scales, groups))
    return Weight(blocks.name[: -len("_blocks")], tiling.shape, "mxfp4", decoder)
