"""Rules for a run that broke: its numbers stopped, or its loss left for good."""

import math
from collections.abc import Iterator
from typing import Annotated

import numpy as np

from tfdebug.analyzers.commands.dynamics.history import History, a_gradient_norm, a_loss, enough_losses
from tfdebug.analyzers.commands.dynamics.non_finite import Breakdown
from tfdebug.analyzers.commands.dynamics.spikes import (
    LASTING_RATIO,
    RESUME_RATIO,
    RESUME_SIGMAS,
    Rise,
    final_level,
    find_jump_at,
    find_lasting_rise,
)
from tfdebug.analyzers.compute.curve import MIN_POINTS, Curve
from tfdebug.analyzers.compute.precision import are_rounded_zeros
from tfdebug.analyzers.compute.series import count_trailing
from tfdebug.analyzers.core.report import Facts
from tfdebug.analyzers.core.rule import Hit, Link, RunTraits, Skip, Stage, rule
from tfdebug.analyzers.core.statistics import median
from tfdebug.analyzers.core.wording import counted, number

_SIGMAS = 6
_RUNAWAY = 1e5
"""A critic's loss grows with the square of the returns, so a thousand times can be sound."""

_AFTER_A_SLOW_CAUSE: dict[str | Stage, Link] = dict.fromkeys(
    ("exploding-gradients", "logit-growth", "adversarial-imbalance"), "any time after"
)

_SIGNS = {
    "loss": "{metric} is NaN or Inf",
    "hidden loss": "{metric} is 0.0 while the gradient norm is NaN",
    "zero loss": "{metric} is exactly 0.0",
    "gradient norm": "{metric} is NaN or Inf",
    "loss scale": "{metric} is stuck at its minimum",
    "evaluation": "{metric} is NaN or Inf",
    "metric": "{metric} is NaN or Inf",
}
_MEANINGS = {
    "hidden loss": " That is how the Trainer logs a NaN loss.",
    "zero loss": " That is how the Trainer logs a NaN loss.",
    "gradient norm": " That is longer than a loss scaler would explain.",
    "loss scale": " That happens when every step overflows and is skipped.",
}
"""What follows a sign whose meaning is not obvious."""


@rule(
    "error",
    "warning",
    "info",
    in_run=RunTraits(stage=Stage.FAILURE, order=2, follows=_AFTER_A_SLOW_CAUSE, is_provisional=True),
)
def non_finite(history: History) -> Iterator[Hit]:
    """A logged metric is NaN or Inf, or the gradients overflow step after step.

    The Trainer hides a NaN loss: it logs 0.0, or the mean so far, beside a NaN gradient norm. A loss scaler overflows
    by design at the start and now and then, so a gradient norm counts only if it stays non-finite to the end, or for
    over 32 steps. A loss of 0.0 beside a finite norm, as in GRPO, is healthy.

    Every numeric column is checked, and the step is that of the first bad value. It is an error in any loss, and in
    another metric that ends on three or more. It is a warning if that metric has fewer or recovers, and a note if it
    was never defined. A metric or a term of the loss that comes back again and again gets a note too. A metric may
    start at NaN or Inf, as a best-so-far does, and NaN may fill the rows between evaluations.

    Remedy: resume from a checkpoint before the step with a lower learning rate, and look at that step's data. In
    float16, try bfloat16.
    """
    if (found := history.breakdown) is None:
        return
    if not found.is_of_training and history.is_explained(found.step):  # an evaluation without labels divides 0 by 0
        return
    message = f"{_SIGNS[found.sign].format(metric=found.metric)} {_extent(found)}.{_MEANINGS.get(found.sign, '')}"
    if found.zeros_from is not None:
        message += f" The loss of 0.0 from step {found.zeros_from:,} is how the Trainer logs a NaN."
    first = found.earlier or found
    if found.earlier:
        message += f" The first bad value is in {first.metric}, at step {first.first_step:,}."
    began, diverged_at = found.step, None
    if found.ends_training:
        rise = (
            find_lasting_rise(history.loss, _SIGMAS, LASTING_RATIO) if history.loss and not history.is_centred else None
        )
        if history.loss and rise and history.loss.step(rise.start) < found.step:
            began, cause = _cause(history, rise)
            diverged_at = began
            if history.names_causes:
                message += f" The loss had been climbing from {number(rise.before)} since step {began:,}.{cause}"
        history.explain(began if history.names_causes else found.step)
    elif found.sign != "metric" and found.severity == "error":
        history.explain(found.step, found.last_step)
    yield Hit(
        message=message,
        advice=_remedy(found, began, in_float16=history.log.loss_scale is not None),
        severity=found.severity,
        step=first.first_step,
        evidence={"metric": found.metric, "points": found.points, "last_step": found.last_step},
        facts=Facts(
            metric=found.metric,
            lasts=found.lasts,
            in_evaluation=found.sign == "evaluation",
            in_other_metric=found.sign == "metric" or None,
            diverged_at=diverged_at,
            lasts_from=found.step if found.earlier and found.lasts else None,
        ),
    )


