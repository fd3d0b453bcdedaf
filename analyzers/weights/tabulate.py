"""Turns columns of figures into the report's records."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfdebug.analyzers.anatomy import Anatomy
from tfdebug.analyzers.coverage import why_unread
from tfdebug.analyzers.kernels.jit import Array
from tfdebug.analyzers.kernels.records import PROFILE_BINS
from tfdebug.analyzers.measure.pooling import COUNTS, MEASURES, pool_figures
from tfdebug.analyzers.measure.scan import Measurements
from tfdebug.analyzers.roles import LEARNED
from tfdebug.analyzers.weights.records import GroupFigures, InspectSummary, Norms, Pooled, Quantiles, TensorFigures


def optional(column: Array, defined: NDArray[np.bool_] | None = None) -> list[Any]:
    """A column as Python numbers, with None for what is undefined."""
    defined = np.isfinite(column) if defined is None else defined
    values: list[Any] = (column if defined.all() else np.where(defined, column.astype(object), None)).tolist()  # type: ignore[call-overload]
    return values


def tensor_records(anatomy: Anatomy, measurements: Measurements, indices: list[int]) -> list[TensorFigures]:
    figures, measured = measurements.figures[indices], measurements.measured[indices]
    tensors = [anatomy.tensors[index] for index in indices]
    groups = [anatomy.groups[number] for number in anatomy.group_index[indices].tolist()]
    records = map(
        TensorFigures,
        [tensor.name for tensor in tensors],
        [tensor.dtype.name for tensor in tensors],
        [tensor.shape for tensor in tensors],
        [group.role for group in groups],
        [group.pattern for group in groups],
        map(anatomy.block_of, indices),
        [prod(tensor.shape) for tensor in tensors],
        *(optional(figures[name], measured) for name in ("nan", "inf", "zeros")),
        *(optional(figures[name]) for name in (*MEASURES, "skewness", "kurtosis", "entropy")),
        map(Quantiles, *map(optional, figures["quantiles"].T)),
        _norms(figures["rows"]),
        _norms(figures["columns"]),
        [None if done else why_unread(tensor) for tensor, done in zip(tensors, measured.tolist(), strict=True)],
    )
    return list(records)


def _norms(columns: Array) -> list[Norms | None]:
    norms = map(Norms, *(optional(columns[name]) for name in Norms.__struct_fields__))
    return [each if each.count else None for each in norms]


def summarise(anatomy: Anatomy, measurements: Measurements, selected: Sequence[int]) -> InspectSummary:
    tensors = anatomy.tensors
    counts = [prod(tensor.shape) for tensor in tensors]
    roles = [group.role.value for group in anatomy.groups]
    learned = _pooled(measurements, np.where(anatomy.having(*LEARNED), 0, -1), 1)[0]
    return InspectSummary(
        tensors=len(tensors),
        count=sum(counts),
        bytes=sum(count * tensor.dtype.bits for count, tensor in zip(counts, tensors, strict=True)) // 8,
        model=learned if learned.tensors else None,
        by_role=_pooled_by([roles[number] for number in anatomy.group_index.tolist()], measurements),
        by_dtype=_pooled_by([tensor.dtype.name for tensor in tensors], measurements),
        groups=_groups(anatomy, measurements, selected, counts),
    )


def _pooled(measurements: Measurements, labels: NDArray[np.intp], size: int) -> list[Pooled]:
    columns = pool_figures(measurements.figures, np.where(measurements.measured, labels, -1), size)
    return list(map(Pooled, *(optional(columns[name]) for name in (*COUNTS, *MEASURES))))


def _pooled_by(keys: list[str], measurements: Measurements) -> dict[str, Pooled]:
    labels = {key: label for label, key in enumerate(dict.fromkeys(keys))}
    pooled = _pooled(measurements, np.array([labels[key] for key in keys], np.intp), len(labels))
    return {
        key: each for key, each in sorted(zip(labels, pooled, strict=True), key=lambda p: -p[1].count) if each.tensors
    }


def _groups(
    anatomy: Anatomy, measurements: Measurements, selected: Sequence[int], counts: list[int]
) -> list[GroupFigures]:
    pooled = _pooled(measurements, anatomy.group_index, len(anatomy.groups))
    profiles = _profiles(anatomy, measurements)
    cells, labels = block_cells(anatomy, selected)
    cell_rms = optional(pool_figures(measurements.figures, labels, len(cells))["rms"])
    by_block: dict[int, dict[int, float | None]] = {}
    for (number, block), rms in zip(cells, cell_rms, strict=True):
        by_block.setdefault(number, {})[block] = rms

    chosen, groups = set(selected), []
    for number, group in enumerate(anatomy.groups):
        if members := [index for index in group.members if index in chosen]:
            shapes, depth = {anatomy.tensors[index].shape for index in members}, by_block.get(number, {})
            shape, count = shapes.pop() if len(shapes) == 1 else None, sum(counts[index] for index in members)
            sizes = (len(members), count, pooled[number])
            groups.append(
                GroupFigures(group.pattern, group.role, shape, *sizes, [*depth], [*depth.values()], profiles[number])
            )
    return groups


def block_cells(anatomy: Anatomy, selected: Sequence[int]) -> tuple[list[tuple[int, int]], NDArray[np.intp]]:
    """Each pair of group and block that is selected, and for each tensor the number of its pair (or −1)."""
    cells: dict[tuple[int, int], int] = {}
    labels = [-1] * len(anatomy.tensors)
    group_index = anatomy.group_index.tolist()
    for index in selected:
        if numbers := anatomy.numbers[index]:
            labels[index] = cells.setdefault((group_index[index], numbers[0]), len(cells))
    return list(cells), np.array(labels, np.intp)


def _profiles(anatomy: Anatomy, measurements: Measurements) -> list[list[int]]:
    per_tensor, size = measurements.figures["profile"], len(anatomy.groups)
    summed = np.stack([np.bincount(anatomy.group_index, per_tensor[:, b], size) for b in range(PROFILE_BINS)], axis=1)
    profiles: list[list[int]] = (
        np.ceil(100 * summed / summed.max(axis=1, keepdims=True, initial=1)).astype(int).tolist()
    )
    return profiles
