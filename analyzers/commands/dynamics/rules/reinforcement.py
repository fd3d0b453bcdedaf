"""Rules for reinforcement learning and preference training."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated

from tfdebug.analyzers.commands.dynamics.history import History
from tfdebug.analyzers.commands.dynamics.reinforcement.collapse import (
    ABRUPT_STEPS,
    Collapse,
    Symptom,
    find_collapse,
    is_large,
)
from tfdebug.analyzers.commands.dynamics.reinforcement.shifts import SIGMAS, Shift, find_shift
from tfdebug.analyzers.commands.dynamics.reinforcement.signals import CHOSEN, MARGIN, MISMATCH, REWARD, REWARD_PART
from tfdebug.analyzers.commands.dynamics.spikes import LASTING_RATIO
from tfdebug.analyzers.compute.curve import MIN_POINTS
from tfdebug.analyzers.core.rule import Hit, RunTraits, Stage, rule
from tfdebug.analyzers.core.wording import listed, number

_Sigmas = Annotated[float, "How far a signal must move, in standard errors. Noise alone reaches about 2."]
_MAX_NAMED = 4
"""The signals that a message names. The evidence has them all."""


@rule(
    "warning",
    in_run=RunTraits(
        stage=Stage.FAILURE,
        order=0,
        headline="the policy collapsed{at_step}",
        is_provisional=True,
        is_undone_by_rollback=True,
    ),
)
def policy_collapse(
    history: History,
    *,
    sigmas: _Sigmas = SIGMAS,
    steps: Annotated[float, "Entropy lost within this many steps is a collapse at any reward."] = ABRUPT_STEPS,
) -> Iterator[Hit]:
    """In reinforcement learning or preference training, the policy got worse and did not recover.

    The damage is a reward or an evaluation that falls, a chosen log-probability that falls to five times its size, a
    margin that is lost, or answers that turn empty, endless or random with no gain in reward. A second signal must
    confirm the damage. That is a large move at about that time in the entropy, KL, clipping, length, gradient norm,
    variance within groups, or the gap between the rollout's and the trainer's log-probabilities. The finding's step is
    where the first signal moved, and `evidence.signals` lists them all. The order does not prove what caused what.

    A solved task also ends with low entropy and no variance within groups. That counts as a collapse only if the
    entropy was lost suddenly, before the reward had risen, or if the reward ends well below its best. So an easy task
    that is solved within `steps` steps can be mistaken for one. Slow reward hacking is found only if an evaluation
    falls.

    The signals are recognised by the names that TRL, verl, OpenRLHF and Stable-Baselines3 log, and each needs ten
    logged points. A collapse from which the run recovered is not reported.

    Remedy: resume from before the step. Lower the learning rate, or hold the policy closer to its reference.
    """
    collapse = find_collapse(history.signals, sigmas, steps)
    if collapse is None or history.is_explained(collapse.step):
        return
    step, cause = _cause(history, collapse.step)
    if not _loss_is_lost(history):
        history.explain(step)
    yield Hit(
        message=f"{_story(collapse.symptoms)}{_meaning(collapse)}{cause}",
        advice=_remedy(history, step, collapse.symptoms, is_rate=bool(cause)),
        step=step,
        evidence=_evidence(collapse.symptoms),
    )


@rule(
    "error",
    in_run=RunTraits(
        stage=Stage.FAILURE,
        order=0.5,
        headline="the reward collapsed{at_step}",
        is_provisional=True,
        is_undone_by_rollback=True,
    ),
)
def reward_collapse(
    history: History,
    *,
    share: Annotated[float, "The fall, over the best level or over what training had gained, if that is more."] = 0.5,
    sigmas: _Sigmas = SIGMAS,
) -> Iterator[Hit]:
    """The reward lost most of what it had reached, and ends there.

    Levels are means of a twentieth of the run, or of more where the reward is noisy. The finding names the other
    signals that moved, in order, and its step is the first one's onset. A fall from the log's very first points counts
    only if another signal agrees, since those may have been lucky.

    Remedy: use a checkpoint from before the step. Lower the learning rate, or hold the policy closer to its reference.
    """
    if REWARD not in history.signals:
        return
    collapse = find_collapse(history.signals, sigmas)
    (reward,) = history.signals[REWARD]
    fall = find_shift(reward, -1, sigmas, trusts_start=collapse is not None)
    if fall is None or not is_large(fall, share) or _follows_nan(history, fall.step):
        return
    if collapse is None and fall.step < reward.steps[MIN_POINTS - 1]:
        return
    # Where `policy-collapse` gives the signals as a finding of its own, they are not given twice.
    is_told_apart = collapse and (history.is_explained(collapse.step) or not history.names_causes)
    symptoms = collapse.symptoms if collapse and not is_told_apart else []
    others = [each for each in symptoms if each.signal is not REWARD]
    onset = min([fall.step, *(each.shift.step for each in others)])
    step, cause = (onset, "") if is_told_apart else _cause(history, onset)
    if not is_told_apart:
        history.explain(step)
    story = f" {_story(others, leads=onset < fall.step)}" if others else ""
    yield Hit(
        message=f"{fall.metric} falls from {number(fall.furthest)} at about step {fall.step:,}, and ends at "
        f"{number(fall.after)}.{story}{cause}",
        advice=_remedy(history, min(step, collapse.step), collapse.symptoms, is_rate=bool(cause))
        if collapse
        else _remedy(history, step, [], is_rate=bool(cause)),
        step=step,
        evidence=_evidence(symptoms) | {"metric": fall.metric, "best": fall.furthest, "final": fall.after},
    )


def _follows_nan(history: History, step: int) -> bool:
    found = history.breakdown
    return bool(found and found.ends_training and found.step <= step)


def _loss_is_lost(history: History) -> bool:
    """Whether a preference loss ends far above its start. That is an error, which a warning must not hide."""
    loss = None if history.is_centred else history.loss
    return bool(loss and loss.values[-loss.block_width :].mean() > LASTING_RATIO * loss.values[0])


def _cause(history: History, step: int) -> tuple[int, str]:
    """Returns the step at which a collapse began, and a sentence on the learning rate if that moved first."""
    jump = history.break_before(history.index_of(step))
    if jump is None or jump.after <= jump.before:
        return step, ""
    sentence = f" The learning rate jumped from {number(jump.before)} to {number(jump.after)} at step {jump.step:,}."
    return min(step, jump.step), sentence if history.names_causes or history.loss is None else ""


def _story(symptoms: Sequence[Symptom], *, leads: bool = True) -> str:
    """Tells the signals' moves in the order of their onsets. Of a long list, the first and the damage are kept."""
    by_weight = sorted(symptoms[1:], key=lambda each: (each.move.harm != "always", each.signal is REWARD_PART))
    kept = by_weight[: _MAX_NAMED - 1]
    shifts = sorted((each.shift for each in (symptoms[0], *kept)), key=lambda shift: shift.step)
    clauses = [
        f"at step {step:,}, {listed(list(map(_movement, own)), most=_MAX_NAMED)}"
        for step, own in groupby(shifts, key=lambda shift: shift.step)
    ]
    opening = "First," if leads else "Meanwhile,"
    return f"{opening} {clauses[0]}." + (f" Then {'; '.join(clauses[1:])}." if clauses[1:] else "")


