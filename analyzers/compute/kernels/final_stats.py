"""Turns a tensor's sums, histogram and norms into its final statistics."""

import math

import numpy as np

from tfdebug.analyzers.compute.jit.declarations import helper, summing_helper
from tfdebug.analyzers.compute.jit.kernel import kernel
from tfdebug.analyzers.compute.kernels.accumulate import accumulate, bin_position, count_equal_bins
from tfdebug.analyzers.compute.kernels.decode import FLOAT32, FLOAT64
from tfdebug.analyzers.compute.kernels.histogram import (
    drain_marked,
    mark_groups_of,
    mark_occupied_groups,
    sort_finite_bins,
)
from tfdebug.analyzers.compute.kernels.records import (
    ENTROPY_BINS,
    KEY_BITS,
    PROFILE_BINS,
    PROFILE_REACH,
    QUANTILES,
    SMALL_TENSOR,
    WIDTHS,
    Floats,
    Integers,
    Plans,
    Scratches,
    Stats,
)
from tfdebug.loaders.tensors.dtypes import Array, Record

DEAD_NORM = 1e-6
"""The share of the typical norm below which a row or column is dead. Decayed weights near zero but never reach it."""

_SHARES = np.array(QUANTILES)  # indexing a tuple could raise

_FEW_OUTLIERS = 32
"""How many values may lie above the bulk of a small tensor, where 1% is too few to hold a burst of damage."""


