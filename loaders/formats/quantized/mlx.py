"""MLX: `weight` [..., out, words] of codes packed into uint32, with `scales` and, for integers, `biases` by group."""

import numpy as np
from msgspec import structs

from tfdebug.loaders.formats.quantized.affine import Affine, Tiling
from tfdebug.loaders.formats.quantized.matrices import E2M1, PackedAcross, integers
from tfdebug.loaders.formats.quantized.parts import (
    Parts,
    Weight,
    block_scales,
    global_factor,
    require,
    scale_matrix,
    stated_for,
)
from tfdebug.loaders.tensors.dtypes import DTYPES, value_table
from tfdebug.loaders.tensors.tensor import Tensor
from tfdebug.loaders.tensors.views import reshaped, window

_BITS = (8, 6, 5, 4, 3, 2, 1)
_GROUPS = (32, 64, 128)

_E4M3 = tuple(value_table(DTYPES["float8_e4m3fn"]).tolist())
_FLOAT_MODES = {
    64: ("nvfp4", 16, E2M1, "float8_e4m3fn"),
    128: ("mxfp4", 32, E2M1, "float8_e8m0fnu"),
    256: ("mxfp8", 32, _E4M3, "float8_e8m0fnu"),
}
"""By the bits that a group takes: the mode, the group's size, the levels and the dtype of the scales."""

_LARGEST_NVFP4 = 6 * 448
"""The largest code times the largest scale. A `global_scale` is the value that this stands for."""

_SAMPLED_GROUPS = 128
_FEWEST_GROUPS = 16
"""A wrong width leaves a code of 0 in at most a third of the groups, so this many rule it out."""


def recognise(parts: Parts) -> Weight | None:
    codes = parts.payload
    if parts.leaf != "weight" or codes.dtype.name != "uint32" or len(codes.shape) < 2:
        return None
    is_declared = "group_size" in parts.config and parts.allows()
    if not is_declared and parts.find("scales") is None:
        return None
    scales = parts.scale("scales")
    require(scales.shape[:-1] == codes.shape[:-1] and scales.count and 32 * codes.count % scales.count == 0)
    group_bits = 32 * codes.count // scales.count
    return _floats(parts, scales, group_bits) if scales.dtype.name == "uint8" else _integers(parts, scales, group_bits)


def _floats(parts: Parts, scales: Tensor, group_bits: int) -> Weight:
    require(group_bits in _FLOAT_MODES)
    mode, group, levels, scale_dtype = _FLOAT_MODES[group_bits]
    tiling = _in_groups(scales, group)
    codes = PackedAcross(parts.payload, tiling.shape[-1], levels)
    decoder = Affine(tiling, codes, block_scales(scales, tiling, scale_dtype))
    if mode == "nvfp4" and (largest := parts.find("global_scale")):
        decoder = structs.replace(decoder, factors=(global_factor(largest, tiling.shape),), divisor=_LARGEST_NVFP4)
    return Weight(parts.payload.name, tiling.shape, mode, decoder)


def _integers(parts: Parts, scales: Tensor, group_bits: int) -> Weight:
    biases = parts.scale("biases")
    require(biases.shape == scales.shape and biases.dtype.kind == "float")
    bits = _declared_bits(parts, group_bits) or _bits_from_codes(parts, group_bits)
    tiling = _in_groups(scales, group_bits // bits)
    decoder = Affine(
        tiling,
        PackedAcross(parts.payload, tiling.shape[-1], integers(bits)),
        scale_matrix(scales, tiling.tiles_across),
        offsets=scale_matrix(biases, tiling.tiles_across),
    )
    return Weight(parts.payload.name, tiling.shape, f"mlx-int{bits}", decoder)


def _in_groups(scales: Tensor, group: int) -> Tiling:
    return Tiling((*scales.shape[:-1], scales.shape[-1] * group), 1, group)


def _declared_bits(parts: Parts, group_bits: int) -> int | None:
    """Returns the width that the config gives this layer, or else all layers, if it fits the shapes."""
    own = stated_for(parts.module.removesuffix("."), parts.config)
    settings = own if isinstance(own, dict) else parts.config
    bits, group = settings.get("bits"), settings.get("group_size")
    return bits if type(bits) is type(group) is int and bits in _BITS and bits * group == group_bits else None


def _bits_from_codes(parts: Parts, group_bits: int) -> int:
    """Finds the width of the codes where no config gives it. Shapes cannot tell 4 bits by 64 from 8 bits by 32.

    MLX gives each group's extreme the code 0, so the width is the largest at which every group has such a code.
    """
    fitting = [bits for bits in _BITS if group_bits / bits in _GROUPS]
    require(fitting and not parts.payload.unreadable)
    if len(fitting) == 1:
        return fitting[0]
    words = min(parts.payload.count, _SAMPLED_GROUPS * group_bits // 32)
    sample = parts.read(window(reshaped(parts.payload, (parts.payload.count,)), (words,)))
    groups = np.unpackbits(sample.view(np.uint8), bitorder="little").reshape(-1, group_bits)
    groups = groups[groups.any(axis=1)]
    require(len(groups) >= _FEWEST_GROUPS)
    found = [bits for bits in fitting if not groups.reshape(len(groups), -1, bits).max(axis=2).min(axis=1).any()]
    require(found and (found[0] > 2 or 1 not in fitting))  # single bits are 0 so often that pairs of them are too
    return found[0]
