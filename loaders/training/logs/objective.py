"""Chooses the curve that a log is judged on: its training loss, or what stands in for one."""

import re
from collections.abc import Mapping, Sequence

from msgspec import Struct

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.training.logs.column_names import core_words, eval_losses, is_held_out, is_loss, run_of, words
from tfdebug.loaders.training.logs.log import NoLossError, ObjectiveKind, alternatives
from tfdebug.loaders.training.logs.roles import direction_of, likelihoods, role_of, total_rewards

_WHOLE_LOSSES = (
    *("loss", "totalloss", "losstotal", "lossstep", "steploss"),
    *("lossepoch", "epochloss"),
    *("batchloss", "lossbatch", "avgloss", "lossavg", "meanloss", "lossmean", "lmloss"),
)
"""Names of the whole training loss, the preferred first."""
_EXTREMES = {"max", "min"}
_AVERAGES = {"avg", "avr", "average", "mean", "running", "smooth", "smoothed", "ema", "global", "raw", "step", "epoch"}
"""Words by which several forms of one loss differ."""
_POLICY, _CRITIC = {"policy", "pg", "actor", "surrogate"}, {"value", "vf", "critic", "q", "qf", "td"}
_GENERATOR, _DISCRIMINATOR = {"g", "gen", "generator"}, {"d", "dis", "disc", "discriminator", "critic"}
_DIMENSIONS = re.compile(r"\d[dD]")  # `loss_2d` is no discriminator's


class Objective(Struct, frozen=True):
    kind: ObjectiveKind
    names: list[str]
    """The metric that is judged. For `parts`, all that are added up; for `adversarial`, the generator's comes first."""


def judged_names(names: Sequence[str]) -> list[list[str]]:
    """Returns the names that could be judged, in tiers: training losses, rewards, and evaluation losses."""
    training = [name for name in names if not is_held_out(name)]
    held_out = [name for name in names if is_held_out(name)]
    losses = sorted(filter(is_loss, training), key=_rank_as_whole_loss) or likelihoods(training)[:1]
    return [losses, total_rewards(names, or_scores=True), eval_losses(held_out, "") or likelihoods(held_out)]


def _rank_as_whole_loss(name: str) -> int:
    core = "".join(core_words(name))
    return _WHOLE_LOSSES.index(core) if core in _WHOLE_LOSSES else len(_WHOLE_LOSSES)


def choose_objective(counts: Mapping[str, int], wanted: str | None, origin: str, main: Sequence[str] = ()) -> Objective:
    """Chooses among metrics, given with their numbers of points, or raises an error that lists the choices.

    `wanted` names the loss. `main` are the metrics of a printed log's training lines, which go before the others.
    """
    names = list(counts)
    if wanted is not None:
        name = _find_named(names, wanted, origin)
        return Objective("reward" if role_of(name) == "reward" or direction_of(name) == "higher" else "loss", [name])
    losses, _, _ = judged_names([name for name in main if name in counts] or names)
    _, rewards, evaluations = judged_names(names)
    losses = [name for name in losses if _EXTREMES.isdisjoint(words(name))] or losses
    if len({run_of(name) for name in losses or rewards or evaluations}) > 1:
        raise ambiguous_loss(losses or rewards or evaluations, origin)
    if losses and _rank_as_whole_loss(losses[0]) < len(_WHOLE_LOSSES):
        alike = [name for name in losses if core_words(name) == core_words(losses[0])]
        return Objective("loss", [max(alike, key=counts.__getitem__)])
    if rewards and _is_reinforcement_learning(rewards[0], losses, evaluations):
        return Objective("reward", rewards[:1])
    if losses:
        return _of_several_losses(losses, counts, origin)
    if evaluations:
        return Objective("evaluation", evaluations[:1])
    choices = [name for name in names if role_of(name) != "reward"]
    advice = f"; choose {_listed(choices)} with --loss" if choices else ""
    raise NoLossError(f"{origin}: no column is named like a training loss{advice}", choices or names)


def _is_reinforcement_learning(reward: str, losses: Sequence[str], evaluations: Sequence[str]) -> bool:
    """Whether the reward is what shows progress. A bare `score` is one only beside a policy's loss, or beside none."""
    is_named = role_of(reward) == "reward"
    if not losses:
        return is_named or not evaluations
    return any((_POLICY | _CRITIC if is_named else _POLICY).intersection(words(name)) for name in losses)


def _of_several_losses(losses: list[str], counts: Mapping[str, int], origin: str) -> Objective:
    """Tells apart the forms of one loss, the two sides of a GAN, and the terms of a sum."""
    forms: dict[tuple[str, ...], list[str]] = {}
    for name in losses:
        forms.setdefault(tuple(word for word in core_words(name) if word not in _AVERAGES), []).append(name)
    losses = [min(own, key=lambda name: (-counts[name], len(words(name)))) for own in forms.values()]
    sides = [
        [name for name in losses if side.intersection(words(_DIMENSIONS.sub("", name)))]
        for side in (_GENERATOR, _DISCRIMINATOR)
    ]
    if all(sides):
        plainest = (min(side, key=lambda name: ("total" not in words(name), len(words(name)))) for side in sides)
        return Objective("adversarial", list(plainest))
    most = max(counts[name] for name in losses)
    losses = [name for name in losses if 2 * counts[name] > most]
    if totals := [name for name in losses if {"total", "sum", "all"}.intersection(words(name))]:
        losses = totals
    if len({counts[name] for name in losses}) > 1 and min(counts[name] for name in losses) < 0.9 * most:
        raise ambiguous_loss(losses, origin)
    return Objective("loss" if len(losses) == 1 else "parts", losses)


def ambiguous_loss(candidates: Sequence[str], origin: str) -> NoLossError:
    """Returns the error for a log in which several metrics could be the training loss."""
    return NoLossError(
        f"{origin}: the training loss could be {_listed(candidates)}; choose one with --loss", candidates
    )


def _find_named(names: Sequence[str], wanted: str, origin: str) -> str:
    folded = wanted.strip().casefold()
    found = (
        [name for name in names if name == wanted]
        or [name for name in names if name.casefold() == folded]
        or [name for name in names if words(name) == words(wanted) and not run_of(wanted)]
    )
    if len(found) == 1:
        return found[0]
    problem = "several columns are" if found else "no numeric column is"
    choices = found or [name for name in names if role_of(name) != "reward"] or names
    raise TfdebugError(f"{origin}: {problem} named {wanted!r}; choose {_listed(choices)} with --loss")


def _listed(names: Sequence[str]) -> str:
    return alternatives([repr(name) for name in sorted(names, key=lambda name: not is_loss(name))])
