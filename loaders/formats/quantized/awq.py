"""AWQ's GEMM layout: `qweight` [in, out / 8], `qzeros` [groups, out / 8] and `scales` [groups, out]."""

from tfdebug.loaders.formats.quantized.affine import Affine
from tfdebug.loaders.formats.quantized.matrices import PackedDown, integers
from tfdebug.loaders.formats.quantized.parts import Parts, Weight, require, scale_matrix, tiling_of
from tfdebug.loaders.tensors.views import transposed

_NIBBLE_OF_OUTPUT = (0, 4, 1, 5, 2, 6, 3, 7)


def recognise(parts: Parts) -> Weight | None:
    codes, config = parts.payload, parts.config
    if parts.leaf != "qweight" or not parts.allows("awq") or parts.find("qzeros") is None:
        return None
    layouts = (config.get(key) or "gemm" for key in ("version", "format", "checkpoint_format"))
    require(all(str(layout).lower() == "gemm" for layout in layouts) and config.get("bits", 4) == 4)
    zeros, scales = parts.scale("qzeros"), parts.scale("scales")
    require(codes.dtype.name == zeros.dtype.name == "int32" and len(codes.shape) == len(scales.shape) == 2)
    (inputs, words), (groups, outputs) = codes.shape, scales.shape
    require(outputs == 8 * words and zeros.shape == (groups, words) and groups and inputs % groups == 0)
    decoder = Affine(
        tiling_of((outputs, inputs), (outputs, groups), [[1, inputs // groups]]),
        PackedDown(transposed(codes), integers(4), _NIBBLE_OF_OUTPUT),
        scale_matrix(transposed(scales), groups),
        PackedDown(transposed(zeros), integers(4), _NIBBLE_OF_OUTPUT),
    )
    return Weight(parts.module + "weight", (outputs, inputs), "awq-int4", decoder)
