"""The signals of reinforcement learning and preference training: their names, and their unusual moves.

The names are those of TRL, verl, OpenRLHF, Stable-Baselines3 and CleanRL.
"""

import re
from typing import Literal

import numpy as np
from msgspec import Struct

from tfdebug.analyzers.commands.dynamics.report import CurveKind
from tfdebug.analyzers.compute.curve import finite_part
from tfdebug.loaders.training.logs.column_names import core_words, run_of
from tfdebug.loaders.training.logs.log import Log, Series

Family = Literal[
    "reward", "groups", "entropy", "kl", "clipping", "length", "mismatch", "gradient", "chosen", "rejected", "margin"
]
"""Signals of one family measure the same thing, so one is no second opinion on another."""


class Move(Struct, frozen=True):
    """A rise or a fall that sound runs seldom show."""

    sign: Literal[1, -1]
    share: float
    """The least size, as a share of the earlier level: 0.9 for a fall to a tenth, and 4 for a rise to five times."""
    floor: float = 0
    """The earlier level counts as at least this, so that a move among negligible values is none."""
    reach: float = -np.inf
    """The least level at which it must end."""
    harm: Literal["always", "unless rewarded"] | None = None
    """Whether the move is damage in itself, and not only a sign of it. Some are what a reward may ask for."""


class Signal(Struct, frozen=True, eq=False):
    family: Family
    chart: CurveKind
    names: tuple[str, ...]
    """Patterns for a name's words, without `train` and the like. The first that a log has is used."""
    moves: tuple[Move, ...]
    is_spiky: bool = False
    """Whether it has lone peaks and grows in sound runs. Then its levels are medians, and only a leap counts."""
    takes_all: bool = False
    """Whether every metric that matches is used."""


REWARD = Signal("reward", "reward", (), (Move(-1, 0.25, harm="always"),))
REWARD_PART = Signal("reward", "reward", (r"rewards (?!.*\b(std|min|max)$).+",), (Move(-1, 0.5),), takes_all=True)
EVALUATION = Signal(
    "reward",
    "score",
    (r"val core .* mean \d+", "val test score.*", "eval (mean )?reward", "eval .* pass 1"),
    (Move(-1, 0.5, harm="always"),),
    takes_all=True,
)
# With nine groups in ten alike, a batch has next to no gradient.
EQUAL_GROUPS = Signal("groups", "equal_groups", ("frac reward zero std",), (Move(1, 0, reach=0.9),))
SPREAD = Signal(
    "groups", "reward_spread", ("group reward std", "reward std", "critic advantages max"), (Move(-1, 0.9),)
)
# verl's own sound runs lose 90% of their entropy, so a fall is no harm in itself.
ENTROPY = Signal(
    "entropy",
    "entropy",
    ("(actor |policy |ppo policy )?entropy( avg)?", "(actor )?entropy loss", "objective entropy"),
    (Move(-1, 0.9, floor=0.05), Move(1, 2, floor=0.25, harm="unless rewarded")),
)
KL = Signal(
    "kl",
    "kl",
    ("(objective |critic )?kl", "actor (kl loss|reward kl penalty)"),
    (Move(1, 4, floor=0.05),),
    is_spiky=True,
)
UPDATE_KL = Signal(
    "kl", "kl", ("(actor )?ppo kl", "(policy )?approx ?kl( avg)?"), (Move(1, 4, floor=0.02),), is_spiky=True
)
CLIPPING = Signal(
    "clipping",
    "clipping",
    ("clip ratio region mean", "(ppo )?clip (ratio|fraction)", "(actor pg |policy )?clipfrac( avg)?"),
    (Move(1, 4, floor=0.02),),
    is_spiky=True,
)
LENGTH = Signal(
    "length",
    "length",
    ("completions mean length", "completion length", "response length( mean)?"),
    (Move(-1, 0.8, harm="unless rewarded"), Move(1, 2)),
)
TRUNCATION = Signal(
    "length",
    "truncation",
    ("completions clipped ratio", "response (length )?clip ratio", "truncated"),
    (Move(1, 0.5, floor=1, reach=0.8, harm="unless rewarded"),),
)
# The rollout's and the trainer's log-probabilities differ by about 0.01 from rounding alone.
MISMATCH = Signal(
    "mismatch",
    "mismatch",
    ("sampling sampling logp difference mean", "rollout probs diff mean", "rollout corr (k 3 )?kl", "vllm kl"),
    (Move(1, 3, floor=0.005),),
    is_spiky=True,
)
GRADIENT = Signal("gradient", "grad_norm", (), (Move(1, 9),), is_spiky=True)
# Sound DPO lowers both answers' log-probabilities, at times to two or three times their size.
CHOSEN = Signal("chosen", "log_probability", ("logps chosen",), (Move(-1, 4, harm="always"),))
REJECTED = Signal("rejected", "log_probability", ("logps rejected",), (Move(-1, 4),))
TOKEN_ACCURACY = Signal("rejected", "accuracy", ("mean token accuracy",), (Move(-1, 0.5),))
MARGIN = Signal("margin", "margin", ("rewards? margins?",), (Move(-1, 0.75, floor=0.1, harm="always"),))
PAIR_ACCURACY = Signal("margin", "accuracy", ("(eval )?rewards? accurac(y|ies)", "acc"), (), takes_all=True)

