"""Finds the scales that spoil a weight, or the activations that pass through it."""

from collections.abc import Callable, Iterator
from math import prod

import numpy as np
from numpy.typing import NDArray

from tfdebug.loaders.formats.quantized.affine import Affine
from tfdebug.loaders.formats.quantized.matrices import Float32s
from tfdebug.loaders.formats.quantized.parts import Weight
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Shape, Tensor

_CHUNK = 2**18
"""How many values are held at a time."""

_LEAST_EXPONENT = 2.0**-127
"""What a zero byte stands for in E8M0, which has no 0."""

_Test = Callable[[Float32s, int, int], NDArray[np.bool_]]
"""Marks the values that are spoilt, given the scales of some rows of a weight and which rows those are."""


def fault_of_weight(weight: Weight, reader: Reader) -> str | None:
    """Says how a weight's scales spoil its values, or returns None if they do not."""
    affine = weight.decoder
    for shared in (affine.divisor, *(factor.values.tensor for factor in affine.factors)):
        if isinstance(shared, Tensor) and (fault := fault_of_divisor(shared, reader)):
            return f"{weight.name} cannot be decoded: {fault}"

    def erases_codes(scales: Float32s, start: int, stop: int) -> NDArray[np.bool_]:
        codes = affine.unscaled(reader, start, stop)
        return np.asarray(((scales == 0) | is_wiped) & (codes != 0) & (codes != affine.blank))

    with np.errstate(all="ignore"):
        non_finite, zero = _suspect_rows(affine, reader)
        if is_wiped := _has_only_least_exponents(affine, reader):
            zero = range(affine.tiling.rows)
        tests: list[tuple[range, _Test, str]] = [
            (non_finite, lambda scales, *_: ~np.isfinite(scales), "NaN or Inf"),
            (zero, erases_codes, "zero although their codes are not"),
        ]
        for rows, test, state in tests:
            if found := _spoilt(affine, reader, rows, test, prod(weight.shape)):
                count, first = found
                return (
                    f"{weight.name} loses {count:,} of its {prod(weight.shape):,} values, starting at "
                    f"{_position(first, weight.shape)}, to scales in {affine.scales.tensor.name} that are {state}"
                )
    return None


def fault_of_divisor(scales: Tensor, reader: Reader) -> str | None:
    """Says which value is NaN, Inf or zero among scales that something is divided by, if any is."""
    for start, values in reader.value_blocks(scales):
        bad = np.flatnonzero(~np.isfinite(values) | (values == 0))
        if len(bad):
            value = values[bad[0]]
            place = f" at {_position(start + int(bad[0]), scales.shape)}" if scales.count > 1 else ""
            if value == 0:
                return f"{scales.name} is zero{place}"
            return f"{scales.name} is {'NaN' if np.isnan(value) else 'Inf'}{place}"
    return None


def _suspect_rows(affine: Affine, reader: Reader) -> tuple[range, range]:
    """Returns the rows of the weight within which scales are not finite, and those within which they are zero."""
    tiling = affine.tiling
    spans = [range(0), range(0)]
    for start, stop in _chunks(range(tiling.tile_rows), tiling.tiles_across):
        scales = affine.scales.rows(reader, start, stop)
        for kind, is_suspect in enumerate((~np.isfinite(scales), scales == 0)):
            if is_suspect.any():
                first, last = (start + np.flatnonzero(is_suspect.any(axis=1))[[0, -1]]).tolist()
                begin = spans[kind].start if spans[kind] else tiling.first_row(first)
                spans[kind] = range(begin, tiling.first_row(last + 1))
    return spans[0], spans[1]


def _has_only_least_exponents(affine: Affine, reader: Reader) -> bool:
    """Whether E8M0 scales are zero bytes throughout. Some may rightly be, where weight decay has emptied a row."""
    tiling = affine.tiling
    spans = [(0, 1), *_chunks(range(1, tiling.tile_rows), tiling.tiles_across)]
    return affine.scales.tensor.dtype.name == "float8_e8m0fnu" and all(
        np.all(affine.scales.rows(reader, start, stop) == _LEAST_EXPONENT) for start, stop in spans
    )


def _spoilt(affine: Affine, reader: Reader, rows: range, test: _Test, total: int) -> tuple[int, int] | None:
    """Returns how many values fail the test, and the flat index of the first. The last row may reach past `total`."""
    count = first = 0
    width = affine.unit
    for start, stop in _chunks(rows, width):
        failing = test(affine.tiling.spread(reader, affine.scales, start, stop), start, stop)
        failing = np.broadcast_to(failing, (stop - start, width)).reshape(-1)[: total - start * width]
        if not count:
            first = start * width + int(failing.argmax())
        count += int(np.count_nonzero(failing))
    return (count, first) if count else None


def _chunks(rows: range, width: int) -> Iterator[tuple[int, int]]:
    step = max(_CHUNK // width, 1)
    return ((start, min(start + step, rows.stop)) for start in rows[::step])


def _position(flat_index: int, shape: Shape) -> list[int]:
    return [int(index) for index in np.unravel_index(flat_index, shape)]
