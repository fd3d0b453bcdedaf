"""Rules for a run that went on: jumps at a resume, spikes, overfitting and plateaus."""

from collections.abc import Iterator
from typing import Annotated

import numpy as np
from msgspec import structs

from tfdebug.analyzers.commands.dynamics.evaluation import MIN_EVALUATIONS, find_upturn, levels_around
from tfdebug.analyzers.commands.dynamics.history import History, a_gradient_norm, a_loss, enough_losses
from tfdebug.analyzers.commands.dynamics.spikes import RESUME_RATIO, RESUME_SIGMAS, Rise, find_jump_at, find_spikes
from tfdebug.analyzers.commands.dynamics.stall import is_stall
from tfdebug.analyzers.compute.curve import MIN_POINTS, SPIKE_RATIO, Curve
from tfdebug.analyzers.core.report import Facts
from tfdebug.analyzers.core.rule import Hit, RunTraits, Stage, rule
from tfdebug.analyzers.core.statistics import median
from tfdebug.analyzers.core.wording import counted, listed, number, percent
from tfdebug.loaders.training.logs.log import Series

_MAX_LISTED_STEPS = 100
_SLIGHT_UPTURN = 1.03
_AFTERMATH = 10
"""The points for which gradients stay large after the loss is back."""
_LOST_STATE = "optimizer's state, the scheduler's step and all the weights were restored"


@rule(
    "warning",
    in_run=RunTraits(
        stage=Stage.INSTABILITY,
        order=2,
        headline="the loss jumped at a resume{at_step}",
        recurs="by step",
        is_undone_by_rollback=True,
    ),
)
def resume_jump(
    history: History,
    *,
    sigmas: Annotated[float, "The height over the level before, in deviations of the noise."] = RESUME_SIGMAS,
    ratio: Annotated[
        float, "The loss divided by that level. A correct resume changes only the order of the data."
    ] = RESUME_RATIO,
) -> Iterator[Hit]:
    """The loss jumps where the job was resumed, so some state was not restored.

    A resume is where the log's steps go back, where a new process starts an event file, or where the output says so.
    `trainer_state.json` does not show one. If the loss goes back to where it began, the weights were lost. A smaller
    jump comes from the optimizer's moments, the schedule, or a part of the model.

    Remedy: resume again from before the step, with all the state, and load the weights with strict=True.
    """
    if (loss := history.loss) is None or history.is_centred:
        return
    found = (find_jump_at(loss, step, sigmas, ratio) for step in sorted(set(history.log.resumed_at)))
    jumps = [jump for jump in found if jump and not history.follows_restart(jump.start)]
    if history.breakdown and history.breakdown.is_of_training and history.names_causes:
        jumps = [jump for jump in jumps if not history.is_explained(loss.step(jump.start))]
    if not jumps:
        return
    for jump in jumps:
        history.explain(loss.step(jump.start), loss.step(min(jump.stop + _AFTERMATH, len(loss) - 1)))
    first, steps = jumps[0], [loss.step(jump.start) for jump in jumps]
    peak, began = float(loss.values[first.peak]), float(loss.values[0])
    is_from_scratch = began > 2 * first.before and abs(peak - began) < (began - first.before) / 4
    lost = "weights were loaded: the loss is back where it began" if is_from_scratch else _LOST_STATE
    again = f" It jumps at {counted(len(jumps) - 1, 'later resume')} too." if len(jumps) > 1 else ""
    yield Hit(
        message=f"The job was resumed at step {steps[0]:,}. At that step {loss.name} jumps from "
        f"{number(first.before)} to {number(peak)}, and {_outcome(loss, first)}.{again}",
        advice=f"Some state was lost at the resume. Check that the {lost}. Then resume again from before step "
        f"{steps[0]:,}.",
        step=steps[0],
        evidence={"metric": loss.name, "before": first.before, "peak": peak, "sigmas": first.sigmas},
        facts=Facts(steps=steps[:_MAX_LISTED_STEPS]),
    )


def _outcome(curve: Curve, rise: Rise) -> str:
    return (
        "is still high when the log ends" if rise.stop == len(curve) else f"recovers by step {curve.step(rise.stop):,}"
    )


