"""Measures one tensor in depth, with exact extra passes in bounded memory."""

import heapq
import math

import numpy as np
from msgspec import Struct

from tfdebug.analyzers.commands.inspect.report import Element, TensorDetail
from tfdebug.analyzers.compute.kernels.detail import count_next_digit
from tfdebug.analyzers.compute.measure.bins import EqualBins, Grid
from tfdebug.analyzers.compute.measure.tasks import Span, spans_of
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.compute.tasks import Workspace
from tfdebug.analyzers.core.wording import position
from tfdebug.loaders.tensors.dtypes import Array, Record
from tfdebug.loaders.tensors.tensor import Tensor

_MAX_LARGEST_VALUES = 8
_QUANTILES = {"p001": 0.001, "p01": 0.01, "p05": 0.05, "p25": 0.25, "p50": 0.5}
_QUANTILES |= {"p75": 0.75, "p95": 0.95, "p99": 0.99, "p999": 0.999}
_DIGIT_BITS = 18  # two passes settle the 35 bits that a float32 fills in a float64
_SIGN = 1 << 63


class _SpanDetail(Struct):
    """The histogram, the RMS grid and the largest values of a span of the tensor."""

    bins: EqualBins
    grid: Grid
    largest: list[tuple[float, int]]
    """The largest values with their flat indices, by falling magnitude."""

    def keep_largest(self, candidates: list[tuple[float, int]]) -> None:
        self.largest = heapq.nlargest(_MAX_LARGEST_VALUES, self.largest + candidates, key=lambda pair: abs(pair[0]))


class _MeasureSpan(Span, frozen=True):
    """A task that measures one span. `low` and `high` are the whole tensor's minimum and maximum."""

    low: float
    high: float

    def run(self, workspace: Workspace) -> _SpanDetail:
        detail = _SpanDetail(EqualBins(self.low, self.high), Grid(self.tensor.shape, max(-self.low, self.high)), [])
        for start, values in workspace.reader.value_blocks(self.tensor, self.start, self.stop):
            detail.bins.add(values)
            detail.grid.add(start, values)
            threshold = abs(detail.largest[-1][0]) if len(detail.largest) == _MAX_LARGEST_VALUES else -1
            found = np.flatnonzero(np.abs(values) > threshold)
            found = found[np.isfinite(values[found])]
            found = found[np.argsort(-np.abs(values[found]), kind="stable")[:_MAX_LARGEST_VALUES]]
            detail.keep_largest(list(zip(values[found].tolist(), (start + found).tolist(), strict=True)))
        return detail


class _CountDigits(Span, frozen=True):
    """A task that counts, for each prefix of a bit pattern, the span's values by their next digit."""

    prefixes: Array
    shift: int
    bits: int

    def run(self, workspace: Workspace) -> Array:
        counts = np.zeros(len(self.prefixes) << self.bits, np.int64)
        for _, values in workspace.reader.value_blocks(self.tensor, self.start, self.stop):
            count_next_digit(values, self.prefixes, self.shift, self.bits, counts)
        return counts


def measure_detail(tensor: Tensor, stats: Record, pool: Pool) -> TensorDetail:
    """Returns a tensor's histogram, exact quantiles, largest values and RMS grid. `stats` are from the first pass."""
    if not stats["n"]:
        return TensorDetail(name=tensor.name, histogram=[], quantiles={}, largest=[], block_rms=[], block_shape=(1, 1))
    significant_bits = 2 * _DIGIT_BITS if tensor.dtype.is_narrow or tensor.dtype.name == "float32" else 64
    pool.expect(tensor.nbytes * (1 + math.ceil(significant_bits / _DIGIT_BITS)))
    details = pool.map(
        _MeasureSpan(tensor, *span, float(stats["min"]), float(stats["max"])) for span in spans_of(tensor)
    )
    total = next(details)
    for detail in details:
        total.bins.merge(detail.bins)
        total.grid.merge(detail.grid)
        total.keep_largest(detail.largest)
    largest = [Element(position(index, tensor.shape), value) for value, index in total.largest]
    quantiles = _exact_quantiles(tensor, int(stats["n"]), significant_bits, pool)
    return TensorDetail(
        name=tensor.name,
        histogram=total.bins.counts(),
        quantiles=quantiles,
        largest=largest,
        block_rms=total.grid.rms(),
        block_shape=total.grid.cell_shape,
    )


def _exact_quantiles(tensor: Tensor, finite: int, significant_bits: int, pool: Pool) -> dict[str, float]:
    """Finds the quantiles by radix selection: each pass settles the next digit of their sortable bit patterns."""
    ranks = {name: max(math.ceil(share * finite), 1) for name, share in _QUANTILES.items()}
    prefixes = dict.fromkeys(ranks, 0)
    for settled in range(0, significant_bits, _DIGIT_BITS):
        bits = min(_DIGIT_BITS, significant_bits - settled)
        distinct = sorted(set(prefixes.values()))
        tasks = (
            _CountDigits(tensor, *span, np.array(distinct, np.uint64), 64 - settled - bits, bits)
            for span in spans_of(tensor)
        )
        counts = np.zeros((len(distinct), 2**bits), np.int64)
        for piece in pool.map(tasks, result_bytes=lambda task: 8 * len(task.prefixes) << task.bits):
            counts += piece.reshape(counts.shape)
        for name, prefix in prefixes.items():
            cumulative = np.cumsum(counts[distinct.index(prefix)])
            digit = min(int(np.searchsorted(cumulative, ranks[name])), 2**bits - 1)
            ranks[name] -= int(cumulative[digit - 1]) if digit else 0
            prefixes[name] = prefix << bits | digit
    return {name: _value_of(prefix, significant_bits) for name, prefix in prefixes.items()}


def _value_of(key: int, bits: int) -> float:
    """Converts the leading `bits` of a sortable bit pattern back to a float."""
    sign = _SIGN >> (64 - bits)
    pattern = key ^ (sign if key & sign else 2 * sign - 1)
    return float(np.uint64(pattern << (64 - bits)).view(np.float64))
