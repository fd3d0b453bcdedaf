"""One fused pass over two tensors. It sums the differences themselves, so one last-place bit is never lost."""

import math
from typing import Annotated, Any

import numpy as np

from tfdebug.analyzers.compute.jit.declarations import helper, summing_helper
from tfdebug.analyzers.compute.jit.intrinsics import (
    load_pair,
    pattern_of,
    value_of,
)
from tfdebug.analyzers.compute.jit.kernel import kernel
from tfdebug.analyzers.compute.kernels.accumulate import scaled
from tfdebug.analyzers.compute.kernels.decode import decode, is_native, scale_for
from tfdebug.analyzers.compute.kernels.records import TILE, Floats, Integers, Patterns
from tfdebug.loaders.tensors.dtypes import Array, Record

_Sums = tuple[float, float, float, Any, Any]
"""The sums of a², b² and (b − a)², the number of changes, and the bit pattern of the widest difference."""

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


@kernel(
    *({"bits_a": a, "bits_b": b, "tile": np.float32} for a in (np.uint16, np.uint32) for b in (np.uint16, np.uint32)),
    {"bits_a": np.uint64, "bits_b": np.uint64, "tile": np.float64},
)
def compare_runs(
    plans: Annotated[Array, DIFFERENCE_PLAN],
    roundings: Annotated[Array, ROUNDING],
    table_a: Floats,
    table_b: Floats,
    tile: Array,
    results: Annotated[Array, DIFFERENCE],
    counts: Integers,
    bits_a: Array,
    bits_b: Array,
) -> None:
    """Compares ranges that lie end to end, one for each result: whole small tensors, or a block of a large one."""
    plan, end = plans[0], 0
    scale = scale_for(tile, plan["scale"])
    is_plain = bits_a.itemsize == bits_b.itemsize and plan["same_dtype"] and is_native(plan["encoding_a"])
    for index in range(len(counts)):
        result, stop = results[index], min(end + counts[index], len(bits_a))
        for at in range(end, stop, TILE):
            codes_a, codes_b = bits_a[at : min(at + TILE, stop)], bits_b[at : min(at + TILE, stop)]
            is_same = plan["same_dtype"] and plan["factor"] == 1 and _same_bits(codes_a, codes_b)
            if not (is_plain and _add_plain(codes_a, codes_b, is_same, plan, scale, roundings, result)):
                a, b = tile[: len(codes_a)], tile[TILE : TILE + len(codes_a)]
                decode(codes_a, plan["encoding_a"], table_a, a)
                if not is_same:
                    decode(codes_b, plan["encoding_b"], table_b, b)
                _add_decoded(a, a if is_same else b, is_same, plan, scale, roundings, result)
            result["count"] += len(codes_a)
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
def _add_plain(a: Array, b: Array, is_same: bool, plan: Record, scale: float, roundings: Array, result: Record) -> bool:
    """Adds a tile straight from its patterns. Adds nothing, and returns False, if it needs a closer look."""
    for place in range(len(roundings)):
        if not result["not_rounded"][place]:
            return False
    if not is_same and (result["changed"] < EXAMPLES or plan["check_close"]):
        return False
    return _add_finite(a, b, is_same, scale, result, False)


@helper
def _add_decoded(
    a: Array, b: Array, is_same: bool, plan: Record, scale: float, roundings: Array, result: Record
) -> None:
    _test_roundings(a, b, roundings, result)
    if not is_same and result["changed"] < EXAMPLES:
        _note_examples(a, b, result)
    is_cleared = False
    while not _add_finite(a, b, is_same, scale, result, is_cleared):
        _set_non_finite_aside(a, b, result)
        is_cleared = True
    if not is_same and plan["check_close"]:
        result["not_close"] += _count_not_close(a, b, plan["factor"], plan["rtol"], plan["atol"])


@helper
def _add_finite(a: Array, b: Array, is_same: bool, scale: float, result: Record, is_cleared: bool) -> bool:
    """Adds a tile's sums and changes. Returns False instead if the sums are not finite and a value may be the cause."""
    if is_same:
        aa = bb = ab = _dot(a, a, scale)
        dd, changed, may_be_largest = 0.0, 0, False
    else:
        aa, bb, dd, changed, widest = _sums(a, b, scale)
        # Between tensors that are alike, a·b follows from the other sums without cancellation.
        ab = aa / 2 + bb / 2 - dd / 2 if dd <= aa / 2 + bb / 2 else _dot(a, b, scale)
        may_be_largest = changed > 0 and value_of(widest) >= type(value_of(widest))(result["largest"])
    if not (is_cleared or math.isfinite(aa + bb)):
        return False
    result["aa"] += aa
    result["bb"] += bb
    result["ab"] += ab
    result["dd"] += dd
    result["changed"] += changed
    if may_be_largest:
        _track_largest(a, b, result)
    return True


@summing_helper
def _dot(a: Array, b: Array, scale: float) -> float:
    total = 0.0
    for i in range(len(a)):
        total += scaled(value_of(a[i]), scale) * scaled(value_of(b[i]), scale)
    return total


@helper
def _sums(a: Array, b: Array, scale: float) -> _Sums:
    sums = (0.0, 0.0, 0.0, np.int32(0), pattern_of(abs(value_of(a[0]) - value_of(a[0]))))
    paired = len(a) & -2 if a.itemsize == 2 else 0
    for i in range(paired // 2):  # two bfloat16 values from one load take half the shuffling
        x, y = load_pair(a, 2 * i), load_pair(b, 2 * i)
        sums = _with_place(_with_place(sums, x[0], y[0], scale), x[1], y[1], scale)
    for i in range(len(a) - paired):
        sums = _with_place(sums, value_of(a[np.uint64(paired + i)]), value_of(b[np.uint64(paired + i)]), scale)
    return sums


@summing_helper
def _with_place(sums: _Sums, a: float, b: float, scale: float) -> _Sums:
    """Adds one place. The widest difference is in the values' own precision, whose rounding cannot hide a new one."""
    aa, bb, dd, changed, widest = sums
    x, y = scaled(a, scale), scaled(b, scale)
    d = _minus(y, x)
    widest = max(widest, pattern_of(abs(_minus(b, a))))  # magnitudes sort as their patterns do
    return aa + x * x, bb + y * y, dd + d * d, np.int32(changed + np.int32(a != b)), widest


@helper
def _minus(y: float, x: float) -> float:
    """Subtracts. It is apart from the sums, so that reordering them cannot expand the square of a difference."""
    return y - x


@helper
def _track_largest(a: Array, b: Array, result: Record) -> None:
    largest = result["largest"]
    for i in range(len(a)):
        size = abs(np.float64(value_of(b[i])) - np.float64(value_of(a[i])))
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


@kernel()
def hash_lines(
    values: Floats, start: int, mantissa_bits: int, smallest_normal: float, rows: Patterns, columns: Patterns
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
