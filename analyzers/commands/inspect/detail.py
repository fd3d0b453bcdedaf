"""One tensor in depth: an exact second look, in bounded memory."""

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

_LARGEST = 8
_SHARES = {"p001": 0.001, "p01": 0.01, "p05": 0.05, "p25": 0.25, "p50": 0.5}
_SHARES |= {"p75": 0.75, "p95": 0.95, "p99": 0.99, "p999": 0.999}
_DIGIT_BITS = 18  # two passes settle the 35 bits that a float32 fills in a float64
_SIGN = 1 << 63


class _Sight(Struct):
    bins: EqualBins
    grid: Grid
    largest: list[tuple[float, int]]
    """Values with their flat indices, by falling magnitude."""

    def keep_largest(self, candidates: list[tuple[float, int]]) -> None:
        self.largest = heapq.nlargest(_LARGEST, self.largest + candidates, key=lambda pair: abs(pair[0]))


class _Look(Span, frozen=True):
    low: float
    high: float

    def run(self, workspace: Workspace) -> _Sight:
        sight = _Sight(EqualBins(self.low, self.high), Grid(self.tensor.shape, max(-self.low, self.high)), [])
        for start, values in workspace.reader.value_blocks(self.tensor, self.start, self.stop):
            sight.bins.add(values)
            sight.grid.add(start, values)
            found = np.flatnonzero(
                np.abs(values) > (abs(sight.largest[-1][0]) if len(sight.largest) == _LARGEST else -1)
            )
            found = found[np.isfinite(values[found])]
            found = found[np.argsort(-np.abs(values[found]), kind="stable")[:_LARGEST]]
            sight.keep_largest(list(zip(values[found].tolist(), (start + found).tolist(), strict=True)))
        return sight


class _CountDigits(Span, frozen=True):
    prefixes: Array
    shift: int
    bits: int

    def run(self, workspace: Workspace) -> Array:
        counts = np.zeros(len(self.prefixes) << self.bits, np.int64)
        for _, values in workspace.reader.value_blocks(self.tensor, self.start, self.stop):
            count_next_digit(values, self.prefixes, self.shift, self.bits, counts)
        return counts


def measure_detail(tensor: Tensor, stats: Record, pool: Pool) -> TensorDetail:
    if not stats["n"]:
        return TensorDetail(tensor.name, [], {}, [], [], (1, 1))
    significant_bits = 2 * _DIGIT_BITS if tensor.dtype.is_narrow or tensor.dtype.name == "float32" else 64
    pool.expect(tensor.nbytes * (1 + math.ceil(significant_bits / _DIGIT_BITS)))
    sights = pool.map(_Look(tensor, *span, float(stats["min"]), float(stats["max"])) for span in spans_of(tensor))
    whole = next(sights)
    for sight in sights:
        whole.bins.merge(sight.bins)
        whole.grid.merge(sight.grid)
        whole.keep_largest(sight.largest)
    largest = [Element(position(index, tensor.shape), value) for value, index in whole.largest]
    quantiles = _exact_quantiles(tensor, int(stats["n"]), significant_bits, pool)
    return TensorDetail(tensor.name, whole.bins.counts(), quantiles, largest, whole.grid.rms(), whole.grid.cell_shape)


def _exact_quantiles(tensor: Tensor, finite: int, significant_bits: int, pool: Pool) -> dict[str, float]:
    """Radix selection: each pass settles the next digit of every quantile's sortable bit pattern."""
    ranks = {name: max(math.ceil(share * finite), 1) for name, share in _SHARES.items()}
    prefixes = dict.fromkeys(ranks, 0)
    for settled in range(0, significant_bits, _DIGIT_BITS):
        bits, distinct = min(_DIGIT_BITS, significant_bits - settled), sorted(set(prefixes.values()))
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
    sign = _SIGN >> (64 - bits)
    pattern = key ^ (sign if key & sign else 2 * sign - 1)
    return float(np.uint64(pattern << (64 - bits)).view(np.float64))