def _movement(shift: Shift) -> str:
    verb = "rises" if shift.after > shift.before else "falls"
    return f"{shift.metric} {verb} from {number(shift.before)} to {number(shift.after)}"


def _meaning(collapse: Collapse) -> str:
    if collapse.is_locked_in:
        return " All answers to a prompt now score the same, so the policy has stopped learning."
    if any(each.signal is CHOSEN for each in collapse.symptoms):
        return " The model has become unlikely to give even the chosen answers."
    return ""


def _remedy(history: History, step: int, symptoms: Sequence[Symptom], *, is_rate: bool) -> str:
    """Returns advice that fits the method, and the signal that moved first."""
    if is_rate:
        remedy = "Correct the learning-rate schedule."
    elif MARGIN in history.signals:
        remedy = "Lower the learning rate, raise beta, or add a supervised loss on the chosen answers."
    elif symptoms and symptoms[0].signal is MISMATCH:
        remedy = "Check that the rollout engine has the trainer's weights and precision, or correct for the gap."
    elif not symptoms:
        remedy = (
            "Check that the reward function and the data did not change there. If they did not, lower the learning "
            "rate."
        )
    else:
        remedy = (
            "Read some samples from after the collapse. Lower the learning rate, or hold the policy closer to its "
            "reference."
        )
    return f"Resume from before step {step:,}. {remedy}"


def _evidence(symptoms: Sequence[Symptom]) -> dict[str, object]:
    shifts = [each.shift for each in symptoms]
    signals = [
        {"metric": each.metric, "step": each.step, "before": each.before, "after": each.after} for each in shifts
    ]
    return {"signals": signals} if signals else {}
