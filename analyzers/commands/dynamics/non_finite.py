"""Finds where a run stopped being finite, which a log does not always say outright."""

from typing import Literal

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from tfdebug.analyzers.compute.series import count_trailing, true_runs
from tfdebug.analyzers.core.report import SEVERITY_RANK, Severity
from tfdebug.analyzers.core.statistics import median
from tfdebug.loaders.training.logs import column_names
from tfdebug.loaders.training.logs.log import Log, Series

_MIN_FINAL_POINTS = 3
"""The bad points that a log must end on for a sign to count as lasting."""
_SCALER_SEARCH_STEPS = 32
"""The steps that a loss scaler may need to find its scale.

It halves the scale at each overflow, and starts from 2**32 at most.
"""
_MIN_RECURRENCES = 3
"""How often a metric must come back from NaN to be one that some batches leave undefined, as 0/0 does a precision."""
_SUDDEN_FALL_SHARE = 0.02
"""The share of the first loss from above which a fall to 0.0 hides a NaN.

A loss that was merely rounded to 0.0 came down to it.
"""

Sign = Literal["loss", "hidden loss", "zero loss", "gradient norm", "loss scale", "evaluation", "metric"]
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
    first_step: int
    """The step of the metric's first bad point, from which it may have recovered."""
    severity: Severity = "error"
    zeros_from: int | None = None
    """The step from which the loss reads 0.0, if another sign came first."""
    earlier: "Breakdown | None" = None
    """The sign that came first in time, if that is before `step`."""

    @property
    def is_of_training(self) -> bool:
        """Whether it shows that the training itself broke, and not only a measure of it."""
        return self.sign not in ("evaluation", "metric")

    @property
    def ends_training(self) -> bool:
        """Whether the training broke and never came back."""
        return self.lasts and self.is_of_training


def is_centred(log: Log) -> bool:
    """Whether the loss measures no progress: a policy's, such as GRPO's, which starts at 0, or a GAN's."""
    if log.reward is not None or log.objective == "adversarial":
        return True
    head = log.loss.values[:10] if log.loss else np.empty(0)
    head = head[np.isfinite(head)]
    starts_at_zero = len(head) and abs(head[0]) <= min(1e-3 * np.abs(head).max(), 1e-6)
    return bool(starts_at_zero or np.count_nonzero(np.diff(head < 0)) > 1)


def false_zeros(log: Log) -> NDArray[np.bool_]:
    """Returns a mask of the losses that the Trainer logged as 0.0 in place of a NaN."""
    assert log.loss is not None
    values = log.loss.values
    is_zero = values == 0
    if (norm := _norm_beside_zeros(log)) is not None:
        beside_nan: NDArray[np.bool_] = is_zero & np.isin(log.loss.steps, norm.steps[~np.isfinite(norm.values)])
        if np.array_equal(beside_nan, is_zero) or not beside_nan.any():
            return beside_nan
        final = count_trailing(beside_nan)  # zero is an ordinary loss here, so one beside an overflow means nothing
    else:
        final = count_trailing(is_zero)
        earlier = values[: len(values) - final]
        earlier = earlier[np.isfinite(earlier)]
        final = final if is_far_from_zero(earlier) and not is_centred(log) else 0
    return _tail_mask(len(values), final)


def is_far_from_zero(losses: NDArray[np.float64]) -> bool:
    """Whether finite losses end so high that a 0.0 after them is sudden, and no rounded fall."""
    return bool(len(losses) and losses.min() > 0 and median(losses[-5:]) > _SUDDEN_FALL_SHARE * losses[0])


def _norm_beside_zeros(log: Log) -> Series | None:
    """Returns the gradient norm, unless it stops where a last run of zero losses starts, as when NaN is saved blank."""
    assert log.loss is not None
    if log.grad_norm is None or not len(log.grad_norm.steps):
        return None
    zeros = count_trailing(log.loss.values == 0)
    has_stopped = zeros and log.grad_norm.steps[-1] < log.loss.steps[-zeros]
    return None if has_stopped else log.grad_norm


def _tail_mask(length: int, count: int) -> NDArray[np.bool_]:
    """Returns a mask of the last `count` points, or of none if they are too few to count as lasting."""
    mask = np.zeros(length, np.bool_)
    if count >= _MIN_FINAL_POINTS:
        mask[-count:] = True
    return mask


