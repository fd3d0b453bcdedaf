"""What each scheme's `recognise` is given, and what it returns. A payload is the tensor that stores the codes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any, TypeVar

from msgspec import Struct, structs
from numpy.typing import NDArray

from tfdebug.loaders.formats.quantized.affine import Affine, Factor, Tiling
from tfdebug.loaders.formats.quantized.matrices import Matrix, Plain, Swizzled
from tfdebug.loaders.io.sources import UnreadableDataError
from tfdebug.loaders.tensors.dtypes import DTYPES
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Shape, Tensor

_Entry = TypeVar("_Entry")

MAX_ROW = 2**22
"""The limit on the values in a row, since rows are decoded whole. Real ones hold under 300,000."""

_MAX_METADATA_ELEMENTS = 4096
"""The limit on a shape, a code book or a JSON record that is stored as a tensor. Real ones have at most 256."""


class UnknownLayoutError(Exception):
    """The tensors are not laid out as the scheme has it, so decoding them would be a guess."""


class MissingScaleError(Exception):
    """A payload lacks a scale. The argument is the name that the scale should have."""


def require(condition: object) -> None:
    """Raises `UnknownLayoutError` unless the condition holds."""
    if not condition:
        raise UnknownLayoutError


class Weight(Struct, frozen=True):
    """A quantized weight that a scheme has recognised, with its decoder."""

    name: str
    shape: Shape
    encoding: str
    decoder: Affine


@dataclass
class Parts:
    """A tensor that may be a payload, and the way to the others of its module. It records which were asked for."""

    payload: Tensor
    tensors: Mapping[str, Tensor]
    config: Mapping[str, Any]
    """The quantization_config; empty for a file that came alone."""
    reader: Reader
    metadata: Mapping[str, str] = field(default_factory=dict)
    """What the files' headers say beside their tensors."""
    found: dict[str, Tensor] = field(default_factory=dict)
    absent: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        module, dot, self.leaf = self.payload.name.rpartition(".")
        self.module = module + dot
        self.found[self.leaf] = self.payload

    def allows(self, *methods: str) -> bool:
        """Whether the config names one of these methods, or none at all."""
        return self.config.get("quant_method") in (None, *methods)

    def find(self, leaf: str) -> Tensor | None:
        """Returns the module's tensor of this name, if there is one."""
        if (tensor := self.tensors.get(self.module + leaf)) is None:
            self.absent.add(leaf)
        else:
            self.found[leaf] = tensor
        return tensor

    def scale(self, leaf: str) -> Tensor:
        """Returns the module's tensor of this name, or raises `MissingScaleError`."""
        if (tensor := self.find(leaf)) is None:
            raise MissingScaleError(self.module + leaf)
        return tensor

    def read(self, tensor: Tensor) -> NDArray[Any]:
        """Reads the stored elements of a small tensor that describes the layout."""
        require(not tensor.unreadable and 0 < tensor.count <= _MAX_METADATA_ELEMENTS)
        try:
            return self.reader.read(tensor, 0, tensor.count).copy()
        except UnreadableDataError as error:
            raise UnknownLayoutError from error


def scale_matrix(scales: Tensor, width: int) -> Plain:
    """Returns stored scales as a matrix. One that is stored as a byte is a power of two."""
    if scales.dtype.name == "uint8":
        scales = structs.replace(scales, dtype=DTYPES["float8_e8m0fnu"])
    require(scales.dtype.kind == "float")
    return Plain(scales, width)


def stated_for(name: str, entries: Mapping[str, _Entry]) -> _Entry | None:
    """Returns a file's entry for a tensor or module, or None. The file knows it without a pipeline's prefix."""
    while name and name not in entries:
        name = name.partition("/" if "/" in name else ".")[2]
    return entries.get(name)


def block_scales(scales: Tensor, tiling: Tiling, dtype: str, *, is_swizzled: bool = False) -> Matrix:
    """Returns the 8-bit scales of MX or NVFP4 blocks as a matrix. Some writers store them as plain bytes."""
    require(scales.dtype.name in (dtype, "uint8") and tiling.rows and tiling.shape[-1] % tiling.width == 0)
    scales = structs.replace(scales, dtype=DTYPES[dtype])
    if is_swizzled:
        swizzled = Swizzled(scales, tiling.tiles_across)
        require(scales.count == swizzled.stored_count(tiling.rows) > 0)
        return swizzled
    require(scales.shape[-1:] == (tiling.tiles_across,) and scales.count == tiling.tile_rows * tiling.tiles_across > 0)
    return Plain(scales, tiling.tiles_across)


def global_factor(scale: Tensor, shape: Shape) -> Factor:
    """Describes a second scale that a weight has as a whole, or that each matrix of a stack has."""
    require(scale.dtype.kind == "float" and scale.count in (1, prod(shape[:-2])) and 0 not in shape)
    return Factor(Tiling((prod(shape[:-1]), shape[-1]), prod(shape[:-1]) // scale.count, shape[-1]), Plain(scale, 1))


def with_input_factor(decoder: Affine, scales: Tensor | None) -> Affine:
    """Folds in what AWQ and SmoothQuant multiply a layer's inputs by, which gives the weight that the layer applies."""
    if scales is None:
        return decoder
    rows, columns = decoder.tiling.rows, decoder.unit
    require(scales.dtype.kind == "float" and scales.count == columns)
    factor = Factor(Tiling((rows, columns), rows, 1), Plain(scales, columns))
    return structs.replace(decoder, factors=(*decoder.factors, factor))


def tiling_of(shape: Shape, scales: Shape, declared: Collection[Any] = ()) -> Tiling:
    """Finds the tiles that give a weight scales of this shape. `declared` holds the config's [height, width] pairs."""
    require(len(shape) >= 2 and 0 not in shape + scales)
    *stack, rows, columns = shape
    if prod(scales) == 1:
        return Tiling((prod(shape[:-1]), columns), prod(shape[:-1]), columns)
    if scales in (shape[:-1], shape[:-2]):
        scales = (*scales, 1, 1)[: len(shape)]
    require(len(scales) == len(shape) and list(scales[:-2]) == stack)
    down, across = scales[-2:]
    for tile in filter(_is_tile, declared):
        tiling = Tiling(shape, min(tile[0], rows), min(tile[1], columns))
        if (tiling.tiles_down, tiling.tiles_across) == (down, across):
            return tiling
    require(not declared or (down, across) in ((1, 1), (rows, 1), (1, columns)))
    height, width = _tile_size(rows, down), _tile_size(columns, across)
    require(height in (1, rows, width) or across == 1)
    return Tiling(shape, height, width)


def _is_tile(sizes: Any) -> bool:
    return isinstance(sizes, list) and len(sizes) == 2 and all(type(size) is int and size > 0 for size in sizes)


def _tile_size(length: int, tiles: int) -> int:
    """Returns the size of this many tiles along an axis, and raises if that is ambiguous.

    Tiles are even, or a power of two with a partial one last. Two of them in 192 could be either.
    """
    if tiles == 1:
        return length
    power_of_two = 1 << (-(-length // tiles) - 1).bit_length()
    sizes = {size for size in (length // tiles, power_of_two) if size and -(-length // size) == tiles}
    require(len(sizes) == 1)
    return sizes.pop()