def _extent(found: Breakdown) -> str:
    """Returns the phrase that says over which steps the values are not finite."""
    if found.lasts:
        return f"from step {found.step:,} to the end"
    return f"at {counted(found.points, 'logged step')}, first at step {found.step:,}; the log ends with finite values"


def _remedy(found: Breakdown, began: int, *, in_float16: bool) -> str:
    if found.sign == "evaluation":
        return "Look for an evaluation batch with no labels, or an overflow in the dtype used for evaluation."
    if found.sign == "metric":
        return "Look at how this metric is computed: an empty batch or a division by 0 leaves it undefined."
    if not found.lasts:
        return f"Look at the data of step {began:,}, and check a later checkpoint with `tfdebug inspect`."
    is_hidden = found.sign in ("hidden loss", "zero loss") or found.zeros_from is not None
    hint = " Set logging_nan_inf_filter=False to see the real loss." if is_hidden else ""
    other_way = "in bfloat16" if in_float16 else "with gradient clipping"
    return f"Resume from a checkpoint before step {began:,}, with a lower learning rate or {other_way}.{hint}"


def _cause(history: History, rise: Rise) -> tuple[int, str]:
    """Returns the step at which a rise began, and a sentence on the learning rate if that moved first."""
    assert history.loss is not None
    step = history.loss.step(rise.start)
    if (jump := history.break_before(rise.start)) and jump.after > jump.before:
        rates = f"from {number(jump.before)} to {number(jump.after)}"
        sentence = f" The learning rate jumped {rates} at step {jump.step:,}." if history.names_causes else ""
        return min(step, jump.step), sentence
    return step, ""


