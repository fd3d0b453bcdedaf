"""Picks what ended a job from the failures in its outputs and its recording, leaving out those that are history."""

from collections.abc import Iterator, Sequence
from itertools import count

from tfdebug.analyzers.commands.run.ending.length import Length, printed_step
from tfdebug.analyzers.commands.run.ending.report import Cause
from tfdebug.analyzers.commands.run.ending.traces import Traces
from tfdebug.analyzers.core.wording import valid_text
from tfdebug.loaders.io.secrets import without_secrets
from tfdebug.loaders.training.logs.file_names import modified_seconds
from tfdebug.loaders.training.logs.last_job import job_of
from tfdebug.loaders.training.output.failures import DELIBERATE, OWN_ERRORS, WAITING, Failure, first_to_fail, kind_of
from tfdebug.loaders.training.output.read import Output

_FROM_OUTSIDE = ("signal", "terminated", "exit-code", "worker-killed")
"""The kinds whose traceback shows only where the process happened to be."""
_MAX_QUOTE = 240
_LAST_WRITES_SECONDS = 300
"""For how long after an error a dying job may still write. What is later is from a job that lived."""
_COPY_SECONDS = 30
"""By how much a copy may have made an output newer than the checkpoints that came after it."""

Seen = tuple[Failure, str]
"""A failure, and the file that shows it."""


def find_cause(traces: Traces, length: Length, *, has_finished: bool) -> Cause | None:
    """Returns the first real error of the run's last job, or else the stop that ended it."""
    by_date = sorted(traces.outputs, key=lambda output: (modified_seconds(output.path), output.rank or 0))
    seen = [
        (failure, output.path)
        for output in by_date
        if output.failures and not _is_history(output, traces, length)
        for failure in output.failures
        if _counts(failure, output, length, has_finished=has_finished)
    ]
    seen += _recorded_failures(traces, length)
    if not seen:
        return None
    first = first_to_fail([failure for failure, _ in seen])
    if not first.is_fatal and any(failure.kind in DELIBERATE for failure, _ in seen):
        return None
    ranks = {rank for output in traces.outputs for rank in (*output.ranks, output.rank) if rank is not None}
    ranks |= {each.rank for each in traces.recorded if each.rank is not None}
    waiting = {failure.rank for failure, _ in seen if failure.kind in WAITING and failure.rank is not None}
    return Cause(
        kind=first.kind,
        error=_quoted(first.error),
        led_to=first.led_to and _quoted(first.led_to),
        place=valid_text(first.place) if first.place and first.kind not in _FROM_OUTSIDE else None,
        file=valid_text(next(path for failure, path in seen if failure is first)),
        rank=_rank_at_fault(first, seen, ranks | waiting, waiting),
        waiting_ranks=sorted(waiting if first.kind in WAITING else waiting - {first.rank}),
        is_certain=any(failure.is_fatal for failure, _ in seen),
    )


def _rank_at_fault(first: Failure, seen: Sequence[Seen], ranks: set[int], waiting: set[int]) -> int | None:
    """Returns the rank that failed first. Of ranks that only waited, none did: it is the one that is missing."""
    if first.kind in WAITING:
        is_one_missing = waiting and len(waiting) == max(ranks)
        return next(rank for rank in count() if rank not in waiting) if is_one_missing else None
    if first.rank is None and first.kind in OWN_ERRORS:  # the launcher may know
        return next((each.rank for each, _ in seen if each.error.startswith("exited with")), None)
    return first.rank


def _counts(failure: Failure, output: Output, length: Length, *, has_finished: bool) -> bool:
    """Returns whether a failure ended the job, and was not merely logged, or a part of shutting down."""
    if has_finished or output.closed_before_failing:
        last = output.progress[-1] if output.progress else None
        came_after = output.closed_before_failing or (last is not None and last.step == length.step is not None)
        return came_after and failure.is_fatal and failure.kind in OWN_ERRORS
    if failure.is_fatal or output.progress or any(each.is_fatal for each in output.failures):
        return True
    return length.step is None or length.standing == "short"  # the steps are in another file, and may have gone on


def _is_history(output: Output, traces: Traces, length: Length) -> bool:
    """Returns whether other files show that training went on after the failures in an output."""
    outputs = traces.outputs
    failed = {each.path for each in outputs if each.failures}
    written = {*traces.log_files, *(each.path for each in outputs if each.progress)} - failed
    times = [*(save.time for save in traces.saves), *map(modified_seconds, written)]
    later = max(times, default=0) - modified_seconds(output.path)
    if later > _LAST_WRITES_SECONDS:
        return True
    counters = [
        printed_step(each, traces.log, traces.plan) for each in outputs if job_of(each.path) == job_of(output.path)
    ]
    step = max((counter.step or 0 for counter in counters if counter), default=0)
    earlier = [line.step for each in outputs for line in each.progress if line.step is not None and line.step < step]
    # A killed process loses the lines that it had buffered, so its last step may lie well before its last save.
    is_whole = later > (-_COPY_SECONDS if output.failures[0].kind in OWN_ERRORS else 1)
    return is_whole and bool(earlier) and (length.step or 0) > step + 2 * (step - max(earlier))


def _recorded_failures(traces: Traces, length: Length) -> Iterator[Seen]:
    """Yields the exceptions that the recorder noted, the first first, unless the run has gone further since."""
    for each in traces.recorded:
        if (error := each.ended.error) is not None and (length.step or 0) <= each.ended.step + 1:
            yield Failure(kind=kind_of(error), error=error, place=each.ended.place, rank=each.rank), each.path


def _quoted(error: str) -> str:
    """Returns an error without credentials, and of a length that can be shown."""
    text = valid_text(without_secrets(" ".join(error.split())))
    if len(text) <= _MAX_QUOTE:
        return text
    sentences = text[:_MAX_QUOTE].rpartition(". ")[0]
    return f"{sentences}." if len(sentences) > _MAX_QUOTE // 4 else f"{text[:_MAX_QUOTE]}..."
