"""Decodes the quantized constants of an ONNX graph, in the shapes that the float graph gives them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from tfdebug.loaders.errors import DefectKind
from tfdebug.loaders.formats.onnx.quantization import Quantized
from tfdebug.loaders.formats.quantized.affine import Affine, Tiling, affine_of
from tfdebug.loaders.formats.quantized.matrices import Float32s, Levels, Matrix, PackedDown, Plain, integers
from tfdebug.loaders.formats.quantized.parts import MAX_ROW, UnknownLayoutError, Weight, require
from tfdebug.loaders.formats.quantized.scales import fault_of_divisor, fault_of_weight
from tfdebug.loaders.io.sources import UnreadableDataError
from tfdebug.loaders.tensors import views
from tfdebug.loaders.tensors.checkpoint import Defect
from tfdebug.loaders.tensors.decoded import Decode, decoded_tensor
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Shape, Tensor

_SAMPLED_CODES = 2**22
"""How many codes are searched for one that needs all 8 bits. Quantizers reach the limit in every tensor."""
_REDUCED_RANGE = {"int8": range(-64, 65), "uint8": range(128)}
"""The codes of ONNX Runtime's `reduce_range`, which doubles the error."""


class _Bias(Struct, frozen=True):
    """Decodes int32, in which a bias has the steps of its layer's products and no grid of its own."""

    codes: Tensor
    scales: tuple[Tensor, ...]
    zero_point: Tensor | None
    unit: int = 1

    def open(self, reader: Reader) -> Decode:
        def decode(start: int, stop: int) -> NDArray[Any]:
            def of(part: Tensor) -> Float32s:
                return Plain(part, 1).rows(reader, *((start, stop) if part.count > 1 else (0, 1)))

            codes = of(self.codes) - of(self.zero_point) if self.zero_point else of(self.codes)
            return np.asarray(codes * prod(map(of, self.scales)))

        return decode


def dequantized(uses: Sequence[Quantized], stored: Sequence[Tensor]) -> dict[int, Tensor]:
    """Returns the real values of the constants that hold codes, by index. An unknown layout is left out."""
    tensors: dict[int, Tensor] = {}
    with Reader() as reader:
        reduced = _in_reduced_range(uses, stored, reader)
        for use in uses:
            if use.codes not in tensors:
                with suppress(UnknownLayoutError):
                    tensors[use.codes] = _decoded(use, stored, reader, use.codes in reduced)
    return tensors


def bad_scales(weights: Sequence[Tensor], activation_scales: Sequence[Tensor]) -> Iterator[Defect]:
    """Yields a defect for each decoded weight that its scales spoil, and each activation scale that cannot divide."""
    with Reader() as reader:
        for tensor in weights:
            if decoder := affine_of(tensor):
                with suppress(UnreadableDataError):  # measuring the weight meets it again, and reports it
                    if fault := fault_of_weight(Weight(tensor.name, tensor.shape, "", decoder), reader):
                        yield Defect(DefectKind.BAD_SCALE, (tensor.path,), fault, (tensor.name,))
        for tensor in activation_scales:
            with suppress(UnreadableDataError):
                if (
                    tensor.dtype.kind == "float"
                    and not tensor.unreadable
                    and (fault := fault_of_divisor(tensor, reader))
                ):
                    yield Defect(DefectKind.BAD_SCALE, (tensor.path,), f"the activation scale {fault}", (tensor.name,))


def _decoded(use: Quantized, stored: Sequence[Tensor], reader: Reader, is_reduced: bool) -> Tensor:
    codes, scales = stored[use.codes], [stored[index] for index in use.scales]
    zeros = None if use.zero_point is None else stored[use.zero_point]
    require(codes.count and all(scale.dtype.kind == "float" and scale.count for scale in scales))
    require(zeros is None or (zeros.dtype.kind in ("int", "float") and zeros.count))
    shape, type_name = codes.shape, codes.encoding or codes.dtype.name
    decoder: Affine | _Bias
    if codes.dtype.name == "int32":
        require(all(stored[part].count == 1 or stored[part].shape == shape[-1:] == shape for part in use.parts))
        decoder = _Bias(codes, tuple(scales), zeros)
    elif use.node.op_type == "MatMulNBits":
        decoder = _n_bits(use, codes, scales[0], zeros)
        shape, type_name = decoder.tiling.shape, f"nbits{use.node.attributes.get('bits', 4)}"
    else:
        require(len(scales) == 1 and codes.dtype.bits <= {"int": 16, "float": 8}.get(codes.dtype.kind, 0))
        if use.node.op_type == "DynamicQuantizeLSTM":  # which swaps the last two axes of LSTM's weights
            require(len(shape) == 3 and scales[0].shape in ((), (1,), shape[:1], shape[::2]))
            codes = views.transposed(codes, (0, 2, 1))
            shape = codes.shape
        decoder = _affine(use, codes, scales[0], None if _is_all_zero(zeros, reader) else zeros, is_reduced)
    require(decoder.unit <= MAX_ROW)
    tensor = decoded_tensor(codes.name, shape, decoder, codes.path, f"onnx-{type_name}")
    reason = next(filter(None, (stored[index].unreadable for index in (use.codes, *use.parts))), None)
    return structs.replace(tensor, boxes=(), unreadable=reason) if reason else tensor


def _affine(use: Quantized, codes: Tensor, scale: Tensor, zeros: Tensor | None, is_reduced: bool) -> Affine:
    """Describes codes with a scale for the tensor, for each index along an axis, or for blocks along it."""
    require(zeros is None or zeros.count == 1 or zeros.count == scale.count)
    tiling = _tiling(use, codes, scale)
    levels: Levels | None = tuple(_REDUCED_RANGE[codes.dtype.name]) if is_reduced else None
    if codes.encoding:  # integers of 2 or 4 bits, which are read as bytes
        bits = int(codes.encoding[-1])
        levels = integers(bits, -(2 ** (bits - 1)) if codes.dtype.name == "int8" else 0)
    zero_points = _for_each_tile(zeros, tiling) if zeros else None
    return Affine(tiling, Plain(codes, tiling.shape[-1]), _for_each_tile(scale, tiling), zero_points, levels=levels)


