"""Tells whether a loss stays where guessing would put it: at ln N, for a cross-entropy over N classes."""

import math
from collections.abc import Iterable

import numpy as np
from msgspec import Struct

from tfdebug.analyzers.compute.curve import MIN_POINTS, Curve, finite_part
from tfdebug.analyzers.compute.series import block_medians, jitter
from tfdebug.analyzers.core.statistics import median
from tfdebug.loaders.training.logs.column_names import is_epoch, is_loss
from tfdebug.loaders.training.logs.log import Log, Series
from tfdebug.loaders.training.logs.roles import direction_of

AT_CHANCE_ADVICE = (
    "Check that each label belongs to its input, and that the learning rate is neither far too low nor too high. "
    "Then try to fit one batch."
)

_MIN_STEPS = 50
"""The steps that a sound model may need to leave chance. A log that counts epochs needs only enough points."""
_BELOW = 0.01
"""How far under ln N a loss may lie and be chance. Classes of 57% and 43% give that much without any learning."""
_ABOVE = 0.05
"""How far over ln N it may lie. A model that learns nothing still follows the noise of its last batches."""
_FAR_START = 1.25
"""A first loss over ln 2 from which the curve must end within `_BELOW` of it. One output may be a regression's."""
_BLOW_UP = 2
"""The level over the first loss from which a run has blown up. It may then fall to its end, and only regain chance."""
_ABOVE_AFTER_BLOW_UP = 0.25
_DRIFT = 0.003
"""The fall from the third quarter of a run to the last that shows slow learning, if it is also clear of the noise."""
_LEAST_GAIN = 0.01
"""The smallest relative change by which a metric counts as improving, even without noise."""


class FlatLoss(Struct, frozen=True):
    """A training loss that ends level while no other metric improves, or that has only come back from a blow-up."""

    name: str
    first_step: int
    last_step: int
    first: float
    level: float
    """The median of the second half. After a blow-up, that of the end."""
    blew_up_to: float | None
    lowest: float
    """The lowest level that it ever had, raised by what noise could explain."""
    noise: float
    """The deviation from one point to the next, as a share of the level."""

    def is_chance_for(self, outputs: int) -> bool:
        """Whether the loss never fell below chance for a number of outputs, and ends there."""
        chance = math.log(max(outputs, 2))
        above = _ABOVE_AFTER_BLOW_UP if self.blew_up_to else _ABOVE
        if outputs == 1 and (self.blew_up_to or self.first > _FAR_START * chance):
            above = _BELOW
        return (1 - _BELOW) * chance <= min(self.lowest, self.level) and self.level <= (1 + above) * chance

    def nearest_chance(self, sizes: Iterable[int]) -> int | None:
        """Returns the number of classes, by one of `sizes` of output, that best explains the loss as guessing."""
        fitting = (max(size, 2) for size in sizes if self.is_chance_for(size))
        return min(fitting, key=lambda size: abs(math.log(size) - self.level), default=None)


def find_flat_loss(log: Log) -> FlatLoss | None:
    """Describes the loss, unless it still moves, another metric improves, or it is too early to say."""
    if log.loss is None or log.reward or log.objective not in ("loss", "evaluation"):
        return None
    finite = finite_part(log.loss)
    if len(finite.values) < MIN_POINTS or finite.values.min() <= 0 or _is_too_early(log, finite):
        return None
    loss = Curve(finite)
    levels = block_medians(loss.values, loss.block_width)
    blew_up_to = float(levels.max()) if levels[: len(levels) // 2].max() > _BLOW_UP * loss.values[0] else None
    if not blew_up_to and _still_improves(loss, log):
        return None
    level = float(levels[-1]) if blew_up_to else median(loss.values[len(loss) // 2 :])
    return FlatLoss(
        name=loss.name,
        first_step=loss.step(0),
        last_step=loss.step(-1),
        first=float(loss.values[0]),
        level=level,
        blew_up_to=blew_up_to,
        lowest=float(levels.min()) * (1 + 4 * loss.error_of(loss.block_width)),
        noise=loss.noise,
    )


def _still_improves(loss: Curve, log: Log) -> bool:
    """Whether the loss or a score improves in the second half. In the first, a loss may only be falling to chance."""
    half = len(loss) // 2
    third, last = np.array_split(loss.heights[half:], 2)
    falls = median(third) - median(last) > max(3 * math.sqrt(2) * loss.error_of(len(last)), _DRIFT)
    scores = (each for each in log.metrics if not is_loss(each.name))
    if falls or any(improves(each, loss.step(half), loss.step(-1)) for each in scores):
        return True
    # With dropout or mixed labels, the evaluation may be well under a training loss that looks like chance.
    evaluations = (each.values[each.steps >= loss.step(half)] for each in map(finite_part, log.eval_losses))
    return any(len(each) and median(each) < (1 - _ABOVE) * median(loss.values[half:]) for each in evaluations)


def _is_too_early(log: Log, loss: Series) -> bool:
    """Whether the run has taken only a few steps, or is still warming up."""
    counts_epochs = any(is_epoch(each.name) and np.array_equal(each.steps, each.values) for each in log.metrics)
    rates = log.learning_rate.values if log.learning_rate else np.empty(0)
    is_warming_up = len(rates) > 1 and rates[-2] < rates[-1] == rates.max()
    return bool(is_warming_up or (loss.steps[-1] - loss.steps[0] < _MIN_STEPS and not counts_epochs))


def improves(series: Series, first_step: int, last_step: int) -> bool:
    """Whether a metric is better in the last third of some steps than in the first, by more than its noise."""
    finite = finite_part(series)
    values = finite.values[(finite.steps >= first_step) & (finite.steps <= last_step)]
    if (better := direction_of(series.name)) is None or len(values) < 2:
        return False
    third = max(len(values) // 3, 1)
    first, last = median(values[:third]), median(values[-third:])
    noise = 2 * jitter(values) * np.sqrt(2 / third) if len(values) >= MIN_POINTS else 0
    return bool((first - last if better == "lower" else last - first) > max(_LEAST_GAIN * abs(first), noise))
