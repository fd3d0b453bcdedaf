"""Rules for the reward of reinforcement learning."""

import math
from collections.abc import Iterator
from typing import Annotated

import numpy as np

from tfdebug.analyzers.commands.dynamics.history import History
from tfdebug.analyzers.compute.curve import MIN_POINTS
from tfdebug.analyzers.compute.series import block_medians, jitter
from tfdebug.analyzers.core.rule import Hit, RunTraits, Stage, rule
from tfdebug.analyzers.core.wording import number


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
