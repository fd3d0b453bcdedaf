"""compressed-tensors: integers, packed into int32 or a byte each, and packed 4-bit floats. For its FP8, see `fp8`."""

from typing import Any

from msgspec import structs

from tfdebug.loaders.formats.quantized.affine import Affine, Tiling
from tfdebug.loaders.formats.quantized.matrices import E2M1, Matrix, PackedAcross, PackedDown, Plain, integers
from tfdebug.loaders.formats.quantized.mxfp4 import MX_TILE
from tfdebug.loaders.formats.quantized.parts import Parts, Weight, require, scale_matrix, tiling_of
from tfdebug.loaders.tensors.tensor import Shape, Tensor
from tfdebug.loaders.tensors.views import reshaped, window

_NVFP4_GROUP = 16
_SAMPLED_CODES = 4096


def recognise(parts: Parts) -> Weight | None:
    if not parts.allows("compressed-tensors"):
        return None
    match parts.leaf, parts.payload.dtype.name:
        case "weight_packed", "int32":
            return _packed_integers(parts)
        case "weight_packed", "uint8":
            return _packed_floats(parts)
        case "weight", "int8" if parts.find("weight_scale"):
            return _integers_in_bytes(parts)
    return None


def declared_tiles(parts: Parts) -> list[object]:
    """Returns the [height, width] of the tiles that the config's groups declare."""
    tiles = [each.get("block_structure") or [1, each.get("group_size")] for each in _weight_settings(parts)]
    return [tile for tile in tiles if tile != [1, None]]


def _weight_settings(parts: Parts) -> list[dict[str, Any]]:
    """Returns the weight settings of every group in the config.

    A weight must fit one of them. Which one depends on the model's classes.
    """
    groups = parts.config.get("config_groups")
    if type(groups) is not dict:
        return []
    settings = [each.get("weights") for each in groups.values() if type(each) is dict]
    return [each for each in settings if isinstance(each, dict)]


def _declared_bits(parts: Parts) -> list[object]:
    return [each.get("num_bits") for each in _weight_settings(parts) if each.get("type", "int") == "int"]


def _integers_in_bytes(parts: Parts) -> Weight:
    """Describes codes that take a byte each, as W4A8's do although they have 4 bits.

    Of the widths that the config allows, the narrowest that holds the first codes is meant. Without a config, only
    a weight with groups may be narrow, since a few codes then span whole groups.
    """
    codes = parts.payload
    require(codes.shape)
    has_groups = parts.scale("weight_scale").count > codes.count // codes.shape[-1]
    widths = [bits for bits in range(1, 9) if bits in _declared_bits(parts)] or ([4, 8] if has_groups else [8])
    if len(widths) > 1 and not codes.unreadable:
        first = parts.read(window(reshaped(codes, (codes.count,)), (min(codes.count, _SAMPLED_CODES),)))
        needed = max(int(first.max()), -1 - int(first.min())).bit_length() + 1
        widths = [bits for bits in widths if bits >= needed][:1] or widths
    bits = widths[-1]
    weight = _integers(parts, codes.shape, Plain(codes, codes.shape[-1]), bits)
    return structs.replace(weight, decoder=structs.replace(weight.decoder, levels=integers(bits, -(2 ** (bits - 1)))))


def _packed_integers(parts: Parts) -> Weight | None:
    codes, stored_shape = parts.payload, parts.find("weight_shape")
    if stored_shape is None:
        return None
    require(stored_shape.dtype.kind == "int")
    shape = tuple(parts.read(stored_shape).tolist())
    require(len(shape) == len(codes.shape) >= 2 and shape[:-1] == codes.shape[:-1] and shape[-1] > 0)
    fitting = [bits for bits in range(1, 9) if -(-shape[-1] * bits // 32) == codes.shape[-1]]
    fitting = [bits for bits in fitting if bits in _declared_bits(parts) or not _weight_settings(parts)]
    require(len(fitting) == 1)
    bits = fitting[0]
    return _integers(parts, shape, PackedAcross(codes, shape[-1], integers(bits, -(2 ** (bits - 1)))), bits)


def _integers(parts: Parts, shape: Shape, codes: Matrix, bits: int) -> Weight:
    scales = parts.scale("weight_scale")
    require(scales.dtype.bits > 8)
    tiling = _in_activation_order(parts, tiling_of(shape, scales.shape, declared_tiles(parts)))
    decoder = Affine(
        tiling, codes, scale_matrix(scales, tiling.tiles_across), _zero_points(parts, scales, tiling, bits)
    )
    return Weight(parts.module + "weight", shape, f"ct-int{bits}", decoder)


def _in_activation_order(parts: Parts, tiling: Tiling) -> Tiling:
    if (groups := parts.find("weight_g_idx")) is None:
        return tiling
    require(groups.dtype.name in ("int32", "int64") and groups.shape == tiling.shape[-1:])
    is_unset = parts.read(window(groups, (1,)))[0] == -1
    return tiling if is_unset else structs.replace(tiling, column_groups=groups)


def _zero_points(parts: Parts, scales: Tensor, tiling: Tiling, bits: int) -> Matrix | None:
    settings = _weight_settings(parts)
    is_needed = settings and all(each.get("symmetric") is False for each in settings)
    zeros = parts.scale("weight_zero_point") if is_needed else parts.find("weight_zero_point")
    if zeros is None:
        return None
    if zeros.dtype.name != "int32" or parts.leaf == "weight":
        require(zeros.shape == scales.shape and zeros.dtype.kind in ("int", "float"))
        return Plain(zeros, tiling.tiles_across)
    *stack, rows, _ = tiling.shape
    require(tiling.height == 1 and zeros.shape == (*stack, -(-rows * bits // 32), tiling.tiles_across))
    require(not stack or rows * bits % 32 == 0)  # else each matrix of the stack ends in padding
    return PackedDown(zeros, integers(bits, -(2 ** (bits - 1))))


def _packed_floats(parts: Parts) -> Weight:
    codes, settings = parts.payload, _weight_settings(parts)
    require(not settings or any((each.get("type"), each.get("num_bits")) == ("float", 4) for each in settings))
    scales = parts.scale("weight_scale")
    require(len(codes.shape) == len(scales.shape) >= 2)
    shape = (*codes.shape[:-1], 2 * codes.shape[-1])
    is_mx = scales.dtype.name in ("uint8", "float8_e8m0fnu")
    tiling = Tiling(shape, 1, MX_TILE[1] if is_mx else _NVFP4_GROUP)
    require(scales.shape == (*shape[:-1], tiling.tiles_across) and scales.dtype.bits == 8)
    is_global = not settings or any(each.get("strategy") != "group" for each in settings)
    divisor = parts.scale("weight_global_scale") if is_global and not is_mx else 1
    require(isinstance(divisor, int) or (divisor.count == 1 and divisor.dtype.kind == "float"))
    decoder = Affine(
        tiling, PackedAcross(codes, shape[-1], E2M1), scale_matrix(scales, tiling.tiles_across), divisor=divisor
    )
    return Weight(parts.module + "weight", shape, "mxfp4" if is_mx else "nvfp4", decoder)
