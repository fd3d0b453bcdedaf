"""Tells from a column's name what it holds."""

import re
from collections.abc import Sequence
from functools import lru_cache

_TRAINING = frozenset({"train", "training", "trainer", "trn", "tr"})
_HELD_OUT = frozenset({"eval", "evaluation", "val", "valid", "validation", "dev", "test", "testing"})
_HELD_OUT |= {"evaluating", "validating", "validate"}
_FILLERS = _TRAINING | {"metric", "metrics", "optim", "optimizer", "stats", "charts", "losses", "current"}

# Each list is in the order of preference. W&B's own `_step` counts logging calls, and so yields to any other.
_STEPS = (
    *("globalstep", "globalsteps", "globaliter", "step", "steps", "totaltimesteps", "timesteps"),
    *("iteration", "iter", "iterations", "iters", "it", "itr", "niter", "numupdates", "update"),
)
_STEPS_IN_EPOCH = ("batch", "batchidx")
_CLOCKS = ("time", "timestamp", "walltime", "runtime", "relativetime", "elapsed", "elapsedtime", "date", "datetime")
_ABOUT_A_LOSS = frozenset({"scale", "scaler", "weight", "weights", "coef", "std", "best", "time", "ppl", "perplexity"})
_ABOUT_A_LOSS |= {"decreased", "improved", "improve"}  # as a callback says when it saves
_GAN_TERMS = ("gan", "adv", "real", "fake", "a", "b", "l")
"""What follows `G_` or `D_` in the name of a GAN's loss, as in `G_L1` and `D_real`."""
_ABBREVIATIONS = {"trl": "train loss", "tel": "val loss", "norm": "grad norm"}
_ABBREVIATIONS |= {"dloss": "d loss", "gloss": "g loss", "lossd": "loss d", "lossg": "loss g"}
"""Whole names that are short for others. The first three are llm.c's."""
LEARNING_RATE = re.compile(r"(?!.*(momentum|decay|scale|mult|ratio))(.* )?(lr|learning ?rate)( .*)?")
GRAD_NORM = re.compile(
    r"(global |total |actor )?(g|grad|grads|gradient|gradients) ?(2 0 |l 2 |global |total )?norm( total)?"
)
BATCH_SIZE = re.compile(r"(global |effective |total )?(batch ?size|bsz|bs)")
LOSS_SCALE = re.compile(r"(.* )?(loss|grad|amp|scaler) ?scale")


def run_of(name: str) -> str:
    """Returns the run in a name from a W&B export, `RUN - METRIC`. Empty for any other name."""
    return name.rpartition(" - ")[0]


@lru_cache(maxsize=4096)
def words(name: str) -> tuple[str, ...]:
    """Splits a metric's name into lower-case words and numbers."""
    metric = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", name.rpartition(" - ")[2]).casefold()
    return tuple(re.findall(r"[^\W\d_]+|\d+", _ABBREVIATIONS.get(metric, metric)))


def core_words(name: str) -> tuple[str, ...]:
    """Returns a name's words, without those that say nothing, such as `train`."""
    return tuple(word for word in words(name) if word not in _FILLERS)


def _core_name(name: str, separator: str = "") -> str:
    return separator.join(core_words(name))


def step_columns(names: Sequence[str]) -> list[str]:
    """Returns the names that may be the step, the likeliest first."""
    found = [name for name in names if _core_name(name) in _STEPS]
    return sorted(
        found, key=lambda name: (name.endswith("_step") and words(name) == ("step",), _STEPS.index(_core_name(name)))
    )


def is_batch_index(name: str) -> bool:
    return _core_name(name) in _STEPS_IN_EPOCH


def is_epoch(name: str) -> bool:
    return _core_name(name) in ("epoch", "epochs")


def is_bookkeeping(name: str) -> bool:
    """Whether a column is a step, a clock, a data frame's index, or the range that W&B exports beside a metric."""
    is_index = not name or name.startswith("Unnamed: ")
    is_clock = _core_name(re.sub(r"\(.*\)$", "", name)) in _CLOCKS
    return is_index or is_clock or _core_name(name) in _STEPS or name.upper().endswith(("__MIN", "__MAX"))


def is_on_another_axis(name: str) -> bool:
    """Whether a metric is the twin of another, with samples or tokens for its steps, as Megatron logs them."""
    return words(name)[-2:] in (("vs", "samples"), ("vs", "tokens"), ("vs", "gigaflos"))


def is_held_out(name: str) -> bool:
    """Whether a metric is of validation or test data."""
    return not _HELD_OUT.isdisjoint(words(name)) or _core_name(name) in ("valloss", "evalloss", "validloss", "testloss")


def is_phase(name: str) -> bool:
    """Whether this is a bare word such as `train` or `validation`."""
    return name.casefold() in _TRAINING | _HELD_OUT


def is_loss(name: str) -> bool:
    own = words(name)
    is_gan_term = len(own) > 1 and name.rpartition("/")[2].startswith(("G_", "D_")) and own[1] in _GAN_TERMS
    is_abbreviated = is_gan_term or (name.startswith("l_") and "rate" not in own)  # as in `l_pix`
    return is_abbreviated or (any(word.endswith("loss") for word in own) and _ABOUT_A_LOSS.isdisjoint(own))


def is_best_so_far(name: str) -> bool:
    """Whether a metric is a running extreme, which a script starts at Inf."""
    return not {"best", "min", "max", "lowest", "highest"}.isdisjoint(words(name))


def is_about_gradients(name: str) -> bool:
    """Whether a metric is measured on the gradients, and so overflows whenever a loss scaler does."""
    return any(
        word.startswith(("grad", "gnorm")) or word in ("norm", "gn", "update", "overflow") for word in words(name)
    )


def _without_phase(name: str) -> tuple[str, ...]:
    return tuple(word for word in core_words(name) if word not in _HELD_OUT)


def eval_losses(names: Sequence[str], loss: str) -> list[str]:
    """Returns the names of the validation and test losses, the plainest first."""
    found = [name for name in names if name != loss and is_loss(name) and is_held_out(name)]
    # Keras and Lightning log a validation loss twice, once on an axis that is not the training loss's.
    aligned = [name for name in found if words(name)[-1] not in ("iterations", "step")]
    found = aligned or found
    if ("loss",) in map(_without_phase, found):  # then those of its terms add nothing
        terms = {_without_phase(name) for name in names if not is_held_out(name)} - {_without_phase(loss)}
        found = [name for name in found if _without_phase(name) not in terms]
    return sorted(found, key=lambda name: (words(name)[:1] == ("test",), len(words(name))))


def best_match(pattern: re.Pattern[str], names: Sequence[str]) -> str | None:
    """Returns the plainest name that matches, and of several parameter groups the first."""
    found = [name for name in names if pattern.fullmatch(_core_name(name, " ")) and not is_held_out(name)]
    return min(found, key=lambda name: len(words(name)), default=None)
