"""GPTQ: `qweight` [in × bits / 32, out], `qzeros` [groups, out × bits / 32], `scales` [groups, out] and `g_idx`."""

from msgspec import structs

from tfdebug.loaders.formats.quantized.affine import Affine, Tiling
from tfdebug.loaders.formats.quantized.matrices import PackedAcross, PackedDown, integers
from tfdebug.loaders.formats.quantized.parts import Parts, Weight, require, scale_matrix, tiling_of
from tfdebug.loaders.io.sources import UnreadableDataError
from tfdebug.loaders.tensors.tensor import Tensor
from tfdebug.loaders.tensors.views import transposed, window

_MIN_GROUP_SIZE = 16
"""The smallest group without `g_idx`. Smaller ones mean that the shapes of another layout fit by chance."""

_SAMPLED_CODES = 2**16
_OFF_CENTRE = 0.25
"""The mean, in steps of the code, from which weights are off centre. A sample's mean strays by a few hundredths."""


def recognise(parts: Parts) -> Weight | None:
    codes = parts.payload
    if parts.leaf != "qweight" or not parts.allows("gptq") or parts.find("qzeros") is None:
        return None
    zeros, scales, column_groups = parts.scale("qzeros"), parts.scale("scales"), parts.find("g_idx")
    require(all(len(each.shape) == 2 and each.count for each in (codes, zeros, scales)))
    groups, outputs = scales.shape
    if codes.shape[1] != outputs:
        return None
    bits = zeros.shape[1] * 32 // outputs
    require(codes.dtype.name == zeros.dtype.name == "int32" and bits in (2, 3, 4, 8))
    require(zeros.shape == (groups, -(-outputs * bits // 32)) and codes.shape[0] * 32 % bits == 0)
    shape = (outputs, codes.shape[0] * 32 // bits)
    decoder = Affine(
        _tiling(parts, shape, groups, column_groups),
        PackedAcross(transposed(codes), shape[1], integers(bits)),
        scale_matrix(transposed(scales), groups),
        _zero_points(transposed(zeros), bits, is_first_version=False),
    )
    if _is_first_version(parts, zeros, bits, decoder):
        decoder = structs.replace(decoder, zero_points=_zero_points(transposed(zeros), bits, is_first_version=True))
    return Weight(parts.module + "weight", shape, f"gptq-int{bits}", decoder)


def _tiling(parts: Parts, shape: tuple[int, int], groups: int, column_groups: Tensor | None) -> Tiling:
    if column_groups is None:
        size = parts.config.get("group_size")
        tiling = tiling_of(shape, (shape[0], groups), [[1, size]] if size else [])
        require(groups == 1 or (tiling.width >= _MIN_GROUP_SIZE and not parts.config.get("desc_act")))
        return tiling
    tiling = Tiling(shape, 1, -(-shape[1] // groups), column_groups)
    require(column_groups.dtype.name in ("int32", "int64") and column_groups.shape == shape[1:])
    require(tiling.tiles_across == groups)
    return tiling


def _is_first_version(parts: Parts, zeros: Tensor, bits: int, as_second: Affine) -> bool:
    """Whether the zero points are in the first version of the format, to which writers default.

    With no config, the zero points or the codes have to show the second.
    """
    if parts.config:
        version = parts.config.get("checkpoint_format") or parts.config.get("format") or "gptq"
        require(version in ("gptq", "gptq_v2"))
        return version == "gptq"
    first = parts.read(window(zeros, (1, min(zeros.shape[1], 16 * bits))))
    middle = sum(1 << (place + bits - 1) for place in range(0, 32 * len(first), bits))
    if int.from_bytes(first.tobytes(), "little") == middle % (1 << 32 * len(first)):
        return False  # symmetric, and stored as it is
    return len(set(first.tolist())) == 1 or not _is_centred(parts, as_second, bits)


def _is_centred(parts: Parts, decoder: Affine, bits: int) -> bool:
    """Whether a sample of the weights is centred on zero.

    The wrong version puts them all a step off. In 8 bits a step is too fine to tell.
    """
    if bits > 4 or any(part.unreadable for part in parts.found.values()) or decoder.unit > _SAMPLED_CODES:
        return False
    try:
        steps = decoder.unscaled(parts.reader, 0, min(decoder.tiling.rows, _SAMPLED_CODES // decoder.unit))
    except UnreadableDataError:  # measuring the weight meets it again, and reports it
        return False
    return bool(abs(steps.mean()) < _OFF_CENTRE)


def _zero_points(zeros: Tensor, bits: int, is_first_version: bool) -> PackedDown:
    """Returns the zero points.

    The first version stores each less one. GPTQModel subtracts by the word, so a 0 borrows from its neighbour.
    """
    if not is_first_version:
        return PackedDown(zeros, integers(bits))
    if bits == 3:
        return PackedDown(zeros, (*integers(bits)[1:], 0))
    return PackedDown(zeros, integers(bits), added=(2**32 - 1) // (2**bits - 1))
