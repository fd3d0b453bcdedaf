"""Rules for the learning rate and the batch size."""

import math
from collections.abc import Iterator
from typing import Annotated

import numpy as np

from tfdebug.analyzers.commands.dynamics.history import History, a_rate
from tfdebug.analyzers.commands.dynamics.schedule import Break, longest_stop
from tfdebug.analyzers.commands.dynamics.trend import find_trend
from tfdebug.analyzers.compute.curve import LEVEL_WINDOW
from tfdebug.analyzers.compute.precision import are_rounded_zeros
from tfdebug.analyzers.core.rule import Hit, RunTraits, Skip, Stage, rule
from tfdebug.analyzers.core.wording import counted, number, percent

_MIN_ZEROS = 3


@rule(
    "warning",
    needs=[a_rate],
    in_run=RunTraits(
        stage=Stage.BLOCKER, order=1, headline="the learning rate dropped to 0{at_step}", is_undone_by_rollback=True
    ),
)
def lr_zero(
    history: History,
    *,
    share: Annotated[float, "The share of the logged steps. A healthy schedule may end on 0."] = 0.01,
) -> Iterator[Hit | Skip]:
    """The learning rate is 0 while training goes on.

    Those steps cost as much as any, and change nothing. The schedule was built for too few steps, or is stepped once
    for each GPU or for each accumulated batch. A rate that is only too small for the log's decimals is not reported.

    Remedy: give the scheduler the real number of optimizer steps, and resume from before the step.
    """
    rate = history.rate
    assert rate is not None
    start, stop = longest_stop(rate) or (0, 0)
    if stop - start < max(_MIN_ZEROS, share * len(rate.values)) or history.is_explained(int(rate.steps[start])):
        return
    if are_rounded_zeros(rate.values, start, stop) or (start == 0 and _learns(history)):
        yield Skip(f"from step {rate.steps[start]:,}, {rate.name} is too small for the decimals that it is logged with")
        return
    first, last = int(rate.steps[start]), int(rate.steps[stop - 1])
    lost = (stop - start) / len(rate.values)
    history.explain(first, rate.steps[min(stop, len(rate.steps) - 1)])
    yield Hit(
        message=f"The learning rate is 0 from step {first:,} to step {last:,}, so nothing is learned in "
        f"{percent(lost)} of the run.",
        advice="Give the scheduler the real number of optimizer steps, and step it once per optimizer step.",
        step=first,
        evidence={"last_step": last, "share": lost},
    )


def _learns(history: History) -> bool:
    """Whether a run shows progress, which a rate of 0 throughout could not give."""
    if history.reward:
        return find_trend(history.reward) == "increasing"
    return history.loss is not None and find_trend(history.loss) == "decreasing"


@rule(
    "warning",
    needs=[a_rate],
    in_run=RunTraits(
        stage=Stage.CAUSE,
        order=2,
        follows={"optimizer-reset": "soon after"},
        headline="the learning rate left its schedule{at_step}",
        recurs="by step",
        is_undone_by_rollback=True,
    ),
)
def lr_discontinuity(
    history: History,
    *,
    ratio: Annotated[float, "The larger rate over the smaller, from one logged step to the next."] = 1.5,
) -> Iterator[Hit]:
    """The learning rate jumps, warms up a second time, or freezes at a resume.

    The scheduler's state was not restored, or it was built anew with other settings. The drops of a step schedule are
    not reported, nor are warm restarts: a return to the peak from the end of a cycle, or several such returns. So a
    scheduler that was reset near the end of its schedule, without a warm-up, is found only if the log shows the resume.

    Remedy: resume from before the step. Restore the scheduler's state, or compute the rate from the global step.
    """
    breaks = [
        each
        for each in history.schedule.breaks
        if (each.kind == "freeze" or max(each.before, each.after) >= ratio * min(each.before, each.after))
        and not history.is_explained(each.step)
    ]
    if not breaks:
        return
    first = breaks[0]
    loss = history.loss
    for each in breaks:  # the loss may answer with a spike
        reaction = loss and loss.step(min(int(np.searchsorted(loss.steps, each.step)) + LEVEL_WINDOW, len(loss) - 1))
        history.explain(each.step, max(reaction or 0, each.step))
    resumed = any(first.previous_step <= step <= first.step for step in history.log.resumed_at)
    where = ", where the run was resumed," if resumed else ""
    message = f"At step {first.step:,}{where} the learning rate {_describe_break(first)}."
    if len(breaks) > 1:
        message += f" It leaves its schedule at {counted(len(breaks) - 1, 'later step')} too."
    yield Hit(
        message=message,
        advice=f"Unless this was planned, resume from before step {first.step:,} with the scheduled learning rate.",
        step=first.step,
        evidence={"kind": first.kind, "before": first.before, "after": first.after, "breaks": len(breaks)},
    )


def _describe_break(found: Break) -> str:
    rates = f"from {number(found.before)} to {number(found.after)}"
    return {
        "jump": f"jumps {rates}",
        "drop": f"drops {rates}, faster than it had been decaying",
        "second warm-up": f"drops {rates} and warms up again",
        "freeze": f"stops decaying, and stays at {number(found.after)}",
    }[found.kind]


@rule("info", in_run=RunTraits(recurs="by step"))
def batch_size_change(history: History) -> Iterator[Hit]:
    """The batch size changed during the run.

    If sampling causes the loss's noise, the noise falls with the square root of the batch size. The note gives what
    that predicts and what was measured. An epoch's short last batch is not a change.

    Remedy: none if it was planned. After a resume on other hardware, restore the global batch size or adjust the
    learning rate.
    """
    if not (changes := history.batch_changes):
        return
    first = changes[0]
    message = f"The batch size goes from {first.before:g} to {first.after:g} at step {first.step:,}."
    if first.noise_before and first.noise_after is not None and min(first.before, first.after) > 0:
        expected = first.noise_before * math.sqrt(first.before / first.after)
        message += (
            f" The loss's noise goes from {number(first.noise_before)} to {number(first.noise_after)}, where sampling"
            f" alone would give {number(expected)}."
        )
    if len(changes) > 1:
        message += f" It changes {counted(len(changes) - 1, 'more time')}."
    yield Hit(
        message=message,
        advice="If that was not planned, restore the global batch size or adjust the learning rate.",
        step=first.step,
        evidence={"before": first.before, "after": first.after, "changes": len(changes)},
    )
