"""The rule for a GAN, whose losses show its balance and not its progress."""

from collections.abc import Iterator
from typing import Annotated

import numpy as np

from tfdebug.analyzers.commands.dynamics.history import History
from tfdebug.analyzers.compute.curve import MIN_POINTS, Curve
from tfdebug.analyzers.compute.series import jitter
from tfdebug.analyzers.core.report import Facts
from tfdebug.analyzers.core.rule import Hit, RunTraits, Skip, Stage, rule
from tfdebug.analyzers.core.statistics import median
from tfdebug.analyzers.core.wording import number

_PARTS = 5
"""Into how many parts a run is cut. A GAN's losses swing so widely that only long stretches have a level."""
_BALANCED = 0.25
"""The lowest loss of a discriminator that guesses: that of a least-squares GAN which halves it. Others reach 2."""
_SIGMAS = 4


@rule(
    "warning",
    in_run=RunTraits(
        stage=Stage.CAUSE, order=4, headline="one side of the GAN won{at_step}", is_undone_by_rollback=True
    ),
)
def adversarial_imbalance(
    history: History,
    *,
    fall: Annotated[float, "How many times the discriminator's loss must fall. Healthy runs halve it."] = 3,
    floor: Annotated[float, "The loss of a side that always wins. At balance, it is from 0.25 to 2."] = 0.03,
) -> Iterator[Hit | Skip]:
    """One side of a GAN has won, so the other gets no gradient that it can use.

    The discriminator wins if its loss ends near 0, or falls in every fifth of the run while the generator's climbs. The
    generator wins if its loss ends near 0 while the discriminator's rises. A Wasserstein critic's loss has no point of
    balance, and is not judged. Of several discriminators, only the first is. Losses cannot show a mode collapse, so
    look at samples too.

    Remedy: lower the winner's learning rate, or take more steps for the loser. Regularise a discriminator with R1 or a
    spectral norm.
    """
    if history.log.objective != "adversarial" or len(losses := history.all_losses) < 2:
        return
    generator, discriminator = losses[:2]
    if discriminator.values.min() < 0:
        yield Skip(f"{discriminator.name} goes negative, as a Wasserstein critic's does, and has no point of balance")
        return
    started = int(np.argmax(discriminator.values > 0))  # an autoencoder's discriminator joins in late
    first = discriminator.step(started) if discriminator.values.any() else None
    ours, theirs = _levels(generator, first), _levels(discriminator, first)
    if not ours or not theirs:
        yield Skip(f"fewer than {_PARTS * 2} losses of each side are logged")
        return
    is_sliding = bool((np.diff(theirs) < 0).all()) and theirs[-1] < min(theirs[0] / fall, 1.5 * _BALANCED)
    if theirs[-1] < floor or (is_sliding and _climbs(generator, ours)):
        winner, loser, levels = discriminator, generator, (theirs, ours)
        advice = "Lower the discriminator's learning rate, or regularise it with R1 or a spectral norm."
    elif generator.values.min() >= 0 and ours[-1] < min(floor, max(ours) / fall) and _climbs(discriminator, theirs):
        winner, loser, levels = generator, discriminator, (ours, theirs)
        advice = (
            "Raise the discriminator's learning rate or take more steps for it, and check that it is being updated."
        )
    else:
        return
    step = _onset(winner, first or 0, levels[0])
    if not history.is_explained(step):
        side = "discriminator" if winner is discriminator else "generator"
        yield Hit(
            message=f"The {side} wins from about step {step:,}: {winner.name} ends at {number(levels[0][-1])}, while "
            f"{loser.name} goes from {number(levels[1][0])} to {number(levels[1][-1])}.",
            advice=advice,
            step=step,
            evidence={"winner": side, "winner_levels": levels[0], "loser_levels": levels[1]},
            facts=Facts(metric=winner.name),
        )


def _levels(loss: Curve, first_step: int | None) -> list[float]:
    """Returns the median of each part of a loss from a step on. Empty if there are too few points."""
    values = loss.values[:0] if first_step is None else loss.values[loss.steps >= first_step]
    return [median(part) for part in np.array_split(values, _PARTS)] if len(values) >= 2 * _PARTS else []


def _climbs(loss: Curve, levels: list[float]) -> bool:
    """Whether a loss ends at its highest level, clearly above its first."""
    error = jitter(loss.values) * np.sqrt(2 * _PARTS / len(loss))
    return bool(levels[-1] >= max(levels) - error and levels[-1] - levels[0] > _SIGMAS * error)


def _onset(winner: Curve, first_step: int, levels: list[float]) -> int:
    """Returns the step from which the winner's loss stays under half of its best level, or of a balanced one."""
    is_high = winner.values > max(*levels, _BALANCED) / 2
    width = max(len(winner) // (4 * _PARTS), MIN_POINTS)
    is_mostly_high = np.convolve(is_high, np.ones(width), "same") > width / 2
    last_high = int(np.flatnonzero(is_mostly_high).max(initial=0))
    return max(winner.step(last_high), first_step)
