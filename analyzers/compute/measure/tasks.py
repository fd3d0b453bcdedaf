"""The units of measuring: a batch of whole tensors, a piece of a larger one, and all of its pieces."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import prod

import numpy as np
from msgspec import Struct

from tfdebug.analyzers.compute.kernels.accumulate import accumulate_block, merge_partial_stats
from tfdebug.analyzers.compute.kernels.final_stats import finish_tensor, measure_batch
from tfdebug.analyzers.compute.kernels.histogram import drain
from tfdebug.analyzers.compute.kernels.records import ENTROPY_BINS, PLAN, SMALL_TENSOR, STATS
from tfdebug.analyzers.compute.measure.dtype_dispatch import kernel_dtype
from tfdebug.analyzers.compute.read_ahead import Reads, whole_reads
from tfdebug.analyzers.compute.tasks import Workspace
from tfdebug.loaders.io.sources import LocalFile
from tfdebug.loaders.tensors.dtypes import Array
from tfdebug.loaders.tensors.tensor import Shape, Tensor

PIECE = 2**23
"""The elements in a piece. A constant, so that no statistic depends on the number of threads."""

LONG_READ_BYTES = 2**22
"""The bytes for one call of a kernel, where they need no copy. Between calls a thread waits for the GIL."""

MAX_ROWS, MAX_COLUMNS = 2**22, 2**19
"""The limits on the vectors of norms, which keep to the memory bound. The largest vocabularies have 2**18 rows."""


class Settings(Struct, frozen=True):
    """What the caller sets of a kernel's plan; `PLAN` explains the fields."""

    scale: float = 1.0
    low: float = 0.0
    high: float = 0.0
    overflow_above: float = 0.0
    flush_up_to: float = 0.0

    def plan(self, tensor: Tensor) -> Array:
        """Returns the kernel's plan for this tensor, as an array of one."""
        limits = (self.low, self.high, self.overflow_above, self.flush_up_to)
        return np.array([(kernel_dtype(tensor.dtype).encoding, row_width(tensor.shape), self.scale, *limits)], PLAN)


@lru_cache(maxsize=4096)
def row_width(shape: Shape) -> int:
    """Returns the elements in a row, or 0 if the tensor gets no row and column norms.

    Rows run along the first axis. Where that makes them too long (experts stacked in one tensor), the first two axes
    count as one, and so on.
    """
    axes = [size for size in shape if size != 1]
    for split in range(1, len(axes)):
        if 0 < prod(axes[split:]) <= MAX_COLUMNS and 0 < prod(axes[:split]) <= MAX_ROWS:
            return prod(axes[split:])
    return 0


def takes_long_reads(tensor: Tensor) -> bool:
    """Whether the kernels take its bytes as a local file has them. Else each read is copied, and must stay short."""
    box = tensor.plain_box
    return box is not None and isinstance(box.source, LocalFile) and kernel_dtype(tensor.dtype).is_taken_as_stored


