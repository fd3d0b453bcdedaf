"""One pass over every value of the chosen tensors."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from tfdebug.analyzers.compute.kernels.records import SMALL_TENSOR, STATS
from tfdebug.analyzers.compute.measure.bins import unit_scale
from tfdebug.analyzers.compute.measure.tasks import (
    LONG_READ_BYTES,
    Batch,
    Pieces,
    Settings,
    Whole,
    finish,
    fits_in_batch,
    merge,
    spans_of,
    takes_long_reads,
)
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.compute.tasks import Attempt
from tfdebug.loaders.io.sources import UnreadableDataError
from tfdebug.loaders.tensors.dtypes import Array, DType
from tfdebug.loaders.tensors.tensor import Tensor

_BATCH_BYTES = 2**20
_BATCH_TENSORS = 2048

_UNSCALED_RANGE = (1e-50, 1e50)
"""The magnitudes that need no scaling. Outside them, the fourth power of a float64's last place leaves the range."""

_SMOOTH_BINS = 1024
"""The occupied leading-bit bins (8 octaves) from which values count as continuous.

With fewer, they may be discrete, and spreading them would add entropy.
"""

_SMOOTH_SHARE = 0.01
"""The share of values from which one bin may hide structure. No bin of a normal or uniform sample holds over 0.4%."""

_UNDEFINED = ("min", "max", "mean", "std", "l2", "rms", "skewness", "kurtosis", "entropy", "quantiles", "bulk")


class Measurements(Struct):
    """Statistics in columns, with an entry for each tensor that the scan was given, measured or not."""

    stats: Array
    measured: NDArray[np.bool_]
    row_norms: dict[int, NDArray[np.float64]]
    """The L2 norm of each row, or of each equal group of rows, for the tensors in `keep_row_norms`."""
    failures: dict[int, UnreadableDataError]
    """The tensors whose data could not be decoded."""

    @property
    def peak(self) -> NDArray[np.float64]:
        """Each tensor's largest finite magnitude."""
        peak: NDArray[np.float64] = np.maximum(-self.stats["min"], self.stats["max"])
        return peak


def measure(
    tensors: Sequence[Tensor],
    pool: Pool,
    chosen: Iterable[int] | None = None,
    *,
    keep_row_norms: Mapping[int, int | None] = {},
    settings: Settings = Settings(),  # noqa: B008 - frozen
) -> Measurements:
    """Measures the readable tensors among `chosen` (by default, all).

    `keep_row_norms` gives, by index, the number of groups to join a tensor's rows into, or None to keep them all.
    """
    result = Measurements(
        stats=np.zeros(len(tensors), STATS), measured=np.zeros(len(tensors), np.bool_), row_norms={}, failures={}
    )
    if chosen is None:
        chosen = range(len(tensors))
    readable = [index for index in chosen if not tensors[index].unreadable]
    batched: list[int] = []
    alone: list[int] = []
    for index in in_file_order(tensors, readable):
        needs_rows = index in keep_row_norms and tensors[index].count > 0
        (batched if fits_in_batch(tensors[index]) and not needs_rows else alone).append(index)
    pool.expect(sum(tensors[index].nbytes for index in alone))

    batches = list(_batches(tensors, batched, settings))
    pool.expect(sum(batch.nbytes for _, batch in batches))
    for (indices, _), stats in zip(batches, pool.map(Attempt(batch) for _, batch in batches), strict=True):
        if isinstance(stats, UnreadableDataError):  # one at a time then, to find which
            alone += (index for index in indices if tensors[index].count)
        else:
            result.stats[indices] = stats
    _measure_alone(tensors, dict.fromkeys(alone, settings), pool, keep_row_norms, result)
    result.measured[readable] = True
    result.measured[list(result.failures)] = False

    second_passes = dict(_second_passes(tensors, alone, result, settings))
    pool.expect(sum(tensors[index].nbytes for index in second_passes))
    _measure_alone(tensors, second_passes, pool, keep_row_norms, result)
    for field in _UNDEFINED:
        result.stats[field][~result.measured] = np.nan
    return result


def in_file_order(tensors: Sequence[Tensor], indices: list[int]) -> list[int]:
    """Sorts the indices by file and offset, so that a cold disk reads forward and small neighbours share a read."""
    places = [(tensor.path, tensor.boxes[0].offset if tensor.boxes else 0) for tensor in tensors]
    return sorted(indices, key=places.__getitem__)


