"""Finds a run of reinforcement learning or preference training that has nothing to learn from."""

import math

import numpy as np

from tfdebug.analyzers.commands.dynamics.history import History
from tfdebug.analyzers.commands.dynamics.reinforcement.signals import EQUAL_GROUPS, MARGIN, REWARD, SPREAD
from tfdebug.analyzers.compute.curve import MIN_POINTS
from tfdebug.analyzers.core.rule import Hit
from tfdebug.analyzers.core.wording import number, percent
from tfdebug.loaders.tensors.dtypes import Floats
from tfdebug.loaders.training.logs.log import Series

_MIN_STEPS = 10
"""A sparse reward often stays at 0 for its first few batches."""
_MIN_BATCHES = 30
"""With one group to a batch, a sound run has a dozen in a row without variance."""
_ALL_GROUPS = 0.98
"""The share of groups without variance from which the rest are strays."""
_ROUNDING = 1e-4
_MAX_MARGIN = 0.01
"""A margin that lowers the loss by under 1%."""
_WITH_NO_MARGIN = {math.log(2): "ln 2 = 0.693", 0.5: "0.5"}
"""The loss of DPO, and that of KTO, where the policy is still its reference."""
_MIN_NOISY_POINTS, _MIN_NOISY_STEPS = 20, 50
"""How long after the warm-up a noisy margin must have stayed at 0. A sound one takes tens of steps to show."""
_ANNEALED = 0.1
"""The share of its peak under which the rate shows that the run is all but over."""


def no_signal(history: History) -> Hit | None:
    """Returns the hit for a reward that never varies, or for preference training that gains no margin."""
    hits = (
        *(_unvarying_reward(reward, history) for reward in history.signals.get(REWARD, ()) if _is_long(reward)),
        *(_no_margin(margin, history) for margin in history.signals.get(MARGIN, ()) if _is_long(margin)),
    )
    return next(filter(None, hits), None)


def _is_long(series: Series) -> bool:
    return bool(len(series.steps) >= MIN_POINTS and series.steps[-1] - series.steps[0] + 1 >= _MIN_STEPS)


def _is_constant(values: Floats) -> bool:
    return bool(np.ptp(values) <= 1e-6 * np.abs(values).max())


def _unvarying_reward(reward: Series, history: History) -> Hit | None:
    values = reward.values
    groups = next(iter(history.signals.get(EQUAL_GROUPS, ())), None)
    spread = next(iter(history.signals.get(SPREAD, ())), None)
    is_continuation = reward.steps[0] > MIN_POINTS * (reward.steps[1] - reward.steps[0])
    if is_continuation and values[0] > 0:  # the task may have been solved before this log began
        return None
    # A reward that is normalised, or of a zero-sum game, has a constant mean, and varies all the same.
    has_spread = (groups and groups.values.mean() < _ALL_GROUPS) or (spread and spread.values.max() > _ROUNDING)
    if has_spread:
        return None
    advice = (
        "Print a few completions with their rewards. Check the reward function, and that the model can sometimes "
        "solve the task."
    )
    if _is_constant(values):
        message = f"{reward.name} is {number(values[0])} at every step"
    elif groups is None or len(groups.values) < _MIN_BATCHES:
        return None
    elif groups.values[0] == 1 and np.median(values) == values.min():
        message = f"{reward.name} is {number(values.min())} for nearly all completions"
    elif groups.values.min() == 1:
        message = f"{reward.name} varies only from prompt to prompt"
        advice = "Print one group's completions. Check that they are sampled, and that the reward function reads them."
    else:
        return None
    if groups:
        message += f", and {percent(float(groups.values.mean()))} of the groups have no variance"
    return Hit(
        message=f"{message}. So no action is ever preferred to another.",
        advice=advice,
        step=int(reward.steps[0]),
        evidence={"metric": reward.name, "level": float(values.mean())},
    )


def _no_margin(margin: Series, history: History) -> Hit | None:
    loss = history.loss
    if loss is None:
        return None
    level = float(loss.values[len(loss) // 2 :].mean())
    at_chance = next((text for value, text in _WITH_NO_MARGIN.items() if abs(level - value) < _MAX_MARGIN / 2), None)
    stays = f"{loss.name} stays at {at_chance or number(level)}"
    step, evidence = int(margin.steps[0]), {"metric": margin.name, "level": level}
    if np.abs(margin.values).max() < _ROUNDING and np.ptp(loss.values) <= 10 * _ROUNDING:
        return Hit(
            message=f"{margin.name} is 0 at every step, and {stays}. So the chosen answer is never preferred.",
            advice="Check that a pair's two answers still differ after truncation, that the weights are updated, and "
            "that the reference is not the model being trained.",
            step=step,
            evidence=evidence,
        )
    if at_chance and _is_only_noise(margin, history):
        is_over = history.rate and history.rate.values[-1] < _ANNEALED * history.rate.values.max()
        return Hit(
            message=f"{margin.name} stays at 0 within its noise, and {stays}. So the chosen answer is not preferred.",
            advice="Read a few pairs, and check that the chosen answer is the better one. If it is, raise the "
            "learning rate.",
            severity="error" if is_over else "warning",
            step=step,
            evidence=evidence,
        )
    return None


def _is_only_noise(margin: Series, history: History) -> bool:
    """Whether the margin has had time to grow, and its later half is both tiny and within its noise."""
    is_warm = margin.steps >= (history.schedule.warmup_end or 0)
    steps, values = margin.steps[is_warm], margin.values[is_warm]
    if history.schedule.shape == "warmup" or len(steps) < _MIN_NOISY_POINTS:
        return False
    later = values[len(values) // 2 :]
    is_long = (steps[-1] - steps[0]) * len(steps) / (len(steps) - 1) >= _MIN_NOISY_STEPS
    return bool(is_long and abs(later.mean()) < min(_MAX_MARGIN, 3 * later.std() / math.sqrt(len(later))))
