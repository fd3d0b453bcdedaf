"""Counts bit patterns. A narrow type's key is its whole pattern; a wide type's is its leading bits."""

import math

import numpy as np

from tfdebug.analyzers.compute.jit.declarations import helper
from tfdebug.analyzers.compute.jit.intrinsics import load_word
from tfdebug.analyzers.compute.jit.kernel import kernel
from tfdebug.analyzers.compute.kernels.records import (
    KEY_BITS,
    KEY_GROUP_BITS,
    Scratches,
)
from tfdebug.loaders.tensors.dtypes import Array, Record

_Keys = tuple[np.uint64, np.uint64, np.uint64, np.uint64]


@helper
def _key(bits: Array, at: int) -> np.uint64:
    return np.uint64(bits[np.uint64(at)]) >> np.uint64(64 - KEY_BITS if bits.itemsize == 8 else 8 * bits.itemsize - 16)


@helper
def count_one(bits: Array, at: int, counts: Array) -> None:
    counts[_key(bits, at)] += 1


@helper
def count_eight(bits: Array, at: int, stride: int, counts: Array) -> None:
    """Counts two runs of four patterns, `stride` apart.

    All are loaded before any is counted. Where a load must wait for the address of every earlier store, as it does on
    hosts that guard against Spectre v4, that is several times faster than one at a time.
    """
    first, second = _four_keys(bits, at), _four_keys(bits, at + stride)
    _count_four(first, counts)
    _count_four(second, counts)


@helper
def count_sixteen(bits: Array, at: int, stride: int, counts: Array) -> None:
    """Counts four runs of four patterns, `stride` apart."""
    if bits.itemsize > 2:  # their keys would not fit in the registers
        count_eight(bits, at, stride, counts)
        count_eight(bits, at + 2 * stride, stride, counts)
    else:
        first, second = _four_keys(bits, at), _four_keys(bits, at + stride)
        third, fourth = _four_keys(bits, at + 2 * stride), _four_keys(bits, at + 3 * stride)
        _count_four(first, counts)
        _count_four(second, counts)
        _count_four(third, counts)
        _count_four(fourth, counts)


@helper
def _count_four(keys: _Keys, counts: Array) -> None:
    counts[keys[0]] += 1
    counts[keys[1]] += 1
    counts[keys[2]] += 1
    counts[keys[3]] += 1


@helper
def _four_keys(bits: Array, at: int) -> _Keys:
    if bits.itemsize > 2:
        return _key(bits, at), _key(bits, at + 1), _key(bits, at + 2), _key(bits, at + 3)
    word, mask = load_word(bits, at), np.uint64(0xFFFF)
    return word & mask, word >> np.uint64(16) & mask, word >> np.uint64(32) & mask, word >> np.uint64(48)


@helper
def count_keys(bits: Array, counts: Array) -> None:
    """Adds each bit pattern to the histogram, under its key."""
    whole = len(bits) & -8
    for i in range(0, whole, 8):
        count_eight(bits, i, 4, counts)
    for i in range(whole, len(bits)):
        count_one(bits, i, counts)


@helper
def mark_groups_of(bits: Array, touched: Array) -> None:
    """Marks the groups of bins that these patterns fall in. For a small tensor, that beats a look at every bin."""
    for i in range(len(bits)):
        touched[_key(bits, i) >> np.uint64(KEY_GROUP_BITS)] = 1


@helper
def mark_occupied_groups(scratch: Record, key_count: int) -> None:
    """Marks the groups of bins that hold a count, by a look at every bin."""
    for group in range(max(key_count >> KEY_GROUP_BITS, 1)):
        bins = scratch["counts"][group << KEY_GROUP_BITS :]
        occupied = np.uint32(0)
        for i in range(1 << KEY_GROUP_BITS):
            occupied = np.uint32(occupied | bins[i])
        scratch["touched"][group] = occupied != 0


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


@kernel()
def drain(scratches: Scratches, key_count: int) -> int:
    """Empties a piece's histogram into `keys` and `key_counts`, and returns the number of occupied bins."""
    mark_occupied_groups(scratches[0], key_count)
    return drain_marked(scratches[0], key_count)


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