def _batches(tensors: Sequence[Tensor], indices: list[int], settings: Settings) -> Iterator[tuple[list[int], Batch]]:
    alike: dict[tuple[DType, bool], list[int]] = defaultdict(list)
    for index in indices:
        alike[tensors[index].dtype, takes_long_reads(tensors[index])].append(index)
    for (_, is_long), members in alike.items():
        for batch, nbytes in in_batches(tensors, members, LONG_READ_BYTES if is_long else _BATCH_BYTES):
            yield batch, Batch([tensors[index] for index in batch], settings, nbytes)


def in_batches(
    tensors: Sequence[Tensor], indices: list[int], max_bytes: int = _BATCH_BYTES
) -> Iterator[tuple[list[int], int]]:
    """Cuts small tensors into batches, each with its size in bytes."""
    begin = nbytes = 0
    for end, index in enumerate(indices):
        size = tensors[index].nbytes
        if end > begin and (nbytes + size > max_bytes or end - begin == _BATCH_TENSORS):
            yield indices[begin:end], nbytes
            begin, nbytes = end, 0
        nbytes += size
    if indices:
        yield indices[begin:], nbytes


def _measure_alone(
    tensors: Sequence[Tensor],
    work: dict[int, Settings],
    pool: Pool,
    keep_row_norms: Mapping[int, int | None],
    result: Measurements,
) -> None:
    """Measures tensors whole or in pieces. Either way, the same partial statistics merge in the same order."""
    share = pool.share(sum(tensors[index].nbytes for index in work)) if work else 0
    tasks: dict[int, list[Whole] | list[Pieces]] = {}
    for index, settings in work.items():
        tensor, spans = tensors[index], spans_of(tensors[index])
        if index not in keep_row_norms and (len(spans) == 1 or tensor.nbytes <= share):
            tasks[index] = [Whole(tensor, 0, tensor.count, settings)]
        else:
            tasks[index] = [Pieces(tensor, *span, settings) for span in spans]
    attempts = (Attempt[Any](task) for own in tasks.values() for task in own)
    outcomes = pool.map(attempts, lambda attempt: attempt.task.result_bytes)

    def results_of(index: int) -> Iterator[Any]:
        for outcome in islice(outcomes, len(tasks[index])):
            if isinstance(outcome, UnreadableDataError):
                result.failures.setdefault(index, outcome)
            elif index not in result.failures:
                yield outcome

    for index, settings in work.items():
        if isinstance(tasks[index][0], Whole):
            for stats in results_of(index):
                result.stats[index : index + 1] = stats
            continue
        partial = merge(tensors[index], results_of(index))
        if index not in result.failures:
            result.stats[index : index + 1] = finish(tensors[index], partial, settings, pool.workspace)
            if index in keep_row_norms:
                with np.errstate(over="ignore"):
                    groups = keep_row_norms[index]
                    squares = partial.rows.reshape(groups, -1).sum(axis=1) if groups else partial.rows
                    result.row_norms[index] = np.sqrt(squares) / settings.scale


def _second_passes(
    tensors: Sequence[Tensor], alone: list[int], result: Measurements, settings: Settings
) -> Iterator[tuple[int, Settings]]:
    """Yields the rare wide tensors that one pass cannot measure well, with settings that use what it learned."""
    peak, stats = result.peak, result.stats
    out_of_range = (peak > _UNSCALED_RANGE[1]) | ((peak > 0) & (peak < _UNSCALED_RANGE[0]))
    lumpy = stats["tallest_bin"] > _SMOOTH_SHARE * stats["n"]
    unresolved = (stats["min"] < stats["max"]) & (lumpy | (stats["distinct"] < _SMOOTH_BINS))
    lacks_equal_bins = stats["count"] > SMALL_TENSOR  # a batch counts those of its small tensors
    lacks_equal_bins[alone] = True
    candidates = np.flatnonzero(unresolved & lacks_equal_bins).tolist()
    wide = [index for index in candidates if not tensors[index].dtype.is_narrow]
    for index in sorted({*wide, *np.flatnonzero(out_of_range).tolist()}):
        scale = unit_scale(peak[index]) if out_of_range[index] else 1.0
        low, high = float(stats["min"][index]), float(stats["max"][index])
        yield index, structs.replace(settings, scale=scale, low=low, high=high)
