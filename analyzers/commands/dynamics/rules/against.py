"""The rule that sets a run against another."""

from collections.abc import Iterator
from typing import Annotated

from tfdebug.analyzers.commands.dynamics.history import History
from tfdebug.analyzers.commands.dynamics.regression import MIN_ALIGNED
from tfdebug.analyzers.commands.dynamics.reinforcement.signals import REWARD_PART
from tfdebug.analyzers.core.rule import Hit, RunTraits, Skip, Stage, rule
from tfdebug.analyzers.core.wording import listed, number, percent
from tfdebug.loaders.training.logs.column_names import is_loss


@rule(
    "error",
    in_run=RunTraits(
        stage=Stage.CONSEQUENCE,
        follows={"lr-discontinuity": "any time after", "lr-zero": "any time after"},
        headline="the run fell behind the other run{at_step}",
    ),
)
def regression(
    history: History,
    *,
    sigmas: Annotated[float, "The difference, in standard errors."] = 4,
    change: Annotated[float, "The least relative difference. Two seeds of one recipe differ a little."] = 0.02,
) -> Iterator[Hit | Skip]:
    """A metric ends worse than in the run given with `--against`.

    The runs are compared over the last quarter of the steps that both have. The metric's name says which way is better.
    The standard error allows for autocorrelation, but two logs cannot show how far seeds differ: set `change` above
    that. A policy's or a GAN's losses are left out, since lower is not better: reinforcement learning is judged on its
    rewards, and preference training on the share of pairs that it ranks right.

    Remedy: list the settings that differ with `tfdebug run DIR --against OTHER`, and look at the data and code around
    the finding's step.
    """
    changes = history.changes or []
    if changes and all(each.sigmas is None for each in changes):
        yield Skip(f"the runs share fewer than {MIN_ALIGNED} logged steps")
    if (history.is_centred or history.signals) and changes:
        changes = [each for each in changes if not is_loss(each.metric)]
        if not changes:
            yield Skip("the runs share only losses that do not measure progress")
    worse = [c for c in changes if c.is_worse and (c.sigmas or 0) > sigmas and abs(c.relative_change) > change]
    parts = {each.name for each in history.signals.get(REWARD_PART, ())}
    if any(each.metric not in parts for each in worse):  # one part may be traded for another
        first = worse[0]
        others = [each.metric for each in worse[1:]]
        also = f" Also worse: {listed(others)}." if others else ""
        step = min(each.parted_at for each in worse)
        errors = f"{first.sigmas:,.0f}" if first.sigmas and first.sigmas < 1000 else "over 1,000"
        yield Hit(
            message=f"{first.metric} averages {number(first.value)} over steps {first.first_step:,} to "
            f"{first.last_step:,}, against {number(first.other)} in the other run: "
            f"{percent(abs(first.relative_change))} worse, or {errors} standard errors.{also}",
            advice=f"The runs start to differ at about step {step:,}. `tfdebug run DIR --against OTHER` lists the "
            "settings that differ.",
            step=step,
            evidence={"metrics": [first.metric, *others], "relative_change": first.relative_change},
        )
