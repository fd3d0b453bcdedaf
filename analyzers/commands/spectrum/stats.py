"""Computes a matrix's statistics from its eigenvalues λ = σ², which are given in ascending order."""

import math

import numpy as np

from tfdebug.analyzers.commands.spectrum.report import PowerLaw, Spectrum
from tfdebug.loaders.tensors.dtypes import Array

_RESOLUTION = 1e-13
"""The smallest eigenvalue that a float64 Gram matrix resolves, as a share of the largest. Smaller ones are zero."""

_MIN_EIGENVALUES = 20
"""The eigenvalues that a power-law fit needs. With fewer, the choice of a tail is chance."""

_FIT_CHUNK = 2**15  # values at a time, so that they stay in cache


def _non_zero(eigenvalues: Array) -> Array:
    """Returns the eigenvalues that can be told from zero."""
    return eigenvalues[eigenvalues > _RESOLUTION * max(eigenvalues[-1], 0)]


def fill_ranks(stats: Spectrum, eigenvalues: Array, squares: float, noise: float) -> None:
    """Fills in the norms and the ranks.

    `squares` is the sum of the squared values, and `noise` the largest σ that rounding explains.
    """
    stats.non_finite = 0
    stats.frobenius_norm = math.sqrt(squares)
    eigenvalues = _non_zero(eigenvalues)
    if not len(eigenvalues):
        stats.spectral_norm = stats.stable_rank = stats.effective_rank = 0.0
        stats.rank = stats.rank_90 = stats.rank_99 = 0
        return
    singular = np.sqrt(eigenvalues)
    shares = singular / singular.sum()
    cumulative = np.cumsum(eigenvalues[::-1])
    stats.spectral_norm = float(singular[-1])
    stats.stable_rank = squares / float(eigenvalues[-1])
    stats.effective_rank = math.exp(-float(shares @ np.log(shares)))
    stats.rank = int(np.count_nonzero(singular > noise))
    stats.rank_90, stats.rank_99 = (
        int(np.searchsorted(cumulative, share * cumulative[-1])) + 1 for share in (0.9, 0.99)
    )


def fit_power_law(eigenvalues: Array) -> PowerLaw | None:
    """Fits a power law to the largest eigenvalues; None if too few are distinct.

    Every tail is fitted by maximum likelihood, and the one with the least Kolmogorov-Smirnov distance is chosen. The
    observed distribution is taken just below each eigenvalue, as WeightWatcher takes it.
    """
    eigenvalues = _non_zero(eigenvalues)
    count = len(eigenvalues)
    if count < _MIN_EIGENVALUES:
        return None
    logs = np.log(eigenvalues / eigenvalues[-1])
    sizes = np.arange(count, 0, -1.0)
    spreads = np.cumsum(logs[::-1])[::-1] / sizes - logs
    tails = int(np.count_nonzero(spreads > 1e-5))
    if not tails:  # all are equal, as in an orthogonal matrix
        return None
    exponents = 1 / np.maximum(spreads[:tails], 1e-5)
    distances = np.empty(tails)
    step = max(_FIT_CHUNK // count, 1)
    for first in range(0, tails, step):
        starts = np.s_[first : min(first + step, tails), None]
        fitted = np.exp(np.minimum(logs[starts] - logs[first:], 0) * exponents[starts])
        fitted -= np.minimum(sizes[first:] / sizes[starts], 1)
        distances[starts[0]] = np.abs(fitted).max(axis=1)
    best = int(distances.argmin())
    exponent = float(exponents[best])
    tail = count - best
    return PowerLaw(
        alpha=1 + exponent,
        error=exponent / math.sqrt(tail),
        ks_distance=float(distances[best]),
        tail=tail,
        lambda_min=float(eigenvalues[best]),
    )


def count_traps(eigenvalues: Array, long_side: int) -> int:
    """Counts the eigenvalues of a shuffled, centred matrix that lie beyond the Marchenko-Pastur edge.

    The margin is four times the scale of the largest one's Tracy-Widom law, which chance passes once in a million.
    """
    roots = math.sqrt(long_side), math.sqrt(len(eigenvalues))
    variance = float(eigenvalues.mean()) / long_side
    margin = 4 * sum(roots) * (1 / roots[0] + 1 / roots[1]) ** (1 / 3)
    return int(np.count_nonzero(eigenvalues > variance * (sum(roots) ** 2 + margin)))