@kernel(*WIDTHS)
def measure_batch(
    bits: Array,
    counts: Integers,
    widths: Integers,
    plans: Plans,
    table: Floats,
    tile: Array,
    scratches: Scratches,
    stats: Stats,
) -> None:
    """Measures tensors that lie end to end in `bits`, from start to finish."""
    plan, scratch, end = plans[0], scratches[0], 0
    for index in range(len(counts)):
        codes = bits[end : end + counts[index]]
        end += len(codes)
        width = plan["width"] = widths[index]
        rows, columns = scratch["rows"][: len(codes) // width if width else 0], scratch["columns"][:width]
        rows[:], columns[:], scratch["equal_bins"][:] = 0.0, 0.0, 0.0
        accumulate(codes, 0, plan, table, tile, scratch, rows, columns, stats[index])
        if len(codes) > SMALL_TENSOR:
            mark_occupied_groups(scratch, len(table))
        else:
            mark_groups_of(codes, scratch["touched"])
            if codes.itemsize > 2:
                count_equal_bins(codes, stats[index]["min"], stats[index]["max"], 1.0, scratch["equal_bins"])
        found = drain_marked(scratch, len(table))
        keys, key_counts = scratch["keys"][:found], scratch["key_counts"][:found]
        _finish(keys, key_counts, plan, table, scratch, rows, columns, stats[index])


@kernel()
def finish_tensor(
    keys: Integers,
    key_counts: Integers,
    plans: Plans,
    table: Floats,
    scratches: Scratches,
    rows: Floats,
    columns: Floats,
    stats: Stats,
) -> None:
    """Fills in the final statistics of one tensor whose pieces are all merged.

    The scratch's equal bins hold the exact counts, or zeros to have them taken from the histogram.
    """
    _finish(keys, key_counts, plans[0], table, scratches[0], rows, columns, stats[0])


@helper
def _finish(
    keys: Array,
    key_counts: Array,
    plan: Record,
    table: Array,
    scratch: Record,
    rows: Array,
    columns: Array,
    stats: Record,
) -> None:
    found = stats["distinct"] = sort_finite_bins(keys, key_counts, table, scratch["values"], scratch["weights"])
    values, weights, scale = scratch["values"][:found], scratch["weights"][:found], plan["scale"]
    _summarise_norms(rows, scale, stats["rows"])
    _summarise_norms(columns, scale, stats["columns"])
    if found == 0:
        _leave_undefined(stats)
        return
    if plan["encoding"] < FLOAT32:
        _moments_from_bins(values, weights, stats)
    _derive_from_moments(stats, scale)
    _find_quantiles(values, weights, stats)
    _measure_tail(values, weights, stats)
    for i in range(found):
        stats["tallest_bin"] = max(stats["tallest_bin"], weights[i] if values[i] != 0 else 0.0)
    _measure_shape(values, weights, plan, scratch, stats)


@helper
def _leave_undefined(stats: Record) -> None:
    stats["min"] = stats["max"] = stats["mean"] = stats["std"] = stats["l2"] = stats["rms"] = math.nan
    stats["skewness"] = stats["kurtosis"] = stats["entropy"] = stats["bulk"] = math.nan
    stats["quantiles"][:] = math.nan


@helper
def _moments_from_bins(values: Array, weights: Array, stats: Record) -> None:
    n = stats["n"] = float(stats["count"] - stats["nan"] - stats["inf"])
    mean = stats["mean"] = _weighted_sums(values, weights, 0.0)[0] / n
    _, stats["m2"], stats["m3"], stats["m4"], zeros = _weighted_sums(values, weights, mean)
    stats["zeros"] = int(zeros)


@summing_helper
def _weighted_sums(values: Array, weights: Array, centre: float) -> tuple[float, float, float, float, float]:
    s1 = s2 = s3 = s4 = zeros = 0.0
    for i in range(len(values)):
        d, weight = values[i] - centre, weights[i]
        square = weight * d * d
        s1, s2, s3, s4 = s1 + weight * d, s2 + square, s3 + square * d, s4 + square * d * d
        zeros += weight if values[i] == 0 else 0.0
    return s1, s2, s3, s4, zeros


@helper
def _derive_from_moments(stats: Record, scale: float) -> None:
    n, mean, variance = stats["n"], stats["mean"], stats["m2"] / stats["n"]
    if stats["min"] == stats["max"]:
        mean, variance = stats["min"] * scale, 0.0
    std, rms = math.sqrt(variance), math.sqrt(variance + mean * mean)
    stats["skewness"] = stats["m3"] / n / (variance * std) if variance else math.nan
    stats["kurtosis"] = stats["m4"] / n / (variance * variance) - 3 if variance else math.nan
    stats["mean"], stats["std"], stats["rms"] = mean / scale, std / scale, rms / scale
    stats["l2"] = rms * math.sqrt(n) / scale


@helper
def _find_quantiles(values: Array, weights: Array, stats: Record) -> None:
    """Finds the quantiles as NumPy's inverted_cdf does: the first value whose cumulative count reaches the share."""
    index, seen = 0, weights[0]
    for place in range(len(_SHARES)):
        while seen < _SHARES[place] * stats["n"] and index + 1 < len(values):
            index += 1
            seen += weights[index]
        stats["quantiles"][place] = min(max(values[index], stats["min"]), stats["max"])


@helper
def _measure_tail(values: Array, weights: Array, stats: Record) -> None:
    """Finds the bulk and the widest gap above it, by walking down the magnitudes from both ends."""
    non_zero = int(stats["n"]) - stats["zeros"]
    tail = max(non_zero // 100, min(_FEW_OUTLIERS, non_zero // 10))
    low, high, above, previous = 0, len(values) - 1, 0.0, 0.0
    stats["gap"] = 1.0
    while above <= tail and low <= high:
        index = low if -values[low] > values[high] else high
        low, high = low + (index == low), high - (index == high)
        magnitude = abs(values[index])
        if magnitude == 0:
            break
        if previous > stats["gap"] * magnitude:
            stats["gap"], stats["beyond_gap"], stats["past_gap"] = previous / magnitude, int(above), previous
        above, previous = above + weights[index], magnitude
    stats["bulk"] = previous


@helper
def _measure_shape(values: Array, weights: Array, plan: Record, scratch: Record, stats: Record) -> None:
    """Fills in the entropy, and the profile that the reports draw."""
    bins, low, high, scale = scratch["equal_bins"], stats["min"], stats["max"], plan["scale"]
    if not stats["std"] > 0:
        stats["entropy"], stats["profile"][PROFILE_BINS // 2] = 0.0, stats["n"]
        return
    counted = _total(bins) > 0
    if not counted:
        ignored_bits = 64 - KEY_BITS if plan["encoding"] == FLOAT64 else 16
        keys_are_values = stats["bits_used"] & np.uint64((1 << ignored_bits) - 1) == 0
        _spread_over_equal_bins(values, weights, keys_are_values, low, high, scale, bins)
    stats["entropy"] = _entropy(bins, stats["n"])
    if counted:
        _sharpen_quantiles(bins, stats)
    if counted and abs(stats["mean"]) > 2 * PROFILE_REACH * stats["std"]:  # leading bits cannot resolve it
        values, weights = scratch["bin_centres"][:], bins[:]
        for i in range(ENTROPY_BINS):
            values[i] = low + (high - low) * (i + 0.5) / ENTROPY_BINS
    _fill_profile(values, weights, stats)


@helper
def _sharpen_quantiles(bins: Array, stats: Record) -> None:
    """Moves each quantile into its equal bin, where those exact bins are finer than the leading bits."""
    width, index, seen = stats["max"] / ENTROPY_BINS - stats["min"] / ENTROPY_BINS, 0, bins[0]
    for place in range(len(_SHARES)):
        while seen < _SHARES[place] * stats["n"] and index + 1 < len(bins):
            index += 1
            seen += bins[index]
        rough, edge = stats["quantiles"][place], stats["min"] + index * width
        if width < abs(rough) / ENTROPY_BINS:
            stats["quantiles"][place] = min(max(rough, edge), edge + width, stats["max"])


@helper
def _spread_over_equal_bins(
    values: Array, weights: Array, are_points: bool, low: float, high: float, scale: float, bins: Array
) -> None:
    """Estimates the equal bins from the histogram of leading bits.

    A leading-bit bin reaches from its value to the next key's; its count is shared evenly along that.
    """
    for i in range(len(values)):
        begin = end = bin_position(values[i], low, high, scale)
        if not are_points and values[i] != 0:
            next_key = np.uint64(np.float64(values[i]).view(np.uint64) + np.uint64(1 << (64 - KEY_BITS)))
            other = bin_position(next_key.view(np.float64), low, high, scale)
            begin, end = min(begin, other), max(begin, other)
        first, last = min(int(begin), ENTROPY_BINS - 1), min(int(end), ENTROPY_BINS - 1)
        if first == last:
            bins[first] += weights[i]
        else:
            for index in range(first, last + 1):
                bins[index] += weights[i] * (min(end, index + 1.0) - max(begin, float(index))) / (end - begin)


@summing_helper
def _total(values: Array) -> float:
    total = 0.0
    for i in range(len(values)):
        total += values[i]
    return total


@helper
def _entropy(bins: Array, n: float) -> float:
    total = 0.0
    for i in range(len(bins)):
        if bins[i] > 0:
            total -= bins[i] / n * math.log(bins[i] / n)
    return total / math.log(2.0)


@helper
def _fill_profile(values: Array, weights: Array, stats: Record) -> None:
    profile, mean, bins_per_unit = (
        stats["profile"],
        stats["mean"],
        PROFILE_BINS / 2 / PROFILE_REACH / stats["std"],
    )
    for i in range(len(values)):
        position = (values[i] - mean) * bins_per_unit + PROFILE_BINS / 2
        profile[int(min(position, PROFILE_BINS - 1.0)) if position > 0 else 0] += weights[i]


@helper
def _summarise_norms(squares: Array, scale: float, norms: Record) -> None:
    norms["count"] = len(squares)
    if len(squares) == 0:
        return
    top = 0
    for i in range(len(squares)):
        top = i if squares[i] > squares[top] else top
    typical = (_total(squares[:top]) + _total(squares[top + 1 :])) / max(len(squares) - 1, 1)
    dead = 0
    for i in range(len(squares)):
        dead += squares[i] <= typical * DEAD_NORM**2
    norms["dead"], norms["largest_at"] = dead, top
    norms["largest"], norms["typical"] = math.sqrt(squares[top]) / scale, math.sqrt(typical) / scale
