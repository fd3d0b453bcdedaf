"""Tells from a metric's name what it measures, beside the loss, and which way is better."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

from tfdebug.loaders.training.logs.column_names import core_words, eval_losses, is_held_out, is_loss, words

Role = Literal["reward", "accuracy", "score", "entropy", "kl"]
Direction = Literal["lower", "higher"]

_LIKELIHOODS = ("nll", "ce", "xent", "crossentropy", "cost", "bpb", "bpc", "ppl", "perplexity")
"""Other names for a loss, the nearest to it first."""
_PERPLEXITIES = {"ppl", "perplexity"}
_ERRORS = {"error", "err", "wer", "cer", "mae", "mse", "rmse", "fid"}
_ACCURACIES = {"accuracy", "acc", "top"}
_SCORES = {"f1", "auc", "auroc", "precision", "recall", "map", "iou", "miou", "dice", "bleu", "rouge", "rougel"}
_SCORES |= {"rougelsum", "psnr", "ssim", "r2", "pearson", "spearmanr", "match"}
_REWARDS = ("reward", "rewards", "rew", "return", "returns")
_RL_SCORES = ("score", "scores")
_ROLES: dict[Role, set[str]] = {
    "reward": set(_REWARDS),
    "kl": {"kl", "kld"},
    "entropy": {"entropy"},
    "accuracy": _ACCURACIES | {"accuracies"},
    "score": _SCORES | set(_RL_SCORES),
}
_NO_DIRECTION = {"scale", "std", "var", "weight", "coef", "runtime", "second", "time", "norm", "grad"}
_NO_ROLE = _NO_DIRECTION | {"min", "max", "best", "coeff", "target", "timing", "frac", "cross", "steps", "num"}
"""Words that make a name one of a spread, a setting or a cost."""
_ABOUT_THE_MEAN = {"mean", "avg", "average", "ep", "episode", "episodic", "total", "rollout", "env", "critic"}
_ABOUT_THE_MEAN |= {"objective", "rlhf", "raw", "eval", "val", "test"}


def _parts(name: str) -> set[str]:
    """Returns a name's words, each also without its closing digits, as in `top5` and `f1`."""
    parts = set(re.split(r"[^a-z0-9]+", name.lower()))
    return parts | {part.rstrip("0123456789") for part in parts}


def role_of(name: str) -> Role | None:
    """Returns what a metric measures, or None if it is a loss or its name does not say."""
    parts = _parts(name)
    if is_loss(name) or parts & _NO_ROLE:
        return None
    if parts & _ERRORS or (is_held_out(name) and parts & _PERPLEXITIES):  # that of training is only the loss again
        return "score"
    return next((role for role, own in _ROLES.items() if parts & own), None)


def direction_of(name: str) -> Direction | None:
    """Returns whether lower or higher is better for a metric, or None if its name does not say."""
    parts = _parts(name)
    if parts & _NO_DIRECTION:
        return None
    if parts & {"loss", "nll", "bpb", *_PERPLEXITIES, *_ERRORS}:
        return "lower"
    return "higher" if parts & {"reward", *_ACCURACIES, *_SCORES} else None


def likelihoods(names: Sequence[str]) -> list[str]:
    """Returns the names such as `nll` and `val_ppl`, which stand for a loss, the nearest to one first."""
    bare = {name: "".join(word for word in core_words(name) if not is_held_out(word)) for name in names}
    found = [name for name in names if bare[name] in _LIKELIHOODS]
    return sorted(found, key=lambda name: _LIKELIHOODS.index(bare[name]))


def evaluation_losses(names: Sequence[str], loss: str) -> list[str]:
    """Returns the evaluation losses, or else the likelihoods that are on a loss's scale, as `val_bpb` is."""
    held_out = [name for name in names if is_held_out(name) and name != loss and not _parts(name) & _PERPLEXITIES]
    return eval_losses(names, loss) or likelihoods(held_out)[:1]


def total_rewards(names: Sequence[str], *, or_scores: bool) -> list[str]:
    """Returns the names of the whole reward, as opposed to its parts, the likeliest first.

    A bare `score` is the reward before any penalty in reinforcement learning, and anything at all elsewhere.
    The mean reward of a reward model in training, which TRL logs beside its `margin`, is free to drift, and is none.
    """
    cores = {core_words(name) for name in names}
    if {("mean", "reward"), ("margin",)} <= cores:
        return []
    known = (*_RL_SCORES, *_REWARDS) if or_scores or ("objective", "scores") in cores else _REWARDS
    bare = {name: "".join(word for word in core_words(name) if word not in _ABOUT_THE_MEAN) for name in names}
    found = [name for name in names if bare[name] in known]
    return sorted(found, key=lambda name: (is_held_out(name), known.index(bare[name]), len(words(name))))


@lru_cache(maxsize=4096)
def tells_progress(name: str) -> bool:
    """Whether a metric is a loss, stands for one, or has a role."""
    return is_loss(name) or role_of(name) is not None or bool(likelihoods([name]))
