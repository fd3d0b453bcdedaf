"""The pass over the values: everything that can be gathered tile by tile and merged piece by piece."""

import math

import numpy as np

from tfdebug.analyzers.compute.kernels.decode import FLOAT32, decode
from tfdebug.analyzers.compute.kernels.histogram import count_keys
from tfdebug.analyzers.compute.kernels.jit import helper, kernel, summing_helper
from tfdebug.analyzers.compute.kernels.records import ENTROPY_BINS, TILE
from tfdebug.loaders.tensors.dtypes import Array, Record


@kernel
def accumulate_block(
    plans: Array,
    table: Array,
    tile: Array,
    scratches: Array,
    rows: Array,
    columns: Array,
    stats: Array,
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
    """Adds bit patterns to the counts, extremes, norms, histogram and moments, a tile at a time."""
    encoding, width, scale = plan["encoding"], plan["width"], plan["scale"]
    for at in range(0, len(bits), TILE):
        codes = bits[at : at + TILE]
        values = tile[: len(codes)]
        decode(codes, encoding, table, values)
        count_keys(codes, encoding, scratch["counts"])
        non_finite = _track_extremes(values, start + at, stats) if _leaves_range(values, stats) else 0
        _track_zero_runs(codes, start + at, stats)
        finite = tile[TILE : TILE + _set_finite_aside(values, tile[TILE:])] if non_finite else values
        if width:
            _add_to_norms(values, start % width + at, width, scale, rows, columns)
        if encoding >= FLOAT32 and len(finite):
            stats["bits_used"] |= _or_together(codes)
            _add_moments(finite, scale, stats)
        if plan["overflow_above"]:
            _count_cast_losses(finite, plan, stats)
        if plan["low"] < plan["high"]:
            count_equal_bins(finite, plan["low"], plan["high"], scale, scratch["equal_bins"])


@helper
def _leaves_range(values: Array, stats: Record) -> bool:
    """Whether the tile holds a new extreme, a NaN or an Inf. Few do, so the rest need only this vectorised test."""
    low, high = values.dtype.type(stats["min"]), values.dtype.type(stats["max"])
    inside = np.int32(0)
    for i in range(len(values)):
        inside = np.int32(inside + np.int32((values[i] >= low) & (values[i] <= high)))
    return bool(inside != len(values) or stats["count"] == stats["nan"] + stats["inf"])


@helper
def _track_extremes(values: Array, start: int, stats: Record) -> int:
    """Updates the minimum, the maximum and the counts of NaN and Inf. Returns how many values are not finite."""
    before = stats["nan"] + stats["inf"]
    low, high = (stats["min"], stats["max"]) if stats["count"] > before else (math.inf, -math.inf)
    for i in range(len(values)):
        value = np.float64(values[i])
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
def _add_to_norms(values: Array, position: int, width: int, scale: float, rows: Array, columns: Array) -> None:
    row, column, done = position // width, position % width, 0
    while done < len(values):
        part = values[done : done + width - column]
        if scale == 1:  # nearly always; the constant takes a multiplication out of the loop
            rows[row] += _add_squares(part, 1.0, columns[column:])
        else:
            rows[row] += _add_squares(part, scale, columns[column:])
        row, column, done = row + 1, 0, done + len(part)


@summing_helper
def _add_squares(values: Array, scale: float, columns: Array) -> float:
    total = 0.0
    for i in range(len(values)):
        value = scaled(values[i], scale)
        columns[i] += value * value
        total += value * value
    return total


@helper
def scaled(value: float, scale: float) -> float:
    """Multiplies in float64. It is apart from the sums, so that reordering them cannot square an unscaled value."""
    return np.float64(value) * scale


@helper
def _or_together(codes: Array) -> np.uint64:
    used = codes[0]
    for i in range(len(codes)):
        used = codes.dtype.type(used | codes[i])
    return np.uint64(used)


@helper
def _add_moments(values: Array, scale: float, stats: Record) -> None:
    """Sums powers about one of the tile's own values, so that a large mean cannot swamp a small spread."""
    n, pivot = float(len(values)), scaled(values[0], scale)
    s1, s2, s3, s4, zeros = _power_sums(values, scale, pivot)
    shift = s1 / n
    m2 = max(s2 - shift * s1, 0.0)
    m3 = s3 - 3 * shift * s2 + 2 * shift * shift * s1
    m4 = s4 - 4 * shift * s3 + 6 * shift * shift * s2 - 3 * shift * shift * shift * s1
    stats["zeros"] += zeros
    _merge_moments(stats, n, pivot + shift, m2, m3, m4)


@summing_helper
def _power_sums(values: Array, scale: float, pivot: float) -> tuple[float, float, float, float, int]:
    s1 = s2 = s3 = s4 = 0.0
    zeros = 0
    for i in range(len(values)):
        d = _deviation(values[i], scale, pivot)
        square = d * d
        s1, s2, s3, s4 = s1 + d, s2 + square, s3 + square * d, s4 + square * square
        zeros += np.float64(values[i]) == 0
    return s1, s2, s3, s4, zeros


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
        magnitude = abs(np.float64(values[i]))
        overflow += magnitude > overflow_above
        flushed += (magnitude > 0) & (magnitude <= flush_up_to)
    stats["overflow"] += overflow
    stats["flushed"] += flushed


@helper
def count_equal_bins(values: Array, low: float, high: float, scale: float, bins: Array) -> None:
    """Counts the finite values in equal bins from `low` to `high`."""
    for i in range(len(values)):
        if math.isfinite(values[i]):
            bins[min(int(bin_position(values[i], low, high, scale)), ENTROPY_BINS - 1)] += 1


@helper
def bin_position(value: float, low: float, high: float, scale: float) -> float:
    """Returns where a value falls among the equal bins. Clamped, since a file may change between two reads."""
    position = (scaled(value, scale) - low * scale) / (high * scale - low * scale) * ENTROPY_BINS
    return min(position, float(ENTROPY_BINS)) if position > 0 else 0.0


@kernel
def merge_partial_stats(totals: Array, pieces: Array) -> None:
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
