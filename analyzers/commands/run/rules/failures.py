"""Rules that join what several files say of one failure."""

from collections.abc import Iterator, Sequence
from typing import Annotated

import numpy as np

from tfdebug.analyzers.commands.run.curves import onset
from tfdebug.analyzers.commands.run.merge_findings import (
    Occurrence,
    forwarded_hits,
    hit_of,
    merge_occurrences,
    occurrences,
    tensors_of,
)
from tfdebug.analyzers.commands.run.timeline import Timeline
from tfdebug.analyzers.compute.curve import LEVEL_WINDOW, SPIKE_RATIO
from tfdebug.analyzers.core.report import SEVERITY_RANK, Finding
from tfdebug.analyzers.core.rule import Hit, rule
from tfdebug.analyzers.core.wording import counted, listed, number
from tfdebug.analyzers.model.roles import leaf_of
from tfdebug.loaders.tensors.nested import names_an_average

_NEAR_POINTS = 5

_RECORDED_ADVICE = {
    "weight": "It was not finite before the step began: check what was loaded, and the step before.",
    "input": "The data was not finite before the model saw it: look at that step's batch.",
    "output": "Look in that module for an overflow, or a division, logarithm or root at 0.",
    "loss": "The model's outputs were finite: look at the loss function and that step's labels.",
    "gradient": "The forward pass was finite: look near that tensor for an operation with an infinite derivative.",
}


@rule("error")
def non_finite(timeline: Timeline) -> Iterator[Hit]:
    """The log, the gradients, the weights or the optimizer's state hold NaN or Inf.

    They are one finding, at the first step that any of them shows. A recording names the first tensor or module that
    was hit, which a checkpoint cannot, since clipping spreads one NaN to every weight. A log can look healthy over
    NaN weights, because the Trainer logs a running mean in place of a NaN loss.

    Remedy: resume from the last good checkpoint, with a lower rate or in bfloat16, and look at that step's data.
    """
    seen = occurrences(timeline, "non-finite")
    told = [f for f in (*timeline.log_findings, *timeline.dumps.findings) if f.rule == "non-finite"]
    yield from merge_occurrences(timeline, [(entry, finding) for entry, finding in seen if finding.suppressed])
    yield from (hit_of(finding) for finding in told if finding.suppressed)
    seen, told = [(entry, f) for entry, f in seen if not f.suppressed], [f for f in told if not f.suppressed]
    if not seen and not told and not timeline.recorded_fault:
        return

    findings = [*told, *(finding for _, finding in seen)]
    sentences = [finding.message for finding in told]
    steps = [finding.step for finding in told] + [entry.step for entry, _ in seen]
    names = [name for finding in told for name in finding.tensors]
    advice = findings[0].advice if findings else ""
    evidence = dict(told[0].evidence) if told else {}
    if timeline.recorded_fault:
        rank, fault = timeline.recorded_fault
        place = fault.place + ("" if rank is None else f" on rank {rank}")
        sentences = [f"The first NaN or Inf is in {place}, at step {fault.step:,}."]
        sentences += [
            finding.message for finding in told if finding in timeline.log_findings and finding.step != fault.step
        ]
        steps.append(fault.step)
        names = [] if fault.kind == "loss" else [fault.name]
        advice = _RECORDED_ADVICE[fault.kind]
        evidence |= {"first_name": fault.name, "first_kind": fault.kind}
    if seen:
        sentences += [describe_stored_non_finite(timeline, seen), *_doubt_about_log(timeline, seen, told)]
        evidence["checkpoints"] = list(dict.fromkeys(entry.name for entry, _ in seen))
    yield Hit(
        message=" ".join(sentences),
        advice=advice,
        tensors=list(dict.fromkeys([*names, *tensors_of(seen)])),
        files=seen[0][1].files if seen else [],
        severity=max((finding.severity for finding in findings), key=SEVERITY_RANK.__getitem__, default="error"),
        step=min((step for step in steps if step is not None), default=None),
        evidence=evidence,
    )


