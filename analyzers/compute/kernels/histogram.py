"""Counts bit patterns. A narrow type's key is its whole pattern; a wide type's is its leading bits."""

import math

import numpy as np

from tfdebug.analyzers.compute.kernels.decode import FLOAT32, FLOAT64
from tfdebug.analyzers.compute.kernels.jit import helper, kernel
from tfdebug.analyzers.compute.kernels.records import KEY_BITS, KEY_GROUP_BITS
from tfdebug.loaders.tensors.dtypes import Array, Record


@helper
def _key_shift(encoding: int) -> np.uint64:
    return np.uint64(64 - KEY_BITS if encoding == FLOAT64 else 16 if encoding == FLOAT32 else 0)


@helper
def count_keys(bits: Array, encoding: int, counts: Array) -> None:
    """Adds each bit pattern to the histogram, under its key."""
    if encoding < FLOAT32:
        _count_shifted(bits, np.uint64(0), counts)  # a constant, so that the hottest loop has no shift
    else:
        _count_shifted(bits, _key_shift(encoding), counts)


@helper
def _count_shifted(bits: Array, shift: np.uint64, counts: Array) -> None:
    for i in range(len(bits)):
        counts[np.uint64(bits[i]) >> shift] += 1


@helper
def mark_groups_of(bits: Array, encoding: int, touched: Array) -> None:
    """Marks the groups of bins that these patterns fall in. For a small tensor, that beats a look at every bin."""
    shift = _key_shift(encoding) + np.uint64(KEY_GROUP_BITS)
    for i in range(len(bits)):
        touched[np.uint64(bits[i]) >> shift] = 1


@helper
def drain_marked(scratch: Record, key_count: int) -> int:
    """Moves the occupied bins of the marked groups to `keys` and `key_counts`, and returns their number."""
    counts, touched, keys, key_counts = scratch["counts"], scratch["touched"], scratch["keys"], scratch["key_counts"]
    found = np.uint64(0)
    for group in range((key_count >> KEY_GROUP_BITS) + (key_count < 1 << KEY_GROUP_BITS)):
        if touched[group]:
            touched[group] = 0
            bins = counts[group << KEY_GROUP_BITS :]
            for i in range(1 << KEY_GROUP_BITS):
                keys[found], key_counts[found] = (group << KEY_GROUP_BITS) + i, bins[i]
                found += np.uint64(bins[i] != 0)
                bins[i] = 0
    return int(np.int64(found))


@kernel
def drain(scratches: Array, key_count: int) -> int:
    """Empties a piece's histogram into `keys` and `key_counts`, and returns the number of occupied bins."""
    scratch = scratches[0]
    for group in range(max(key_count >> KEY_GROUP_BITS, 1)):
        bins = scratch["counts"][group << KEY_GROUP_BITS :]
        occupied = np.uint32(0)
        for i in range(1 << KEY_GROUP_BITS):
            occupied = np.uint32(occupied | bins[i])
        scratch["touched"][group] = occupied != 0
    return drain_marked(scratch, key_count)


@helper
def sort_finite_bins(keys: Array, counts: Array, table: Array, values: Array, weights: Array) -> int:
    """Lists the finite bins by ascending value. Keys ascend, and in every dtype each sign is monotonic in them."""
    negatives = _append_bins(keys, counts, table, -1.0, values, weights)
    if negatives > 1 and values[0] > values[negatives - 1]:
        for low in range(negatives // 2):
            high = negatives - 1 - low
            values[low], values[high] = values[high], values[low]
            weights[low], weights[high] = weights[high], weights[low]
    return negatives + _append_bins(keys, counts, table, 1.0, values[negatives:], weights[negatives:])


@helper
def _append_bins(keys: Array, counts: Array, table: Array, sign: float, values: Array, weights: Array) -> int:
    found = 0
    for i in range(len(keys)):
        value = table[np.uint64(keys[i])]
        if math.isfinite(value) and math.copysign(1.0, value) == sign:
            values[found], weights[found] = value, counts[i]
            found += 1
    return found