@rule(
    "warning",
    "info",
    needs=[a_loss, enough_losses],
    in_run=RunTraits(stage=Stage.INSTABILITY, order=3, headline="the loss spiked{at_step}", recurs="by step"),
)
def loss_spike(
    history: History,
    *,
    sigmas: Annotated[float, "The height over the trailing median, in deviations of the curve's noise."] = 7,
    ratio: Annotated[float, "The loss over its trailing median. This keeps a very smooth curve quiet."] = 1.25,
    fitted: Annotated[float, "Under this share of its first value, a loss jumps with each hard example."] = 0.05,
    lone_sigmas: Annotated[float, "`sigmas`, for a lone point under the first loss. Batches of two reach 10."] = 14,
) -> Iterator[Hit]:
    """The training loss jumped far beyond its noise, and came back.

    Bad batches and an unstable optimizer both do this. Healthy runs reach 3.8 times their trailing median when they are
    noisy, so a spike must also be about twice as high as the curve's ordinary peaks. All spikes make one finding, at
    the step of the first. A lone point that stays under the first loss may be a hard batch: it is only a note once the
    loss is near 0, or if it is under `lone_sigmas`.

    Remedy: look at the data of those steps. If spikes recur, lower the learning rate or Adam's beta2, or clip
    gradients.
    """
    loss = history.loss
    assert loss is not None
    found = _unexplained(history, loss, find_spikes(loss, sigmas, ratio))
    spikes = [spike for spike in found if not history.follows_restart(spike.start)]
    for spike in spikes:
        history.explain(history.lead_up(spike.start)[0], loss.step(min(spike.stop + _AFTERMATH, len(loss) - 1)))
    if serious := [spike for spike in spikes if not _is_hard_batch(loss, spike, fitted, lone_sigmas)]:
        advice = (
            "Look at the data of those steps. If spikes recur, lower the learning rate or Adam's beta2, or clip "
            "gradients."
        )
        yield _spike_hit(loss, serious, advice)
    elif spikes:
        advice = "That is ordinary in small batches, or once most examples are fitted. Check those batches' labels."
        yield structs.replace(_spike_hit(loss, spikes, advice), severity="info")


def _is_hard_batch(loss: Curve, spike: Rise, fitted: float, lone_sigmas: float) -> bool:
    """Returns whether a spike is only a hard batch. A step that harms the model also raises the losses after it."""
    first = loss.values[0]
    peak = loss.values[spike.peak]
    after = loss.values[spike.peak + 1 :][:MIN_POINTS]
    is_back = not len(after) or median(after) < (spike.before + peak) / 2
    is_slight = spike.stop - spike.start == 1 and spike.sigmas < lone_sigmas
    return bool((0 <= spike.before < fitted * first or is_slight) and peak < first and is_back)


@rule("info", needs=[a_gradient_norm], in_run=RunTraits(stage=Stage.INSTABILITY, order=1, recurs="by step"))
def gradient_spike(
    history: History,
    *,
    sigmas: Annotated[float, "The height over the trailing median, in deviations of the curve's noise."] = 7,
    ratio: Annotated[float, "The norm over its trailing median. Healthy runs reach 9."] = SPIKE_RATIO,
) -> Iterator[Hit]:
    """The gradient norm jumped far beyond its noise, and the loss did not.

    Clipping absorbs such a spike, so it is only a note. Spikes that grow more frequent often come before a
    divergence.

    Remedy: make sure that gradients are clipped.
    """
    norm = history.grad_norm
    assert norm is not None
    if spikes := _unexplained(history, norm, find_spikes(norm, sigmas, ratio)):
        yield _spike_hit(norm, spikes, "Make sure that gradients are clipped.")


def _unexplained(history: History, curve: Curve, spikes: list[Rise]) -> list[Rise]:
    """Returns the spikes that no earlier rule's finding accounts for."""
    explained = history.are_explained(curve.steps[np.array([spike.peak for spike in spikes], np.int64)])
    return [spike for spike, is_explained in zip(spikes, explained, strict=True) if not is_explained]


def _spike_hit(curve: Curve, spikes: list[Rise], advice: str) -> Hit:
    """Makes one hit of all a curve's spikes, at the step of the first."""
    first = spikes[0]
    steps = [curve.step(spike.start) for spike in spikes]
    peak = float(curve.values[first.peak])
    message = (
        f"{curve.name} jumps from {number(first.before)} to {number(peak)} at step {steps[0]:,}, "
        f"{first.sigmas:,.0f} times its noise, and {_outcome(curve, first)}."
    )
    if len(spikes) > 1:
        highest = max(spikes, key=lambda spike: curve.values[spike.peak])
        message += (
            f" It spikes {counted(len(spikes), 'time')} in all. The highest is {number(curve.values[highest.peak])} "
            f"at step {curve.step(highest.peak):,}."
        )
    return Hit(
        message=message,
        advice=advice,
        step=steps[0],
        evidence={
            "metric": curve.name,
            "before": first.before,
            "peak": peak,
            "sigmas": first.sigmas,
            "spikes": len(spikes),
        },
        facts=Facts(steps=steps[:_MAX_LISTED_STEPS]),
    )


