"""What the rules on zeros, scales and duplicates find among the layers or experts that are stacked in one tensor.

The slices' RMS picks the suspects, and only those are measured in full.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tfdebug.analyzers.common.measured_model import MeasuredModel
from tfdebug.analyzers.compute.measure.equality import SameValues
from tfdebug.analyzers.compute.measure.scan import measure
from tfdebug.analyzers.core.statistics import median_low
from tfdebug.analyzers.model.roles import Role
from tfdebug.loaders.tensors.dtypes import Record
from tfdebug.loaders.tensors.tensor import Tensor

_JUDGED = (Role.MATRIX, Role.NORM_GAIN)
_SAME_RMS = 1e-6
"""The relative gap within which two slices may be copies. Their sums may have been taken in another order."""


class Suspect(Struct):
    """One slice that stands out, with its exact statistics."""

    tensor: Tensor
    stats: Record
    role: Role
    level: float
    """The median RMS of the slices in its group that are not zero, of which there are `peers`."""
    peers: int


def slices_apart(
    model: MeasuredModel, is_apart: Callable[[NDArray[np.float64]], NDArray[np.bool_]]
) -> Iterator[Suspect]:
    """Yields the slices for whose RMS, as a multiple of the median of all in their group, `is_apart` holds."""
    found = []
    for group, members in model.anatomy.by_group(model.slices):
        everything = np.concatenate([model.slices[index].rms for index in members])
        if group.role in _JUDGED and len(live := everything[everything > 0]):
            level = median_low(live)
            for index in (index for index in members if model.peak[index] > 0):  # else the whole tensor is reported
                slices = model.slices[index]
                numbers = np.flatnonzero(is_apart(slices.rms / level)).tolist()
                found += [(slices.stack.slice(number), group.role, level, len(live)) for number in numbers]
    measurements = measure([tensor for tensor, *_ in found], model.pool)
    for (tensor, role, level, peers), stats, done in zip(found, measurements.stats, measurements.measured, strict=True):
        if done:
            yield Suspect(tensor, stats, role, level, peers)


def equal_slices(model: MeasuredModel) -> Iterator[tuple[list[Tensor], bool]]:
    """Yields each set of equal slices in one tensor, and whether it holds every layer, or every expert of a layer."""
    for index, slices in model.slices.items():
        if model.anatomy.group_of(index).role is not Role.MATRIX:
            continue
        order = np.argsort(slices.rms, kind="stable")
        sizes = slices.rms[order]
        close = np.flatnonzero((np.diff(sizes) <= _SAME_RMS * sizes[1:]) & (sizes[1:] > 0) & np.isfinite(sizes[1:]))
        numbers = sorted({*order[close].tolist(), *order[close + 1].tolist()})
        alike: dict[bytes, list[Tensor]] = defaultdict(list)
        for tensor in map(slices.stack.slice, numbers):
            start = model.reader.values(tensor, 0, min(tensor.count, 256))
            if np.ptp(start) or not start.any():  # a constant matrix is a setting, and no copy
                alike[start.tobytes()].append(tensor)
        for first, *others in (each for each in alike.values() if len(each) > 1):
            checks = [SameValues(first, other) for other in others]
            model.pool.expect(sum(check.nbytes for check in checks))
            if copies := [other for other, is_same in zip(others, model.pool.map(checks), strict=True) if is_same]:
                yield [first, *copies], len(copies) > 1 and len(copies) + 1 >= slices.stack.counts[-1]
