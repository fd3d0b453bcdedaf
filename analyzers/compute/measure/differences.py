"""Measures how pairs of tensors differ, element by element."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import islice

import numpy as np
from msgspec import Struct

from tfdebug.analyzers.compute.kernels import decode
from tfdebug.analyzers.compute.kernels.difference import DIFFERENCE, DIFFERENCE_PLAN, EXAMPLES, ROUNDING, compare_runs
from tfdebug.analyzers.compute.kernels.records import SMALL_TENSOR
from tfdebug.analyzers.compute.measure.dtype_dispatch import KernelDtype, kernel_dtype
from tfdebug.analyzers.compute.measure.scan import in_batches, in_file_order
from tfdebug.analyzers.compute.measure.tasks import PIECE, Span, spans_of
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.compute.read_ahead import Reads, whole_reads
from tfdebug.analyzers.compute.tasks import Workspace
from tfdebug.analyzers.core.casts import float_range
from tfdebug.loaders.tensors.dtypes import DTYPES, Array, DType, to_float64
from tfdebug.loaders.tensors.tensor import Tensor

Operands = tuple[Tensor, Tensor]
"""Two readable tensors with as many elements as each other."""

_SUMS = ("aa", "bb", "ab", "dd")
_COUNTS = (
    "count",
    "changed",
    "not_close",
    "nan_a",
    "inf_a",
    "nan_b",
    "inf_b",
    "new_non_finite",
    "overflowed",
    "flushed",
)
_RESCALE = 2.0**600
_MIN_SUM = 1e-250


class Closeness(Struct, frozen=True):
    """The tolerances for the test `numpy.isclose(factor * a, b)`."""

    rtol: float = 0.0
    atol: float = 0.0
    factor: float = 1.0


class Rounding(Struct, frozen=True):
    """The guess that one side is the other rounded to this dtype."""

    dtype: DType
    backward: bool = False


@cache
def roundings_between(a: DType, b: DType) -> tuple[Rounding, ...]:
    """Returns the casts worth testing: to the other side's dtype, or there and back through 16 bits."""
    if a.kind != "float" or b.kind != "float":
        return ()
    if a == b:
        return () if a.is_narrow else (Rounding(DTYPES["bfloat16"]), Rounding(DTYPES["float16"]))
    options = (Rounding(b), Rounding(a, backward=True))
    return tuple(
        each for each in options if each.dtype.bits <= min(a.bits, b.bits) and float_range(each.dtype).mantissa_bits
    )


class _Comparer:
    """The kernel, set up for two dtypes."""

    def __init__(self, a: DType, b: DType, closeness: Closeness | None, scale: float, results: Array) -> None:
        self._dtypes, self._results = (a, b), results
        dtypes = kernel_dtype(a), kernel_dtype(b)
        if decode.FLOAT64 in (dtypes[0].encoding, dtypes[1].encoding):
            dtypes = kernel_dtype(DTYPES["float64"]), kernel_dtype(DTYPES["float64"])
        self._kernel_dtypes: tuple[KernelDtype, KernelDtype] = dtypes
        close = closeness or Closeness()
        encodings = (dtypes[0].encoding, dtypes[1].encoding, dtypes[0].dtype == dtypes[1].dtype)
        plan = np.array(
            [(*encodings, scale, closeness is not None, close.factor, close.rtol, close.atol)], DIFFERENCE_PLAN
        )
        ranges = [(float_range(each.dtype), each.backward) for each in roundings_between(a, b)]
        roundings = np.array(
            [(r.mantissa_bits, r.smallest_normal, r.largest, r.overflow_above, back) for r, back in ranges], ROUNDING
        )
        self._run = compare_runs.partial(
            plan, roundings, dtypes[0].table, dtypes[1].table, dtypes[0].new_tile(), results
        )

    def add(self, counts: Array, a: Array, b: Array) -> None:
        if self._kernel_dtypes[0].encoding == decode.FLOAT64:
            a, b = _as_float64(a, b, *self._dtypes)
        self._run(counts, self._kernel_dtypes[0].bits(a), self._kernel_dtypes[1].bits(b))


def _as_float64(a: Array, b: Array, dtype_a: DType, dtype_b: DType) -> tuple[Array, Array]:
    """Converts both sides to float64 values that differ wherever the stored ones do."""
    x, y = to_float64(a, dtype_a), to_float64(b, dtype_b)
    with np.errstate(invalid="ignore", over="ignore"):
        if "complex" in (dtype_a.kind, dtype_b.kind):  # B's magnitude stands in as A's plus the distance between them
            a = a.astype(np.complex128) if dtype_a.kind == "complex" else x
            b = b.astype(np.complex128) if dtype_b.kind == "complex" else y
            y = np.where(np.isfinite(x + y), x + np.abs(b - a), y)
        elif dtype_a.kind != "int" or dtype_a != dtype_b:
            return x, y
        lost = (x == y) & (a != b)  # as integers past 2**53 are
    return x, np.where(lost, np.nextafter(y, np.inf), y)


class _Batch(Struct, frozen=True):
    """A task that compares pairs of small tensors, all of the same two dtypes."""

    pairs: Sequence[Operands]
    closeness: Closeness | None
    nbytes: int

    @property
    def reads(self) -> Reads:
        return whole_reads(tensor for pair in self.pairs for tensor in pair)

    def run(self, workspace: Workspace) -> Array:
        first, second = zip(*self.pairs, strict=True)
        results = np.zeros(len(first), DIFFERENCE)
        counts = np.array([math.prod(tensor.shape) for tensor in first], np.int64)
        comparer = _Comparer(first[0].dtype, second[0].dtype, self.closeness, 1.0, results)
        comparer.add(counts, workspace.reader.read_together(first), workspace.second_reader.read_together(second))
        return results


