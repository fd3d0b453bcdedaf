"""The layouts of torchao's tensor subclasses, whichever kind of file they came from."""

from collections.abc import Callable, Mapping
from typing import Annotated

from msgspec import Meta, Struct, structs

from tfdebug.loaders.formats.quantized import fp8
from tfdebug.loaders.formats.quantized.affine import Affine, Tiling
from tfdebug.loaders.formats.quantized.matrices import E2M1, INT4, PackedAcross, Plain, integers
from tfdebug.loaders.formats.quantized.parts import block_scales, global_factor, require, scale_matrix, tiling_of
from tfdebug.loaders.tensors.tensor import Tensor
from tfdebug.loaders.tensors.views import transposed

_Size = Annotated[int, Meta(ge=1)]
_BITS = {f"int{bits}": bits for bits in range(1, 9)}


class Settings(Struct, frozen=True):
    """The attributes of a subclass that decide what its codes mean."""

    block_size: list[_Size] | _Size | None = None
    target_dtype: str = "int8"
    elem_dtype: str = ""
    reduce_range: bool | None = None
    is_swizzled_scales: bool = False


Data = Mapping[str, Tensor]
"""A subclass's inner tensors, by attribute."""


def _integers(data: Data, settings: Settings) -> tuple[str, Affine]:
    """Integers of up to 8 bits, one to a byte."""
    codes, scales, zeros = data["qdata"], data["scale"], data.get("zero_point")
    bits = _BITS[settings.target_dtype.removeprefix("torch.")]
    require(codes.dtype.name == "int8" and (zeros is None or (zeros.count == scales.count and zeros.dtype.bits >= 8)))
    tiling = tiling_of(codes.shape, scales.shape, _tiles(settings))
    used = max(bits - bool(settings.reduce_range), 1)
    return f"int{bits}", Affine(
        tiling,
        Plain(codes, codes.shape[-1]),
        scale_matrix(scales, tiling.tiles_across),
        Plain(zeros, tiling.tiles_across) if zeros else None,
        levels=integers(used, -(2 ** (used - 1))),
    )


def _float8(data: Data, settings: Settings) -> tuple[str, Affine]:
    codes, scales = data["qdata"], data["scale"]
    require(codes.dtype.name.startswith("float8_e"))
    tiling = tiling_of(codes.shape, scales.shape, _tiles(settings))
    decoder = Affine(tiling, Plain(codes, codes.shape[-1]), scale_matrix(scales, tiling.tiles_across))
    return fp8.encoding_of(codes), decoder


def _tiles(settings: Settings) -> list[object]:
    return [settings.block_size[-2:]] if isinstance(settings.block_size, list) else []


def _int4(data: Data, settings: Settings) -> tuple[str, Affine]:
    """Two signed codes a byte. Scales and zero points are [groups, out], and the zero point is added last."""
    codes, scales, zeros = data["qdata"], data["scale"], data["zero_point"]
    require(codes.dtype.name == "int8" and len(codes.shape) == len(scales.shape) >= 2 and zeros.shape == scales.shape)
    *stack, rows, pairs = codes.shape
    axes = (*range(len(stack)), len(stack) + 1, len(stack))
    scales, zeros = transposed(scales, axes), transposed(zeros, axes)
    require(scales.shape[-2] == rows)
    tiling = tiling_of((*stack, rows, 2 * pairs), scales.shape, _tiles(settings))
    return "int4", Affine(
        tiling,
        PackedAcross(codes, 2 * pairs, INT4),
        scale_matrix(scales, tiling.tiles_across),
        offsets=scale_matrix(zeros, tiling.tiles_across),
    )


def _mx(data: Data, settings: Settings) -> tuple[str, Affine]:
    is_packed = settings.elem_dtype.endswith("float4_e2m1fn_x2")
    return "mxfp4" if is_packed else "mxfp8", _in_blocks(data, settings, "float8_e8m0fnu", is_packed=is_packed)


def _nvfp4(data: Data, settings: Settings) -> tuple[str, Affine]:
    decoder = _in_blocks(data, settings, "float8_e4m3fn", is_packed=True)
    if scale := data.get("per_tensor_scale"):
        decoder = structs.replace(decoder, factors=(global_factor(scale, decoder.tiling.shape),))
    return "nvfp4", decoder


def _in_blocks(data: Data, settings: Settings, scale_dtype: str, *, is_packed: bool) -> Affine:
    codes, block = data["qdata"], settings.block_size
    require(len(codes.shape) >= 2 and codes.plain_box)  # a transposed one has its blocks down the columns
    require(codes.dtype.name == "uint8" if is_packed else codes.dtype.name.startswith("float8_e"))
    require(isinstance(block, int))
    assert isinstance(block, int)
    columns = codes.shape[-1] * (2 if is_packed else 1)
    tiling = Tiling((*codes.shape[:-1], columns), 1, block)
    scales = block_scales(data["scale"], tiling, scale_dtype, is_swizzled=settings.is_swizzled_scales)
    return Affine(tiling, PackedAcross(codes, columns, E2M1) if is_packed else Plain(codes, columns), scales)


LAYOUTS: dict[str, Callable[[Data, Settings], tuple[str, Affine]]] = {
    "Int8Tensor": _integers,
    "IntxUnpackedToInt8Tensor": _integers,
    "PlainAQTTensorImpl": _integers,
    "Float8Tensor": _float8,
    "Float8AQTTensorImpl": _float8,
    "Int4Tensor": _int4,
    "MXTensor": _mx,
    "NVFP4Tensor": _nvfp4,
}
"""For each class, what gives its encoding and decoder. It raises `KeyError` or `UnknownLayoutError` for a misfit."""
