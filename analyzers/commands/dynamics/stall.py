"""Tells a flat loss that means that training has stalled from one that is ordinary."""

from tfdebug.analyzers.commands.dynamics.history import History
from tfdebug.analyzers.commands.dynamics.report import Plateau
from tfdebug.analyzers.common.chance import improves
from tfdebug.analyzers.compute.curve import Curve
from tfdebug.analyzers.core.statistics import median
from tfdebug.loaders.training.logs.log import Series

_HIGH_RATE = 0.5
"""The share of its peak above which a rate has not been annealed."""
_LONG = 0.45
"""The share of a run, about half, from which a flat stretch is more than a pause or a schedule's end."""
_MAX_ERROR = 0.02
"""The standard error of the level in each half of the stretch. With more, a fall of 5% would go unseen."""


def is_stall(plateau: Plateau, history: History) -> bool:
    """Whether a flat stretch lasts, is known to be flat, is no schedule's end, and improves no other metric."""
    loss = history.loss
    assert loss is not None
    count = len(_within(loss, plateau).values)
    is_long = count >= _LONG * len(loss)
    if plateau.last_step != loss.step(-1) and not is_long:
        return False
    if history.rate and len(rates := _within(history.rate, plateau).values):
        is_annealed = median(rates) < _HIGH_RATE * history.rate.values.max()
    else:
        is_annealed = not is_long
    others = (each for each in (*history.log.eval_losses, *history.log.metrics) if each.name != loss.name)
    is_precise = loss.error_of(max(count // 2, 1)) <= _MAX_ERROR
    return (
        is_precise
        and not is_annealed
        and not any(improves(each, plateau.first_step, plateau.last_step) for each in others)
    )


def _within(series: Series | Curve, plateau: Plateau) -> Series:
    is_within = (series.steps >= plateau.first_step) & (series.steps <= plateau.last_step)
    return Series(series.name, series.steps[is_within], series.values[is_within])
