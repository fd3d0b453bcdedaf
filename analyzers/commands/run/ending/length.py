"""Works out how far a run got and how far it was meant to go, from its plan, its log and its printed counters."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tfdebug.analyzers.commands.run.ending.traces import Traces
from tfdebug.analyzers.core.statistics import median
from tfdebug.loaders.training.logs.log import Log
from tfdebug.loaders.training.output.progress import Progress
from tfdebug.loaders.training.output.read import Output
from tfdebug.loaders.training.runs.plan import Plan

_LOOSE_CAP = 100_000
_LOOSE_SHARE = 0.05
"""A run that ends under this share of a plan of `_LOOSE_CAP` steps or more was never meant to reach it."""
_SPENT_RATE = 0.01
"""The share of its peak under which a learning rate has come to the end of its schedule."""

Standing = Literal["complete", "short", "unclear"]


class Length(Struct, kw_only=True):
    """How far a run got, against its plan."""

    step: int | None = None
    planned_steps: int | None = None
    epoch: int | None = None
    planned_epochs: int | None = None
    standing: Standing = "unclear"


def printed_step(output: Output, log: Log | None, plan: Plan) -> Progress | None:
    """Returns an output's last counter, if it counts the run's steps, and not an epoch's or another loop's."""
    counters = [each for each in output.progress if each.step is not None]
    if not counters:
        return None
    own = [each for each in counters if plan.steps and each.total == plan.steps]
    if own and (plan.is_exact or not _starts_again(own)):
        return own[-1]
    last = counters[-1]
    counters = [each for each in counters if (each.source, each.total) == (last.source, last.total)]
    if plan.is_exact and last.total:
        return None
    logged = log.judged.steps if log and log.judged else np.empty(0, np.int64)
    is_at_log = bool(len(logged)) and abs((last.step or 0) - logged[-1]) <= 2 * _gap(logged)
    if last.epoch is not None:  # only several epochs show that the counter runs through them
        return last if len({each.epoch for each in counters}) > 1 and not _starts_again(counters) else None
    if any(each.epoch is not None for each in output.progress) and _starts_again(counters):
        return None
    is_trainers_bar = last.source == "bare bar" and _is_trainers_output(output, log)
    is_global = (last.source == "step" or is_trainers_bar) and not _starts_again(counters)
    return last if is_at_log or is_global else None


def _is_trainers_output(output: Output, log: Log | None) -> bool:
    """Returns whether the losses are printed as the Trainer does: with a part of an epoch, and no step."""
    if log is None:
        return any(each.source == "none" and each.epoch is None for each in output.progress)
    epochs = log.epochs if log else None
    return _counts_rows(log) and epochs is not None and bool((epochs.values % 1).any())


def _starts_again(counters: Sequence[Progress]) -> bool:
    """Returns whether a counter falls back to its first half, as it does in each epoch."""
    return any(2 * (now.step or 0) < (before.step or 0) for before, now in pairwise(counters))


def measure_length(traces: Traces) -> Length:
    """Sets the furthest step that any file shows against the plan."""
    plan, log, outputs = traces.plan, traces.log, traces.outputs
    saved_steps = [save.step for save in traces.saves if save.step is not None]
    recorded_step = max((each.ended.step for each in traces.recorded), default=None)
    printed = [counter for output in outputs if (counter := printed_step(output, log, plan))]
    counter = max(printed, key=lambda each: (each.step or 0, each.total or 0), default=None)
    logged = log.judged.steps if log and log.judged else np.empty(0, np.int64)
    steps = [*logged[-1:].tolist(), *saved_steps, *filter(None, (recorded_step, *(each.step for each in printed)))]
    length = Length(step=max(steps, default=None), planned_steps=plan.steps)
    if counter and counter.total and not plan.is_exact:
        length.planned_steps = counter.total
    elif not plan.is_exact and (log is None or _counts_rows(log)):
        length.planned_steps = None
    if length.planned_steps and (length.step or 0) > length.planned_steps + 1:  # they count different things
        length.planned_steps = None

    is_followed = bool(printed) or traces.has_live_log
    by_steps = _standing_by_steps(length, plan, _gap(logged) if is_followed else None, saved_steps)
    by_epochs = None if plan.is_exact else _standing_by_epochs(length, plan, log, outputs)
    standings = {by_steps, by_epochs} - {None}
    if "complete" in standings:
        length.standing = "complete"
    elif standings == {"short"} and (plan.is_exact or not (plan.may_stop_early or _has_spent_its_rate(log))):
        length.standing = "short"
    if by_steps == "unclear" and _is_a_loose_cap(length, plan):
        length.planned_steps = None
    return length


def _standing_by_steps(length: Length, plan: Plan, gap: float | None, saved_steps: Sequence[int]) -> Standing | None:
    """`gap` is the number of steps from one logged step to the next. None if only saves show the run's progress."""
    step, planned = length.step, length.planned_steps
    if step is None or planned is None:
        return None
    if step >= planned - (not plan.is_exact):  # a loop may count from 0
        return "complete"
    if gap is not None:
        return "short" if step + gap < planned and not _is_a_loose_cap(length, plan) else "unclear"
    # One checkpoint may have been downloaded alone, and a run may end between two saves.
    is_save_missing = len(saved_steps) > 1 and step + max(_gap(saved_steps), plan.save_steps or 0) <= planned
    return "short" if is_save_missing and not _is_a_loose_cap(length, plan) else "unclear"


def _is_a_loose_cap(length: Length, plan: Plan) -> bool:
    planned = length.planned_steps or 0
    return not plan.is_exact and planned >= _LOOSE_CAP and (length.step or 0) < _LOOSE_SHARE * planned


def _standing_by_epochs(length: Length, plan: Plan, log: Log | None, outputs: Sequence[Output]) -> Standing | None:
    """Returns where the run stands against a plan in epochs, and notes that plan in `length`. None without one."""
    lines = next((each.progress for each in outputs if any(line.epochs for line in each.progress)), [])
    last = next((line for line in reversed(lines) if line.epochs), None)
    logged = log.epochs if log else None
    if last and last.epoch is not None:
        length.epoch, length.planned_epochs = last.epoch, last.epochs
    elif plan.epochs and logged and np.isfinite(logged.values[-1]):
        length.epoch, length.planned_epochs = int(logged.values[-1]), plan.epochs
    if length.epoch is None or length.planned_epochs is None:
        return "unclear" if plan.epochs else None
    if length.epoch < length.planned_epochs - 1:  # they may count from 0
        return "short"
    counts_from_0 = logged is not None and logged.values[0] == 0
    is_last_epoch = length.epoch == length.planned_epochs - counts_from_0
    is_a_line_an_epoch = logged is not None and np.array_equal(logged.steps, logged.values)
    is_at_its_end = bool(lines) and lines[-1].total is not None and lines[-1].step == lines[-1].total
    return "complete" if is_last_epoch and (is_a_line_an_epoch or is_at_its_end) else "unclear"


def _counts_rows(log: Log) -> bool:
    """Returns whether a log has no steps of its own, so that a plan in steps cannot be set against it."""
    return any(remark.startswith("There is no step column") for remark in log.remarks)


def _has_spent_its_rate(log: Log | None) -> bool:
    rates = log.learning_rate.values if log and log.learning_rate else np.empty(0)
    return bool(len(rates) and rates[-1] <= _SPENT_RATE * rates.max())


def _gap(steps: Sequence[int] | NDArray[np.int64]) -> float:
    """Returns the usual number of steps from one to the next."""
    return float(median(np.diff(steps))) if len(steps) > 1 else 1
