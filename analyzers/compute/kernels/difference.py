"""One fused pass over two tensors. It sums the differences themselves, so one last-place bit is never lost."""

import math

import numpy as np

from tfdebug.analyzers.compute.kernels.accumulate import scaled
from tfdebug.analyzers.compute.kernels.decode import decode
from tfdebug.analyzers.compute.kernels.jit import helper, kernel, summing_helper
from tfdebug.analyzers.compute.kernels.records import TILE
from tfdebug.loaders.tensors.dtypes import Array, Record

EXAMPLES = 16
ROUNDINGS = 2

ROUNDING = np.dtype(
    [
        ("mantissa_bits", "i8"),  # 0 for no rounding to test
        ("smallest_normal", "f8"),
        ("largest", "f8"),
        ("overflow_above", "f8"),
        ("backward", "i8"),  # whether it is A that may be B rounded
    ],
    align=True,
)

DIFFERENCE_PLAN = np.dtype(
    [
        ("encoding_a", "i8"),
        ("encoding_b", "i8"),
        ("same_dtype", "i8"),
        ("scale", "f8"),  # a power of two that keeps the squares of a float64 in range
        ("check_close", "i8"),  # whether to hold each element to |factor·a − b| <= atol + rtol·|b|
        ("factor", "f8"),
        ("rtol", "f8"),
        ("atol", "f8"),
    ],
    align=True,
)

DIFFERENCE = np.dtype(
    [
        *((name, "i8") for name in ("count", "changed", "not_close", "largest_at")),
        *((name, "i8") for name in ("nan_a", "inf_a", "nan_b", "inf_b", "new_non_finite", "first_new_non_finite")),
        # Over the places where both are finite. The sums are of scaled values.
        *((name, "f8") for name in ("largest", "aa", "bb", "ab", "dd")),
        ("examples", "i8", EXAMPLES),  # the flat indices of the first changes
        ("not_rounded", "i8", ROUNDINGS),  # for each rounding, whether an element contradicts it
        *((name, "i8") for name in ("overflowed", "flushed")),  # under the first rounding that holds
    ],
    align=True,
)


@kernel
def compare_runs(
    plans: Array,
    roundings: Array,
    table_a: Array,
    table_b: Array,
    tile: Array,
    results: Array,
    counts: Array,
    bits_a: Array,
    bits_b: Array,
) -> None:
    """Compares ranges that lie end to end, one for each result: whole small tensors, or a block of a large one."""
    plan, end = plans[0], 0
    for index in range(len(counts)):
        result, stop = results[index], min(end + counts[index], len(bits_a))
        for at in range(end, stop, TILE):
            codes_a, codes_b = bits_a[at : min(at + TILE, stop)], bits_b[at : min(at + TILE, stop)]
            a, b = tile[: len(codes_a)], tile[TILE : TILE + len(codes_a)]
            decode(codes_a, plan["encoding_a"], table_a, a)
            if plan["same_dtype"] and plan["factor"] == 1 and _same_bits(codes_a, codes_b):
                _test_roundings(a, a, roundings, result)
                _add_equal(a, plan["scale"], result)
            else:
                decode(codes_b, plan["encoding_b"], table_b, b)
                _test_roundings(a, b, roundings, result)
                _add_unequal(a, b, plan, result)
            result["count"] += len(a)
        end = stop


@helper
def _same_bits(a: Array, b: Array) -> bool:
    if a[0] != b[0]:
        return False
    differing = a.dtype.type(0)
    for i in range(len(a)):
        differing = a.dtype.type(differing | (a[i] ^ b[i]))  # kept narrow, or Numba would widen it to 64 bits
    return bool(differing == 0)


@helper
def _add_equal(a: Array, scale: float, result: Record) -> None:
    squares = _sum_of_squares(a, 1.0) if scale == 1 else _sum_of_squares(a, scale)
    if not math.isfinite(squares):
        _set_non_finite_aside(a, a, result)
        squares = _sum_of_squares(a, scale)
    result["aa"] += squares
    result["bb"] += squares
    result["ab"] += squares


@summing_helper
def _sum_of_squares(values: Array, scale: float) -> float:
    total = 0.0
    for i in range(len(values)):
        value = scaled(values[i], scale)
        total += value * value
    return total


@helper
def _add_unequal(a: Array, b: Array, plan: Record, result: Record) -> None:
    scale = plan["scale"]
    aa, bb, ab, dd = _sums(a, b, 1.0) if scale == 1 else _sums(a, b, scale)
    if result["changed"] < EXAMPLES:
        _note_examples(a, b, result)
    if not math.isfinite(aa + bb):
        _set_non_finite_aside(a, b, result)
        aa, bb, ab, dd = _sums(a, b, scale)
    result["aa"] += aa
    result["bb"] += bb
    result["ab"] += ab
    result["dd"] += dd
    changed, may_be_larger = _count_changes(a, b, a.dtype.type(result["largest"]))
    result["changed"] += changed
    if may_be_larger:
        _track_largest(a, b, result)
    if plan["check_close"]:
        result["not_close"] += _count_not_close(a, b, plan["factor"], plan["rtol"], plan["atol"])


@summing_helper
def _sums(a: Array, b: Array, scale: float) -> tuple[float, float, float, float]:
    aa = bb = ab = dd = 0.0
    for i in range(len(a)):
        x, y = scaled(a[i], scale), scaled(b[i], scale)
        d = _minus(y, x)
        aa, bb, ab, dd = aa + x * x, bb + y * y, ab + x * y, dd + d * d
    return aa, bb, ab, dd


@helper
def _minus(y: float, x: float) -> float:
    """Subtracts. It is apart from the sums, so that reordering them cannot expand the square of a difference."""
    return y - x