def _tiling(use: Quantized, codes: Tensor, scale: Tensor) -> Tiling:
    shape, operator = codes.shape, use.node.op_type
    if operator == "GatherBlockQuantized":
        require(codes.encoding)  # a plain byte may hold several codes
    block = use.node.attributes.get("block_size", 128 if operator == "GatherBlockQuantized" else 0)
    if scale.count == 1:
        rows = next((size for size in shape[:-1] if size > 1), 1)
        return Tiling((rows, codes.count // rows), rows, codes.count // rows)
    if operator == "DynamicQuantizeLSTM":
        return Tiling((scale.count, codes.count // scale.count), 1, codes.count // scale.count)
    require(-len(shape) <= use.axis < len(shape) and block >= 0)
    axis = use.axis % len(shape)
    outer, length, inner = prod(shape[:axis]), shape[axis], prod(shape[axis + 1 :])
    if block:
        require(scale.shape == (*shape[:axis], -(-length // block), *shape[axis + 1 :]))
        block = min(block, length)
        return Tiling((outer, length), 1, block) if inner == 1 else Tiling((outer, length, inner), block, 1)
    require(scale.count == length == max(scale.shape))
    return Tiling((outer, length), outer, 1) if inner == 1 else Tiling((outer, length, inner), 1, inner)


def _for_each_tile(part: Tensor, tiling: Tiling) -> Plain:
    """Returns scales or zero points as a matrix of tiles, repeated where there are fewer."""
    tiles = tiling.tile_rows * tiling.tiles_across
    if part.count < tiles and part.boxes:
        shape: Shape = (tiles // part.count, part.count)
        part = structs.replace(part, shape=shape, boxes=(structs.replace(part.boxes[0], shape=shape, strides=(0, 1)),))
    return Plain(part, tiling.tiles_across)


def _n_bits(use: Quantized, codes: Tensor, scale: Tensor, zeros: Tensor | None) -> Affine:
    """Describes MatMulNBits' [outputs, blocks, bytes] as the [inputs, outputs] that MatMul takes."""
    sizes: Mapping[str, int] = use.node.attributes
    inputs, outputs, block, bits = (
        sizes.get("K", 0),
        sizes.get("N", 0),
        sizes.get("block_size", 0),
        sizes.get("bits", 4),
    )
    is_reordered = any(use.node.inputs[4:5]) or sizes.get("weight_prepacked")
    require(min(inputs, outputs, block) > 0 and bits in (2, 4, 8) and block % 8 == 0 and not is_reordered)
    blocks = -(-inputs // block)

    def by_output(part: Tensor, length: int) -> Tensor:
        require(part.count == outputs * length and not part.encoding)
        return views.transposed(views.reshaped(part, (outputs, length)))

    require(
        codes.dtype.name == "uint8" and (zeros is None or zeros.dtype.name == "uint8" or zeros.dtype == scale.dtype)
    )
    zero_points: Matrix | None = None
    if zeros and zeros.dtype.name == "uint8":
        zero_points = PackedDown(by_output(zeros, -(-blocks * bits // 8)), integers(bits))
    elif zeros:
        zero_points = Plain(by_output(zeros, blocks), outputs)
    levels = integers(bits, 0 if zeros else -(2 ** (bits - 1)))
    matrix = PackedDown(by_output(codes, blocks * block * bits // 8), levels)
    tiling = Tiling((inputs, outputs), min(block, inputs), 1)
    return Affine(tiling, matrix, Plain(by_output(scale, blocks), outputs), zero_points)


def _is_all_zero(zeros: Tensor | None, reader: Reader) -> bool:
    """Whether zero points only say that the levels are symmetric."""
    if zeros is None or zeros.unreadable or zeros.count > _SAMPLED_CODES:
        return False
    try:
        return not any(block.any() for _, block in reader.blocks(zeros))
    except UnreadableDataError:  # measuring the weight meets it again, and reports it
        return False


def _in_reduced_range(uses: Sequence[Quantized], stored: Sequence[Tensor], reader: Reader) -> set[int]:
    """Returns the constants that were rounded to 7 bits, which the file does not state. It affects no value.

    The quantizer treats alike all weights of one kind, so the smallest few stand for the rest.
    """
    kinds: dict[object, dict[int, Tensor]] = defaultdict(dict)
    for use in uses:
        codes = stored[use.codes]
        if codes.dtype.name in _REDUCED_RANGE and not codes.encoding and not codes.unreadable:
            is_moved = codes.name not in use.node.inputs
            kind = use.node.op_type, codes.dtype, is_moved, len(codes.shape), stored[use.scales[0]].count > 1
            kinds[kind][use.codes] = codes
    reduced: set[int] = set()
    for members in kinds.values():
        with suppress(UnreadableDataError):
            if not _needs_eight_bits(sorted(members.values(), key=lambda codes: codes.count), reader):
                reduced |= members.keys()
    return reduced


def _needs_eight_bits(tensors: Sequence[Tensor], reader: Reader) -> bool:
    left = _SAMPLED_CODES
    for codes in tensors:
        allowed = _REDUCED_RANGE[codes.dtype.name]
        for _, block in reader.blocks(codes, 0, min(codes.count, left)):
            if int(block.min()) not in allowed or int(block.max()) not in allowed:
                return True
        if (left := left - codes.count) <= 0:
            break
    return False
