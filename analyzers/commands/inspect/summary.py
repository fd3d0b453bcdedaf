"""Pools the tensors' statistics into the report's summary."""

from collections.abc import Mapping, Sequence
from math import prod

import numpy as np
from numpy.typing import NDArray

from tfdebug.analyzers.commands.inspect.report import GroupStats, InspectSummary, Pooled
from tfdebug.analyzers.common.slices import Slices
from tfdebug.analyzers.compute.kernels.records import PROFILE_BINS
from tfdebug.analyzers.compute.measure.pooled_stats import COUNTS, MEASURES, pool_stats
from tfdebug.analyzers.compute.measure.scan import Measurements
from tfdebug.analyzers.core.columns import MAX_GROUPS, to_optional_list
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.analyzers.model.roles import LEARNED


def summarise(
    anatomy: Anatomy, measurements: Measurements, selected: Sequence[int], slices: Mapping[int, Slices] = {}
) -> InspectSummary:
    """Pools the statistics over the model, and by role, dtype and group."""
    tensors = anatomy.tensors
    counts = [prod(tensor.shape) for tensor in tensors]
    roles = [group.role.value for group in anatomy.groups]
    learned = _pooled(measurements, np.where(anatomy.having(*LEARNED), 0, -1), 1)[0]
    numbers, left_out = _largest_groups(anatomy, selected, counts)
    return InspectSummary(
        tensors=len(tensors),
        count=sum(counts),
        bytes=sum(count * tensor.dtype.bits for count, tensor in zip(counts, tensors, strict=True)) // 8,
        model=learned if learned.tensors else None,
        by_role=_pooled_by([roles[number] for number in anatomy.group_index.tolist()], measurements),
        by_dtype=_pooled_by([tensor.encoding or tensor.dtype.name for tensor in tensors], measurements),
        groups=_groups(anatomy, measurements, selected, numbers, counts, slices),
        groups_left_out=left_out,
    )


def _pooled(measurements: Measurements, labels: NDArray[np.intp], size: int) -> list[Pooled]:
    """Pools the measured tensors for each label below `size`. A negative label is left out."""
    columns = pool_stats(measurements.stats, np.where(measurements.measured, labels, -1), size)
    return list(map(Pooled, *(to_optional_list(columns[name]) for name in (*COUNTS, *MEASURES))))


def _pooled_by(keys: list[str], measurements: Measurements) -> dict[str, Pooled]:
    """Pools the tensors that share a key, and orders the keys by falling count of values."""
    labels = {key: label for label, key in enumerate(dict.fromkeys(keys))}
    pooled = _pooled(measurements, np.array([labels[key] for key in keys], np.intp), len(labels))
    largest_first = sorted(zip(labels, pooled, strict=True), key=lambda item: -item[1].count)
    return {key: each for key, each in largest_first if each.tensors}


def _largest_groups(anatomy: Anatomy, selected: Sequence[int], counts: list[int]) -> tuple[list[int], int]:
    """Returns the numbers of the groups to list, and how many more groups have selected tensors."""
    labels = anatomy.group_index[list(selected)]
    sizes = np.bincount(labels, np.array(counts, np.float64)[list(selected)] + 1, len(anatomy.groups))
    kept = np.argsort(-sizes, kind="stable")[: min(np.count_nonzero(sizes), MAX_GROUPS)]
    return sorted(kept.tolist()), int(np.count_nonzero(sizes)) - len(kept)


def _groups(
    anatomy: Anatomy,
    measurements: Measurements,
    selected: Sequence[int],
    numbers: list[int],
    counts: list[int],
    slices: Mapping[int, Slices],
) -> list[GroupStats]:
    places = np.full(len(anatomy.groups), len(numbers), np.intp)  # the groups left out share a spare last place
    places[numbers] = np.arange(len(numbers))
    labels = places[anatomy.group_index]
    pooled = _pooled(measurements, labels, len(numbers) + 1)
    profiles = _profiles(measurements, labels, len(numbers) + 1)
    cells, cell_labels = _block_cells(anatomy, selected)
    cell_rms = to_optional_list(pool_stats(measurements.stats, cell_labels, len(cells))["rms"])
    by_block: dict[int, dict[int, float | None]] = {}
    for (number, block), rms in zip(cells, cell_rms, strict=True):
        by_block.setdefault(number, {})[block] = rms
    for index, own in slices.items():
        if own.stack.holds_layers:
            by_block[int(anatomy.group_index[index])] = dict(enumerate(to_optional_list(own.layer_rms)))

    chosen = set(selected)
    groups = []
    for number, stats, profile in zip(numbers, pooled, profiles, strict=False):
        group = anatomy.groups[number]
        rms_by_block = by_block.get(number, {})
        members = [index for index in group.members if index in chosen]
        shapes = {anatomy.tensors[index].shape for index in members}
        groups.append(
            GroupStats(
                group=group.pattern,
                role=group.role,
                shape=shapes.pop() if len(shapes) == 1 else None,
                tensors=len(members),
                count=sum(counts[index] for index in members),
                pooled=stats,
                blocks=list(rms_by_block),
                block_rms=list(rms_by_block.values()),
                profile=profile,
            )
        )
    return groups


def _block_cells(anatomy: Anatomy, selected: Sequence[int]) -> tuple[list[tuple[int, int]], NDArray[np.intp]]:
    """Returns each selected pair of group and block, and for each tensor the number of its pair (or −1)."""
    cells: dict[tuple[int, int], int] = {}
    labels = [-1] * len(anatomy.tensors)
    group_index = anatomy.group_index.tolist()
    for index in selected:
        if numbers := anatomy.numbers[index]:
            labels[index] = cells.setdefault((group_index[index], numbers[0]), len(cells))
    return list(cells), np.array(labels, np.intp)


def _profiles(measurements: Measurements, labels: NDArray[np.intp], size: int) -> list[list[int]]:
    """Sums the tensors' histograms for each label, in percent of the tallest bin."""
    per_tensor = measurements.stats["profile"]
    summed = np.stack([np.bincount(labels, per_tensor[:, b], size) for b in range(PROFILE_BINS)], axis=1)
    tallest = summed.max(axis=1, keepdims=True, initial=1)
    profiles: list[list[int]] = np.ceil(100 * summed / tallest).astype(int).tolist()
    return profiles
