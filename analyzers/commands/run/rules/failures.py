"""Rules that join what several files say of one failure."""

from collections.abc import Iterator, Sequence
from typing import Annotated

import numpy as np
from msgspec import structs

from tfdebug.analyzers.commands.run.merge_findings import (
    Occurrence,
    forwarded_hits,
    merge_occurrences,
    occurrences,
    tensors_of,
)
from tfdebug.analyzers.commands.run.rule_traits import DAMAGED_FILE, GRADIENT_SPIKE, NON_FINITE, first_failure_onset
from tfdebug.analyzers.commands.run.timeline import Timeline, TimelineEntry
from tfdebug.analyzers.compute.curve import LEVEL_WINDOW, SPIKE_RATIO
from tfdebug.analyzers.core.report import SEVERITY_RANK, Facts, Finding
from tfdebug.analyzers.core.rule import Hit, rule
from tfdebug.analyzers.core.statistics import median
from tfdebug.analyzers.core.wording import counted, listed, number
from tfdebug.analyzers.model.roles import names_a_running_statistic
from tfdebug.loaders.tensors.learned import names_an_optimizer_tensor
from tfdebug.loaders.tensors.nested import names_an_average
from tfdebug.loaders.training.recording import FirstFault

_NEAR_POINTS = 5

_RECORDED_ADVICE = {
    "weight": "The weight was already NaN or Inf when the step began. Check the checkpoint that was loaded, and the "
    "previous step.",
    "input": "The input already held NaN or Inf. Look at that step's batch.",
    "output": "Look in that module for an overflow, or a division, logarithm or root at 0.",
    "loss": "The model's outputs were finite: look at the loss function and that step's labels.",
    "gradient": "The forward pass was finite: look near that tensor for an operation with an infinite derivative.",
}


@rule("error", "warning", "info")
def non_finite(timeline: Timeline) -> Iterator[Hit]:
    """The log, the gradients, the weights or the optimizer's state hold NaN or Inf.

    All of these make one finding, at the first step that any of them shows. A recording names the first tensor or
    module that was hit, which a checkpoint cannot, since clipping spreads one NaN to every weight. A log can look
    healthy over NaN weights, because the Trainer logs a running mean in place of a NaN loss.

    Remedy: resume from the last good checkpoint, with a lower learning rate or in bfloat16, and look at that step's
    data.
    """
    seen = occurrences(timeline, NON_FINITE)
    logged_or_dumped = [f for f in (*timeline.log_findings, *timeline.dumps.findings) if f.rule == NON_FINITE]
    apart = [finding for finding in logged_or_dumped if finding.suppressed or finding.severity != "error"]
    yield from merge_occurrences(timeline, [(entry, finding) for entry, finding in seen if finding.suppressed])
    yield from map(Hit.from_finding, apart)
    seen = [(entry, finding) for entry, finding in seen if not finding.suppressed]
    logged_or_dumped = [finding for finding in logged_or_dumped if finding not in apart]
    if seen or logged_or_dumped or timeline.recorded_fault:
        yield _join_non_finite(timeline, seen, logged_or_dumped)


def _join_non_finite(timeline: Timeline, seen: Sequence[Occurrence], logged_or_dumped: Sequence[Finding]) -> Hit:
    """Makes one hit of the NaN in the checkpoints, the log, the dumps and the recording."""
    findings = [*logged_or_dumped, *(finding for _, finding in seen)]
    sentences = [finding.message for finding in logged_or_dumped]
    steps = [finding.step for finding in logged_or_dumped] + [entry.step for entry, _ in seen]
    names = [name for finding in logged_or_dumped for name in finding.tensors]
    advice = findings[0].advice if findings else ""
    facts = Facts()
    if timeline.recorded_fault:
        rank, fault = timeline.recorded_fault
        place = fault.place + ("" if rank is None else f" on rank {rank}")
        sentences = [f"The first NaN or Inf is in {place}, at step {fault.step:,}."]
        sentences += [f.message for f in logged_or_dumped if f in timeline.log_findings and f.step != fault.step]
        steps.append(fault.step)
        names = [] if fault.kind == "loss" else [fault.name]
        advice = _advice_on_input(fault) if fault.was_handed_in else _RECORDED_ADVICE[fault.kind]
        facts = Facts(first_name=fault.name, first_kind=fault.kind)
    if seen:
        sentences.append(describe_stored_non_finite(timeline, seen))
        if _log_hides_the_nan(timeline, seen):
            sentences.append("The log shows no lasting NaN, so do not trust it after that checkpoint.")
        facts = structs.replace(facts, checkpoints=list(dict.fromkeys(entry.name for entry, _ in seen)))
    # The evidence of the log, or else of the dumps, is kept.
    base = Hit.from_finding(logged_or_dumped[0]) if logged_or_dumped else Hit(message="", advice="")
    return structs.replace(
        base,
        message=" ".join(sentences),
        advice=advice,
        tensors=list(dict.fromkeys([*names, *tensors_of(seen)])),
        files=seen[0][1].files if seen else [],
        severity=max((finding.severity for finding in findings), key=SEVERITY_RANK.__getitem__, default="error"),
        step=min((step for step in steps if step is not None), default=None),
        facts=facts,
    )