@helper
def _count_changes(a: Array, b: Array, largest: float) -> tuple[int, int]:
    """Counts the values that differ, and those whose difference may be a new largest.

    It works in the tile's own precision, which takes twice the values a step. Rounding cannot hide a new largest.
    """
    changed = candidates = np.int32(0)
    for i in range(len(a)):
        differs = a[i] != b[i]
        changed = np.int32(changed + np.int32(differs))
        candidates = np.int32(candidates + np.int32(differs & (abs(b[i] - a[i]) >= largest)))
    return int(changed), int(candidates)


@helper
def _track_largest(a: Array, b: Array, result: Record) -> None:
    largest = result["largest"]
    for i in range(len(a)):
        size = abs(np.float64(b[i]) - np.float64(a[i]))
        if size > largest:
            largest, result["largest_at"] = size, result["count"] + i
    result["largest"] = largest


@helper
def _differ(x: float, y: float) -> bool:
    return x != y and not (math.isnan(x) and math.isnan(y))


@helper
def _note_examples(a: Array, b: Array, result: Record) -> None:
    found = result["changed"]
    for i in range(len(a)):
        if _differ(a[i], b[i]):
            result["examples"][found] = result["count"] + i
            found += 1
            if found == EXAMPLES:
                return


@helper
def _set_non_finite_aside(a: Array, b: Array, result: Record) -> None:
    """Counts the places where either side is not finite, and zeroes both sides there."""
    for i in range(len(a)):
        x, y = a[i], b[i]
        if not (math.isfinite(x) and math.isfinite(y)):
            result["nan_a"] += math.isnan(x)
            result["inf_a"] += math.isinf(x)
            result["nan_b"] += math.isnan(y)
            result["inf_b"] += math.isinf(y)
            if _differ(x, y):
                result["changed"] += 1
                result["not_close"] += 1
                if not math.isfinite(y):
                    if result["new_non_finite"] == 0:
                        result["first_new_non_finite"] = result["count"] + i
                    result["new_non_finite"] += 1
            a[i] = b[i] = 0


@helper
def _count_not_close(a: Array, b: Array, factor: float, rtol: float, atol: float) -> int:
    count = 0
    for i in range(len(a)):
        y = np.float64(b[i])
        count += int(abs(np.float64(a[i]) * factor - y) > atol + rtol * abs(y))
    return count


@helper
def _test_roundings(a: Array, b: Array, roundings: Array, result: Record) -> None:
    """Tests whether one side is the other rounded.

    A rounding that the first tile contradicts, as nearly all are, costs nothing more.
    """
    counted = False
    for place in range(len(roundings)):
        rounding = roundings[place]
        if rounding["mantissa_bits"] and not result["not_rounded"][place]:
            exact, rounded = (b, a) if rounding["backward"] else (a, b)
            wrong, overflowed, flushed = _against_rounding(exact, rounded, rounding)
            result["not_rounded"][place] = wrong > 0
            if not wrong and not counted:
                result["overflowed"] += overflowed
                result["flushed"] += flushed
                counted = True


@helper
def _against_rounding(exact: Array, rounded: Array, rounding: Record) -> tuple[int, int, int]:
    """Counts the values that contradict a rounding, that overflow in it, and that it flushes to zero.

    Past the range, libraries give Inf, NaN or the largest value, and all count as a cast.
    """
    bits, smallest, limit = rounding["mantissa_bits"], rounding["smallest_normal"], rounding["overflow_above"]
    wrong = overflowed = flushed = 0
    for i in range(len(exact)):
        x, y = np.float64(exact[i]), np.float64(rounded[i])
        # torch rounds a float64 to float32 on its way to anything narrower.
        agrees = (y == round_to(x, bits, smallest)) | (y == round_to(np.float64(np.float32(x)), bits, smallest))
        beyond = not abs(x) <= limit
        wrong += not ((not abs(y) < rounding["largest"]) if beyond else agrees)
        overflowed += int(beyond & (abs(x) < math.inf))
        flushed += (y == 0) & (x != 0)
    return wrong, overflowed, flushed


@helper
def round_to(value: float, mantissa_bits: int, smallest_normal: float) -> float:
    """Rounds to a narrower float: to nearest, ties to even.

    Adding a constant whose last place is the target's lets the hardware do it.
    """
    octave = np.uint64(np.float64(value).view(np.uint64) & np.uint64(0x7FF0000000000000)).view(np.float64)
    constant = max(float(octave), smallest_normal) * (1.5 * float(1 << (52 - mantissa_bits)))
    return (value + constant) - constant


@kernel
def hash_lines(
    values: Array, start: int, mantissa_bits: int, smallest_normal: float, rows: Array, columns: Array
) -> None:
    """Adds to a hash of each row and each column. A row's depends on the order within it, and not on where it is."""
    row, column = start // len(columns), start % len(columns)
    for i in range(len(values)):
        value = round_to(values[i], mantissa_bits, smallest_normal) if mantissa_bits else values[i]
        mixed = _mix(np.float64(value + 0.0 if value == value else math.inf).view(np.uint64))
        rows[row] += mixed * (_mix(np.uint64(column + 1)) | np.uint64(1))
        columns[column] += mixed * (_mix(np.uint64(row + 1)) | np.uint64(1))
        row, column = (row + 1, 0) if column + 1 == len(columns) else (row, column + 1)


@helper
def _mix(key: np.uint64) -> np.uint64:
    """Scrambles the bits of a hash, with the finaliser of SplitMix64."""
    key = (key ^ (key >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    key = (key ^ (key >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return key ^ (key >> np.uint64(31))
