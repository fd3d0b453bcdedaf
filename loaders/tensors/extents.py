"""Finds which bytes of which files hold a range of a tensor, so that they can be prefetched."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from math import prod

from msgspec import Struct, structs

from tfdebug.loaders.io.remote.remote_file import Extent
from tfdebug.loaders.io.urls import is_url
from tfdebug.loaders.tensors.decoded import Decoded
from tfdebug.loaders.tensors.tensor import Box, Tensor


def extents_of(tensor: Tensor, start: int, stop: int) -> Iterator[Extent]:
    """Yields the byte ranges that hold the elements from `start` to `stop`.

    They are exact for values in C order, whole or sharded by rows. What is strided is left out.
    """
    if start >= stop:
        return
    for box in tensor.boxes:
        if isinstance(box.source, Decoded):
            # A quantized weight's codes and scales mostly run in step with its values.
            for part in _tensors_in(box.source.decoder) if tensor.quantization else ():
                yield from extents_of(part, part.count * start // tensor.count, -(-part.count * stop // tensor.count))
        elif box.strides is None:
            first, last = _elements_within(box, tensor, start, stop)
            yield box.source, box.offset + first * tensor.dtype.itemsize, box.offset + last * tensor.dtype.itemsize


def _elements_within(box: Box, tensor: Tensor, start: int, stop: int) -> tuple[int, int]:
    """Returns the range of the box's elements that covers this range of the tensor's."""
    first_row = box.origin[0] if box.origin else 0
    count = prod(box.shape)
    row = prod(tensor.shape[1:]) if len(box.shape) == len(tensor.shape) else 1
    box_row = prod(box.shape[1:])
    if box_row == row or len(tensor.boxes) == 1:
        return max(start - first_row * row, 0), min(stop - first_row * row, count)
    start_row, stop_row = start // row, (stop + row - 1) // row
    return max(start_row - first_row, 0) * box_row, min((stop_row - first_row) * box_row, count)


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Struct):
        for each in structs.astuple(value):
            yield from _tensors_in(each)


def expecting_all_of(tensors: Sequence[Tensor]) -> AbstractContextManager[object]:
    """Prefetches remote tensors, for a `with` block that reads many small ones in turn."""
    if not tensors or not is_url(tensors[0].path):
        return nullcontext()
    from tfdebug.loaders.io.remote.remote_file import Plan

    return Plan(extents_of(tensor, 0, tensor.count) for tensor in tensors)