def find_breakdown(log: Log) -> Breakdown | None:
    """Returns the gravest sign of NaN or Inf in any metric, with the earliest if that is another. None if none.

    The gravest is the first of those that last and are of the training, if there are such.
    """
    signs = []
    hidden = None
    if log.loss is not None and log.objective != "parts":  # the parts are among the metrics, under their own names
        signs.append(_sign_in("loss", log.loss, ~np.isfinite(log.loss.values)))
        hidden = _sign_in("hidden loss" if _norm_beside_zeros(log) else "zero loss", log.loss, false_zeros(log))
        signs.append(hidden)
    if log.grad_norm is not None:
        signs.append(_sign_in("gradient norm", log.grad_norm, _persistent_overflows(log.grad_norm)))
    if (scale := log.loss_scale) is not None and (scale.values > 1).any():
        is_stuck = _tail_mask(len(scale.values), count_trailing(scale.values <= 1))
        signs.append(_sign_in("loss scale", scale, is_stuck))
    known = (log.loss, log.grad_norm)
    signs += [_sign_in_other(each) for each in log.metrics if not any(each is one for one in known)]
    found = list(filter(None, signs))
    if not found:
        return None
    gravest = min(found, key=lambda s: (-SEVERITY_RANK[s.severity], not s.ends_training, not s.lasts, s.step))
    first = min((sign for sign in found if sign.severity == gravest.severity), key=lambda sign: sign.first_step)
    return structs.replace(
        gravest,
        zeros_from=hidden.step if hidden and hidden.step > gravest.step else None,
        earlier=first if first.first_step < gravest.step else None,
    )


def _sign_in_other(series: Series) -> Breakdown | None:
    """Returns the sign in a metric that is neither the training loss nor the gradient norm."""
    is_finite, name = np.isfinite(series.values), series.name
    if is_finite.all() or _is_unset_extreme(series):
        return None
    if column_names.is_loss(name) and not column_names.is_best_so_far(name):
        return _sign_in_other_loss(_without_fillers(series))
    if column_names.is_about_gradients(name) and is_finite.any():
        return _sign_in("metric", series, _persistent_overflows(series))
    series = _without_fillers(series)
    is_bad = ~np.isfinite(series.values)
    if not is_bad.all():  # a best-so-far, a mean over no episodes yet, or a perplexity that overflows at first
        is_bad &= ~np.logical_and.accumulate(is_bad)
    severity: Severity = "error" if count_trailing(is_bad) >= _MIN_FINAL_POINTS else "warning"
    if is_bad.all() or _is_often_undefined(is_bad):
        severity = "info"
    return _sign_in("evaluation" if column_names.is_held_out(name) else "metric", series, is_bad, severity)


def _sign_in_other_loss(series: Series) -> Breakdown | None:
    """Returns the sign in an evaluation loss, or in a term of the training loss."""
    is_bad = ~np.isfinite(series.values)
    is_leading = np.logical_and.accumulate(is_bad)
    is_held_out = column_names.is_held_out(series.name)
    sign: Sign = "evaluation" if is_held_out else "loss"
    if not is_leading.all() and (is_leading[:2].all() or np.isinf(series.values[0])):
        # It was not computed yet: no evaluation had run, or the term joined in later.
        if np.array_equal(is_bad, is_leading):
            return _sign_in(sign if is_held_out else "metric", series, np.isnan(series.values), "info")
        is_bad &= ~is_leading
    if not is_held_out and _is_often_undefined(is_bad):  # a batch without objects has no box loss
        return _sign_in("metric", series, is_bad, "info")
    return _sign_in(sign, series, is_bad)


def _is_unset_extreme(series: Series) -> bool:
    """Whether it is a best-so-far that never left the Inf at which it started. No maximum starts at +Inf."""
    is_maximum = "max" in column_names.words(series.name)
    is_start = np.isneginf(series.values) if is_maximum else np.isinf(series.values)
    return column_names.is_best_so_far(series.name) and bool(is_start.all())


def _is_often_undefined(is_bad: NDArray[np.bool_]) -> bool:
    return len(true_runs(is_bad)[0]) >= _MIN_RECURRENCES and not _stays_bad(is_bad)


def _stays_bad(is_bad: NDArray[np.bool_]) -> bool:
    """Whether a series ends on far more bad points in a row than it ever came back from."""
    starts, stops = true_runs(is_bad)
    return bool(is_bad[-1] and stops[-1] - starts[-1] >= _MIN_FINAL_POINTS * (stops - starts)[:-1].max(initial=1))


def _without_fillers(series: Series) -> Series:
    """Drops the NaN that only fill the rows between a metric's values, as when a script evaluates every nth step."""
    is_value = ~np.isnan(series.values)
    places = np.flatnonzero(is_value)
    gaps = np.diff(places)
    pace = int(np.median(gaps)) if len(gaps) > 1 else 1
    if pace < 2 or (gaps[1:-1] % pace).any():  # the first and the last evaluation may be out of step
        return series
    rows = np.arange(len(is_value))
    since = rows - np.maximum.accumulate(np.where(is_value, rows, 0))
    is_due = (rows >= places[0]) & (since % pace == 0)
    return Series(series.name, series.steps[is_due], series.values[is_due])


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


def _sign_in(sign: Sign, series: Series, is_bad: NDArray[np.bool_], severity: Severity = "error") -> Breakdown | None:
    """Describes the run of bad points that ends the series, or else the first such run."""
    starts, stops = true_runs(is_bad)
    if not len(starts):
        return None
    lasts = bool(stops[-1] == len(is_bad))
    start, stop = (starts[-1], stops[-1]) if lasts else (starts[0], stops[0])
    first, last = int(series.steps[start]), int(series.steps[stop - 1])
    return Breakdown(sign, series.name, first, last, int(is_bad.sum()), lasts, int(series.steps[starts[0]]), severity)