def describe_stored_non_finite(timeline: Timeline, seen: Sequence[Occurrence]) -> str:
    """As in `checkpoint-1500 and later hold NaN in 212 tensors.`"""
    in_weights = [(entry, finding) for entry, finding in seen if any(finding is f for f in entry.summary.findings)]
    entries = list(dict.fromkeys(entry for entry, _ in in_weights or seen))
    subject = timeline.name_entries(entries)
    verb = "holds" if len(entries) == 1 or subject.startswith("every") else "hold"
    subject = subject.replace("every", "Every") if subject.startswith("every ") else subject
    if not in_weights:
        return f"{subject} {verb} NaN or Inf in the optimizer's state, though not in the weights."
    kinds = {kind for _, finding in in_weights for kind in ("nan", "inf") if finding.evidence.get(kind)}
    what = "NaN" if kinds == {"nan"} else "Inf" if kinds == {"inf"} else "NaN or Inf"
    names = tensors_of(in_weights)
    return f"{subject} {verb} {what} in {names[0] if len(names) == 1 else counted(len(names), 'tensor')}."


def _doubt_about_log(timeline: Timeline, seen: Sequence[Occurrence], told: Sequence[Finding]) -> Iterator[str]:
    """An averaged copy, running statistics and the optimizer's state take no part in the training loss."""
    last = timeline.curves.report.summary.last_step if timeline.curves else None
    in_weights = ((entry, finding) for entry, finding in seen if finding in entry.summary.findings)
    step = next((entry.step for entry, finding in in_weights if any(map(_affects_the_loss, finding.tensors))), None)
    if last is not None and step is not None and last >= step and not any(onset(f) is not None for f in told):
        yield "The log shows no lasting NaN, so it cannot be trusted from there on."


def _affects_the_loss(name: str) -> bool:
    return not names_an_average(name) and not leaf_of(name).startswith(("running_", "moving_"))


@rule("info")
def gradient_spike(
    timeline: Timeline,
    *,
    ratio: Annotated[float, "The norm over its median before the failure. Sound runs reach 9."] = SPIKE_RATIO,
) -> Iterator[Hit]:
    """The gradient norm jumped as the run broke.

    It is a step in the story of a divergence or a NaN. Spikes that the run survived are found by `dynamics`.

    Remedy: clip the gradients, and look at the data of that step.
    """
    yield from forwarded_hits(timeline, "gradient-spike")
    norm = timeline.curves.log.grad_norm if timeline.curves else None
    began = [step for finding in timeline.log_findings if (step := onset(finding)) is not None]
    if norm is None or not began:
        return
    start = max(int(np.searchsorted(norm.steps, min(began))) - _NEAR_POINTS, 0)
    before, near = norm.values[max(start - LEVEL_WINDOW, 0) : start], norm.values[start : start + 2 * _NEAR_POINTS]
    level = float(np.median(before[np.isfinite(before)])) if np.isfinite(before).any() else 0.0
    if level and len(high := np.flatnonzero(np.isfinite(near) & (near >= ratio * level))):
        step, peak = int(norm.steps[start + high[0]]), float(near[high[0]])
        yield Hit(
            message=f"{norm.name} jumps from {number(level)} to {number(peak)} at step {step:,}.",
            advice="Clip the gradients, and look at the data of that step.",
            step=step,
            evidence={"metric": norm.name, "before": level, "peak": peak},
        )


@rule("error")
def damaged_file(timeline: Timeline) -> Iterator[Hit]:
    """A checkpoint is damaged, or its save did not finish.

    Besides what `inspect` finds, the newest checkpoint must have each kind of file that the one before it has, and a
    resume's small files must be whole. A job that is killed during a save leaves such a folder, and an automatic
    resume then picks it and crashes. Older checkpoints may have been thinned to save space.

    Remedy: resume from the last good checkpoint, and move the damaged one away.
    """
    for entry in timeline.series:
        if entry.missing_files:
            yield Hit(
                message=f"{entry.name} was not saved to the end: it lacks {listed(entry.missing_files, most=4)}.",
                advice="The job was killed during the save, or the disk filled up, or it is still saving. Move it "
                "away, or an automatic resume will pick it.",
                files=[entry.checkpoint.path],
                step=entry.step,
                evidence={"checkpoints": [entry.name], "lacks": list(entry.missing_files)},
            )
    for hit in forwarded_hits(timeline, "damaged-file"):
        if hit.evidence.get("checkpoints"):
            hit.advice = "The save was interrupted, or the file was damaged since. Move that checkpoint away."
        yield hit
