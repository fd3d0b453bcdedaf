"""Finds the changes of the batch size, and what they did to the loss's noise."""

from itertools import pairwise

import numpy as np

from tfdebug.analyzers.commands.dynamics.report import BatchChange
from tfdebug.analyzers.compute.curve import Curve
from tfdebug.analyzers.compute.series import jitter
from tfdebug.loaders.training.logs.log import Series

_MIN_POINTS_HELD = 3
"""The points for which a size must be held.

One that is held for fewer is an epoch's last batch, or comes from a sampler that varies it.
"""
_MIN_NOISE_POINTS = 10
_MAX_NOISE_POINTS = 1000
_MAX_CHANGES = 100


def find_batch_changes(sizes: Series, loss: Curve | None) -> list[BatchChange]:
    """Returns each lasting change of the batch size, or none if it changes too often to list."""
    starts = np.flatnonzero(np.diff(sizes.values, prepend=np.nan) != 0)
    starts = starts[np.diff(starts, append=len(sizes.values)) >= _MIN_POINTS_HELD]
    starts = starts[np.diff(sizes.values[starts], prepend=np.nan) != 0]
    if len(starts) > _MAX_CHANGES + 1:
        return []
    edges = [0] * (len(starts) + 1)  # where each size begins among the losses
    if loss:
        edges = [*np.searchsorted(loss.steps, sizes.steps[starts]).tolist(), len(loss)]

    def noise(start: int, stop: int) -> float | None:
        return jitter(loss.values[start:stop]) if loss and stop - start >= _MIN_NOISE_POINTS else None

    return [
        BatchChange(
            step=int(sizes.steps[new]),
            before=float(sizes.values[old]),
            after=float(sizes.values[new]),
            noise_before=noise(max(edges[index], edges[index + 1] - _MAX_NOISE_POINTS), edges[index + 1]),
            noise_after=noise(edges[index + 1], min(edges[index + 2], edges[index + 1] + _MAX_NOISE_POINTS)),
        )
        for index, (old, new) in enumerate(pairwise(starts))
    ]
