"""Measures one pair in depth: both histograms, and where the change lies."""

import numpy as np

from tfdebug.analyzers.commands.compare.report import ChangeDetail
from tfdebug.analyzers.compute.measure.bins import EqualBins, Grid
from tfdebug.analyzers.compute.measure.differences import Operands
from tfdebug.analyzers.compute.measure.scan import measure
from tfdebug.analyzers.compute.measure.tasks import Span, spans_of
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.compute.read_ahead import Reads
from tfdebug.analyzers.compute.tasks import Workspace
from tfdebug.loaders.tensors.dtypes import to_float64
from tfdebug.loaders.tensors.tensor import Tensor


class _MeasureSpan(Span, frozen=True):
    """A task that returns, for one span, A's histogram, B's histogram and the RMS grid of B − A."""

    other: Tensor
    low: float
    high: float
    largest_change: float

    @property
    def reads(self) -> Reads:
        return [(tensor, self.start, self.stop) for tensor in (self.tensor, self.other)]

    def run(self, workspace: Workspace) -> tuple[EqualBins, EqualBins, Grid]:
        bins_a, bins_b = EqualBins(self.low, self.high), EqualBins(self.low, self.high)
        grid = Grid(self.tensor.shape, self.largest_change)
        for start, stored_a, stored_b in workspace.paired_blocks(self.tensor, self.other, self.start, self.stop):
            a, b = to_float64(stored_a, self.tensor.dtype), to_float64(stored_b, self.other.dtype)
            bins_a.add(a)
            bins_b.add(b)
            with np.errstate(invalid="ignore", over="ignore"):
                grid.add(start, np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, b - a))
        return bins_a, bins_b, grid


def measure_detail(operands: Operands, largest_change: float, pool: Pool) -> ChangeDetail | None:
    """Returns both histograms and the RMS grid of the change; None if neither side has a finite value."""
    a, b = operands
    stats = measure(operands, pool).stats
    if not stats["n"].any():
        return None
    low, high = float(np.nanmin(stats["min"])), float(np.nanmax(stats["max"]))
    pool.expect(a.nbytes)
    spans = pool.map(_MeasureSpan(a, *span, b, low, high, largest_change) for span in spans_of(a, b))
    bins_a, bins_b, grid = next(spans)
    for more_a, more_b, more_grid in spans:
        bins_a.merge(more_a)
        bins_b.merge(more_b)
        grid.merge(more_grid)
    return ChangeDetail(
        name=a.name,
        low=low,
        high=high,
        histogram_a=bins_a.counts(),
        histogram_b=bins_b.counts(),
        block_rms=grid.rms(),
        block_shape=grid.cell_shape,
    )
