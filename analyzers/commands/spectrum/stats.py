"""From a matrix's eigenvalues λ = σ², in ascending order, to the figures of its report."""

import math

import numpy as np

from tfdebug.analyzers.commands.spectrum.report import PowerLaw, Spectrum
from tfdebug.loaders.tensors.dtypes import Array

_RESOLUTION = 1e-13
"""Of a Gram matrix's eigenvalues in float64, as a share of the largest. Those below are taken as zero."""

_FEWEST_EIGENVALUES = 20
"""With fewer, the choice of a tail is chance."""

_FIT_BLOCK = 2**15  # values at a time, so that they stay in cache


def resolved(eigenvalues: Array) -> Array:
    return eigenvalues[eigenvalues > _RESOLUTION * max(eigenvalues[-1], 0)]


def fill_ranks(stats: Spectrum, eigenvalues: Array, squares: float, noise: float) -> None:
    """`squares` is the sum of the squared values, and `noise` the largest σ that rounding explains."""
    stats.non_finite, stats.frobenius_norm = 0, math.sqrt(squares)
    if not len(eigenvalues := resolved(eigenvalues)):
        stats.spectral_norm = stats.stable_rank = stats.effective_rank = 0.0
        stats.rank = stats.rank_90 = stats.rank_99 = 0
        return
    singular = np.sqrt(eigenvalues)
    shares, held = singular / singular.sum(), np.cumsum(eigenvalues[::-1])
    stats.spectral_norm, stats.stable_rank = float(singular[-1]), squares / float(eigenvalues[-1])
    stats.effective_rank = math.exp(-float(shares @ np.log(shares)))
    stats.rank = int(np.count_nonzero(singular > noise))
    stats.rank_90, stats.rank_99 = (int(np.searchsorted(held, share * held[-1])) + 1 for share in (0.9, 0.99))


def fit_power_law(eigenvalues: Array) -> PowerLaw | None:
    """Maximum likelihood for every tail, and the tail with the least Kolmogorov-Smirnov distance.

    The observed distribution is taken just below each eigenvalue, as WeightWatcher takes it.
    """
    eigenvalues = resolved(eigenvalues)
    if (count := len(eigenvalues)) < _FEWEST_EIGENVALUES:
        return None
    logs, sizes = np.log(eigenvalues / eigenvalues[-1]), np.arange(count, 0, -1.0)
    spreads = np.cumsum(logs[::-1])[::-1] / sizes - logs
    if not (tails := int(np.count_nonzero(spreads > 1e-5))):  # else all are equal, as in an orthogonal matrix
        return None
    exponents, distances = 1 / np.maximum(spreads[:tails], 1e-5), np.empty(tails)
    step = max(_FIT_BLOCK // count, 1)
    for first in range(0, tails, step):
        starts = np.s_[first : min(first + step, tails), None]
        fitted = np.exp(np.minimum(logs[starts] - logs[first:], 0) * exponents[starts])
        fitted -= np.minimum(sizes[first:] / sizes[starts], 1)
        distances[starts[0]] = np.abs(fitted).max(axis=1)
    best = int(distances.argmin())
    exponent, tail = float(exponents[best]), count - best
    return PowerLaw(1 + exponent, exponent / math.sqrt(tail), float(distances[best]), tail, float(eigenvalues[best]))


def count_traps(eigenvalues: Array, long_side: int) -> int:
    """How many eigenvalues of a shuffled, centred matrix lie beyond the Marchenko-Pastur edge.

    The margin is four times the scale of the largest one's Tracy-Widom law, which chance passes once in a million.
    """
    roots = math.sqrt(long_side), math.sqrt(len(eigenvalues))
    variance = float(eigenvalues.mean()) / long_side
    margin = 4 * sum(roots) * (1 / roots[0] + 1 / roots[1]) ** (1 / 3)
    return int(np.count_nonzero(eigenvalues > variance * (sum(roots) ** 2 + margin)))
