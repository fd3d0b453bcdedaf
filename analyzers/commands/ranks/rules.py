"""The rules of `ranks`."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Annotated

import numpy as np

from tfdebug.analyzers.commands.ranks.measurements import RankFault, RankMeasurements
from tfdebug.analyzers.commands.ranks.replicas import may_differ_by_rank
from tfdebug.analyzers.commands.ranks.timing import is_whole_step
from tfdebug.analyzers.common.rules.files import FILE_RULES
from tfdebug.analyzers.core.rule import Hit, Skip, rule
from tfdebug.analyzers.core.wording import counted, listed, number, percent

_DRIFT_ADVICE = {
    "data": "Look for a step or a clip that only some ranks take, a backward pass under no_sync, or a parameter added "
    "after the model was wrapped. Resume from one rank's copy.",
    "tensor": "Check that these gradients are all-reduced, and clipped alike, over the tensor-parallel group. Merging "
    "the ranks keeps one copy, so evaluate the merged model.",
}
_GUESSED_LAYOUT_MESSAGES = {
    "tensor": "The ranks' matrices are unrelated but their norm weights are alike, so they were treated as "
    "tensor-parallel slices.",
    "partitioned": "The ranks' tensors are unrelated, so they were treated as partitions or pipeline stages, and not "
    "compared.",
}


@rule("error")
def non_finite(measured: RankMeasurements) -> Iterator[Hit]:
    """A rank's log or checkpoint holds NaN or Inf.

    Averaging the gradients spreads one rank's NaN to all within a step. So the rank named is the one that has it
    earliest, and within a step the one that has it before the backward pass.

    Remedy: if one rank had it first, look at that rank's batch and device.
    """

    def time_order(fault: RankFault) -> tuple[float, bool]:
        return math.inf if fault.step is None else fault.step, fault.may_have_spread

    if faults := sorted(measured.faults, key=time_order):
        first = faults[0]
        ranks = list(dict.fromkeys(fault.rank for fault in faults if time_order(fault) == time_order(first)))
        later = len({fault.rank for fault in faults}) - len(ranks)
        when = "" if first.step is None else f" at step {first.step:,}"
        spread = f" It then reaches {counted(later, 'other rank')}." if later else ""
        yield Hit(
            message=f"NaN or Inf first shows on {listed(ranks)}{when}, in {first.where}.{spread}",
            advice="Look at that rank's batch and device, and resume from before that step."
            if len(ranks) == 1
            else "These files do not show which rank had it first. tfdebug.record logs the first NaN on each rank.",
            tensors=list(dict.fromkeys(name for fault in faults for name in fault.tensors)),
            files=[first.path] if first.path else [],
            step=first.step,
            evidence={"ranks": ranks},
        )


@rule("error", "warning")
def step_mismatch(measured: RankMeasurements) -> Iterator[Hit]:
    """The ranks of one checkpoint are at different steps, or a rank's log ends before the others.

    Such a checkpoint mixes two models. A log that ends more than one logging interval early is a warning: that rank
    died or hung first.

    Remedy: resume from a checkpoint that every rank finished.
    """
    for parts in measured.job.saves:
        steps = Counter(part.step for part in parts if part.step is not None)
        if len(steps) > 1:
            usual = max(steps, key=lambda step: (steps[step], step))
            odd = [part for part in parts if part.step not in (None, usual)]
            odd_steps = listed([f"{part.label} is at {part.step:,}" for part in odd])
            yield Hit(
                message=f"The checkpoint is at step {usual:,}, but {odd_steps}.",
                advice="Saving was interrupted while overwriting an older checkpoint. Resume from one that every "
                "rank finished.",
                files=[part.path for part in odd],
                evidence={part.label: part.step for part in odd},
            )
    if ends := {rank: measured.last_step(rank) for rank in measured.logs}:
        interval = max(int(np.diff(log.metrics[0].steps).max(initial=1)) for log in measured.logs.values())
        latest = max(ends.values())
        if early := sorted((end, rank) for rank, end in ends.items() if end < latest - interval):
            yield Hit(
                message=f"The logs reach step {latest:,}, but "
                f"{listed([f'{rank} stops at {end:,}' for end, rank in early])}.",
                advice="That rank died or hung first. Read its stderr, and its machine's log.",
                severity="warning",
                step=early[0][0],
                evidence={rank: end for end, rank in early},
            )


@rule("error", "warning", "info", unless=["non-finite"])
def replica_drift(measured: RankMeasurements) -> Iterator[Hit | Skip]:
    """Tensors that must be equal on several ranks differ.

    Data parallelism copies every parameter. Tensor parallelism copies norms, row-parallel biases, position tables,
    routers, and whatever is equal in most blocks. Copies must agree in every bit: BLOOM's norms drifted for days under
    a loss that looked normal. Slices, partitions, running statistics, and optimizer and random state are not compared.
    An expert, or a tensor that is not named like a parameter, gets a warning, and a guess that ranks hold no whole
    copies gets a note.

    Remedy: find the gradient or the update that the ranks do not share, and resume from one rank's copy.
    """
    replicas = measured.replicas
    if not replicas.compared:
        yield Skip(
            "no tensor was found that two ranks must share" if measured.job.saves else "there are no checkpoints"
        )
    if replicas.is_guessed and replicas.layout in _GUESSED_LAYOUT_MESSAGES:
        advice = "If each rank should hold the whole model, pass --layout data to see how far apart they are."
        yield Hit(message=_GUESSED_LAYOUT_MESSAGES[replicas.layout], advice=advice, severity="info")
    for drift in sorted(measured.drifts.values(), key=lambda each: (each.step or 0, -(each.relative_l2 or 0))):
        when = "" if drift.step is None else f" at step {drift.step:,}"
        equal = "" if measured.last_equal_step is None else f" All were equal at step {measured.last_equal_step:,}."
        is_unsure = may_differ_by_rank(drift.name)
        yield Hit(
            message=f"{drift.name} on {listed(drift.ranks)} differs from {drift.reference}{when}, in "
            f"{drift.changed:,} of {drift.count:,} values and by up to {number(drift.max_abs_diff or 0)}.{equal}",
            advice="If each rank keeps this buffer or expert for itself, waive this finding. Otherwise the ranks are "
            "out of sync."
            if is_unsure
            else _DRIFT_ADVICE["tensor" if replicas.layout == "tensor" else "data"],
            tensors=[drift.name],
            severity="warning" if is_unsure else "error",
            step=drift.step,
            evidence={"ranks": drift.ranks, "max_abs_diff": drift.max_abs_diff, "relative_l2": drift.relative_l2},
            plural="tensors differ between ranks",
        )


@rule("info")
def straggler(
    measured: RankMeasurements,
    *,
    ratio: Annotated[float, "Well above the jitter of a median over steps."] = 1.5,
    share: Annotated[float, "The lag, as a share of a whole step. A smaller lag is not worth chasing."] = 0.1,
) -> Iterator[Hit | Skip]:
    """One rank takes longer than the others, step after step.

    The others wait for it in each collective, so it sets the job's pace. Pipeline stages may differ by design.
    DistributedDataParallel also waits in the forward pass of a model with buffers, so log `data_time` as well.

    Remedy: look at that rank's data loading, sequence lengths and device clocks.
    """
    slow = {
        rank: timing for rank, timing in measured.timings.items() if timing.ratio >= ratio and timing.excess >= share
    }
    if len(measured.logs) < 2:
        yield Skip("logs from at least two ranks are needed")
    elif not measured.timings:
        yield Skip(
            "the ranks' logs do not share five steps of a timing such as forward_time; choose a column with --time"
        )
    elif not slow and is_whole_step(measured.time_column or ""):
        yield Skip(f"{measured.time_column} includes waiting for other ranks; log data_time or forward_time too")
    for rank, timing in slow.items():
        yield Hit(
            message=f"The {measured.time_column} of {rank} is {number(timing.ratio)} times that of the other ranks. "
            f"The lag is {percent(timing.excess)} of {'a step' if timing.has_step_time else 'that time'}.",
            advice="Look at that rank's data loading, sequence lengths and device clocks.",
            evidence={"rank": rank, "ratio": timing.ratio, "share": timing.excess},
        )


RULES = (*FILE_RULES, non_finite, step_mismatch, replica_drift, straggler)
