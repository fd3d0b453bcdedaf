"""Statistics of several tensors taken as one sample, so that each weighs as much as it has elements."""

import numpy as np
from numpy.typing import NDArray

from tfdebug.loaders.tensors.dtypes import Array

COUNTS = ("tensors", "count", "nan", "inf", "zeros")
MEASURES = ("min", "max", "mean", "std", "l2", "rms")


def pool_stats(stats: Array, labels: NDArray[np.intp], size: int, *, higher_moments: bool = False) -> dict[str, Array]:
    """Pools the statistics of the tensors that share a label.

    Returns columns of `COUNTS` and `MEASURES`, with an entry for each label below `size`. A negative label is left out.
    `higher_moments` adds `skewness` and the excess `kurtosis`.
    """
    kept = labels >= 0
    pooled: dict[str, Array] = {"tensors": np.bincount(labels[kept], minlength=size)}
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
        offset = mean - centre[labels]
        variance = np.bincount(labels, n * (std**2 + offset**2), size) / total
        rms = np.sqrt(variance + centre**2) * unit
        measures = (lowest, highest, centre * unit, np.sqrt(variance) * unit, rms * np.sqrt(total), rms)
        if higher_moments:
            # A constant tensor has neither, and its `std` of 0 makes any number serve.
            skewness, kurtosis = (np.nan_to_num(stats[name][kept]) for name in ("skewness", "kurtosis"))
            third = skewness * std**3 + 3 * offset * std**2 + offset**3
            fourth = (kurtosis + 3) * std**4 + 4 * offset * skewness * std**3 + 6 * offset**2 * std**2 + offset**4
            pooled["skewness"] = np.bincount(labels, n * third, size) / total / variance**1.5
            pooled["kurtosis"] = np.bincount(labels, n * fourth, size) / total / variance**2 - 3
    return pooled | dict(zip(MEASURES, measures, strict=True))
