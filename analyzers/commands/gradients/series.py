"""Measures a series of gradient dumps."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tfdebug.analyzers.compute.measure.differences import measure_differences
from tfdebug.analyzers.compute.measure.scan import Measurements, measure
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.inputs import Inputs
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.loaders.checkpoints.dumps import Dump
from tfdebug.loaders.io.sources import UnreadableDataError
from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.tensors.tensor import Tensor

Column = NDArray[np.float64]
"""A number for each of the series' tensors; NaN where a dump lacks the tensor, or the number is undefined."""


class Snapshot(Struct):
    """The statistics that are kept of one dump."""

    label: str
    step: int | None
    norms: Column
    """Each gradient's L2 norm; NaN also for a gradient that is not finite."""
    cosines: Column
    """Each gradient's cosine with itself in the dump before."""
    non_finite: dict[int, tuple[int, int]]
    """For each tensor with NaN or Inf, by index: how many, and the flat index of the first."""
    unread: list[Tensor]

    @property
    def global_norm(self) -> float | None:
        """The L2 norm of all gradients together; None if one is not finite or unread, or there is none."""
        known = self.norms[~np.isnan(self.norms)]
        if self.non_finite or self.unread or not len(known):
            return None
        return float(np.hypot.reduce(known))

    @property
    def when(self) -> str:
        """The phrase " at step N" for a message; empty if the step is unknown."""
        return "" if self.step is None else f" at step {self.step:,}"


@dataclass(frozen=True)
class GradientSeries:
    """The subject of the gradient rules: a snapshot of each dump, in order."""

    anatomy: Anatomy
    snapshots: Sequence[Snapshot]
    pool: Pool
    checkpoints: Sequence[Checkpoint] = ()
    threshold: float | None = None
    """The user's limit on each gradient's norm."""
    is_scaled: bool = False
    """Whether a loss scale was divided out."""
    without_gradient: Sequence[str] = field(default_factory=tuple)
    """Weights that the dumps leave out, although their peers have gradients."""

    @cached_property
    def sizes(self) -> Column:
        """How many values each gradient holds."""
        return np.array([tensor.count for tensor in self.anatomy.tensors], np.float64)

    def rms(self, snapshot: Snapshot) -> Column:
        return snapshot.norms / np.sqrt(np.maximum(self.sizes, 1))

    def names(self, indices: Sequence[int]) -> list[str]:
        return [self.anatomy.tensors[index].name for index in indices]


def snapshot_of(dump: Dump, measurements: Measurements, unread: list[Tensor]) -> Snapshot:
    """Builds a dump's snapshot from its measurements. The cosines are left as NaN."""
    stats = measurements.stats
    counts = stats["nan"] + stats["inf"]
    non_finite = {i: (int(counts[i]), int(stats["first_non_finite"][i])) for i in np.flatnonzero(counts).tolist()}
    norms = np.where(counts == 0, stats["l2"], np.nan)
    return Snapshot(
        label=dump.label,
        step=dump.step,
        norms=norms,
        cosines=np.full(len(norms), np.nan),
        non_finite=non_finite,
        unread=unread,
    )


def measure_series(
    dumps: Sequence[Dump], anatomy: Anatomy, selected: list[int], inputs: Inputs, pool: Pool
) -> tuple[list[Snapshot], Measurements]:
    """Returns a snapshot of each dump, and the full statistics of the last.

    The pass that gives a dump's cosines with the next also gives its norms, so only the last is scanned by itself.
    """
    snapshots: list[Snapshot] = []
    later: list[Tensor | None] = [None] * len(anatomy.tensors)
    for dump in reversed(dumps):
        own: list[Tensor | None] = [None] * len(anatomy.tensors)
        for tensor in dump.tensors:
            own[anatomy.index_of[tensor.name]] = tensor
        present = [index for index in selected if own[index] is not None]
        norms = _compare_with_next(own, later, present, snapshots[-1], pool) if snapshots else {}
        tensors = [tensor or placeholder for tensor, placeholder in zip(own, anatomy.tensors, strict=True)]
        measurements = measure(tensors, pool, [index for index in present if index not in norms])
        inputs.record_failures(tensors, measurements.failures)
        inputs.set_aside_unselected(tensors, present)
        inputs.mark_judged([tensors[index] for index in present])
        snapshots.append(snapshot_of(dump, measurements, [tensors[i] for i in present if tensors[i].unreadable]))
        snapshots[-1].norms[list(norms)] = list(norms.values())
        later = [tensor and tensors[index] for index, tensor in enumerate(own)]
        if len(snapshots) == 1:
            last = measurements
    return snapshots[::-1], last


def _compare_with_next(
    own: list[Tensor | None], later: list[Tensor | None], present: list[int], successor: Snapshot, pool: Pool
) -> dict[int, float]:
    """Compares a dump with the next: sets the successor's cosines, and returns the norms that this pass gives."""
    pairs: dict[int, tuple[Tensor, Tensor]] = {}
    for index in present:
        a, b = own[index], later[index]
        if a and b and a.shape == b.shape and a.count and not (a.unreadable or b.unreadable):
            pairs[index] = a, b
    try:
        differences = measure_differences(list(pairs.values()), pool)
    except UnreadableDataError:  # the scan that follows finds which
        return {}
    records = differences.records
    indices = np.array(list(pairs), np.intp)
    finite = records["nan_a"] + records["inf_a"] + records["nan_b"] + records["inf_b"] == 0
    successor.cosines[indices[finite]] = differences.cosine[finite]
    norms = np.sqrt(records["aa"]) / differences.scales
    return dict(zip(indices[finite].tolist(), norms[finite].tolist(), strict=True))
