"""Rules for the reward of reinforcement learning."""

import math
from collections.abc import Iterator
from typing import Annotated

import numpy as np

from tfdebug.analyzers.commands.dynamics.history import History
from tfdebug.analyzers.commands.dynamics.reinforcement.signals import find_signals
from tfdebug.analyzers.compute.curve import MIN_POINTS
from tfdebug.analyzers.compute.series import block_medians, jitter
from tfdebug.analyzers.core.rule import Hit, RunTraits, Stage, rule
from tfdebug.analyzers.core.wording import number


def no_signal(history: History) -> Hit | None:
    """Returns the hit for a reward that never varies, or for preference training that gains no margin."""
    reward, margin = history.reward, find_signals(history.log).get("margin")
    if reward and len(reward) >= MIN_POINTS and not np.ptp(reward.values):
        return Hit(
            message=f"{reward.name} is {number(reward.values[0])} at every step, so there is nothing to learn from.",
            advice="Print a few completions with their rewards, and check that the reward function can fire.",
            step=reward.step(0),
        )
    if margin and len(margin.values) >= MIN_POINTS and np.abs(margin.values).max() < 1e-4:
        return Hit(
            message=f"{margin.name} stays at 0, so the chosen answers are never preferred.",
            advice="Print one tokenized pair, and check that its two answers differ.",
            step=int(margin.steps[0]),
        )
    return None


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
def policy_collapse(history: History) -> Iterator[Hit]:
    """The policy lost nearly all its entropy, and a second signal agrees.

    Remedy: go back to before the step. Lower the rate, or hold the policy closer to its reference.
    """
    signals = find_signals(history.log)
    entropy, groups, chosen = map(signals.get, ("entropy", "equal groups", "chosen"))
    if entropy is None or entropy.values[-1] >= entropy.values[0] / 10:
        return
    is_locked = groups and groups.values[-MIN_POINTS:].min() == 1
    second = groups if is_locked else chosen if chosen and chosen.values[-1] < 5 * chosen.values[0] else None
    step = int(entropy.steps[np.argmax(entropy.values < 0.75 * entropy.values[0])])
    if second and not history.is_explained(step):
        history.explain(step)
        yield Hit(
            message=f"{entropy.name} collapses from step {step:,}, and {second.name} follows.",
            advice=f"Go back to before step {step:,}. Lower the rate, or hold the policy closer to its reference.",
            step=step,
        )


@rule(
    "error",
    in_run=RunTraits(stage=Stage.CONSEQUENCE, headline="the reward collapsed{at_step}", is_provisional=True),
)
def reward_collapse(
    history: History,
    *,
    share: Annotated[float, "The fall, over the best level or over what training had gained, if that is more."] = 0.5,
    sigmas: Annotated[float, "The fall, in standard errors of the level. The best of twenty lies about 2 high."] = 6,
) -> Iterator[Hit]:
    """The reward lost most of what it had reached, and ends there.

    Levels are medians of a twentieth of the run. The finding's step is where the level left its best for good.

    Remedy: use a checkpoint from before the step. Lower the rate, or hold the policy closer to its reference.
    """
    if (reward := history.reward) is None or len(reward) < 2 * MIN_POINTS:
        return
    levels = block_medians(reward.values, reward.block_width)
    best, final = float(levels.max()), float(levels[-2:].mean())
    fall = best - final
    error = max(jitter(reward.values) / math.sqrt(reward.block_width), jitter(levels))
    if fall <= max(share * max(abs(best), best - levels[0]), sigmas * error):
        return
    last_high = int(np.flatnonzero(levels[:-1] >= min(best - fall / 4, levels[:-1].max()))[-1])
    step = reward.step(reward.block_start(last_high + 1))
    if not history.is_explained(step):
        yield Hit(
            message=f"{reward.name} falls from {number(best)} at about step {step:,}, and ends at {number(final)}.",
            advice=f"Use a checkpoint from before step {step:,}. Lower the rate, or hold the policy closer to its "
            "reference.",
            step=step,
            evidence={"metric": reward.name, "best": best, "final": final},
        )
