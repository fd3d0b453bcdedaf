"""Measures how far an evaluation loss ends above its best, which is the sign of overfitting."""

import numpy as np
from msgspec import Struct

from tfdebug.analyzers.compute.curve import Curve
from tfdebug.analyzers.compute.series import jitter
from tfdebug.analyzers.core.statistics import median
from tfdebug.loaders.training.logs.log import Series

MIN_EVALUATIONS = 3


class Upturn(Struct, frozen=True):
    """An evaluation loss's best value, and where it ends."""

    metric: str
    best_step: int
    best: float
    late: float
    """The median of the last few evaluations."""
    noise: float

    @property
    def ratio(self) -> float:
        """The late value as a multiple of the best; over 1 if it is worse, even for a negative loss."""
        return 1 + (self.late - self.best) / max(abs(self.best), 1e-12)


def find_upturn(series: Series) -> Upturn | None:
    """Compares an evaluation loss's end with its best. Returns None unless at least two evaluations follow the best."""
    if len(series.values) < MIN_EVALUATIONS:
        return None
    best = int(np.argmin(series.values))
    since = series.values[best + 1 :]
    if len(since) < 2:
        return None
    late = median(since[-max(len(series.values) // 20, 3) :])
    # The lowest of many noisy values lies far below their level, so a longer series must rise further.
    noise = jitter(series.values[max(best - len(since), 0) :]) * max(np.log10(len(since)), 1)
    return Upturn(
        metric=series.name,
        best_step=int(series.steps[best]),
        best=float(series.values[best]),
        late=late,
        noise=float(noise),
    )


def levels_around(loss: Curve, step: int) -> tuple[float, float]:
    """Returns the median training loss near a step, and at the end of the run."""
    index = min(int(np.searchsorted(loss.steps, step)), len(loss) - 1)
    width = loss.block_width
    nearby = loss.values[max(index - width // 2, 0) : index + width // 2 + 1]
    return median(nearby), median(loss.values[-width:])
