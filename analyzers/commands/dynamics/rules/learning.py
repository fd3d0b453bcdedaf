"""Rules for a run whose numbers stay finite, and that learns nothing or heads for trouble."""

import math
import re
from collections.abc import Iterator
from typing import Annotated

import numpy as np

from tfdebug.analyzers.commands.dynamics.history import History
from tfdebug.analyzers.commands.dynamics.non_finite import is_far_from_zero
from tfdebug.analyzers.commands.dynamics.rules.no_signal import no_signal
from tfdebug.analyzers.common.chance import AT_CHANCE_ADVICE, find_flat_loss, improves
from tfdebug.analyzers.compute.curve import MIN_POINTS, Curve, finite_part
from tfdebug.analyzers.compute.series import block_medians, count_trailing
from tfdebug.analyzers.core.report import Facts
from tfdebug.analyzers.core.rule import Hit, RunTraits, Stage, rule
from tfdebug.analyzers.core.wording import number
from tfdebug.loaders.training.logs.column_names import words

_USUAL_CLASSES = (2, 3, 4, 5, 10, 100, 1000)
_VOCABULARIES = (30_000, 300_000)
"""The smallest and the largest of the usual tokenizers."""
_GUESSING_NOISE = 0.015
"""The most noise of a loss that a log alone shows to be at chance. Guessing gives every batch the same loss."""

_ATTENTION_LOGITS = re.compile(r"(?=.*\b(attn|attention|qk)\b)(?=.*\b(logits?|scores?|max)\b)|(.* )?max logits?$")
_NO_LOGIT = {"loss", "grad", "entropy", "norm", "time", "memory", "len", "length"}


@rule(
    "error",
    "warning",
    in_run=RunTraits(
        stage=Stage.BLOCKER,
        order=3,
        follows={"lr-zero": "soon after", "vanishing-gradients": "soon after"},
        headline="the model learns nothing",
        is_provisional=True,
    ),
)
def not_learning(history: History) -> Iterator[Hit]:
    """The run goes through its steps, and learns nothing.

    The loss and the gradient are exactly 0, because every label is masked; or the reward never varies; or preference
    training stays at ln 2 with no margin; or the loss stays at chance, which is ln N for N classes or tokens. A log
    does not give N, so a loss that stays at a usual value of it is a warning here, and `run` checks it against the
    checkpoint.

    Remedy: print one batch as the loss sees it, with its labels or rewards, and try to overfit that one batch.
    """
    if history.breakdown and history.breakdown.ends_training:
        return
    if hit := no_signal(history) or _masked_labels(history):
        history.explain(hit.step or 0)
        yield hit
    elif not history.signals and (hit := _at_usual_chance(history)):
        history.explain(history.loss.step(-1) if history.loss else 0)  # that is its plateau
        yield hit


def _masked_labels(history: History) -> Hit | None:
    """Returns the hit for a loss that is exactly 0, with no gradient, from the start or all at once."""
    loss, norm = history.loss, history.grad_norm
    if loss is None or history.reward or (count := count_trailing(loss.values == 0)) < MIN_POINTS:
        return None
    step = loss.step(-count)
    earlier = loss.values[:-count]
    if (len(earlier) and not (norm and is_far_from_zero(earlier))) or (norm and norm.values[norm.steps > step].any()):
        return None
    if any(improves(each, step, loss.step(-1)) for each in history.log.metrics):
        return None  # the zeros only stand in for a loss that is not computed
    subject = f"{loss.name} and {norm.name} are" if norm else f"{loss.name} is"
    return Hit(
        message=f"{subject} exactly 0 from step {step:,} to the end, as when every label is masked.",
        advice="Print one batch's labels. If all are -100, the response template does not match the tokenized text, "
        "or the maximum length cuts off every answer.",
        step=step,
        evidence={"points": count},
        facts=Facts(metric=loss.name),
    )


def _at_usual_chance(history: History) -> Hit | None:
    """Returns the hit for a loss that stays at ln N for a usual N. It has `classes` among its facts."""
    if (flat := find_flat_loss(history.log)) is None or flat.blew_up_to or flat.noise > _GUESSING_NOISE:
        return None
    tokens = round(math.exp(min(flat.level, 100)))
    is_vocabulary = _VOCABULARIES[0] <= tokens <= _VOCABULARIES[1]
    classes = flat.nearest_chance([tokens] if is_vocabulary else _USUAL_CLASSES)
    if classes is None or not math.isclose(flat.level, math.log(classes), rel_tol=_GUESSING_NOISE):
        return None
    choices = f"about {round(tokens, -3):,} tokens" if is_vocabulary else f"{classes:,} classes"
    return Hit(
        message=f"{flat.name} stays at about {number(flat.level)} up to step {flat.last_step:,}, which is what random "
        f"guessing among {choices} gives.",
        advice=f"If the model chooses among {choices}, it has learned nothing. {AT_CHANCE_ADVICE}",
        severity="warning",
        step=flat.first_step,
        evidence={"level": flat.level},
        facts=Facts(metric=flat.name, classes=classes),
    )


@rule(
    "warning",
    in_run=RunTraits(stage=Stage.CAUSE, order=3, headline="the attention logits grew too large{at_step}"),
)
def logit_growth(
    history: History,
    *,
    size: Annotated[float, "The largest logit. Healthy runs stay under about 100, and 10,000 diverges."] = 1000,
    ratio: Annotated[
        float, "The logit divided by its first value. Some published models start large, and stay there."
    ] = 3,
) -> Iterator[Hit]:
    """A logged attention logit has grown until the softmax saturates.

    Attention then falls on one token, its gradients vanish, and the loss stalls or diverges (Wortsman et al., arXiv
    2309.14322). The column has a name such as `max_attn_logit`. The step is where it first passed a tenth of `size`.

    Remedy: lower the learning rate, normalise queries and keys, or cap the logits.
    """
    found = []
    for series in history.log.metrics:
        own = words(series.name)
        if _ATTENTION_LOGITS.match(" ".join(own)) and _NO_LOGIT.isdisjoint(own):
            finite = finite_part(series)
            if len(finite.values) >= MIN_POINTS and (growth := _growth_of(Curve(finite), size, ratio)):
                found.append(growth)
    if found:
        yield max(found, key=lambda hit: hit.evidence["peak"])


def _growth_of(logits: Curve, size: float, ratio: float) -> Hit | None:
    first, peak = float(logits.values[0]), int(np.argmax(logits.values))
    if block_medians(logits.values, logits.block_width).max() < max(size, ratio * first):
        return None
    start = max(size / 10, ratio * first)
    step = logits.step(int(np.argmax(logits.values >= start)))
    return Hit(
        message=f"{logits.name} grows from {number(first)} to {number(logits.values[peak])} at step "
        f"{logits.step(peak):,}. It passes {number(start)} at step {step:,}.",
        advice="Lower the learning rate, normalise queries and keys, or cap the logits.",
        step=step,
        evidence={"first": first, "peak": float(logits.values[peak])},
        facts=Facts(metric=logits.name),
    )
