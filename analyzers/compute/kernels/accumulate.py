"""The pass over the values: everything that can be gathered tile by tile and merged piece by piece."""

import math

import numpy as np

from tfdebug.analyzers.compute.jit.declarations import helper, summing_helper
from tfdebug.analyzers.compute.jit.intrinsics import pattern_of, signed, value_of
from tfdebug.analyzers.compute.jit.kernel import kernel
from tfdebug.analyzers.compute.kernels.decode import decode, is_native, scale_for
from tfdebug.analyzers.compute.kernels.norms import count_and_add_norms
from tfdebug.analyzers.compute.kernels.records import (
    ENTROPY_BINS,
    STRIPE_BYTES,
    TILE,
    WIDTHS,
    Floats,
    Plans,
    Scratches,
    Stats,
)
from tfdebug.loaders.tensors.dtypes import Array, Record


@kernel(*WIDTHS)
def accumulate_block(
    plans: Plans,
    table: Floats,
    tile: Array,
    scratches: Scratches,
    rows: Floats,
    columns: Floats,
    stats: Stats,
    first_row: int,
    start: int,
    bits: Array,
) -> None:
    """Adds the elements from flat index `start` to a piece whose `rows` begin at `first_row`."""
    plan = plans[0]
    rows_from_start = rows[start // plan["width"] - first_row if plan["width"] else 0 :]
    accumulate(bits, start, plan, table, tile, scratches[0], rows_from_start, columns, stats[0])


@helper
def accumulate(
    bits: Array,
    start: int,
    plan: Record,
    table: Array,
    tile: Array,
    scratch: Record,
    rows: Array,
    columns: Array,
    stats: Record,
) -> None:
    """Adds bit patterns to the counts, extremes, norms, histogram and moments.

    Finite values of a native encoding, which are nearly all, are read where they lie. Others are decoded to the tile.
    """
    scale, offset = scale_for(tile, plan["scale"]), start % len(columns) if len(columns) else 0
    for begin in range(0, len(bits), STRIPE_BYTES // bits.itemsize):
        end = min(begin + STRIPE_BYTES // bits.itemsize, len(bits))
        at = begin
        while at < end and is_native(plan["encoding"]):
            codes = bits[at : at + TILE]
            low, high = _range_of(codes)
            if not (math.isfinite(low) and math.isfinite(high)):
                break
            if _leaves_range(low, high, stats):
                _track_extremes(codes, start + at, stats)
            _add_tile(codes, codes, start + at, plan, scale, scratch, stats)
            at += len(codes)
        count_and_add_norms(bits[begin:at], bits[begin:at], offset + begin, scale, scratch["counts"], rows, columns)
        while at < end:
            codes = bits[at : at + TILE]
            values = tile[: len(codes)]
            decode(codes, plan["encoding"], table, values)
            low, high = _range_of(values)
            non_finite = _track_extremes(values, start + at, stats) if _leaves_range(low, high, stats) else 0
            finite = tile[TILE : TILE + _set_finite_aside(values, tile[TILE:])] if non_finite else values
            _add_tile(codes, finite, start + at, plan, scale, scratch, stats)
            count_and_add_norms(codes, values, offset + at, scale, scratch["counts"], rows, columns)
            at += len(codes)


@helper
def _add_tile(
    codes: Array, finite: Array, start: int, plan: Record, scale: float, scratch: Record, stats: Record
) -> None:
    """Adds a tile's runs of zeros, and whatever the plan takes from its finite values."""
    _track_zero_runs(codes, start, stats)
    if codes.itemsize > 2 and len(finite):
        _add_moments(finite, scale, stats)
    if plan["overflow_above"]:
        _count_cast_losses(finite, plan, stats)
    if plan["low"] < plan["high"]:
        count_equal_bins(finite, plan["low"], plan["high"], scale, scratch["equal_bins"])


@helper
def _range_of(values: Array) -> tuple[float, float]:
    """Returns the smallest and the largest value, of which one is not finite if any value is not.

    Within each sign, floats sort as their bit patterns do, and the extremes of integers vectorise.
    """
    least = most = pattern_of(values[0])
    most_positive = signed(most)
    for i in range(len(values)):
        pattern = pattern_of(values[i])
        least, most, most_positive = min(least, pattern), max(most, pattern), max(most_positive, signed(pattern))
    low = value_of(most if signed(most) < 0 else least)
    return low, value_of(pattern_of(most_positive) if most_positive >= 0 else least)


@helper
def _leaves_range(low: float, high: float, stats: Record) -> bool:
    """Whether a tile with this range holds a new extreme, a NaN or an Inf. Few do."""
    return not (stats["min"] <= low and high <= stats["max"]) or stats["count"] == stats["nan"] + stats["inf"]


@helper
def _track_extremes(values: Array, start: int, stats: Record) -> int:
    """Updates the minimum, the maximum and the counts of NaN and Inf. Returns how many values are not finite."""
    before = stats["nan"] + stats["inf"]
    low, high = (stats["min"], stats["max"]) if stats["count"] > before else (math.inf, -math.inf)
    for i in range(len(values)):
        value = np.float64(value_of(values[i]))
        if low <= value <= high:
            continue
        if math.isfinite(value):
            if value < low:
                low, stats["min_at"] = value, start + i
            if value > high:
                high, stats["max_at"] = value, start + i
        else:
            if stats["nan"] + stats["inf"] == 0:
                stats["first_non_finite"] = start + i
            stats["nan"] += math.isnan(value)
            stats["inf"] += math.isinf(value)
    stats["min"], stats["max"] = low, high
    return int(stats["nan"] + stats["inf"] - before)


@helper
def _set_finite_aside(values: Array, spare: Array) -> int:
    """Copies the finite values to `spare`, and zeroes the others in place so that the norms leave them out."""
    found = 0
    for i in range(len(values)):
        if math.isfinite(values[i]):
            spare[found] = values[i]
            found += 1
        else:
            values[i] = 0
    return found


@helper
def _track_zero_runs(codes: Array, start: int, stats: Record) -> None:
    """Follows runs of all-zero bits through the ends of tiles, so it sees every run of a tile's length or more."""
    size, leading, trailing = len(codes), 0, 0
    while leading < size and codes[leading] == 0:
        leading += 1
    while leading < size and codes[size - 1 - trailing] == 0:
        trailing += 1
    _join_zero_runs(stats, start, size, leading, trailing)


@helper
def _join_zero_runs(stats: Record, start: int, size: int, leading: int, trailing: int) -> None:
    """Appends `size` elements that begin and end with so many zeros."""
    joined = stats["trailing_zeros"] + leading
    _keep_longest_run(stats, joined, start - stats["trailing_zeros"])
    _keep_longest_run(stats, trailing, start + size - trailing)
    if stats["leading_zeros"] == stats["count"]:
        stats["leading_zeros"] += leading
    stats["trailing_zeros"] = joined if leading == size else trailing
    stats["count"] += size


@helper
def _keep_longest_run(stats: Record, length: int, start: int) -> None:
    if length > stats["zero_run"]:
        stats["zero_run"], stats["zero_run_at"] = length, start


@helper
def scaled(value: float, scale: float) -> float:
    """Multiplies in float64. It is apart from the sums, so that reordering them cannot square an unscaled value."""
    return np.float64(value) * scale


@helper
def _add_moments(values: Array, scale: float, stats: Record) -> None:
    """Sums powers about one of the tile's own values, so that a large mean cannot swamp a small spread."""
    n, pivot = float(len(values)), scaled(value_of(values[0]), scale)
    s1, s2, s3, s4, zeros, used = _power_sums(values, scale, pivot)
    shift = s1 / n
    m2 = max(s2 - shift * s1, 0.0)
    m3 = s3 - 3 * shift * s2 + 2 * shift * shift * s1
    m4 = s4 - 4 * shift * s3 + 6 * shift * shift * s2 - 3 * shift * shift * shift * s1
    stats["zeros"] += zeros
    stats["bits_used"] |= used
    _merge_moments(stats, n, pivot + shift, m2, m3, m4)


@summing_helper
def _power_sums(values: Array, scale: float, pivot: float) -> tuple[float, float, float, float, int, np.uint64]:
    """Returns the sums of the first four powers, the number of zeros, and all bit patterns ORed together."""
    s1 = s2 = s3 = s4 = 0.0
    zeros, used = np.int32(0), pattern_of(values[0])
    for i in range(len(values)):
        value = value_of(values[i])
        d = _deviation(value, scale, pivot)
        square = d * d
        s1, s2, s3, s4 = s1 + d, s2 + square, s3 + square * d, s4 + square * square
        zeros = np.int32(zeros + np.int32(value == 0))
        used = type(used)(used | pattern_of(value))  # kept narrow, or Numba would widen it to 64 bits
    return s1, s2, s3, s4, int(zeros), np.uint64(used)


@helper
def _deviation(value: float, scale: float, pivot: float) -> float:
    return scaled(value, scale) - pivot


@helper
def _merge_moments(stats: Record, nb: float, mean: float, m2: float, m3: float, m4: float) -> None:
    """Merges in the central moments of another sample, by Pébay's update."""
    na, a2, a3 = stats["n"], stats["m2"], stats["m3"]
    n, delta = na + nb, mean - stats["mean"]
    a, b = na / n, nb / n
    between = delta * delta * na * b
    stats["m4"] += (
        m4
        + between * delta * delta * (a * a - a * b + b * b)
        + 6 * delta * delta * (a * a * m2 + b * b * a2)
        + 4 * delta * (a * m3 - b * a3)
    )
    stats["m3"] += m3 + between * delta * (a - b) + 3 * delta * (a * m2 - b * a2)
    stats["m2"] += m2 + between
    stats["mean"] += delta * b
    stats["n"] = n


@helper
def _count_cast_losses(values: Array, plan: Record, stats: Record) -> None:
    overflow_above, flush_up_to = plan["overflow_above"], plan["flush_up_to"]
    overflow = flushed = 0
    for i in range(len(values)):
        magnitude = abs(np.float64(value_of(values[i])))
        overflow += magnitude > overflow_above
        flushed += (magnitude > 0) & (magnitude <= flush_up_to)
    stats["overflow"] += overflow
    stats["flushed"] += flushed


@helper
def count_equal_bins(values: Array, low: float, high: float, scale: float, bins: Array) -> None:
    """Counts the finite values in equal bins from `low` to `high`."""
    for i in range(len(values)):
        value = value_of(values[i])
        if math.isfinite(value):
            bins[min(int(bin_position(value, low, high, scale)), ENTROPY_BINS - 1)] += 1


@helper
def bin_position(value: float, low: float, high: float, scale: float) -> float:
    """Returns where a value falls among the equal bins. Clamped, since a file may change between two reads."""
    position = (scaled(value, scale) - low * scale) / (high * scale - low * scale) * ENTROPY_BINS
    return min(position, float(ENTROPY_BINS)) if position > 0 else 0.0


@kernel()
def merge_partial_stats(totals: Stats, pieces: Stats) -> None:
    """Appends the partial statistics of a tensor's next piece to those of all before it."""
    total, piece = totals[0], pieces[0]
    start, total_bad, piece_bad = total["count"], total["nan"] + total["inf"], piece["nan"] + piece["inf"]
    if piece_bad < piece["count"]:
        if total_bad == start or piece["min"] < total["min"]:
            total["min"], total["min_at"] = piece["min"], piece["min_at"]
        if total_bad == start or piece["max"] > total["max"]:
            total["max"], total["max_at"] = piece["max"], piece["max_at"]
    if total_bad == 0:
        total["first_non_finite"] = piece["first_non_finite"]
    if piece["n"]:
        _merge_moments(total, piece["n"], piece["mean"], piece["m2"], piece["m3"], piece["m4"])
    _join_zero_runs(total, start, piece["count"], piece["leading_zeros"], piece["trailing_zeros"])
    _keep_longest_run(total, piece["zero_run"], piece["zero_run_at"])
    total["nan"] += piece["nan"]
    total["inf"] += piece["inf"]
    total["zeros"] += piece["zeros"]
    total["overflow"] += piece["overflow"]
    total["flushed"] += piece["flushed"]
    total["bits_used"] |= piece["bits_used"]
