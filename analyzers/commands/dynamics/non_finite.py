"""Finds where a run stopped being finite, which a log does not always say outright."""

from typing import Literal

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from tfdebug.analyzers.compute.series import count_trailing, true_runs
from tfdebug.analyzers.core.statistics import median
from tfdebug.loaders.training.logs.log import Log, Series

_MIN_FINAL_POINTS = 3
"""The bad points that a log must end on for a sign to count as lasting."""
_SCALER_SEARCH_STEPS = 32
"""The steps that a loss scaler may need to find its scale.

It halves the scale at each overflow, and starts from 2**32 at most.
"""
_SUDDEN_FALL_SHARE = 0.02
"""The share of the first loss from above which a fall to 0.0 hides a NaN.

A loss that was merely rounded to 0.0 came down to it.
"""

Sign = Literal["loss", "hidden loss", "zero loss", "gradient norm", "loss scale", "evaluation"]
"""What in the log shows that the run is no longer finite."""


class Breakdown(Struct, frozen=True):
    """The place where a run stopped being finite, and the metric that shows it."""

    sign: Sign
    metric: str
    step: int
    last_step: int
    """The end of the unbroken run of bad points that starts at `step`."""
    points: int
    """How many logged points are bad in all."""
    lasts: bool
    """Whether the metric stays bad until the log ends."""
    zeros_from: int | None = None
    """The step from which the loss reads 0.0, if another sign came first."""


def is_centred(log: Log) -> bool:
    """Whether the loss is a policy-gradient objective, such as GRPO's, which starts at 0 and measures no progress."""
    if any(series.name.lower().rsplit("/", 1)[-1] == "reward" for series in log.metrics):
        return True
    head = log.loss.values[:10] if log.loss else np.empty(0)
    head = head[np.isfinite(head)]
    starts_at_zero = len(head) and abs(head[0]) <= min(1e-3 * np.abs(head).max(), 1e-6)
    return bool(starts_at_zero or np.count_nonzero(np.diff(head < 0)) > 1)


def false_zeros(log: Log) -> NDArray[np.bool_]:
    """Returns a mask of the losses that the Trainer logged as 0.0 in place of a NaN."""
    assert log.loss is not None
    values, norm = log.loss.values, log.grad_norm
    is_zero = values == 0
    if norm is not None and len(norm.values):
        beside_nan: NDArray[np.bool_] = is_zero & np.isin(log.loss.steps, norm.steps[~np.isfinite(norm.values)])
        if np.array_equal(beside_nan, is_zero) or not beside_nan.any():
            return beside_nan
        final = count_trailing(beside_nan)  # zero is an ordinary loss here, so one beside an overflow means nothing
    else:
        final = count_trailing(is_zero)
        earlier = values[: len(values) - final]
        earlier = earlier[np.isfinite(earlier)]
        is_sudden = len(earlier) and earlier.min() > 0 and median(earlier[-5:]) > _SUDDEN_FALL_SHARE * earlier[0]
        final = final if is_sudden and not is_centred(log) else 0
    return _tail_mask(len(values), final)


def _tail_mask(length: int, count: int) -> NDArray[np.bool_]:
    """Returns a mask of the last `count` points, or of none if they are too few to count as lasting."""
    mask = np.zeros(length, np.bool_)
    if count >= _MIN_FINAL_POINTS:
        mask[-count:] = True
    return mask


def find_breakdown(log: Log) -> Breakdown | None:
    """Returns the first sign of NaN or Inf that lasts, or else the first of any; None if there is none."""
    signs = []
    hidden = None
    if log.loss is not None:
        signs.append(_sign_in("loss", log.loss, ~np.isfinite(log.loss.values)))
        hidden = _sign_in("hidden loss" if log.grad_norm else "zero loss", log.loss, false_zeros(log))
        signs.append(hidden)
    if log.grad_norm is not None:
        signs.append(_sign_in("gradient norm", log.grad_norm, _persistent_overflows(log.grad_norm)))
    if (scale := log.loss_scale) is not None and (scale.values > 1).any():
        is_stuck = _tail_mask(len(scale.values), count_trailing(scale.values <= 1))
        signs.append(_sign_in("loss scale", scale, is_stuck))
    signs += [_sign_in("evaluation", each, ~np.isfinite(each.values)) for each in log.eval_losses]
    first = min(filter(None, signs), key=lambda sign: (not sign.lasts, sign.step), default=None)
    if first and hidden and hidden.step > first.step:
        return structs.replace(first, zeros_from=hidden.step)
    return first


def _persistent_overflows(norm: Series) -> NDArray[np.bool_]:
    """Returns a mask of the non-finite gradient norms that a loss scaler does not explain.

    By design, a scaler overflows in its search at the start, and now and then after.
    """
    persistent = np.zeros(len(norm.values), np.bool_)
    starts, stops = true_runs(~np.isfinite(norm.values))
    is_long = norm.steps[stops - 1] - norm.steps[starts] >= _SCALER_SEARCH_STEPS
    is_final = (stops == len(persistent)) & (starts > 0)
    chosen = ((stops - starts >= _MIN_FINAL_POINTS) & is_final) | ((stops - starts > _MIN_FINAL_POINTS) & is_long)
    for start, stop in zip(starts[chosen], stops[chosen], strict=True):
        persistent[start:stop] = True
    return persistent


def _sign_in(sign: Sign, series: Series, is_bad: NDArray[np.bool_]) -> Breakdown | None:
    """Describes the run of bad points that ends the series, or else the first such run."""
    starts, stops = true_runs(is_bad)
    if not len(starts):
        return None
    lasts = bool(stops[-1] == len(is_bad))
    start, stop = (starts[-1], stops[-1]) if lasts else (starts[0], stops[0])
    first, last = int(series.steps[start]), int(series.steps[stop - 1])
    return Breakdown(sign=sign, metric=series.name, step=first, last_step=last, points=int(is_bad.sum()), lasts=lasts)