def _enough_evaluations(history: History) -> str | None:
    most = max((len(series.values) for series in history.evaluations), default=0)
    if most >= MIN_EVALUATIONS:
        return None
    return f"only {counted(most, 'evaluation')} logged" if most else "the log has no evaluation loss"


@rule(
    "warning",
    "info",
    needs=[_enough_evaluations],
    in_run=RunTraits(stage=Stage.CONSEQUENCE, headline="the evaluation loss began to rise{at_step}"),
)
def overfitting(
    history: History,
    *,
    ratio: Annotated[float, "The late evaluation loss over its minimum. Healthy runs reach 1.15."] = 1.2,
    sigmas: Annotated[float, "The rise, in deviations of the evaluations' noise."] = 4,
) -> Iterator[Hit]:
    """The evaluation loss rose from its minimum, while the training loss did not.

    The finding's step is that of the best evaluation; with several evaluation sets, of the one that rose most. A rise
    that is clear of the noise but under `ratio` is only a note.

    Remedy: use the checkpoint nearest that step. Stop earlier, or add data or regularisation.
    """
    upturns = []
    for series in history.evaluations:
        kept = ~history.are_explained(series.steps)
        upturn = find_upturn(Series(series.name, series.steps[kept], series.values[kept]))
        if upturn and upturn.ratio >= min(ratio, _SLIGHT_UPTURN) and upturn.late - upturn.best > sigmas * upturn.noise:
            upturns.append(upturn)
    if not upturns:
        return
    worst = max(upturns, key=lambda upturn: upturn.ratio)
    message = (
        f"{worst.metric} is lowest at step {worst.best_step:,}, at {number(worst.best)}, and ends "
        f"{percent(worst.ratio - 1)} higher, at {number(worst.late)}"
    )
    if history.loss and not history.is_centred:
        then, now = levels_around(history.loss, worst.best_step)
        training_loss_rose = now - then > 3 * history.loss.error_of(history.loss.block_width) * abs(then)
        if training_loss_rose and not history.is_explained(history.loss.step(-1)):
            return
        message += f", while the training loss goes from {number(then)} to {number(now)}"
    others = [upturn.metric for upturn in upturns if upturn is not worst]
    also = f" The same holds for {listed(others)}." if others else ""
    yield Hit(
        message=f"{message}.{also}",
        advice=f"Use the checkpoint nearest step {worst.best_step:,}. Stop earlier, or add data or regularisation.",
        severity="warning" if worst.ratio >= ratio else "info",
        step=worst.best_step,
        evidence={"metrics": [worst.metric, *others], "best": worst.best, "late": worst.late, "ratio": worst.ratio},
    )


@rule(
    "info",
    needs=[a_loss, enough_losses],
    in_run=RunTraits(stage=Stage.CONSEQUENCE, follows={Stage.BLOCKER: "any time after"}, is_provisional=True),
)
def plateau(history: History) -> Iterator[Hit]:
    """The loss was flat for the last quarter of the run, or for about half of it, at a high learning rate.

    Over that stretch the loss moves by less than its noise can explain, or by under 1%, and no evaluation or score
    improves. The flat end of a schedule is not reported. That is a stretch where the learning rate is under half its
    peak or, if no rate is logged, one shorter than half the run. Nor is a curve reported that is too noisy to show a
    slow fall.

    Remedy: lower the learning rate, which often lets the loss fall again; or stop earlier.
    """
    stalls = [each for each in history.plateaus if not history.is_explained(each.last_step) and is_stall(each, history)]
    if history.loss and stalls:
        found = max(stalls, key=lambda each: each.last_step - each.first_step)
        until = "the end" if found.last_step == history.loss.step(-1) else f"step {found.last_step:,}"
        yield Hit(
            message=f"{history.loss.name} stays at about {number(found.level)} from step {found.first_step:,} to "
            f"{until}, within its noise.",
            advice="Lower the learning rate, which often lets the loss fall again; or stop earlier.",
            step=found.first_step,
            evidence={"last_step": found.last_step, "level": found.level},
        )