_OF_POLICIES = (ENTROPY, KL, UPDATE_KL, CLIPPING, LENGTH, TRUNCATION, MISMATCH)
_OF_REWARDS = (EVALUATION, EQUAL_GROUPS, SPREAD)
_OF_PREFERENCES = (CHOSEN, REJECTED, TOKEN_ACCURACY, PAIR_ACCURACY)

Signals = dict[Signal, list[Series]]


def find_signals(log: Log) -> Signals:
    """Returns the finite points of each signal that a log has. Empty unless it has a reward or a margin."""
    own_run = run_of(log.judged.name) if log.judged else ""
    named = [(" ".join(core_words(each.name)), each) for each in log.metrics if run_of(each.name) == own_run]
    margin = _matching(MARGIN.names, named)[:1] or _margin_of_rewards(named)
    if not margin and not log.reward:
        return {}
    found = {REWARD: [log.reward] if log.reward else [], MARGIN: margin}
    for signal in (
        *_OF_POLICIES,
        *(_OF_REWARDS if log.reward else ()),
        *(_OF_PREFERENCES if margin else [REWARD_PART]),
    ):
        found[signal] = _matching(signal.names, named)[: None if signal.takes_all else 1]
    found[GRADIENT] = [log.grad_norm] if log.grad_norm else []
    found[ENTROPY] = list(map(_as_entropy, found[ENTROPY]))
    if found.get(EQUAL_GROUPS):  # where TRL logs this, its spread may be the whole batch's
        del found[SPREAD]
    if log.reward and REWARD_PART in found:
        whole = log.reward.values
        found[REWARD_PART] = [part for part in found[REWARD_PART] if not np.array_equal(part.values, whole, True)]
    finite = {signal: [part for part in map(finite_part, own) if len(part.values)] for signal, own in found.items()}
    return {signal: own for signal, own in finite.items() if own}


def is_no_measure(name: str, signals: Signals) -> bool:
    """Whether a metric is named like a reward or a score, and yet a higher one is no better run.

    The implicit rewards of preference training scale with beta and grow fastest in a collapse, and sound training
    lowers its token accuracy. A reward less its KL penalty changes with the penalty's weight.
    """
    own = set(core_words(name))
    if MARGIN in signals and own & {"chosen", "reject", "rejected", "margin", "margins", "token"}:
        return True
    return bool(signals and own & {"kl", "non", "rlhf"})


def _matching(patterns: tuple[str, ...], named: list[tuple[str, Series]]) -> list[Series]:
    return [series for pattern in patterns for name, series in named if re.fullmatch(pattern, name)]


def _margin_of_rewards(named: list[tuple[str, Series]]) -> list[Series]:
    """Returns the margin for a trainer that logs only the two answers' rewards, as OpenRLHF does."""
    for chosen in _matching(("chosen rewards?",), named):
        for rejected in _matching(("reject(ed)? rewards?",), named):
            if np.array_equal(chosen.steps, rejected.steps):
                with np.errstate(invalid="ignore", over="ignore"):
                    return [Series(f"{chosen.name} - {rejected.name}", chosen.steps, chosen.values - rejected.values)]
    return []


def _as_entropy(series: Series) -> Series:
    """Turns Stable-Baselines3's `entropy_loss`, which is the entropy's negative, into the entropy."""
    is_negated = "loss" in core_words(series.name) and len(series.values) and series.values[0] < 0
    return Series(f"-{series.name}", series.steps, -series.values) if is_negated else series
