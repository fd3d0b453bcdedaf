"""The rules of `activations`."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

from tfdebug.analyzers.commands.activations.first_divergence import FirstDivergence
from tfdebug.analyzers.commands.activations.report import ActivationsSummary, ActivationStats, ChannelStats
from tfdebug.analyzers.common.rules.files import FILE_RULES
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.rule import Hit, Skip, rule
from tfdebug.analyzers.core.wording import counted, listed, number
from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.training.recording import FirstFault

_MIN_SAMPLES = 32
"""The fewest samples from which channels are judged.

A channel that is on half the time is off in this many independent samples once in four billion.
"""
_POSITION_TABLE = re.compile(r"rotary|(?<![a-z])rope|sinusoid", re.IGNORECASE)
"""Matches the names of sines and cosines of the position, which repeat and stay near 1 by design."""


@dataclass
class Activations:
    """What the rules of `activations` judge."""

    rows: list[ActivationStats]
    summary: ActivationsSummary
    divergence: FirstDivergence | None
    is_filtered: bool
    fault: FirstFault | None
    checkpoints: list[Checkpoint]
    pool: Pool

    @property
    def order_caveat(self) -> str:
        """A sentence to add to a message that says "first", if the order of execution is unknown."""
        return (
            " The file does not record the order of execution, so this is the first by name."
            if self.summary.order == "name"
            else ""
        )

    @property
    def channels(self) -> dict[str, ChannelStats]:
        return {row.name: row.channels for row in self.rows if row.channels}


def _needs_channels(activations: Activations) -> str | None:
    return None if activations.channels else "channels are measured only in a dump with finite values"


def _needs_samples(activations: Activations) -> str | None:
    if not activations.channels:
        return _needs_channels(activations)
    samples = max(each.samples for each in activations.channels.values())
    return f"needs {_MIN_SAMPLES} samples, and the dump has {samples:,}" if samples < _MIN_SAMPLES else None


@rule("error")
def non_finite(activations: Activations) -> Iterator[Hit]:
    """A module outputs NaN or Inf.

    The first is named, since the later ones only pass it on. -Inf among small values is taken for a mask.

    Remedy: look at that module's inputs and weights. In float16, run it in float32 or bfloat16.
    """
    fault = activations.fault
    rows = activations.rows
    indices = [index for index, row in enumerate(rows) if row.nan + row.inf and not row.is_mask]
    in_second = activations.divergence.non_finite_in_second if activations.divergence else []
    caveat = activations.order_caveat
    if fault:
        where = "the output of" if fault.kind == "output" else f"the {fault.kind}"
        yield Hit(
            message=f"The recorder saw the first NaN or Inf at step {fault.step:,}, in {where} {fault.name}.",
            advice="Look at its inputs and weights. To see the values, record activations at that step.",
            tensors=[fault.name],
            step=fault.step,
        )
    elif indices:
        first = rows[indices[0]]
        counts = listed([f"{count:,} {kind}" for count, kind in ((first.nan, "NaN"), (first.inf, "Inf")) if count])
        earlier = [row for row in rows[: indices[0]] if row.max_abs is not None]
        before = f" Before that, {earlier[-1].name} reaches {number(earlier[-1].max_abs or 0)}." if earlier else ""
        yield Hit(
            message=f"NaN or Inf first appears in {first.name}, with {counts}. "
            f"It is in {counted(len(indices), 'activation')} in all.{before}{caveat}",
            advice="Run this module in float32 or bfloat16."
            if first.dtype == "float16"
            else "Look at this module's inputs and weights.",
            tensors=[rows[index].name for index in indices],
            step=activations.summary.step,
            evidence={"nan": first.nan, "inf": first.inf},
        )
    elif in_second:
        peak = next(row.max_abs for row in rows if row.name == in_second[0])
        yield Hit(
            message=f"The second dump has NaN or Inf in {counted(len(in_second), 'activation')}, first in "
            f"{in_second[0]}. In the first dump, that one reaches {number(peak or 0)}.{caveat}",
            advice="Look at this module's inputs and weights. If it ran in float16, use float32 or bfloat16.",
            tensors=in_second,
            step=activations.summary.step,
        )


@rule("warning", "error", unless=["non-finite"])
def activations_differ(activations: Activations) -> Iterator[Hit | Skip]:
    """Two dumps of the same input differ, starting at some module.

    That is the first whose shape differs, or whose relative error passes what the coarsest dtype explains: 0.0001 for
    float32, 0.02 for float16 and 0.1 for bfloat16. If the error leapt fivefold at an earlier module, that one is named.
    With `--rtol` the limit is yours, and passing it is an error.

    Remedy: compare that module's weights, then its code.
    """
    divergence = activations.divergence
    if divergence is None:
        return
    only_in_first, only_in_second = divergence.unpaired
    # --include and --exclude apply to the first dump's names, so they leave the second's without partners.
    unpaired = only_in_first if activations.is_filtered else only_in_first + only_in_second
    if unpaired:
        yield Skip(f"{counted(unpaired, 'tensor')} in only one dump; use --rename to pair them")
    if divergence.name is not None:
        advice = "Compare that module's weights, then its code: an epsilon, a mask, a transpose, dropout, TF32."
        if divergence.last_agreeing is None:
            advice = "This is the first tensor, so check that both runs had the same input."
        elif divergence.is_gradual:
            advice = "The error builds up gradually, as rounding does. Compare the two in a wider dtype."
        before = f" They agree up to {divergence.last_agreeing}." if divergence.last_agreeing else ""
        yield Hit(
            message=f"The dumps first differ at {divergence.name}: {divergence.reason}."
            f"{before}{activations.order_caveat}",
            advice=advice,
            tensors=[divergence.name],
            severity="error" if divergence.is_expected_equal else "warning",
        )


@rule("warning", "info")
def float16_headroom(
    activations: Activations, *, factor: Annotated[float, "Another batch may well give values twice as large."] = 2
) -> Iterator[Hit]:
    """An activation is near or past 65,504, the largest float16.

    In a float16 tensor that is a warning. In a wider one it is a note, which matters only if the model is to run in
    float16. A dump shows one batch, and nothing of what a module computes inside.

    Remedy: use bfloat16, or keep these modules in float32.
    """
    tight = [row for row in activations.rows if row.float16_headroom is not None and row.float16_headroom < factor]
    for row in sorted(tight, key=lambda row: row.float16_headroom or 0):
        yield Hit(
            message=f"{row.name} reaches {number(row.max_abs or 0)}, and the largest float16 is 65,504.",
            advice="Use bfloat16 rather than float16, or keep these modules in float32.",
            tensors=[row.name],
            severity="warning" if row.dtype == "float16" else "info",
            evidence={"max_abs": row.max_abs},
            plural="activations are near or past the limit of float16",
        )


def _channel_hits(activations: Activations, kind: str, share: float, advice: str) -> Iterator[Hit]:
    """Yields a hit for each activation in which at least `share` of the channels are of this kind, worst first."""
    learned = {name: each for name, each in activations.channels.items() if not _POSITION_TABLE.search(name)}
    sampled = [(name, each) for name, each in learned.items() if each.samples >= _MIN_SAMPLES]
    for name, each in sorted(sampled, key=lambda pair: -(getattr(pair[1], kind) or 0) / pair[1].count):
        count = getattr(each, kind)
        if count and count >= share * each.count:
            yield Hit(
                message=f"{name} has {count:,} {kind} of {counted(each.count, 'channel')}, "
                f"over {each.samples:,} samples.",
                advice=advice,
                tensors=[name],
                evidence={kind: count, "channels": each.count, "samples": each.samples},
                plural=f"activations have {kind} channels",
            )


@rule("info", needs=[_needs_samples])
def dead_channels(
    activations: Activations, *, share: Annotated[float, "Good ReLU networks have fewer in most layers."] = 0.25
) -> Iterator[Hit]:
    """Many of a module's channels are zero in every sample.

    That means under a millionth of the tensor's RMS. Sparse layers look like this on a small batch.

    Remedy: dump a larger batch. If the share grows in training, lower the learning rate.
    """
    return _channel_hits(
        activations, "dead", share, "Dump a larger batch. If the share grows, lower the learning rate."
    )


@rule("info", needs=[_needs_samples])
def saturated_channels(
    activations: Activations, *, share: Annotated[float, "A few gates that stay open or shut are ordinary."] = 0.05
) -> Iterator[Hit]:
    """Channels of a tanh, a sigmoid or a ReLU6 are within 0.01 of a bound in nine samples of ten.

    Little gradient passes through them. The function is inferred from the range of the values.

    Remedy: normalise that layer's input, or initialise it smaller.
    """
    return _channel_hits(activations, "saturated", share, "Normalise that layer's input, or initialise it smaller.")


@rule("info", needs=[_needs_samples])
def duplicate_channels(activations: Activations) -> Iterator[Hit]:
    """Channels of a module are equal in every sample, though not constant.

    Units that start equal get equal gradients, and stay equal. Rotary tables, which repeat by design, are left out.

    Remedy: initialise that layer at random, or add noise after widening it.
    """
    return _channel_hits(activations, "duplicate", 0, "If this layer is learned, initialise it at random.")


@rule("info", needs=[_needs_channels])
def massive_activations(activations: Activations) -> Iterator[Hit]:
    """A few channels reach over 100, and over 1,000 times the median non-zero magnitude.

    Most trained transformers have them (Sun et al., 2024), and need them.

    Remedy: keep these channels in higher precision when quantizing activations.
    """
    if massive := {name: each for name, each in activations.channels.items() if each.massive}:
        name, first = next(iter(massive.items()))
        occurrences = Counter(channel for each in massive.values() for channel in each.massive)
        common = [channel for channel, _ in occurrences.most_common()]
        yield Hit(
            message=f"Massive values appear in {counted(len(massive), 'activation')}, first in {name}, over "
            f"{counted(first.samples, 'sample')}. The most frequent channels are {listed(common)}.",
            advice="This is usual. Keep these channels in higher precision when quantizing activations.",
            tensors=list(massive),
            evidence={"channels": first.massive, "samples": first.samples},
        )


RULES = (
    *FILE_RULES,
    non_finite,
    activations_differ,
    float16_headroom,
    dead_channels,
    saturated_channels,
    duplicate_channels,
    massive_activations,
)
