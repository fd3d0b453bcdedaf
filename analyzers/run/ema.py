"""How far an averaged copy lies from the model beside it."""

import math

import numpy as np

from tfdebug.loaders.checkpoint import Checkpoint
from tfdebug.loaders.reader import Reader
from tfdebug.loaders.selection import names_an_average
from tfdebug.loaders.sources import UnreadableDataError

_SAMPLED_MATRICES, _SAMPLED_VALUES = 16, 2**14
"""Only a collapse by orders of magnitude is judged, and any sample shows that."""


def ema_distance(checkpoint: Checkpoint, reader: Reader) -> float | None:
    """The norm of their difference over the model's, on the start of some matrices. None without such a copy."""
    model = {tensor.name: tensor for tensor in checkpoint.tensors if len(tensor.shape) > 1 and not tensor.unreadable}
    pairs = []
    for copy in checkpoint.other_weights:
        parts = copy.name.split(".")
        suffixes = (".".join(parts[start:]) for start in range(1, len(parts)))
        original = next((model[suffix] for suffix in suffixes if suffix in model), None)
        if original and original.shape == copy.shape and not copy.unreadable and names_an_average(copy.name):
            pairs.append((original, copy))
    apart = size = 0.0
    for original, copy in pairs[:: len(pairs) // _SAMPLED_MATRICES + 1]:
        try:
            live, average = (
                reader.values(each, 0, min(each.count, _SAMPLED_VALUES)).copy() for each in (original, copy)
            )
        except UnreadableDataError:
            return None
        with np.errstate(all="ignore"):
            apart, size = apart + float(np.square(live - average).sum()), size + float(np.square(live).sum())
    return math.sqrt(apart / size) if 0 < size < math.inf and math.isfinite(apart) else None
