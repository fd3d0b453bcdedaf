"""Reads any range of any tensor in logical (C) order, whatever its layout in the file."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, Self

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from tfdebug.loaders.io.sources import Bytes, Source, Stream
from tfdebug.loaders.tensors.dtypes import to_float64
from tfdebug.loaders.tensors.tensor import Box, Shape, Tensor, c_strides, strides_unless_c_order

CACHED_BLOCK_BYTES = 2**20
"""The size of a plain read. A larger one leaves the cache before a kernel gets to it; a smaller needs more calls."""

GATHERED_BLOCK_BYTES = 2**23
"""The size of a read of strided or sharded data. It is larger, since each run of bytes costs a system call."""

_PAGE = 4096
_CACHE_LINE = 64
_MAX_OPEN_STREAMS = 16
_FREE_GAP_BYTES = 2**13  # reading over a gap this small costs less than another system call


class Reader:
    """Reads tensors for one thread, and keeps its open streams and a reusable buffer."""

    def __init__(self, block_bytes: int = CACHED_BLOCK_BYTES, gathered_bytes: int = GATHERED_BLOCK_BYTES) -> None:
        self.block_bytes = block_bytes
        self._gathered_bytes = gathered_bytes
        self._streams: dict[Source, Stream] = {}
        self._buffer = np.empty(0, np.uint8)
        self._address = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self._streams:
            self._streams.popitem()[1].close()

    def block_count(self, tensor: Tensor) -> int:
        """Returns how many elements of this tensor to read at a time: a power of two."""
        return (self.block_bytes if tensor.plain_box else self._gathered_bytes) // tensor.dtype.itemsize

    def read(self, tensor: Tensor, start: int, stop: int) -> NDArray[Any]:
        """Returns elements `start` to `stop` of the flattened tensor, valid until this reader's next read."""
        box, itemsize = tensor.plain_box, tensor.dtype.itemsize
        out = self._reserve((stop - start) * itemsize, box.offset + start * itemsize if box else 0)
        self.read_into(tensor, start, out)
        return out.view(tensor.dtype.storage)

    def blocks(
        self, tensor: Tensor, start: int = 0, stop: int | None = None, step: int | None = None
    ) -> Iterator[tuple[int, NDArray[Any]]]:
        """Yields successive blocks of stored elements, each with the flat index of its first."""
        stop = tensor.count if stop is None else stop
        step = step or self.block_count(tensor)
        if (box := tensor.plain_box) and stop - start > step:
            # The loop that most bytes take. It holds the GIL and runs from a cold cache, so it does the least it can.
            itemsize = tensor.dtype.itemsize
            out = self._reserve(step * itemsize, box.offset + start * itemsize)
            block = out.view(tensor.dtype.storage)
            while stop - start >= step:
                self._stream(box.source).read_into(box.offset + start * itemsize, out)
                yield start, block
                start += step
        for at in range(start, stop, step):
            yield at, self.read(tensor, at, min(at + step, stop))

    def values(self, tensor: Tensor, start: int, stop: int) -> NDArray[np.float64]:
        """Returns elements `start` to `stop` as float64."""
        return to_float64(self.read(tensor, start, stop), tensor.dtype)

    def value_blocks(
        self, tensor: Tensor, start: int = 0, stop: int | None = None
    ) -> Iterator[tuple[int, NDArray[np.float64]]]:
        """Yields successive blocks as float64, each with the flat index of its first element."""
        step = self.block_bytes // 8
        for at, stored in self.blocks(tensor, start, stop):
            for within in range(0, len(stored), step):
                yield at + within, to_float64(stored[within : within + step], tensor.dtype)

    def read_together(self, tensors: Sequence[Tensor]) -> NDArray[Any]:
        """Returns whole tensors of one dtype, end to end. Neighbours in a file share a read."""
        dtype = tensors[0].dtype
        sizes = [prod(tensor.shape) * dtype.itemsize for tensor in tensors]
        out = self._reserve(sum(sizes))
        run: Box | None = None  # the first of the neighbours that wait to be read, into out[begin:end]
        begin = end = 0
        for tensor, size in zip(tensors, sizes, strict=True):
            box = tensor.plain_box
            if not (run and box and box.source is run.source and box.offset == run.offset + end - begin):
                if run:
                    self._stream(run.source).read_into(run.offset, out[begin:end])
                run, begin = box, end
            if box is None:
                self.read_into(tensor, 0, out[end : end + size])
            end += size
        if run:
            self._stream(run.source).read_into(run.offset, out[begin:end])
        return out.view(dtype.storage)

    def read_into(self, tensor: Tensor, start: int, out: Bytes) -> None:
        """Fills `out` with the bytes of the elements from flat index `start`."""
        if box := tensor.plain_box:
            self._stream(box.source).read_into(box.offset + start * tensor.dtype.itemsize, out)
        elif len(out):
            elements = out.view(tensor.dtype.storage)
            grid = tensor.shape if len(tensor.boxes[0].shape) == len(tensor.shape) else (tensor.count,)
            for origin, shape in _rectangles(grid, start, start + len(elements)):
                target, elements = elements[: prod(shape)].reshape(shape), elements[prod(shape) :]
                for box in tensor.boxes:
                    self._copy_overlap(box, origin, target)

    def _copy_overlap(self, box: Box, origin: Shape, target: NDArray[Any]) -> None:
        """Copies the part of `box` that lies within the rectangle at `origin`."""
        strides = box.strides or c_strides(box.shape)
        offset, window = box.offset, []
        for axis, corner in enumerate(box.origin or (0,) * target.ndim):
            low, high = max(corner, origin[axis]), min(corner + box.shape[axis], origin[axis] + target.shape[axis])
            if low >= high:
                return
            offset += (low - corner) * strides[axis] * target.itemsize
            window.append(slice(low - origin[axis], high - origin[axis]))
        part = target[tuple(window)] if window else target
        if part.flags.c_contiguous and strides_unless_c_order(part.shape, strides) is None:  # as with shards of rows
            self._stream(box.source).read_into(offset, part.reshape(-1).view(np.uint8))
        else:
            _gather(self._stream(box.source), offset, [stride * target.itemsize for stride in strides], part)
        if box.byteswapped:
            part.byteswap(inplace=True)

    def _stream(self, source: Source) -> Stream:
        if (stream := self._streams.get(source)) is None:
            if len(self._streams) == _MAX_OPEN_STREAMS:
                self._streams.pop(next(iter(self._streams))).close()
            stream = self._streams[source] = source.open()
        return stream

    def _reserve(self, size: int, file_offset: int = 0) -> Bytes:
        """Returns `size` bytes of the buffer, half a page out of step with the file.

        AMD's copy is 7 times slower when its target is a few bytes ahead of its source.
        """
        if size + _PAGE > len(self._buffer):
            self._buffer = np.empty(size + _PAGE, np.uint8)
            self._address = self._buffer.ctypes.data
        skipped = ((file_offset + _PAGE // 2) // _CACHE_LINE * _CACHE_LINE - self._address) % _PAGE
        return self._buffer[skipped : skipped + size]


def _rectangles(shape: Shape, start: int, stop: int) -> Iterator[tuple[Shape, Shape]]:
    """Cuts a range of flat indices into rectangles, in order: the origin and the shape of each."""
    if not shape:
        yield (), ()
        return
    inner = prod(shape[1:])
    while start < stop:
        row, within = divmod(start, inner)
        if within == 0 and (rows := (stop - start) // inner):
            yield (row, *(0 for _ in shape[1:])), (rows, *shape[1:])
            start += rows * inner
        else:
            end = min(stop - row * inner, inner)
            for origin, size in _rectangles(shape[1:], within, end):
                yield (row, *origin), (1, *size)
            start = row * inner + end


def _gather(stream: Stream, offset: int, strides: list[int], out: NDArray[Any]) -> None:
    """Fills `out` from strided bytes, reading forward and never much more than is wanted."""
    reach = [(size - 1) * stride for size, stride in zip(out.shape, strides, strict=True)]
    span = sum(reach) + out.itemsize
    axis = max(range(out.ndim), key=lambda axis: strides[axis] if reach[axis] else 0, default=0)
    is_dense = span > out.itemsize and strides[axis] <= _FREE_GAP_BYTES  # reading through beats a read for each run
    if span <= 2 * out.nbytes + _FREE_GAP_BYTES or (is_dense and span <= CACHED_BLOCK_BYTES):
        raw = np.empty(span, np.uint8)
        stream.read_into(offset, raw)
        out[...] = as_strided(raw.view(out.dtype), out.shape, strides)
        return
    out = np.moveaxis(out, axis, 0)
    step, inner_strides = strides[axis], strides[:axis] + strides[axis + 1 :]
    inner_span = span - reach[axis]
    if is_dense:
        for part, skipped in ((out[: len(out) // 2], 0), (out[len(out) // 2 :], len(out) // 2)):
            _gather(stream, offset + skipped * step, [step, *inner_strides], part)
        return
    if inner_span > 2 * out.nbytes // len(out):
        for index in range(len(out)):
            _gather(stream, offset + index * step, inner_strides, out[index, ...])
        return
    runs = np.empty((len(out), inner_span), np.uint8)
    for index, run in enumerate(runs):
        stream.read_into(offset + index * step, run)
    out[...] = as_strided(runs.view(out.dtype), out.shape, [inner_span, *inner_strides])
