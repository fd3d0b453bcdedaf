"""Rules that set the log against what the checkpoints show of the model: chance, leaks and attention logits."""

import math
from collections.abc import Iterator
from typing import Annotated

import numpy as np

from tfdebug.analyzers.commands.run.merge_findings import forwarded_hits
from tfdebug.analyzers.commands.run.rule_traits import LOGIT_GROWTH, NOT_LEARNING
from tfdebug.analyzers.commands.run.timeline import Timeline
from tfdebug.analyzers.common.chance import AT_CHANCE_ADVICE, find_flat_loss
from tfdebug.analyzers.compute.curve import MIN_POINTS, Curve, finite_part
from tfdebug.analyzers.core.report import Facts
from tfdebug.analyzers.core.rule import Hit, RunTraits, Skip, Stage, rule
from tfdebug.analyzers.core.statistics import median
from tfdebug.analyzers.core.wording import number
from tfdebug.analyzers.model.outputs import Outputs
from tfdebug.loaders.training.logs.log import Log

_MIN_TEXT_VOCABULARY = 50
"""The fewest tokens of a model of text. Characters need 65, and digits with their signs under 20."""
_FRESH = 0.7
"""The share of chance that an untrained model's first logged loss reaches, though it averages a few steps."""
_MAX_WAIT = 0.25
"""The share of the way down to half of chance that a model of text spends at chance, weighted by the rate.

Some tokens of a text are common, so it leaves chance at once: within 0.1 in our runs. A task of random symbols must
first find its mechanism, which took from 0.3.
"""


def _outputs(timeline: Timeline) -> Outputs:
    """Returns the sizes of the outputs in the newest checkpoint that shows any."""
    known = (entry.summary.outputs for entry in reversed(timeline.entries))
    return next((each for each in known if each != Outputs()), Outputs())


@rule("error", "warning")
def not_learning(timeline: Timeline) -> Iterator[Hit | Skip]:
    """The loss stays at chance for the vocabulary or the classes in the checkpoint.

    Random guessing among N choices gives a loss of ln N. N comes from the config, a task head or the last layer. The
    rule applies if the loss never falls 1% below that and no other metric improves, or if the loss blows up and only
    returns to it. It does not apply in the first 50 steps or during the warm-up. A model that learns only how common
    each label is passes, and so does a loss in bits or a summed loss.

    If there never was a gradient, this is the only finding. `--ignore not-learning` shows its symptoms, such as weights
    that do not change.

    Remedy: check that each label belongs to its input, and check the learning rate. Then try to overfit one batch.
    """
    logged = list(forwarded_hits(timeline, NOT_LEARNING))
    outputs = _outputs(timeline)
    sizes = [*filter(None, [outputs.vocabulary]), *outputs.classes]
    if not sizes or timeline.curves is None or any(hit.facts.classes is None for hit in logged):
        yield from logged
    elif (flat := find_flat_loss(timeline.curves.log)) and (size := flat.nearest_chance(sizes)):
        choices = "tokens" if size == outputs.vocabulary else "classes"
        course = (
            f"blows up to {number(flat.blew_up_to)} and only comes back to" if flat.blew_up_to else "stays at about"
        )
        until = "by" if flat.blew_up_to else "up to"
        yield Hit(
            message=f"{flat.name} {course} {number(flat.level)} {until} step "
            f"{flat.last_step:,}. Random guessing among the checkpoint's {size:,} {choices} gives "
            f"{number(math.log(size))}.",
            advice="Start again with a far lower learning rate, and a warm-up."
            if flat.blew_up_to
            else AT_CHANCE_ADVICE,
            step=flat.first_step,
            evidence={"level": flat.level, "chance": math.log(size)},
            facts=Facts(metric=flat.name, classes=size),
        )
    else:  # the loss may be over something else, such as the pairs of a batch
        yield from logged


