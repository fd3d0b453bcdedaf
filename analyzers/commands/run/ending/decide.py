"""Decides how a job ended, and claims nothing where its files cannot tell."""

import re

from tfdebug.analyzers.commands.run.ending.cause import find_cause
from tfdebug.analyzers.commands.run.ending.length import Length, measure_length
from tfdebug.analyzers.commands.run.ending.report import CRASHED, UNFINISHED, Ending
from tfdebug.analyzers.commands.run.ending.silence import Dates, date_text
from tfdebug.analyzers.commands.run.ending.traces import Traces
from tfdebug.loaders.training.output.failures import DELIBERATE

_FINAL = re.compile(r"(?<![a-z])final(?![a-z])", re.IGNORECASE)
_SAME_SAVE_SECONDS = 60


def decide_ending(traces: Traces, dates: Dates, now: float) -> Ending:
    """Returns how the run's last job ended. `now` matters only to a run that is short of its plan."""
    length = measure_length(traces)
    has_finished = _has_finished(traces, length)
    ending = Ending(
        step=length.step,
        planned_steps=length.planned_steps,
        epoch=length.epoch,
        planned_epochs=length.planned_epochs,
        cause=find_cause(traces, length, has_finished=has_finished),
    )
    if ending.cause:
        ending.status = UNFINISHED if ending.cause.kind in DELIBERATE else CRASHED
    elif has_finished or _seems_finished(traces, length):
        ending.status = "finished"
    elif length.standing == "short" and not dates.are_of_a_copy:
        if now - dates.last > dates.allowed_silence:
            ending.status, ending.silent_since = UNFINISHED, date_text(dates.last)
        elif dates.show_work:
            ending.status = "running"
    return ending


def _has_finished(traces: Traces, length: Length) -> bool:
    """Returns whether the run reached its plan, or its trainer says that it ended the training."""
    plan, outputs = traces.plan, traces.outputs
    # The Trainer also stops itself, and saves, on a scheduler's signal.
    is_signalled = any(failure.kind in ("time-limit", "pre-empted") for each in outputs for failure in each.failures)
    has_stopped = plan.stopped_at is not None and plan.stopped_at >= (length.step or 0) and not is_signalled
    return has_stopped or length.standing == "complete" or any(each.closing == "certain" for each in outputs)


def _seems_finished(traces: Traces, length: Length) -> bool:
    """Returns whether there is a sign of the end that a crash would outweigh: a last line, or a final model."""
    endings = [each.ended for each in traces.recorded]
    if endings and all(each.error is None and each.step >= (length.step or 0) for each in endings):
        return True
    last_save = max((save.time for save in traces.saves), default=0)
    latest = (save.checkpoint for save in traces.copies if save.time > last_save - _SAME_SAVE_SECONDS)
    has_final_model = any(each.is_export or _FINAL.search(each.name) for each in latest)
    return any(each.closing for each in traces.outputs) or (has_final_model and not traces.plan.exports_each_save)
