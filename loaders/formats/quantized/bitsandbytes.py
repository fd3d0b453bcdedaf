"""bitsandbytes: 4-bit blocks of the flattened weight with a JSON record beside them, or int8 rows."""

from math import prod
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta, Struct

from tfdebug.loaders import limits
from tfdebug.loaders.formats.quantized.affine import Affine, Tiling
from tfdebug.loaders.formats.quantized.matrices import Float32s, Matrix, PackedAcross, Plain
from tfdebug.loaders.formats.quantized.parts import Parts, UnknownLayoutError, Weight, require, scale_matrix
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Tensor

_BlockSize = Annotated[int, Meta(ge=16, le=2**16, multiple_of=16)]


class _State(Struct):
    shape: Annotated[tuple[Annotated[int, Meta(ge=1)], ...], Meta(min_length=1, max_length=limits.MAX_RANK)]
    blocksize: _BlockSize
    nested_blocksize: _BlockSize | None = None
    nested_offset: float = 0


class _NestedScales(Struct, frozen=True):
    """Scales that are themselves quantized, to a byte each."""

    tensor: Tensor
    levels: Tensor
    scales: Matrix
    block: int
    offset: float

    def rows(self, reader: Reader, start: int, stop: int) -> Float32s:
        blocks = np.arange(start, stop) // self.block
        values: Float32s = Plain(self.levels, 1).rows(reader, 0, 256)[reader.read(self.tensor, start, stop)]
        values *= self.scales.rows(reader, int(blocks[0]), int(blocks[-1]) + 1)[blocks - blocks[0]]
        values += self.offset
        return values


def recognise(parts: Parts) -> Weight | None:
    if not parts.allows("bitsandbytes"):
        return None
    for kind in ("nf4", "fp4"):
        if record := parts.find(f"{parts.leaf}.quant_state.bitsandbytes__{kind}"):
            return _four_bit(parts, kind, record)
    if parts.leaf == "weight" and parts.payload.dtype.name == "int8":
        layout = parts.find("weight_format")
        if layout or parts.find("SCB"):
            return _eight_bit(parts, layout)
    return None


def _four_bit(parts: Parts, kind: str, record: Tensor) -> Weight:
    try:
        state = msgspec.json.decode(_without_non_finite(parts.read(record).tobytes()), type=_State, strict=False)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise UnknownLayoutError from error
    codes = parts.payload
    count = prod(state.shape)
    require(codes.nbytes == (count + 1) // 2 and codes.dtype.bits in (8, 16, 32))  # quant_storage picks the dtype
    tiling = Tiling((-(-count // state.blocksize), state.blocksize), 1, state.blocksize)
    scales = _scales(parts, state, tiling.rows)
    book = parts.scale(f"{parts.leaf}.quant_map")
    require(book.shape == (16,) and book.dtype.name == "float32")
    levels = tuple(parts.read(book).tolist())
    # On a GPU a block of zeros is divided by its scale of 0, and each NaN then gets the first code.
    decoder = Affine(tiling, PackedAcross(codes, state.blocksize, levels, high_first=True), scales, blank=levels[0])
    return Weight(codes.name, state.shape, f"bnb-{kind}", decoder)


def _without_non_finite(record: bytes) -> bytes:
    """Quotes NaN and Infinity in a JSON record.

    One bad scale makes the offset one of those, which Python writes although JSON has no such numbers.
    """
    return record.replace(b": NaN", b': "nan"').replace(b": Infinity", b': "inf"')


def _scales(parts: Parts, state: _State, blocks: int) -> Matrix:
    scales = parts.scale(f"{parts.leaf}.absmax")
    require(scales.shape == (blocks,) and (scales.dtype.name == "uint8") == bool(state.nested_blocksize))
    if not state.nested_blocksize:
        return scale_matrix(scales, 1)
    outer, levels = parts.scale(f"{parts.leaf}.nested_absmax"), parts.scale(f"{parts.leaf}.nested_quant_map")
    require(outer.shape == (-(-blocks // state.nested_blocksize),))
    require(levels.shape == (256,) and levels.dtype.kind == "float")
    return _NestedScales(scales, levels, scale_matrix(outer, 1), state.nested_blocksize, state.nested_offset)


def _eight_bit(parts: Parts, layout: Tensor | None) -> Weight:
    codes, scales = parts.payload, parts.scale("SCB")
    require(layout is None or not parts.read(layout).any())  # the others are tiled for one generation of GPU
    require(len(codes.shape) == 2 and scales.shape == codes.shape[:1])
    width = codes.shape[1]
    decoder = Affine(Tiling(codes.shape, 1, width), Plain(codes, width), scale_matrix(scales, 1), divisor=127)
    return Weight(codes.name, codes.shape, "bnb-int8", decoder)