@rule(
    "warning",
    "info",
    in_run=RunTraits(stage=Stage.UNRELATED, headline="the loss is suspiciously low"),
)
def suspicious_loss(
    timeline: Timeline,
    *,
    loss: Annotated[float, "In nats. No model predicts unseen text that well; code takes about 0.4."] = 0.15,
) -> Iterator[Hit | Skip]:
    """A language model's loss falls to almost nothing on text that it has not seen.

    The labels leak: they are not shifted, the causal mask is missing, or padding is counted. Unseen text is the
    evaluation set, or else a first epoch. A task that is really solved gets only a note, and is told apart by a tiny
    vocabulary, by a model that was trained before, or by a wait at chance before the fall. An adapter does not give its
    base's vocabulary, so it also gets only a note. A solved task whose loss falls at once, such as sorting, may be
    mistaken for a leak.

    Remedy: generate from the model. Check that labels are shifted by one, that attention is causal, and that padding
    is masked.
    """
    outputs = _outputs(timeline)
    log = timeline.curves.log if timeline.curves else None
    if not outputs.predicts_next_token or log is None or log.loss is None or log.reward or log.objective != "loss":
        return
    finite = finite_part(log.loss)
    if len(finite.values) < MIN_POINTS:
        return
    training = Curve(finite)
    final = median(training.values[-training.block_width :])
    if not 0 < final < loss < training.values[0] / 4:
        return
    evaluations = [each for each in map(finite_part, log.eval_losses) if len(each.values)]
    if not evaluations and not _is_first_epoch(log):
        yield Skip("the log has no evaluation loss, so a label leak cannot be told from memorisation")
        return
    if any(each.values[-1] >= loss for each in evaluations):
        return
    unseen = "within its first epoch"
    if evaluations:
        unseen = f"and {evaluations[0].name} to {number(evaluations[0].values[-1])}"
    is_text = _starts_like_text(training, log, outputs.vocabulary or 0)
    checks = "labels are shifted by one, that attention is causal, and that padding is masked"
    yield Hit(
        message=f"{training.name} falls from {number(training.values[0])} to {number(final)}, {unseen}. "
        + (
            "No model predicts unseen text that well."
            if is_text
            else "Either the task is easy and solved, or the labels leak."
        ),
        advice=f"Generate some text with the model. {'Check' if is_text else 'If the result is wrong, check'} that "
        f"{checks}.",
        severity="warning" if is_text else "info",
        step=training.step(int(np.argmax(training.values < loss))),
        evidence={"first": float(training.values[0]), "final": final},
        facts=Facts(metric=training.name),
    )


def _is_first_epoch(log: Log) -> bool:
    """Whether the log counts fractions of an epoch, and ends within the first."""
    epochs = log.epochs
    return epochs is not None and bool(epochs.values.max() <= 1 and (epochs.values % 1).any())


def _starts_like_text(loss: Curve, log: Log, vocabulary: int) -> bool:
    """Whether a loss starts near chance for a vocabulary of text, and leaves it at once."""
    if vocabulary < _MIN_TEXT_VOCABULARY or loss.values[0] < _FRESH * (chance := math.log(vocabulary)):
        return False
    rate = finite_part(log.learning_rate) if log.learning_rate else None
    # A rate that is not logged is taken to warm up, as a language model's does. That is no wait at chance.
    rates = np.interp(loss.steps, rate.steps, rate.values) if rate and rate.values.any() else loss.steps
    progress = np.append(0, np.cumsum(rates * np.diff(loss.steps, prepend=loss.steps[0])))
    left, halved = (int(np.argmax(loss.values < share * chance)) for share in (0.9, 0.5))
    return bool(progress[left] <= _MAX_WAIT * progress[halved + 1])


@rule("warning")
def logit_growth(
    timeline: Timeline,
    *,
    scale: Annotated[float, "A head's logit scale. Seven published models reach 6.7; 100 gave logits of 4,000."] = 25,
    growth: Annotated[float, "The scale divided by its lowest earlier value. Fine-tuning barely changes it."] = 1.5,
) -> Iterator[Hit | Skip]:
    """The bound that the weights put on the attention logits grows from checkpoint to checkpoint, and is large.

    Attention saturates, and the loss stalls or diverges. The bound is the logit scale of `tfdebug attention`, measured
    in the two layers with the largest queries and keys. It is not measured with `--include` or `--exclude`, or where
    queries and keys are normalised. A logged column of logits is more direct, and is used if it shows the growth.

    Remedy: lower the learning rate, normalise queries and keys, or cap the logits.
    """
    if logged := list(forwarded_hits(timeline, LOGIT_GROWTH)):
        yield from logged
        return
    measured = [(entry, entry.summary.logits) for entry in timeline.series if entry.summary.logits]
    known = [(entry, logits) for entry, logits in measured if logits.scale]
    if len(known) < 2:
        if measured:
            yield Skip(measured[-1][1].failure or "fewer than 2 checkpoints give the attention's logit scale")
        return
    peak = max(range(len(known)), key=lambda place: known[place][1].scale)
    (first, low), (last, high) = min(known[: peak + 1], key=lambda each: each[1].scale), known[peak]
    if high.scale >= max(scale, growth * low.scale):
        onset = next(entry for entry, logits in known if logits.scale >= scale)
        yield Hit(
            message=f"The largest attention logit scale grows from {number(low.scale)} in {first.name} to "
            f"{number(high.scale)} in {last.name}. It is largest in {high.layer}.",
            advice="Lower the learning rate, normalise queries and keys, or cap the logits.",
            step=onset.step,
            evidence={"scales": [logits.scale for _, logits in known], "layer": high.layer},
            facts=Facts(checkpoints=[entry.name for entry, _ in known]),
        )
