"""ModelOpt: two codes a byte, or int8, with `weight_scale`. NVFP4 adds `weight_scale_2`. For FP8, see `fp8`."""

from tfdebug.loaders.formats.quantized.affine import Affine, Tiling
from tfdebug.loaders.formats.quantized.matrices import E2M1, INT4, Matrix, PackedAcross, PackedDown, Plain
from tfdebug.loaders.formats.quantized.parts import (
    Parts,
    Weight,
    block_scales,
    global_factor,
    require,
    scale_matrix,
    tiling_of,
    with_input_factor,
)
from tfdebug.loaders.tensors.tensor import Tensor

_BLOCKS = (16, 32)


def recognise(parts: Parts) -> Weight | None:
    codes = parts.payload
    if not parts.allows("modelopt") or codes.dtype.name not in ("uint8", "int8") or len(codes.shape) < 2:
        return None
    is_declared = parts.leaf == "weight" and parts.config.get("quant_method") is not None
    leaf = "weight_scale" if parts.leaf == "weight" else f"{parts.leaf}_weight_scale"  # the latter for stacked experts
    if (scales := parts.scale(leaf) if is_declared else parts.find(leaf)) is None:
        return None
    if codes.dtype.name == "uint8" and scales.dtype.bits == 8:
        encoding, decoder = _floats(parts, scales, f"{leaf}_2")
    elif is_declared:  # other libraries store integers under the same names
        encoding, decoder = _integers(codes, scales)
    else:
        return None
    shape = (*codes.shape[:-2], decoder.tiling.shape[-2], decoder.unit)
    return Weight(codes.name, shape, encoding, with_input_factor(decoder, parts.find("pre_quant_scale")))


def _floats(parts: Parts, scales: Tensor, global_leaf: str) -> tuple[str, Affine]:
    """Describes NVFP4 or MXFP4. Experts that a model holds as [experts, in, out] have their blocks down the columns."""
    *stack, rows, columns = parts.payload.shape
    require(len(scales.shape) == len(parts.payload.shape) and scales.count)
    block = 2 * parts.payload.count // scales.count
    require(block in _BLOCKS)
    codes: Matrix
    if scales.shape[-1] == columns:
        tiling, codes = Tiling((*stack, 2 * rows, columns), block, 1), PackedDown(parts.payload, E2M1)
    else:
        tiling, codes = Tiling((*stack, rows, 2 * columns), 1, block), PackedAcross(parts.payload, 2 * columns, E2M1)
    if scales.dtype.name != "float8_e4m3fn":
        require(block == 32 and parts.find(global_leaf) is None)
        return "mxfp4", Affine(tiling, codes, block_scales(scales, tiling, "float8_e8m0fnu"))
    factor = global_factor(parts.scale(global_leaf), tiling.shape)
    return "nvfp4", Affine(tiling, codes, block_scales(scales, tiling, "float8_e4m3fn"), factors=(factor,))


def _integers(codes: Tensor, scales: Tensor) -> tuple[str, Affine]:
    """Describes int8 by row, or int4 by group with two rows to a byte."""
    require(len(codes.shape) == 2 and scales.dtype.bits > 8)
    rows, columns = codes.shape
    if codes.dtype.name == "int8":
        require(scales.shape == (rows,))
        return "modelopt-int8", Affine(Tiling(codes.shape, 1, columns), Plain(codes, columns), scale_matrix(scales, 1))
    require(len(scales.shape) == 2 and scales.shape[0] == 2 * rows and scales.count)
    tiling = tiling_of((2 * rows, columns), scales.shape, [[1, columns // scales.shape[1]]])
    return "modelopt-int4", Affine(tiling, PackedDown(codes, INT4), scale_matrix(scales, tiling.tiles_across))