def _advice_on_input(fault: FirstFault) -> str:
    before = f"between {fault.module_before} and this module" if fault.module_before else "before this module"
    return (
        f"The input of {fault.name} already held NaN or Inf. Look at the code {before} for an overflow, or a "
        "division, logarithm or root at 0."
    )


def describe_stored_non_finite(timeline: Timeline, seen: Sequence[Occurrence]) -> str:
    """Returns a sentence such as `checkpoint-1500 and later hold NaN in 212 tensors.`"""
    in_weights = [(entry, finding) for entry, finding in seen if any(finding is f for f in entry.summary.findings)]
    entries = list(dict.fromkeys(entry for entry, _ in in_weights or seen))
    subject = timeline.name_entries(entries)
    verb = "holds" if len(entries) == 1 or subject.startswith("every") else "hold"
    if subject.startswith("every "):
        subject = subject.replace("every", "Every")
    if not in_weights:
        return f"{subject} {verb} NaN or Inf in the optimizer's state, though not in the weights."
    has_nan = any(finding.facts.nan for _, finding in in_weights)
    has_inf = any(finding.facts.inf for _, finding in in_weights)
    what = "NaN or Inf"
    if has_nan != has_inf:
        what = "NaN" if has_nan else "Inf"
    names = tensors_of(in_weights)
    return f"{subject} {verb} {what} in {names[0] if len(names) == 1 else counted(len(names), 'tensor')}."


def _log_hides_the_nan(timeline: Timeline, seen: Sequence[Occurrence]) -> bool:
    """Returns whether the log goes on without a lasting NaN, past a checkpoint whose weights must have given one."""
    last = timeline.curves.report.summary.last_step if timeline.curves else None
    in_weights = ((entry, finding) for entry, finding in seen if _is_in_the_model(entry, finding))
    step = next((entry.step for entry, finding in in_weights if any(map(_affects_the_loss, finding.tensors))), None)
    logged = [finding for finding in timeline.log_findings if finding.rule == NON_FINITE and not finding.suppressed]
    return last is not None and step is not None and last >= step and first_failure_onset(logged) is None


def _is_in_the_model(entry: TimelineEntry, finding: Finding) -> bool:
    """Returns whether a finding is of the weights that the log is about, and not of a second model or an optimizer."""
    return finding in entry.summary.findings[: entry.summary.model_findings]


def _affects_the_loss(name: str) -> bool:
    """Returns whether a tensor takes part in the training loss. Averages and an optimizer's state do not."""
    return not (names_an_average(name) or names_a_running_statistic(name) or names_an_optimizer_tensor(name))


@rule("info")
def gradient_spike(
    timeline: Timeline,
    *,
    ratio: Annotated[float, "The norm divided by its median before the failure. Healthy runs reach 9."] = SPIKE_RATIO,
) -> Iterator[Hit]:
    """The gradient norm jumped just as the run failed.

    It is listed with the divergence or the NaN that it belongs to. Spikes that the run survived are found by
    `dynamics`.

    Remedy: clip the gradients, and look at the data of that step.
    """
    yield from forwarded_hits(timeline, GRADIENT_SPIKE)
    norm = timeline.curves.log.grad_norm if timeline.curves else None
    onset = first_failure_onset(timeline.log_findings)
    if norm is None or onset is None:
        return
    start = max(int(np.searchsorted(norm.steps, onset)) - _NEAR_POINTS, 0)
    before = norm.values[max(start - LEVEL_WINDOW, 0) : start]
    near = norm.values[start : start + 2 * _NEAR_POINTS]
    level = median(before[np.isfinite(before)]) if np.isfinite(before).any() else 0.0
    high = np.flatnonzero(np.isfinite(near) & (near >= ratio * level))
    if level and len(high):
        step = int(norm.steps[start + high[0]])
        peak = float(near[high[0]])
        yield Hit(
            message=f"{norm.name} jumps from {number(level)} to {number(peak)} at step {step:,}.",
            advice="Clip the gradients, and look at the data of that step.",
            step=step,
            evidence={"metric": norm.name, "before": level, "peak": peak},
        )


@rule("error")
def damaged_file(timeline: Timeline) -> Iterator[Hit]:
    """A checkpoint is damaged, or was only partly written.

    Besides what `inspect` finds, the newest checkpoint must have each kind of file that the one before it has, and each
    of its files must be complete. A job that is killed while saving leaves such a folder, and an automatic resume then
    picks it and crashes. Older checkpoints may have been thinned to save space.

    Remedy: resume from the last good checkpoint, and move the damaged one away.
    """
    for entry in timeline.series:
        if entry.missing_files:
            yield Hit(
                message=f"{entry.name} was only partly written: it lacks {listed(entry.missing_files, most=4)}.",
                advice="The job was killed while saving, the disk filled up, or the job is still saving. Move the "
                "checkpoint away, or an automatic resume will pick it.",
                files=[entry.checkpoint.path],
                step=entry.step,
                evidence={"checkpoints": [entry.name], "lacks": list(entry.missing_files)},
                facts=Facts(checkpoints=[entry.name]),
            )
    for hit in forwarded_hits(timeline, DAMAGED_FILE):
        if hit.facts.checkpoints:
            hit.advice = "Saving was interrupted, or the file was damaged later. Move that checkpoint away."
        yield hit
