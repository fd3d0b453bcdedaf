"""Says where a reward or a margin started and ended."""

import math

from tfdebug.analyzers.commands.dynamics.reinforcement.shifts import point_noise
from tfdebug.analyzers.commands.dynamics.trend import MIN_CHANGE
from tfdebug.analyzers.compute.curve import MIN_POINTS
from tfdebug.loaders.tensors.dtypes import Floats

_SIGMAS = 3
_PRECISE = 10
"""The standard errors of a change at which its ends are known well enough. More points would only blur a slope."""


def mean_ends(values: Floats) -> tuple[float, float] | None:
    """Returns the mean at the start and at the end, or None if they differ by no more than noise explains.

    Means, because the median of a sparse reward is 0 or 1 whatever the share of right answers.
    """
    if len(values) < MIN_POINTS:
        return None
    noise, best, ends = point_noise(values), float(_SIGMAS), None
    widest = len(values) // 3
    for head in (2**power for power in range(widest.bit_length())):
        tail = min(max(2 * head, len(values) // 20), widest)
        first, final = float(values[:head].mean()), float(values[-tail:].mean())
        change = abs(final - first)
        if change <= MIN_CHANGE * abs(first):
            continue
        if (sigmas := change / max(noise * math.sqrt(1 / head + 1 / tail), 1e-100)) > best:
            best, ends = sigmas, (first, final)
        if best > _PRECISE:
            break
    return ends
