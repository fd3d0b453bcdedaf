"""Streams a folder's files to the disk, on the pool's threads and in bounded memory."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from msgspec import Struct

from tfdebug.analyzers.common.export.layout import OutputFile
from tfdebug.analyzers.compute.casting import Cast
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.compute.read_ahead import Reads
from tfdebug.analyzers.compute.tasks import Workspace
from tfdebug.loaders.io import posix
from tfdebug.loaders.tensors.decoded import Decoded
from tfdebug.loaders.tensors.dtypes import Array
from tfdebug.loaders.tensors.tensor import Tensor

_TASK_BYTES = 2**24
"""What one task writes. The disk starts on it while the next is read, and Ctrl-C waits for no more than this."""


class _Write(Struct, frozen=True):
    """Writes ranges of tensors end to end, from an offset of a file that exists. Without a file, it only reads."""

    path: Path | None
    offset: int
    ranges: Reads

    @property
    def nbytes(self) -> int:
        return sum((stop - start) * tensor.dtype.bits // 8 for tensor, start, stop in self.ranges)

    @property
    def reads(self) -> Reads:
        return [(_before_cast(tensor), start, stop) for tensor, start, stop in self.ranges]

    def run(self, workspace: Workspace) -> None:
        blocks = (
            _packed(block, tensor.dtype.bits)
            for tensor, start, stop in self.ranges
            for _, block in workspace.reader.blocks(tensor, start, stop)
        )
        if self.path is None:
            for _ in blocks:
                pass
            return
        # Each task opens the file itself, since after Ctrl-C it may outlive whoever made the file.
        with open(self.path, "r+b") as file:
            file.seek(self.offset)
            file.writelines(block.data for block in blocks)
            file.flush()
            posix.start_writing_out(file.fileno(), self.offset, self.nbytes)


def write_files(files: Sequence[OutputFile], folder: Path, pool: Pool) -> None:
    """Writes the files into an empty folder, and returns once the disk has them."""
    for file in files:
        (path := folder / file.path).parent.mkdir(parents=True, exist_ok=True)
        path.touch(exist_ok=False)
    _run([task for file in files for task in _tasks(folder / file.path, file.contents)], pool)
    for file in files:
        with open(folder / file.path, "r+b") as written:
            os.fsync(written.fileno())


def try_casts(files: Sequence[OutputFile], pool: Pool) -> None:
    """Reads the tensors that are cast, which raises as writing them would if a value overflows."""
    _run(list(_tasks(None, [t for file in files for t in file.contents if _before_cast(t) is not t])), pool)


def _run(tasks: Sequence[_Write], pool: Pool) -> None:
    pool.expect(sum(task.nbytes for task in tasks))
    for _ in pool.map(tasks):
        pass


def _tasks(path: Path | None, tensors: Sequence[Tensor]) -> Iterator[_Write]:
    """Cuts a file's contents into tasks. Small tensors share one, and a compressed stream is never cut."""
    ranges: Reads = []
    offset = size = 0
    for tensor in tensors:
        is_stream = any(box.source.sequential for box in _before_cast(tensor).boxes)
        step = max(tensor.count, 1) if is_stream else _TASK_BYTES // tensor.dtype.itemsize
        for start in range(0, tensor.count, step):
            ranges.append((tensor, start, stop := min(start + step, tensor.count)))
            size += (stop - start) * tensor.dtype.bits // 8
            if size >= _TASK_BYTES:
                yield _Write(path, offset, ranges)
                ranges, offset, size = [], offset + size, 0
    if ranges:
        yield _Write(path, offset, ranges)


def _before_cast(tensor: Tensor) -> Tensor:
    source = tensor.boxes[0].source if tensor.boxes else None
    return source.decoder.tensor if isinstance(source, Decoded) and isinstance(source.decoder, Cast) else tensor


def _packed(block: Array, bits: int) -> Array:
    """Returns a block's bytes as a file stores them. Elements of under 8 bits are read as a byte each."""
    if bits >= 8:
        return block.view(np.uint8)
    return np.packbits(np.unpackbits(block[:, None], axis=1, count=bits, bitorder="little"), bitorder="little")
