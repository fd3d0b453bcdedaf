"""Rules on how a job ended."""

from collections.abc import Iterator

from tfdebug.analyzers.commands.run.causal_chains import SOON
from tfdebug.analyzers.commands.run.ending.report import CRASHED, UNFINISHED, Cause, Ending
from tfdebug.analyzers.commands.run.ending.wording import cause_advice, cause_message, position
from tfdebug.analyzers.commands.run.rule_traits import NON_FINITE, first_failure_onset
from tfdebug.analyzers.commands.run.timeline import Timeline
from tfdebug.analyzers.core.report import Facts
from tfdebug.analyzers.core.rule import Hit, RunTraits, Stage, rule

_NUMERICAL = ("numerical", "loss-scale")
_MAYBE_NUMERICAL = ("exception", "gpu-error", "collective-timeout", "exit-code")
"""The kinds of crash that a NaN or a divergence may cause. None fills a disk, or uses up a job's time."""


@rule("error", in_run=RunTraits(follows={Stage.FAILURE: "any time after"}, recurs="by step"))
def crashed(timeline: Timeline) -> Iterator[Hit]:
    """The run's last job died: of an exception, a lack of memory or disk, a time-out, a signal or its scheduler.

    The cause is the first real error in the job's output or its recording. Of many ranks it is the first to fail, and
    not those that timed out waiting. An error that training went on after is history, and so is one that Python
    printed as it shut down. If a NaN or a divergence led to it, it follows that finding. A crash spoils no checkpoint.

    Remedy: mend what the error names, and resume from the last good checkpoint.
    """
    ending = timeline.ending
    if ending.status == CRASHED and ending.cause:
        hit = _hit_of_cause(ending.cause, ending)
        hit.facts = Facts(diverged_at=_failure_behind(ending.cause, timeline))
        yield hit


def _failure_behind(cause: Cause, timeline: Timeline) -> int | None:
    """Returns the step of a NaN or a divergence that may have led to a crash."""
    onsets = [first_failure_onset(timeline.log_findings), timeline.recorded_fault and timeline.recorded_fault[1].step]
    onsets += [entry.step for entry in timeline.series if entry.errors(NON_FINITE)]
    onset = min((step for step in onsets if step is not None), default=None)
    is_recent = onset is not None and onset >= (1 - SOON) * (timeline.ending.step or 0)
    return onset if cause.kind in _NUMERICAL or (cause.kind in _MAYBE_NUMERICAL and is_recent) else None


@rule("warning", "info", in_run=RunTraits(recurs="by step"))
def unfinished(timeline: Timeline) -> Iterator[Hit]:
    """The job is short of its planned steps, and has been stopped, or has long been silent for its own pace.

    The plan comes from the Trainer's state, from printed counters or from the run's settings. Early stopping, a final
    model, a lone checkpoint and a copy without its dates draw no warning. Ctrl-C in a run without a plan is a note.

    Remedy: look for the job in its scheduler, and give its output with `--log`. If it is gone, resume it.
    """
    ending = timeline.ending
    if ending.status != UNFINISHED:
        return
    has_plan = bool(ending.planned_steps or ending.planned_epochs)
    if ending.cause:
        hit = _hit_of_cause(ending.cause, ending)
        hit.severity = "warning" if has_plan else "info"
        yield hit
        return
    doubt = "" if has_plan else " Its files state no planned length, so it may also have finished."
    yield Hit(
        message=f"The run stops{position(ending)}, and has written nothing since {ending.silent_since}.{doubt}",
        advice="See whether the job hangs or is gone, and then resume it. If its output lies elsewhere, --log reads "
        "the cause from it.",
        step=ending.step,
        evidence={"planned_steps": ending.planned_steps, "silent_since": ending.silent_since},
    )


def _hit_of_cause(cause: Cause, ending: Ending) -> Hit:
    return Hit(
        message=cause_message(cause),
        advice=cause_advice(cause, ending),
        files=[cause.file],
        step=ending.step,
        evidence={"kind": cause.kind, "error": cause.error, "rank": cause.rank, "planned_steps": ending.planned_steps},
    )