class _Pieces(Span, frozen=True):
    """A task that compares one range of two large tensors."""

    other: Tensor
    closeness: Closeness | None
    scale: float

    @property
    def nbytes(self) -> int:
        return (self.stop - self.start) * (self.tensor.dtype.bits + self.other.dtype.bits) // 8

    @property
    def reads(self) -> Reads:
        return [(tensor, self.start, self.stop) for tensor in (self.tensor, self.other)]

    def run(self, workspace: Workspace) -> Array:
        return _merge(
            self._piece(at, min(at + PIECE, self.stop), workspace) for at in range(self.start, self.stop, PIECE)
        )

    def _piece(self, start: int, stop: int, workspace: Workspace) -> Array:
        result = np.zeros(1, DIFFERENCE)
        whole_block = np.array([PIECE], np.int64)
        comparer = _Comparer(self.tensor.dtype, self.other.dtype, self.closeness, self.scale, result)
        for _, a, b in workspace.paired_blocks(self.tensor, self.other, start, stop):
            comparer.add(whole_block, a, b)
        return result


def _merge(pieces: Iterable[Array]) -> Array:
    """Joins the results of consecutive ranges, whose positions count from their own starts."""
    remaining = iter(pieces)
    merged = next(remaining)
    total = merged[0]
    for (piece,) in remaining:
        start = total["count"]
        known = min(total["changed"], EXAMPLES)
        total["examples"][known:] = piece["examples"][: EXAMPLES - known] + start
        total["not_rounded"] |= piece["not_rounded"]
        if piece["largest"] > total["largest"]:
            total["largest"], total["largest_at"] = piece["largest"], start + piece["largest_at"]
        if not total["new_non_finite"]:
            total["first_new_non_finite"] = start + piece["first_new_non_finite"]
        with np.errstate(over="ignore", invalid="ignore"):  # huge float64 values; they are measured again, scaled
            for name in (*_SUMS, *_COUNTS):
                total[name] += piece[name]
    return merged


class Differences(Struct):
    """How pairs of tensors differ, in columns with an entry for each pair."""

    records: Array
    scales: Array
    """What each pair's values were multiplied by before they were squared."""

    @property
    def relative_l2(self) -> Array:
        with np.errstate(all="ignore"):
            return np.where(
                self.records["changed"] == 0, 0.0, np.sqrt(self.records["dd"]) / np.sqrt(self.records["aa"])
            )

    @property
    def cosine(self) -> Array:
        records = self.records
        with np.errstate(all="ignore"):
            cosine = np.clip(records["ab"] / np.sqrt(records["aa"]) / np.sqrt(records["bb"]), -1, 1)
        return np.where((records["dd"] == 0) & (records["aa"] > 0), 1.0, cosine)


def measure_differences(pairs: Sequence[Operands], pool: Pool, closeness: Closeness | None = None) -> Differences:
    """Compares each pair in one pass. With `closeness`, it also counts the elements that are not close."""
    result = Differences(np.zeros(len(pairs), DIFFERENCE), np.ones(len(pairs)))
    firsts = [a for a, _ in pairs]
    small: dict[tuple[DType, DType], list[int]] = defaultdict(list)
    large: list[int] = []
    for index in in_file_order(firsts, list(range(len(pairs)))):
        a, b = pairs[index]
        (small[a.dtype, b.dtype] if math.prod(a.shape) <= SMALL_TENSOR else large).append(index)
    batches = [
        (indices, _Batch([pairs[index] for index in indices], closeness, 2 * nbytes))
        for members in small.values()
        for indices, nbytes in in_batches(firsts, members)
    ]
    pool.expect(sum(batch.nbytes for _, batch in batches))
    for (indices, _), records in zip(batches, pool.map(batch for _, batch in batches), strict=True):
        result.records[indices] = records
    _in_pieces(pairs, large, pool, closeness, result)
    _in_pieces(pairs, list(_rescale(result)), pool, closeness, result)
    return result


def _in_pieces(
    pairs: Sequence[Operands], indices: list[int], pool: Pool, closeness: Closeness | None, result: Differences
) -> None:
    tasks: dict[int, list[_Pieces]] = {}
    for index in indices:
        a, b = pairs[index]
        tasks[index] = [_Pieces(a, *span, b, closeness, float(result.scales[index])) for span in spans_of(a, b)]
    pool.expect(sum(task.nbytes for own in tasks.values() for task in own))
    pieces = pool.map(task for own in tasks.values() for task in own)
    for index, own in tasks.items():
        result.records[index : index + 1] = _merge(islice(pieces, len(own)))


def _rescale(result: Differences) -> Iterator[int]:
    """Sets a scale for the float64 pairs whose squares left the range, and yields them."""
    records = result.records
    too_large = ~np.isfinite(records["aa"]) | ~np.isfinite(records["bb"]) | ~np.isfinite(records["dd"])
    too_small = (records["largest"] > 0) & (records["dd"] < _MIN_SUM) & (records["aa"] < _MIN_SUM**0.5)
    result.scales[too_large], result.scales[too_small] = 1 / _RESCALE, _RESCALE
    yield from np.flatnonzero(too_large | too_small).tolist()


def rounding_that_holds(a: DType, b: DType, record: np.void) -> Rounding | None:
    """Returns the cast that turns one side exactly into the other, if there is one.

    Only the formats of 8 bits or fewer, some of which lack Inf, make NaN in a cast.
    """
    for place, rounding in enumerate(roundings_between(a, b)):
        if not record["not_rounded"][place] and (rounding.dtype.bits <= 8 or record["nan_a"] == record["nan_b"]):
            return rounding
    return None
