"""One tensor in depth: an exact second look, in bounded memory."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tfdebug.analyzers.kernels.jit import Array, Record
from tfdebug.analyzers.measure.grid import Grid
from tfdebug.analyzers.weights.records import Element, TensorDetail
from tfdebug.analyzers.wording import position
from tfdebug.loaders.reader import Reader
from tfdebug.loaders.tensor import Tensor

HISTOGRAM_BINS = 64
_LARGEST = 8
_SHARES = {"p001": 0.001, "p01": 0.01, "p05": 0.05, "p25": 0.25, "p50": 0.5}
_SHARES |= {"p75": 0.75, "p95": 0.95, "p99": 0.99, "p999": 0.999}
_DIGIT_BITS = 20  # of a value's sortable form, settled in one pass


def look_closely(tensor: Tensor, figures: Record, reader: Reader) -> TensorDetail:
    low, high = float(figures["min"]), float(figures["max"])
    grid = Grid(tensor.shape, max(-low, high))
    if not figures["n"]:
        return TensorDetail(tensor.name, [], {}, [], [], grid.cell_shape)
    histogram = np.zeros(HISTOGRAM_BINS, np.int64)
    top_values, top_indices = np.empty(0), np.empty(0, np.int64)
    for start, values in reader.value_blocks(tensor):
        grid.add(start, values)
        histogram += equal_bins(values, low, high)
        floor = abs(top_values[-1]) if len(top_values) == _LARGEST else -1
        candidates = np.flatnonzero(np.isfinite(values) & (np.abs(values) > floor))
        top_values, top_indices = np.append(top_values, values[candidates]), np.append(top_indices, start + candidates)
        order = np.argsort(-np.abs(top_values), kind="stable")[:_LARGEST]
        top_values, top_indices = top_values[order], top_indices[order]
    largest = [
        Element(position(i, tensor.shape), v) for i, v in zip(top_indices.tolist(), top_values.tolist(), strict=True)
    ]
    quantiles = _exact_quantiles(tensor, int(figures["n"]), reader)
    return TensorDetail(tensor.name, histogram.tolist(), quantiles, largest, grid.rms(), grid.cell_shape)


def equal_bins(values: NDArray[np.float64], low: float, high: float) -> NDArray[np.intp]:
    """Counts the finite values. Halving first keeps the widest range of a float64 from overflowing."""
    finite = values[np.isfinite(values)]
    places = (finite / 2 - low / 2) / (high / 2 - low / 2 or 1) * HISTOGRAM_BINS
    return np.bincount(np.clip(places, 0, HISTOGRAM_BINS - 1).astype(np.intp), minlength=HISTOGRAM_BINS)


def _exact_quantiles(tensor: Tensor, finite: int, reader: Reader) -> dict[str, float]:
    """Radix selection: each pass settles the next digits of every quantile's sortable bit pattern."""
    width = 32 if tensor.dtype.is_narrow or tensor.dtype.name == "float32" else 64
    ranks = {name: max(math.ceil(share * finite), 1) for name, share in _SHARES.items()}
    prefixes = dict.fromkeys(ranks, 0)
    for settled in range(0, width, _DIGIT_BITS):
        bits = min(_DIGIT_BITS, width - settled)
        counts = {prefix: np.zeros(2**bits, np.int64) for prefix in set(prefixes.values())}
        for keys in _sortable_blocks(tensor, width, reader):
            keys >>= width - settled - bits
            leading = keys >> bits
            for prefix, tally in counts.items():
                np.add.at(tally, keys[leading == prefix] & (2**bits - 1), 1)
        for name, prefix in prefixes.items():
            cumulative = np.cumsum(counts[prefix])
            digit = int(np.searchsorted(cumulative, ranks[name]))
            ranks[name] -= int(cumulative[digit - 1]) if digit else 0
            prefixes[name] = prefix << bits | min(digit, 2**bits - 1)
    sign = 1 << (width - 1)
    patterns = [prefix ^ (sign if prefix & sign else 2 * sign - 1) for prefix in prefixes.values()]
    return dict(zip(prefixes, np.array(patterns, f"u{width // 8}").view(f"f{width // 8}").tolist(), strict=True))


def _sortable_blocks(tensor: Tensor, width: int, reader: Reader) -> Iterator[Array]:
    """The finite values as unsigned integers that sort in the same order."""
    unsigned = np.dtype(f"u{width // 8}")
    sign = unsigned.type(1 << (width - 1))
    for _, values in reader.value_blocks(tensor):
        patterns = values[np.isfinite(values)].astype(f"f{width // 8}").view(unsigned)
        yield np.where(patterns & sign, ~patterns, patterns | sign)
