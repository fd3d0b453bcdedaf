"""Decodes what every scheme comes down to: (code − zero point) × scale + offset, for each tile of a matrix."""

from functools import partial
from math import prod

import numpy as np
from msgspec import Struct

from tfdebug.loaders.formats.quantized.matrices import Float32s, Levels, Matrix, PackedAcross, PackedDown, Plain
from tfdebug.loaders.io.sources import UnreadableDataError
from tfdebug.loaders.tensors.decoded import Decode, Decoded
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Shape, Tensor
from tfdebug.loaders.tensors.views import InOrder


class Tiling(Struct, frozen=True):
    """Cuts a matrix, or each of a stack, into tiles. Those at its edges may be partial."""

    shape: Shape
    height: int
    width: int
    column_groups: Tensor | None = None
    """The tile of each column, if they are not in order."""

    @property
    def rows(self) -> int:
        return prod(self.shape[:-1])

    @property
    def tiles_down(self) -> int:
        return -(-self.shape[-2] // self.height)

    @property
    def tiles_across(self) -> int:
        return -(-self.shape[-1] // self.width)

    @property
    def tile_rows(self) -> int:
        return prod(self.shape[:-2]) * self.tiles_down

    def first_row(self, tile_row: int) -> int:
        """Returns the row of the weight at which a row of tiles starts."""
        matrix, within = divmod(tile_row, self.tiles_down)
        return matrix * self.shape[-2] + within * self.height

    def spread(self, reader: Reader, per_tile: Matrix, start: int, stop: int) -> Float32s:
        """Returns each tile's value, in an array that broadcasts over these rows."""
        if self.height == 1:
            values = per_tile.rows(reader, start, stop)
        else:
            matrix, within = np.divmod(np.arange(start, stop), self.shape[-2])
            tile_rows = matrix * self.tiles_down + within // self.height
            values = per_tile.rows(reader, int(tile_rows[0]), int(tile_rows[-1]) + 1)[tile_rows - tile_rows[0]]
        if self.column_groups is None:
            return values if self.tiles_across == 1 else values.repeat(self.width, axis=1)[:, : self.shape[-1]]
        groups = reader.read(self.column_groups, 0, self.shape[-1])
        if groups.min() < 0 or groups.max() >= self.tiles_across:
            detail = f"{self.column_groups.name} points outside its {self.tiles_across:,} groups"
            raise UnreadableDataError(self.column_groups.path, detail)
        return values.take(groups, axis=1)


class Factor(Struct, frozen=True):
    """A second scale on top of the tiles' own: one for the whole weight, for each expert, or for each column."""

    tiling: Tiling
    values: Plain

    @property
    def is_by_column(self) -> bool:
        return self.tiling.tiles_across > 1


class Affine(Struct, frozen=True):
    """A `Decoder` of a quantized weight, whose unit is a row."""

    tiling: Tiling
    codes: Matrix
    scales: Matrix
    zero_points: Matrix | None = None
    divisor: Tensor | int = 1
    """What every scale is divided by."""
    blank: float = 0
    """A level besides 0 that the quantizer may write throughout a tile of zeros."""
    offsets: Matrix | None = None
    """What is added to each tile once it is scaled."""
    factors: tuple[Factor, ...] = ()
    levels: Levels | None = None
    """The codes that the quantizer uses, if they are fewer than their dtype holds."""

    @property
    def unit(self) -> int:
        return self.tiling.shape[-1]

    @property
    def may_shift_zero(self) -> bool:
        """Whether codes that are zero bytes may decode to something else than zero."""
        first = self.codes.levels[0] if isinstance(self.codes, PackedAcross | PackedDown) else 0
        return first != 0 or self.zero_points is not None or self.offsets is not None

    def open(self, reader: Reader) -> Decode:
        return partial(self._rows, reader)

    def unscaled(self, reader: Reader, start: int, stop: int) -> Float32s:
        """Returns these rows of codes, less their zero points."""
        values = self.codes.rows(reader, start, stop)
        if self.zero_points is not None:
            values -= self.tiling.spread(reader, self.zero_points, start, stop)
        return values

    def _rows(self, reader: Reader, start: int, stop: int) -> Float32s:
        values = self.unscaled(reader, start, stop)
        values *= self.tiling.spread(reader, self.scales, start, stop)
        if self.offsets is not None:
            values += self.tiling.spread(reader, self.offsets, start, stop)
        for factor in self.factors:
            values *= factor.tiling.spread(reader, factor.values, start, stop)
        if isinstance(self.divisor, Tensor):
            values /= Plain(self.divisor, 1).rows(reader, 0, 1)
        elif self.divisor != 1:
            values /= self.divisor
        return values


def affine_of(tensor: Tensor) -> Affine | None:
    """Returns the decoder of a quantized weight or of a view of one, or None if it has no such decoder."""
    source = tensor.boxes[0].source if tensor.boxes else None
    while isinstance(source, InOrder):
        source = source.tensor.boxes[0].source
    return source.decoder if isinstance(source, Decoded) and isinstance(source.decoder, Affine) else None
