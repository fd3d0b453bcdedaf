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

_FEWEST_SAMPLES = 32
"""A channel that is on half the time is off in this many independent samples once in four billion."""
_TABLE = re.compile(r"rotary|(?<![a-z])rope|sinusoid", re.IGNORECASE)
"""Sines and cosines of the position, which repeat and stay near 1 by design."""


@dataclass
class Activations:
    rows: list[ActivationStats]
    summary: ActivationsSummary
    parting: FirstDivergence | None
    is_selection: bool
    fault: FirstFault | None
    checkpoints: list[Checkpoint]
    pool: Pool

    @property
    def caveat(self) -> str:
        return " The file keeps no order, so this is the first by name." * (self.summary.order == "name")

    @property
    def channels(self) -> dict[str, ChannelStats]:
        return {row.name: row.channels for row in self.rows if row.channels}


def _has_channels(found: Activations) -> str | None:
    return None if found.channels else "no tensor's channels were measured, which takes a dump with finite values"


def _enough_samples(found: Activations) -> str | None:
    if not found.channels:
        return _has_channels(found)
    most = max(each.samples for each in found.channels.values())
    return f"only {counted(most, 'sample')}, and it takes {_FEWEST_SAMPLES}" if most < _FEWEST_SAMPLES else None


@rule("error")
def non_finite(found: Activations) -> Iterator[Hit]:
    """A module gives out NaN or Inf.

    The first is named, since the later ones only pass it on. -Inf among small values is taken for a mask.

    Remedy: look at that module's inputs and weights. In float16, run it in float32 or bfloat16.
    """
    if fault := found.fault:
        where = "the output of" if fault.kind == "output" else f"the {fault.kind}"
        yield Hit(
            message=f"The recorder saw the first NaN or Inf at step {fault.step:,}, in {where} {fault.name}.",
            advice="Look at its inputs and weights. To see the values, record activations at that step.",
            tensors=[fault.name],
            step=fault.step,
        )
    elif places := [place for place, row in enumerate(found.rows) if row.nan + row.inf and not row.is_mask]:
        first = found.rows[places[0]]
        counts = listed([f"{count:,} {kind}" for count, kind in ((first.nan, "NaN"), (first.inf, "Inf")) if count])
        before = [row for row in found.rows[: places[0]] if row.max_abs is not None][-1:]
        reach = "".join(f" Just before, {row.name} reaches {number(row.max_abs or 0)}." for row in before)
        yield Hit(
            message=f"The first of {len(places):,} to go wrong is {first.name}, with {counts}.{reach}{found.caveat}",
            advice="Run this module in float32 or bfloat16."
            if first.dtype == "float16"
            else "Look at this module's inputs and weights.",
            tensors=[found.rows[place].name for place in places],
            step=found.summary.step,
            evidence={"nan": first.nan, "inf": first.inf},
        )
    elif found.parting and (spoilt := found.parting.spoilt):
        peak = next(row.max_abs for row in found.rows if row.name == spoilt[0])
        yield Hit(
            message=f"In the second dump, {spoilt[0]} is the first of {len(spoilt):,} with NaN or Inf. In the first "
            f"it reaches {number(peak or 0)}.{found.caveat}",
            advice="Look at this module's inputs and weights. If it ran in float16, use float32 or bfloat16.",
            tensors=spoilt,
            step=found.summary.step,
        )


@rule("warning", "error", unless=["non-finite"])
def activations_differ(found: Activations) -> Iterator[Hit | Skip]:
    """Two dumps of the same input part at a module.

    That is the first whose shape differs, or whose relative error passes what the coarsest dtype explains: 0.0001 for
    float32, 0.02 for float16 and 0.1 for bfloat16. If the error leapt fivefold at an earlier module, that one is named.
    With `--rtol` the limit is yours, and passing it is an error.

    Remedy: compare that module's weights, then its code.
    """
    if (parting := found.parting) is None:
        return
    # --include and --exclude apply to the first dump's names, so they leave the second's without partners.
    if unpaired := parting.unpaired[0] + parting.unpaired[1] * (not found.is_selection):
        yield Skip(f"{counted(unpaired, 'tensor')} in one dump only; --rename pairs them")
    if parting.name is not None:
        advice = "Compare that module's weights, then its code: an epsilon, a mask, a transpose, dropout, TF32."
        if parting.last_agreeing is None:
            advice = "This is the first tensor, so check that both runs had the same input."
        elif parting.is_gradual:
            advice = "The error builds up gradually, as rounding does. Compare the two in a wider dtype."
        before = f" They agree up to {parting.last_agreeing}." if parting.last_agreeing else ""
        yield Hit(
            message=f"The dumps part at {parting.name}: {parting.how}.{before}{found.caveat}",
            advice=advice,
            tensors=[parting.name],
            severity="error" if parting.is_expected_equal else "warning",
        )


