"""Changes of the batch size, and what they did to the loss's noise."""

from itertools import pairwise

import numpy as np

from tfdebug.analyzers.commands.dynamics.report import BatchChange
from tfdebug.analyzers.compute.curve import Curve
from tfdebug.analyzers.compute.series import jitter
from tfdebug.loaders.training.logs.log import Series

_FEWEST_HELD = 3
"""A size that is held for fewer points is an epoch's last batch, or one of a sampler that varies it."""
_FEWEST_FOR_NOISE, _MOST_FOR_NOISE = 10, 1000
_MOST_CHANGES = 100


def find_batch_changes(sizes: Series, loss: Curve | None) -> list[BatchChange]:
    starts = np.flatnonzero(np.diff(sizes.values, prepend=np.nan) != 0)
    starts = starts[np.diff(starts, append=len(sizes.values)) >= _FEWEST_HELD]
    starts = starts[np.diff(sizes.values[starts], prepend=np.nan) != 0]
    if len(starts) > _MOST_CHANGES + 1:
        return []
    edges = [*np.searchsorted(loss.steps, sizes.steps[starts]).tolist(), len(loss)] if loss else [0] * (len(starts) + 1)

    def noise(start: int, stop: int) -> float | None:
        return jitter(loss.values[start:stop]) if loss and stop - start >= _FEWEST_FOR_NOISE else None

    return [
        BatchChange(
            step=int(sizes.steps[new]),
            before=float(sizes.values[old]),
            after=float(sizes.values[new]),
            noise_before=noise(max(edges[index], edges[index + 1] - _MOST_FOR_NOISE), edges[index + 1]),
            noise_after=noise(edges[index + 1], min(edges[index + 2], edges[index + 1] + _MOST_FOR_NOISE)),
        )
        for index, (old, new) in enumerate(pairwise(starts))
    ]