@rule(
    "error",
    "warning",
    in_run=RunTraits(
        stage=Stage.FAILURE,
        order=1,
        follows=_AFTER_A_SLOW_CAUSE,
        headline="the loss diverged{at_step}",
        is_provisional=True,
    ),
)
def divergence(
    history: History,
    *,
    sigmas: Annotated[float, "The rise, in deviations of the curve's noise."] = _SIGMAS,
    ratio: Annotated[float, "The loss after the rise, divided by its level before."] = LASTING_RATIO,
) -> Iterator[Hit | Skip]:
    """The training loss rose, and did not come back.

    It is an error if the loss ends above its first value, since all progress is lost, and a warning if it settles above
    its level before the rise; long after a jump, a smaller rise is enough. A jump in the learning rate that came first
    is named here, and not again. A rise after a warm restart is not reported, nor is a smoothed loss that starts too
    low and catches up. A planned change of data or objective can look like a divergence. A policy's or a GAN's loss may
    rise in a healthy run, so it counts only if it grows 100,000 times.

    Remedy: resume from a checkpoint before the step, with a lower learning rate or with gradient clipping.
    """
    if reason := a_loss(history):
        yield next(filter(None, (_runaway(each, history) for each in history.all_losses)), Skip(reason))
        return
    loss = history.loss
    assert loss is not None
    if (rise := find_lasting_rise(loss, sigmas, ratio)) is None:
        if reason := enough_losses(history):
            yield Skip(reason)
        return
    first = float(loss.values[0])
    final = final_level(loss, rise)
    is_lost = final > first
    step, cause = _cause(history, rise)
    if history.is_explained(loss.step(rise.start)) or (not is_lost and history.follows_restart(rise.start)):
        return
    resumes = (each for each in history.log.resumed_at if loss.step(max(rise.start - 3, 0)) < each)
    at_resume = any(
        each <= loss.step(rise.start) and find_jump_at(loss, each, RESUME_SIGMAS, RESUME_RATIO) for each in resumes
    )
    if at_resume and not (is_lost or cause) and history.names_causes:
        return  # `resume-jump` says more
    history.explain(step)
    remedy = "and restore all the saved state" if at_resume else "with a lower learning rate or with gradient clipping"
    ending = f"settles at {number(final)}"
    if is_lost:
        ending = f"ends at {number(final)}, above its first value of {number(first)}"
    yield Hit(
        message=f"{loss.name} rises from {number(rise.before)} at step {loss.step(rise.start):,}, reaches "
        f"{number(loss.values[rise.peak])}, and {ending}.{cause}",
        advice=f"Resume from a checkpoint before step {step:,}, "
        f"{'with the learning-rate schedule corrected' if cause else remedy}.",
        severity="error" if is_lost else "warning",
        step=step,
        evidence={"before": rise.before, "peak": float(loss.values[rise.peak]), "final": final, "first": first},
    )


def _runaway(loss: Curve, history: History) -> Hit | None:
    """Returns the finding for a loss that measures no progress, if it ends far beyond any size that it could need."""
    sizes = np.abs(loss.values)
    early, final = max(median(sizes[: loss.block_width]), 1), median(sizes[-loss.block_width :])
    step = loss.step(int(np.argmax(sizes > math.sqrt(_RUNAWAY) * early)))
    if final <= _RUNAWAY * early or history.is_explained(step):
        return None
    history.explain(step)
    return Hit(
        message=f"{loss.name} blows up at step {step:,}, and ends at {number(loss.values[-1])}.",
        advice=f"Resume from a checkpoint before step {step:,}, with a lower learning rate or with gradient clipping.",
        step=step,
        evidence={"final": final, "first": float(loss.values[0])},
    )


@rule(
    "warning",
    needs=[a_gradient_norm],
    in_run=RunTraits(
        stage=Stage.BLOCKER,
        order=2,
        follows={Stage.FAILURE: "any time after"},
        headline="the gradients stopped{at_step}",
        shows_no_gradient=True,
    ),
)
def no_gradient(
    history: History,
    *,
    points: Annotated[float, "Logged norms in a row. In GRPO, a few batches without a signal are ordinary."] = 20,
) -> Iterator[Hit]:
    """The gradient norm is exactly 0 to the end of the log.

    Nothing is being learned: every label is masked, the loss is detached from the weights, or all rewards are equal. A
    norm of 0 throughout, beside a loss that is not 0, is ignored, because some frameworks log that when they do not
    compute the norm.

    Remedy: print one batch's labels or rewards, and check that the loss depends on the trained weights.
    """
    norm, loss = history.grad_norm, history.loss
    assert norm is not None
    count = count_trailing(norm.values == 0)
    is_placeholder = count == len(norm) and (loss is None or loss.values.any())
    is_rounded = are_rounded_zeros(norm.values, len(norm) - count, len(norm))
    if count >= max(min(points, len(norm)), MIN_POINTS) and not (is_placeholder or is_rounded):
        step = norm.step(-count)
        if not history.is_explained(step):
            history.explain(step)
            yield Hit(
                message=f"{norm.name} is exactly 0 from step {step:,} to the end, so nothing is learned.",
                advice="Print one batch's labels or rewards, and check that the loss depends on the trained weights.",
                step=step,
                evidence={"points": count},
            )
