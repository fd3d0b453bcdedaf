"""Where a run stopped producing numbers, which a log does not always say outright."""

from typing import Literal

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from tfdebug.analyzers.compute.series import middle, stretches, trailing
from tfdebug.loaders.training.logs.log import Log, Series

_FINAL_POINTS = 3
_SEARCH_STEPS = 32
"""A loss scaler halves its scale at each overflow, and starts from 2**32 at most."""
_SUDDEN = 0.02
"""A loss that was rounded to 0.0 came down to it. One that is hidden falls from above this share of its start."""

Sign = Literal["loss", "hidden loss", "zero loss", "gradient norm", "loss scale", "evaluation"]


class Breakdown(Struct, frozen=True):
    sign: Sign
    metric: str
    step: int
    last_step: int
    """Of the unbroken stretch of bad points that starts at `step`."""
    points: int
    """How many logged points are bad in all."""
    lasts: bool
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
    """The losses that the Trainer logged as 0.0 in place of a NaN."""
    assert log.loss is not None
    values, norm = log.loss.values, log.grad_norm
    is_zero = values == 0
    if norm is not None and len(norm.values):
        beside_nan: NDArray[np.bool_] = is_zero & np.isin(log.loss.steps, norm.steps[~np.isfinite(norm.values)])
        if np.array_equal(beside_nan, is_zero) or not beside_nan.any():
            return beside_nan
        final = trailing(beside_nan)  # zero is an ordinary loss here, so one beside an overflow means nothing
    else:
        final = trailing(is_zero)
        earlier = values[: len(values) - final]
        earlier = earlier[np.isfinite(earlier)]
        is_sudden = len(earlier) and earlier.min() > 0 and middle(earlier[-5:]) > _SUDDEN * earlier[0]
        final = final if is_sudden and not is_centred(log) else 0
    return np.arange(len(values)) >= len(values) - (final if final >= _FINAL_POINTS else 0)


def find_breakdown(log: Log) -> Breakdown | None:
    """The first sign that lasts, or else the first of any."""
    signs, hidden = [], None
    if log.loss is not None:
        signs.append(_first("loss", log.loss, ~np.isfinite(log.loss.values)))
        hidden = _first("hidden loss" if log.grad_norm else "zero loss", log.loss, false_zeros(log))
        signs.append(hidden)
    if log.grad_norm is not None:
        signs.append(_first("gradient norm", log.grad_norm, _persistent_overflows(log.grad_norm)))
    if (scale := log.loss_scale) is not None and (scale.values > 1).any():
        final = trailing(scale.values <= 1)
        is_stuck = np.arange(len(scale.values)) >= len(scale.values) - (final if final >= _FINAL_POINTS else 0)
        signs.append(_first("loss scale", scale, is_stuck))
    signs += [_first("evaluation", each, ~np.isfinite(each.values)) for each in log.eval_losses]
    first = min(filter(None, signs), key=lambda sign: (not sign.lasts, sign.step), default=None)
    return structs.replace(first, zeros_from=hidden.step) if first and hidden and hidden.step > first.step else first


def _persistent_overflows(norm: Series) -> NDArray[np.bool_]:
    """Leaves out what a loss scaler does by design: its search at the start, and an overflow now and then."""
    persistent = np.zeros(len(norm.values), np.bool_)
    starts, stops = stretches(~np.isfinite(norm.values))
    is_long = norm.steps[stops - 1] - norm.steps[starts] >= _SEARCH_STEPS
    is_final = (stops == len(persistent)) & (starts > 0)
    chosen = ((stops - starts >= _FINAL_POINTS) & is_final) | ((stops - starts > _FINAL_POINTS) & is_long)
    for start, stop in zip(starts[chosen], stops[chosen], strict=True):
        persistent[start:stop] = True
    return persistent


def _first(sign: Sign, series: Series, is_bad: NDArray[np.bool_]) -> Breakdown | None:
    starts, stops = stretches(is_bad)
    if not len(starts):
        return None
    lasts = bool(stops[-1] == len(is_bad))
    start, stop = (starts[-1], stops[-1]) if lasts else (starts[0], stops[0])
    first, last = int(series.steps[start]), int(series.steps[stop - 1])
    return Breakdown(sign, series.name, first, last, int(is_bad.sum()), lasts)
