"""Figures of several tensors taken as one sample, so that each weighs as much as it has elements."""

import numpy as np
from numpy.typing import NDArray

from tfdebug.loaders.tensors.dtypes import Array

COUNTS = ("tensors", "count", "nan", "inf", "zeros")
MEASURES = ("min", "max", "mean", "std", "l2", "rms")


def pool_stats(stats: Array, labels: NDArray[np.intp], size: int) -> dict[str, Array]:
    """Columns of `COUNTS` and `MEASURES`, with an entry for each label below `size`. A negative label is left out."""
    kept = labels >= 0
    pooled = {"tensors": np.bincount(labels[kept], minlength=size)}
    for name in COUNTS[1:]:
        pooled[name] = np.zeros(size, np.int64)
        np.add.at(pooled[name], labels[kept], stats[name][kept])

    kept &= stats["n"] > 0
    labels = labels[kept]
    n, low, high, mean, std = (stats[name][kept] for name in ("n", "min", "max", "mean", "std"))
    lowest, highest = np.full(size, np.nan), np.full(size, np.nan)
    np.fmin.at(lowest, labels, low)
    np.fmax.at(highest, labels, high)
    with np.errstate(all="ignore"):
        unit = np.ldexp(0.5, np.frexp(np.fmax(-lowest, highest))[1])  # keeps the squares of a float64 in range
        mean, std = mean / unit[labels], std / unit[labels]
        total = np.bincount(labels, n, size)
        centre = np.bincount(labels, n * mean, size) / total
        variance = np.bincount(labels, n * (std**2 + (mean - centre[labels]) ** 2), size) / total
        rms = np.sqrt(variance + centre**2) * unit
        measures = (lowest, highest, centre * unit, np.sqrt(variance) * unit, rms * np.sqrt(total), rms)
    return pooled | dict(zip(MEASURES, measures, strict=True))
