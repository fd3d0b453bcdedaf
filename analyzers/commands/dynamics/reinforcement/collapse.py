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
_SUDDEN_FALL = Move(-1, 0.8, floor=0.05)
"""A little less than a lasting fall must be, since the entropy may go on falling after the groups agree."""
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
        confirming = (each for each in near if each.shift.step <= harm.shift.made_at + lead)
        if any(each.signal.family != harm.signal.family for each in confirming):
            return _with_earlier_fall(Collapse(near[0].shift.step, near), signals, sigmas)
    lock_in = _find_lock_in(symptoms, signals, lead, sigmas, abrupt_steps)
    return lock_in and _with_earlier_fall(lock_in, signals, sigmas)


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
    return sorted(found, key=_onset)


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
        return any(not _rises_with(reward, symptom.shift) for reward in signals.get(REWARD, ()))
    return symptom.move.harm == "always"


def _rises_with(reward: Series, shift: Shift) -> bool:
    """Whether the reward is higher after a shift than before it. Little proof is asked, since this clears a run."""
    index, made = np.searchsorted(reward.steps, (shift.step, shift.made_at)).tolist()
    count = max(len(reward.values) // 10, MIN_POINTS)
    before, after = reward.values[: max(index, 1)][-count:], reward.values[: made + count][-count:]
    return bool(after.mean() - before.mean() > after.std() / np.sqrt(len(after)))


def _find_lock_in(
    symptoms: list[Symptom], signals: Signals, lead: float, sigmas: float, abrupt_steps: float
) -> Collapse | None:
    """Finds a policy that lost its entropy, and whose answers to a prompt now all score the same.

    That is also how a solved task ends. So it counts only if it came at once, before the reward had risen,
    or left the reward short.
    """
    groups = next((each for each in symptoms if each.signal in (EQUAL_GROUPS, SPREAD)), None)
    if groups is None or ENTROPY not in signals:
        return None
    lasting = next((each for each in symptoms if each.signal is ENTROPY and each.move.sign < 0), None)
    sudden = _sudden_fall(signals[ENTROPY][0], groups.shift, sigmas, abrupt_steps)
    if sudden and not any(_was_being_solved(reward, sudden.shift.step) for reward in signals.get(REWARD, ())):
        rest = [each for each in symptoms if each.signal is not ENTROPY]
        near = _around(sudden, sorted([sudden, *rest], key=_onset), lead)
        return Collapse(near[0].shift.step, near, is_locked_in=True)
    if lasting and any(map(_falls_short, signals.get(REWARD, ()))):
        step = max(lasting.shift.made_at, groups.shift.made_at)
        return Collapse(step, sorted([lasting, groups], key=_onset), is_locked_in=True)
    return None


def _sudden_fall(entropy: Series, lock: Shift, sigmas: float, abrupt_steps: float) -> Symptom | None:
    """Finds a sudden fall in the entropy as the groups lose their variance.

    It need not last: with no reward to follow, the policy drifts. So the lowest level until then is what is judged.
    """
    twice = np.maximum(entropy.values, np.append(entropy.values[1:], np.inf))  # a lone low point is no level
    lowest = np.minimum.accumulate(np.where(entropy.steps <= lock.made_at + abrupt_steps, twice, np.inf))
    if (
        not np.isfinite(lowest[0])
        or (fall := find_shift(Series(entropy.name, entropy.steps, lowest), -1, sigmas)) is None
    ):
        return None
    is_sudden = fall.duration <= abrupt_steps and fall.made_at >= lock.step - abrupt_steps
    is_deep = 0 <= fall.after < (1 - _SUDDEN_FALL.share) * fall.before and fall.before > _SUDDEN_FALL.floor
    return Symptom(ENTROPY, _SUDDEN_FALL, fall) if is_sudden and is_deep else None


def _with_earlier_fall(collapse: Collapse, signals: Signals, sigmas: float) -> Collapse:
    """Dates a collapse from a fall in the reward that came before it, even if the reward later came part way back."""
    for reward in signals.get(REWARD, ()):
        count = int(np.searchsorted(reward.steps, collapse.step))
        until_then = Series(reward.name, reward.steps[:count], reward.values[:count])
        for fall in _find_symptoms({REWARD: [until_then]}, sigmas):
            if all(each.signal is not REWARD for each in collapse.symptoms):
                return Collapse(fall.shift.step, sorted([fall, *collapse.symptoms], key=_onset))
    return collapse


def _onset(symptom: Symptom) -> int:
    return symptom.shift.step


def _was_being_solved(reward: Series, step: int) -> bool:
    """Whether a reward that ends at its highest had made half of its gain before a step."""
    values = reward.values
    latest = values[max(int(np.searchsorted(reward.steps, step)) - 1, 0)]
    return not _falls_short(reward) and bool(latest > (values[0] + values.max()) / 2)


def _falls_short(reward: Series) -> bool:
    """Whether the reward ends well under the highest value that it has shown."""
    values = reward.values
    final = values[-max(len(values) // 10, MIN_POINTS) :].mean()
    return bool(values.max() - final > _SHORTFALL * np.ptp(values))
