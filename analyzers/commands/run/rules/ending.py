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
    """The run's last job crashed, ran out of memory or disk space, timed out, or was killed.

    The cause is the first real error in the job's output or its recording. With several ranks, the one that failed by
    itself is named, and not those that timed out waiting for it. If a NaN or a divergence led to the crash, that
    finding comes first. A crash does not make any checkpoint bad.

    These do not count: an error after which training continued, an exception in a thread or during Python's shutdown,
    and a signal or time-out after training had finished. An uncaught exception after training, such as a failure to
    save the model, does count. Only Python tracebacks are parsed, without exception groups.

    `summary.ending.cause.kind` is `exception`, `gpu-memory`, `host-memory`, `disk-full`, `gpu-error`, `numerical`,
    `loss-scale`, `worker-killed`, `collective-timeout`, `peer-lost`, `time-limit`, `pre-empted`, `node-failure`,
    `signal`, `terminated` or `exit-code`.

    Remedy: fix the error, and resume from the last good checkpoint.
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
    """The job was stopped before its planned number of steps, or has written nothing for a long time.

    The plan comes from the Trainer's state, from printed counters or from the run's settings. Early stopping, a final
    model, a single checkpoint and a copy that lost its file dates get no warning. Ctrl-C in a run without a plan is a
    note.

    A long time is three times the job's longest pause, and at least 30 minutes. If the files do not show the pauses, it
    is six hours. `--watch` measures the pauses itself, and may report a quiet job after as little as two minutes. A
    copy that was taken with its dates while the job ran looks like a job that stopped.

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
        advice="Check whether the job is hanging or has ended, and then resume it. If its output is in another "
        "folder, pass it with --log to find the cause.",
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
