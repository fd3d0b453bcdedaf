"""Sets each quantized tensor's error against the error that its type gives on such values."""

import math
from collections import defaultdict

import numpy as np

from tfdebug.analyzers.commands.compare.pairs import MOVED, Comparison, Pair
from tfdebug.analyzers.commands.compare.report import QuantizationType
from tfdebug.analyzers.compute.measure.rounding_error import RoundingError
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.statistics import median_low

FAR_WORSE = 2.0
"""How many times the expected error is far worse than a type gives."""
_SURELY_USUAL = 1.25
"""The multiple of the expected error up to which a sample of the tensor is enough to tell."""
_LEAST_EXPECTED = 2.0**-9
"""The rounding of a 16-bit scale, which is left even where the values fit the grid exactly."""


def quantized_pairs(comparison: Comparison) -> list[int]:
    """Returns the indices of the pairs that differ, and of which one side is a quantized copy."""
    return [index for index in comparison.having(*MOVED) if comparison.pairs[index].is_quantized]


def type_of(pair: Pair) -> str:
    return " to ".join(tensor.quantization for tensor in (pair.a, pair.b) if tensor and tensor.quantization)


def estimate_errors(comparison: Comparison) -> None:
    """Sets `expected_error` from a sample, and from all values where the error seems large, as an outlier makes it."""
    pairs, indices = comparison.pairs, quantized_pairs(comparison)
    if indices:
        _estimate([pairs[index] for index in indices], comparison.pool, is_sampled=True)
        doubtful = [
            pairs[index]
            for index in indices
            if comparison.error(index) > _SURELY_USUAL * (pairs[index].expected_error or math.inf)
            and not comparison.has_lost_resemblance(index)
        ]
        _estimate(doubtful, comparison.pool, is_sampled=False)


def _estimate(pairs: list[Pair], pool: Pool, *, is_sampled: bool) -> None:
    from tfdebug.analyzers.commands.compare.quantization_grids import LATTICE_ERRORS, grid_of

    squares = [0.0] * len(pairs)
    tasks: list[tuple[int, RoundingError]] = []
    for number, pair in enumerate(pairs):
        assert pair.a is not None and pair.b is not None  # noqa: PT018
        original = pair.b if pair.a.quantization and not pair.b.quantization else pair.a
        for tensor in (pair.a, pair.b):  # the errors of two quantizations are independent
            if tensor.quantization and (grid := grid_of(tensor)):
                tasks.append((number, RoundingError(original, grid, is_sampled)))
            elif tensor.quantization:
                squares[number] += LATTICE_ERRORS.get(tensor.quantization, math.nan) ** 2
    pool.expect(sum(task.nbytes for _, task in tasks))
    for (number, _), error in zip(tasks, pool.map(task for _, task in tasks), strict=True):
        squares[number] += error**2
    for pair, total in zip(pairs, squares, strict=True):
        pair.expected_error = max(math.sqrt(total), _LEAST_EXPECTED) if math.isfinite(total) else None


def errors_by_type(comparison: Comparison) -> list[QuantizationType]:
    """Sums up the errors of each type, the commonest type first."""
    by_type: dict[str, list[tuple[Pair, float]]] = defaultdict(list)
    for index in quantized_pairs(comparison):
        if math.isfinite(error := comparison.error(index)):
            by_type[type_of(comparison.pairs[index])].append((comparison.pairs[index], error))
    rows = []
    for name, members in sorted(by_type.items(), key=lambda item: -len(item[1])):
        expected = [pair.expected_error for pair, _ in members if pair.expected_error]
        worst, worst_error = max(members, key=lambda member: member[1] / (member[0].expected_error or 1))
        rows.append(
            QuantizationType(
                type=name,
                tensors=len(members),
                median_error=median_low(np.array([error for _, error in members])),
                median_expected_error=median_low(np.array(expected)) if expected else None,
                worst=worst.name,
                worst_error=worst_error,
                worst_expected_error=worst.expected_error,
            )
        )
    return rows
