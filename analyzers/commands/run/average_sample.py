"""Samples a checkpoint's averaged copy beside its live weights, to tell how the two move."""

import math

import numpy as np
from msgspec import Struct

from tfdebug.analyzers.model.averages import pair_averages
from tfdebug.loaders.io.sources import UnreadableDataError
from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.tensors.reader import Reader

_SAMPLED_MATRICES = 16
_SAMPLED_VALUES = 2**14
"""The values of each matrix behind `distance`. Only a collapse by orders of magnitude is judged."""
_KEPT_VALUES = 32
"""The values of each matrix that are kept, to be set against the next checkpoint's."""
_MIN_MOVED = 32


class AverageSample(Struct):
    tensors: list[str]
    """The names of all the average's tensors."""
    distance: float | None
    """The norm of the average's difference from the model, over the model's."""
    live: list[float]
    average: list[float]

    def share_following(self, before: "AverageSample") -> float | None:
        """Returns the share of the live values that moved whose average moved too. None if too few moved."""
        if len(self.live) != len(before.live):
            return None
        moved = np.not_equal(self.live, before.live)
        follows = np.not_equal(self.average, before.average)
        return float(follows[moved].mean()) if moved.sum() >= _MIN_MOVED else None


def sample_average(model: Checkpoint, side_files: Checkpoint, reader: Reader) -> AverageSample | None:
    """Reads the start of some matrices of the model and of its average. None if there is no average."""
    pairs = pair_averages(model.tensors, [*model.other_weights, *side_files.other_weights])
    matrices = [(live, average) for live, average in pairs if len(live.shape) > 1 and live.count]
    if not matrices:
        return None
    sample = AverageSample([average.name for _, average in pairs], None, [], [])
    apart = size = 0.0
    for pair in matrices[:: -(len(matrices) // _SAMPLED_MATRICES + 1)]:  # from the end, since a head always trains
        try:
            live, average = (reader.values(each, 0, min(each.count, _SAMPLED_VALUES)).copy() for each in pair)
        except UnreadableDataError:
            return None
        with np.errstate(all="ignore"):
            apart += float(np.square(live - average).sum())
            size += float(np.square(live).sum())
        stride = max(len(live) // _KEPT_VALUES, 1)
        sample.live += live[::stride].tolist()
        sample.average += average[::stride].tolist()
    sample.distance = math.sqrt(apart / size) if 0 < size < math.inf and math.isfinite(apart) else None
    return sample
