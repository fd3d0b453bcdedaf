"""Compares the metrics of a run with those of another, at the same steps."""

import math
import re

import numpy as np

from tfdebug.analyzers.commands.dynamics.reinforcement.signals import (
    EVALUATION,
    PAIR_ACCURACY,
    REWARD_PART,
    Signals,
    is_no_measure,
)
from tfdebug.analyzers.commands.dynamics.report import MetricChange
from tfdebug.analyzers.compute.curve import finite_part
from tfdebug.analyzers.compute.series import Steps, block_medians, jitter, redundancy
from tfdebug.loaders.tensors.dtypes import Floats
from tfdebug.loaders.training.logs.column_names import is_loss
from tfdebug.loaders.training.logs.log import Log, Series
from tfdebug.loaders.training.logs.roles import Direction, direction_of

MIN_ALIGNED = 3
"""The shared points that are needed to estimate a standard error."""

_BATCHES = 8


def compare_logs(log: Log, other: Log, signals: Signals) -> list[MetricChange]:
    """Returns how each metric that both logs have differs between them.

    The losses pair whatever each log calls them. Other metrics pair by name, if it says which way is better.
    Where the log has the `signals` of a policy, its losses are left out, unless the runs share nothing else.
    """
    theirs = {_normalised_name(series.name): series for series in other.metrics}
    pairs: dict[str, tuple[Series, Series, Direction]] = {}
    if log.loss and other.loss and (log.objective == "evaluation") == (other.objective == "evaluation"):
        pairs[log.loss.name] = log.loss, other.loss, "lower"
    if log.reward and other.reward:
        pairs[log.reward.name] = log.reward, other.reward, "higher"
    if len(log.eval_losses) == len(other.eval_losses) == 1:
        pairs[log.eval_losses[0].name] = log.eval_losses[0], other.eval_losses[0], "lower"
    scores = {each.name for signal in (EVALUATION, PAIR_ACCURACY, REWARD_PART) for each in signals.get(signal, ())}
    for series in log.metrics:
        better = "higher" if series.name in scores else direction_of(series.name)
        if better and (match := theirs.get(_normalised_name(series.name))) and not is_no_measure(series.name, signals):
            pairs.setdefault(series.name, (series, match, better))
    compared = (_compare(finite_part(ours), finite_part(match), better) for ours, match, better in pairs.values())
    changes = [change for change in compared if change]
    return [change for change in changes if not (signals and is_loss(change.metric))] or changes


def _normalised_name(name: str) -> str:
    """Normalises a metric's name, since the Trainer's `eval_f1` is `eval/f1` in TensorBoard."""
    return re.sub(r"[^a-z0-9]+", "_", name.lower()).removeprefix("train_")


def _align(ours: Series, theirs: Series) -> tuple[Steps, Floats, Floats]:
    """Interpolates both series at the steps of the sparser one that lie within both."""
    low, high = max(ours.steps[0], theirs.steps[0]), min(ours.steps[-1], theirs.steps[-1])
    steps = min((each.steps[(each.steps >= low) & (each.steps <= high)] for each in (ours, theirs)), key=len)
    return steps, np.interp(steps, ours.steps, ours.values), np.interp(steps, theirs.steps, theirs.values)


def _compare(ours: Series, theirs: Series, better: Direction) -> MetricChange | None:
    """Compares two series over the last quarter of the steps that both have; None if they share none."""
    if not len(ours.values) or not len(theirs.values):
        return None
    steps, values, others = _align(ours, theirs)
    if not len(steps):
        return None
    count = min(max(len(steps) // 4, MIN_ALIGNED), len(steps))
    worse_by = (values - others) * (1 if better == "lower" else -1)
    value, other = float(values[-count:].mean()), float(others[-count:].mean())
    size = abs(other) or abs(value)
    error = _error_of_mean(worse_by, count) if count >= MIN_ALIGNED else None
    return MetricChange(
        metric=ours.name,
        better=better,
        first_step=int(steps[-count]),
        last_step=int(steps[-1]),
        points=count,
        value=value,
        other=other,
        relative_change=(value - other) / max(size, 1e-100),
        standard_error=error,
        parted_at=int(steps[_start_of_gap(worse_by, count)]),
    )


def _error_of_mean(differences: Floats, count: int) -> float:
    """Returns the standard error of the mean of the last `count` differences.

    Neighbouring points are not independent. Two estimates allow for that, and the larger is taken.
    """
    tail = differences[-count:]
    places = np.linspace(-1, 1, count)
    # A gap that widens steadily is an effect, not noise.
    residuals = tail - tail.mean() - places * (places * tail).sum() / np.square(places).sum()
    spread = max(math.sqrt(np.square(residuals).sum() / (count - 2)), jitter(differences))
    error = spread * math.sqrt(min(redundancy(residuals) / count, 1))
    if count >= 4 * _BATCHES:
        means = residuals[count % _BATCHES :].reshape(_BATCHES, -1).mean(axis=1)
        error = max(error, float(means.std(ddof=2)) / math.sqrt(_BATCHES))
    return error


def _start_of_gap(differences: Floats, count: int) -> int:
    """Returns the index from which the runs are at least half as far apart as they end."""
    final = float(differences[-count:].mean())
    width = max(len(differences) // 100, 1)
    blocks = block_medians(differences, width) * math.copysign(1, final)
    over_half = np.minimum(blocks, abs(final)) - abs(final) / 2
    sums_to_end = np.cumsum(over_half[::-1])[::-1]
    block = int(np.argmax(sums_to_end))
    return len(differences) % width + block * width if block else 0
