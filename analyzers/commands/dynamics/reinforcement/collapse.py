"""Tells a policy that collapsed from one that only changed, or that solved its task."""

import numpy as np
from msgspec import Struct

from tfdebug.analyzers.commands.dynamics.reinforcement.shifts import SIGMAS, Shift, find_relative_shift, find_shift
from tfdebug.analyzers.commands.dynamics.reinforcement.signals import (
    ENTROPY,
    EQUAL_GROUPS,
    REWARD,
    SPREAD,
    Move,
    Signal,
    Signals,
)
from tfdebug.analyzers.compute.curve import MIN_POINTS
from tfdebug.loaders.training.logs.log import Series

ABRUPT_STEPS = 15

_LEAD = 0.2
"""The share of a run by which a signal may come before the damage. What moved earlier is ordinary training."""
_SHORTFALL = 0.25
"""How far under its highest value a reward must end, as a share of its range, for the task to count as unsolved."""


class Symptom(Struct, frozen=True):
    """A signal's move that is out of the ordinary."""

    signal: Signal
    move: Move
    shift: Shift


class Collapse(Struct, frozen=True):
    step: int
    symptoms: list[Symptom]
    """In the order of their onsets."""
    is_locked_in: bool = False
    """Whether the damage is only that the policy has stopped exploring."""


def find_collapse(signals: Signals, sigmas: float = SIGMAS, abrupt_steps: float = ABRUPT_STEPS) -> Collapse | None:
    """Finds lasting damage to the policy that a signal of another family confirms."""
    symptoms = _find_symptoms(signals, sigmas)
    if not symptoms:
        return None
    lead = _LEAD * max(int(series.steps[-1] - series.steps[0]) for own in signals.values() for series in own)
    for harm in (each for each in symptoms if _is_harm(each, signals)):
        near = _around(harm, symptoms, lead)
        if any(each.signal.family != harm.signal.family for each in near):
            return Collapse(near[0].shift.step, near)
    return _find_lock_in(symptoms, signals, lead, abrupt_steps)


def is_large(shift: Shift, share: float, floor: float = 0) -> bool:
    """Whether a shift is over a share of the level that it left, or of what the run had gained, if that is more."""
    gained = (shift.first - shift.furthest) * np.sign(shift.after - shift.furthest)
    return bool(abs(shift.after - shift.furthest) > share * max(abs(shift.furthest), gained if share < 1 else 0, floor))


def solved_from(signals: Signals) -> int | None:
    """Returns the step by which the reward had risen to its highest value, if it stays there."""
    for reward in signals.get(REWARD, ()):
        if (rise := find_shift(reward, 1)) and not _falls_short(reward):
            return rise.made_at
    return None


def _find_symptoms(signals: Signals, sigmas: float) -> list[Symptom]:
    found = [
        Symptom(signal, move, shift)
        for signal, own in signals.items()
        for series in own
        for move in signal.moves
        if (shift := _shift_of(series, signal, move, sigmas)) and _counts(shift, signal, move)
    ]
    return sorted(found, key=lambda each: each.shift.step)


def _around(damage: Symptom, symptoms: list[Symptom], lead: float) -> list[Symptom]:
    return [each for each in symptoms if each.shift.step >= damage.shift.step - lead]


def _shift_of(series: Series, signal: Signal, move: Move, sigmas: float) -> Shift | None:
    if signal.chart == "log_probability":
        return find_relative_shift(series, move.sign, sigmas)
    if signal.is_spiky:  # a few peaks in a row can pass for a level, but not among the logarithms
        logarithms = Series(series.name, series.steps, np.log(np.maximum(series.values, move.floor or 1e-100)))
        if find_shift(logarithms, move.sign, sigmas) is None:
            return None
    return find_shift(series, move.sign, sigmas, is_spiky=signal.is_spiky)


def _counts(shift: Shift, signal: Signal, move: Move) -> bool:
    if signal.is_spiky:
        return shift.after - shift.before > move.share * max(abs(shift.before), move.floor)
    if signal is ENTROPY and min(shift.furthest, shift.after) < 0:  # that of continuous actions has no natural zero
        return False
    return shift.after >= move.reach and is_large(shift, move.share, move.floor)


def _is_harm(symptom: Symptom, signals: Signals) -> bool:
    if symptom.move.harm == "unless rewarded":
        return any(not _rises_from(reward, symptom.shift.step) for reward in signals.get(REWARD, ()))
    return symptom.move.harm == "always"


def _rises_from(reward: Series, step: int) -> bool:
    """Whether the reward ends higher than it stood before a step. Little proof is asked, since this clears a run."""
    index = max(int(np.searchsorted(reward.steps, step)), 1)
    count = max(len(reward.values) // 10, MIN_POINTS)
    before, after = reward.values[max(index - count, 0) : index], reward.values[-count:]
    return bool(after.mean() - before.mean() > after.std() / np.sqrt(len(after)))


def _find_lock_in(symptoms: list[Symptom], signals: Signals, lead: float, abrupt_steps: float) -> Collapse | None:
    """Finds a policy that has lost its entropy, and so gives each prompt one answer.

    That is also how a solved task ends. So it counts only if it came at once, or left the reward short.
    """
    entropy = next((each for each in symptoms if each.signal is ENTROPY and each.move.sign < 0), None)
    groups = next((each for each in symptoms if each.signal in (EQUAL_GROUPS, SPREAD)), None)
    if entropy is None or groups is None:
        return None
    is_most_of_it = entropy.shift.before > entropy.shift.furthest / 2
    if entropy.shift.duration <= abrupt_steps and is_most_of_it:
        near = _around(entropy, symptoms, lead)
        return Collapse(near[0].shift.step, near, is_locked_in=True)
    if any(map(_falls_short, signals.get(REWARD, ()))):
        step = max(entropy.shift.made_at, groups.shift.made_at)
        return Collapse(step, [each for each in symptoms if each in (entropy, groups)], is_locked_in=True)
    return None


def _falls_short(reward: Series) -> bool:
    """Whether the reward ends well under the highest value that it has shown."""
    values = reward.values
    final = values[-max(len(values) // 10, MIN_POINTS) :].mean()
    return bool(values.max() - final > _SHORTFALL * np.ptp(values))