@rule("warning", "info")
def float16_headroom(
    found: Activations, *, factor: Annotated[float, "Another batch may well give values twice as large."] = 2
) -> Iterator[Hit]:
    """An activation is near or past 65,504, the largest float16.

    In a float16 tensor that is a warning. In a wider one it is a note, which matters only if the model is to run in
    float16. A dump shows one batch, and nothing of what a module computes inside.

    Remedy: use bfloat16, or keep these modules in float32.
    """
    tight = [row for row in found.rows if row.float16_headroom is not None and row.float16_headroom < factor]
    for row in sorted(tight, key=lambda row: row.float16_headroom or 0):
        yield Hit(
            message=f"{row.name} reaches {number(row.max_abs or 0)}, and float16 ends at 65,504.",
            advice="Use bfloat16 rather than float16, or keep these modules in float32.",
            tensors=[row.name],
            severity="warning" if row.dtype == "float16" else "info",
            evidence={"max_abs": row.max_abs},
            plural="activations leave float16 little or no room",
        )


def _channel_hits(found: Activations, kind: str, share: float, advice: str) -> Iterator[Hit]:
    learned = {name: each for name, each in found.channels.items() if not _TABLE.search(name)}
    sampled = [(name, each) for name, each in learned.items() if each.samples >= _FEWEST_SAMPLES]
    for name, each in sorted(sampled, key=lambda pair: -(getattr(pair[1], kind) or 0) / pair[1].count):
        if (count := getattr(each, kind)) and count >= share * each.count:
            yield Hit(
                message=f"{name} has {count:,} {kind} of {counted(each.count, 'channel')}, "
                f"over {each.samples:,} samples.",
                advice=advice,
                tensors=[name],
                evidence={kind: count, "channels": each.count, "samples": each.samples},
                plural=f"activations have {kind} channels",
            )


@rule("info", needs=[_enough_samples])
def dead_channels(
    found: Activations, *, share: Annotated[float, "Good ReLU networks have fewer in most layers."] = 0.25
) -> Iterator[Hit]:
    """Many of a module's channels are zero in every sample.

    That means under a millionth of the tensor's RMS. Sparse layers look like this on a small batch.

    Remedy: dump a larger batch. If the share grows in training, lower the learning rate.
    """
    return _channel_hits(found, "dead", share, "Dump a larger batch. If the share grows, lower the learning rate.")


@rule("info", needs=[_enough_samples])
def saturated_channels(
    found: Activations, *, share: Annotated[float, "A few gates that stay open or shut are ordinary."] = 0.05
) -> Iterator[Hit]:
    """Channels of a tanh, a sigmoid or a ReLU6 are within 0.01 of a bound in nine samples of ten.

    Little gradient passes through them. The function is inferred from the range of the values.

    Remedy: normalise that layer's input, or initialise it smaller.
    """
    return _channel_hits(found, "saturated", share, "Normalise that layer's input, or initialise it smaller.")


@rule("info", needs=[_enough_samples])
def duplicate_channels(found: Activations) -> Iterator[Hit]:
    """Channels of a module are equal in every sample, though not constant.

    Units that start equal get equal gradients, and never part. Rotary tables, which repeat by design, are left out.

    Remedy: initialise that layer at random, or add noise after widening it.
    """
    return _channel_hits(found, "duplicate", 0, "If this layer is learned, initialise it at random.")


@rule("info", needs=[_has_channels])
def massive_activations(found: Activations) -> Iterator[Hit]:
    """A few channels reach over 100, and over 1,000 times the median non-zero magnitude.

    Most trained transformers have them (Sun et al., 2024), and need them.

    Remedy: keep these channels in higher precision when quantizing activations.
    """
    if own := {name: each for name, each in found.channels.items() if each.massive}:
        name, first = next(iter(own.items()))
        common = [c for c, _ in Counter(c for each in own.values() for c in each.massive).most_common()]
        yield Hit(
            message=f"Massive values show in {counted(len(own), 'activation')}, first in {name}, over "
            f"{counted(first.samples, 'sample')}. Channels, the commonest first: {listed(common)}.",
            advice="This is usual. Keep these channels in higher precision when quantizing activations.",
            tensors=list(own),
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