def fits_in_batch(tensor: Tensor) -> bool:
    """Whether one read holds the tensor, and the scratch its norms."""
    if (count := prod(tensor.shape)) <= SMALL_TENSOR:
        return True
    width = row_width(tensor.shape)
    has_few_norms = width == 0 or max(width, count // width) <= SMALL_TENSOR
    return has_few_norms and tensor.nbytes <= LONG_READ_BYTES and takes_long_reads(tensor)


class Batch(Struct, frozen=True):
    """A task that measures whole tensors of one dtype, in one call."""

    tensors: Sequence[Tensor]
    settings: Settings
    nbytes: int

    @property
    def reads(self) -> Reads:
        return whole_reads(self.tensors)

    def run(self, workspace: Workspace) -> Array:
        dtype = kernel_dtype(self.tensors[0].dtype)
        bits = dtype.bits(workspace.reader.read_together(self.tensors))
        counts = np.array([prod(tensor.shape) for tensor in self.tensors], np.int64)
        widths = np.array([row_width(tensor.shape) for tensor in self.tensors], np.int64)
        stats = np.zeros(len(counts), STATS)
        plan = self.settings.plan(self.tensors[0])
        measure_batch(bits, counts, widths, plan, dtype.table, dtype.new_tile(), workspace.scratch, stats)
        return stats


class PartialStats(Struct):
    """The counts and sums of one range of a tensor. Those of neighbouring ranges merge."""

    stats: Array
    keys: Array
    key_counts: Array
    equal_bins: Array
    first_row: int
    rows: Array
    """Each row's sum of squares. `columns` holds each column's."""
    columns: Array


class Span(Struct, frozen=True):
    """The base of every task that reads a range of one tensor."""

    tensor: Tensor
    start: int
    stop: int

    @property
    def reads(self) -> Reads:
        return [(self.tensor, self.start, self.stop)]

    @property
    def nbytes(self) -> int:
        return (self.stop - self.start) * self.tensor.dtype.bits // 8


def spans_of(*tensors: Tensor) -> list[tuple[int, int]]:
    """Returns the ranges of the tasks that cover these tensors of one size. A compressed one is read in one go."""
    count = tensors[0].count
    sequential = any(box.source.sequential for tensor in tensors for box in tensor.boxes)
    step = max(count, 1) if sequential else PIECE
    return [(start, min(start + step, count)) for start in range(0, count, step)]


class Pieces(Span, frozen=True):
    """A task that measures consecutive pieces: one, unless the source can only be read from start to end."""

    settings: Settings

    @property
    def result_bytes(self) -> int:
        width = row_width(self.tensor.shape)
        if not width:
            return 0
        rows = (self.stop - self.start) // width
        return 8 * (width + rows)

    def run(self, workspace: Workspace) -> PartialStats:
        if self.stop - self.start <= PIECE:
            return self._measure_piece(self.start, self.stop, workspace)
        starts = range(self.start, self.stop, PIECE)
        return merge(self.tensor, (self._measure_piece(at, min(at + PIECE, self.stop), workspace) for at in starts))

    def _measure_piece(self, start: int, stop: int, workspace: Workspace) -> PartialStats:
        dtype = kernel_dtype(self.tensor.dtype)
        plan = self.settings.plan(self.tensor)
        width = row_width(self.tensor.shape)
        table = dtype.table
        tile = dtype.new_tile()
        scratch = workspace.scratch
        stats = np.zeros(1, STATS)
        first_row = start // width if width else 0
        row_count = (stop - 1) // width + 1 - first_row if width else 0
        rows, columns = np.zeros(row_count), np.zeros(width)
        scratch["equal_bins"] = 0
        add_block = accumulate_block.partial(plan, table, tile, scratch, rows, columns, stats, first_row)
        step = LONG_READ_BYTES // self.tensor.dtype.itemsize if takes_long_reads(self.tensor) else None
        try:
            for at, stored in workspace.reader.blocks(self.tensor, start, stop, step):
                add_block(at, dtype.bits(stored))
        finally:  # a failed read must not leave counts for the next tensor
            found = drain(scratch, len(table))
        keys, key_counts = scratch["keys"][0, :found].copy(), scratch["key_counts"][0, :found].copy()
        return PartialStats(stats, keys, key_counts, scratch["equal_bins"][0].copy(), first_row, rows, columns)


class Whole(Span, frozen=True):
    """A task that measures a whole tensor.

    It returns only the final statistics, a hundredth the size of partial ones.
    """

    settings: Settings

    @property
    def result_bytes(self) -> int:
        return STATS.itemsize

    def run(self, workspace: Workspace) -> Array:
        partial = Pieces(self.tensor, self.start, self.stop, self.settings).run(workspace)
        return finish(self.tensor, partial, self.settings, workspace)


def merge(tensor: Tensor, partials: Iterable[PartialStats]) -> PartialStats:
    """Joins the partial statistics of all of a tensor's pieces, which come in order."""
    width = row_width(tensor.shape)
    stats, equal_bins = np.zeros(1, STATS), np.zeros(ENTROPY_BINS)
    counts = np.zeros(len(kernel_dtype(tensor.dtype).table), np.int64)
    rows, columns = np.zeros(tensor.count // width if width else 0), np.zeros(width)
    for piece in partials:
        merge_partial_stats(stats, piece.stats)
        counts[piece.keys] += piece.key_counts
        equal_bins += piece.equal_bins
        with np.errstate(over="ignore"):  # huge float64 values; the tensor is measured again, scaled
            rows[piece.first_row : piece.first_row + len(piece.rows)] += piece.rows
            columns += piece.columns
    keys = np.flatnonzero(counts > 0)
    return PartialStats(stats, keys, counts[keys], equal_bins, 0, rows, columns)


def finish(tensor: Tensor, partial: PartialStats, settings: Settings, workspace: Workspace) -> Array:
    """Returns the final statistics of a whole tensor, as an array of one."""
    scratch = workspace.scratch
    plan = settings.plan(tensor)
    table = kernel_dtype(tensor.dtype).table
    scratch["equal_bins"] = partial.equal_bins
    finish_tensor(partial.keys, partial.key_counts, plan, table, scratch, partial.rows, partial.columns, partial.stats)
    return partial.stats
