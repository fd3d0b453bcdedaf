"""Tells from the dates of a run's files whether its job is still writing them."""

import os
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np
from msgspec import Struct

from tfdebug.analyzers.commands.run.ending.traces import Traces
from tfdebug.loaders.training.runs.saved_checkpoint import identify

_PAUSES = 3
"""How many times its longest pause a job must be silent. A pause with both an evaluation and a save is rare."""
_MIN_SILENCE_SECONDS = 1800
"""However quick its steps, a job may compile, evaluate or wait on a busy disk for this long."""
_UNPACED_SILENCE_SECONDS = 6 * 3600
"""The silence that counts if nothing shows the job's pace. Python holds back a hundred printed lines at a time."""
_MIN_WATCHED_SILENCE_SECONDS = 120
_WATCHED_SHARE = 0.25
"""A watch wants a silence of this share of the time that it has seen the job work, between those two minimums."""
_MIN_STEPS = 4
"""At how many different steps a watch must have seen the job to know its pace. One save makes several writes."""
_COPY_SECONDS = 10
"""Files that all changed within this time were dated by a copy."""
_SET_BACK_SECONDS = 3600
"""A file whose date is this much older than its arrival was copied with its date."""


class Dates(Struct, frozen=True):
    """When a run's checkpoints, log and output changed, in Unix time."""

    last: float = 0
    allowed_silence: float = _UNPACED_SILENCE_SECONDS
    show_work: bool = False
    """Whether they are spread out, as a job's are."""
    are_of_a_copy: bool = False
    """Whether they are the time of a copy, and so say nothing of the job."""


class Pace:
    """How often a watch has seen the run's files change, by the watch's own clock."""

    def __init__(self) -> None:
        self._last_write = 0.0
        self._steps: set[int | None] = set()
        self._first_seen = self._last_seen = self._longest_pause = 0.0

    def note(self, last_write: float, step: int | None, now: float) -> None:
        if last_write > self._last_write:  # it falls while a checkpoint is being written again
            if len(self._steps) < 2:  # until a step is new, the job may be in the queue
                self._first_seen = now
            else:
                self._longest_pause = max(self._longest_pause, now - self._last_seen)
            self._last_write, self._last_seen = last_write, now
        if len(self._steps) < _MIN_STEPS:
            self._steps.add(step)

    def has_gone_quiet(self, now: float) -> bool:
        least = min(_WATCHED_SHARE * (self._last_seen - self._first_seen), _MIN_SILENCE_SECONDS)
        allowed = max(_PAUSES * self._longest_pause, least, _MIN_WATCHED_SILENCE_SECONDS)
        return len(self._steps) == _MIN_STEPS and now - self._last_seen > allowed


def dates_of(traces: Traces) -> Dates:
    """Returns when the run last wrote, and for how long it may be silent at its own pace."""
    clock = traces.log.clock if traces.log and traces.has_live_log else None
    files = identify(*traces.log_files, *(output.path for output in traces.outputs))
    saves = [save.time for save in traces.saves]
    times = [*saves, *(save.time for save in traces.copies), *(file.modified_ns / 1e9 for file in files)]
    if not times:
        return Dates()
    is_spread = max(times) - min(times) > _COPY_SECONDS
    pauses = np.diff(clock.seconds if clock else saves if is_spread else [])
    # Nearly the longest pause, since the very longest may be a wait in the queue.
    pause = float(np.sort(pauses)[int(0.99 * (len(pauses) - 1))]) if len(pauses) else None
    return Dates(
        last=max(times),
        allowed_silence=_UNPACED_SILENCE_SECONDS if pause is None else max(_PAUSES * pause, _MIN_SILENCE_SECONDS),
        show_work=is_spread,
        are_of_a_copy=len(saves) > 1 and not is_spread and not _kept_its_date(traces.saves[-1].checkpoint.path),
    )


def _kept_its_date(path: str) -> bool:
    """Returns whether a local file, or a folder's first, was given an earlier date, as `cp -p` and `tar` do."""
    with suppress(OSError, StopIteration):
        status = os.stat(os.path.join(path, next(iter(os.listdir(path)))) if os.path.isdir(path) else path)
        return status.st_ctime - status.st_mtime > _SET_BACK_SECONDS
    return False


def date_text(seconds: float) -> str:
    """Formats Unix time, as in `2026-03-01 14:05 UTC`."""
    return datetime.fromtimestamp(max(seconds, 0), UTC).strftime("%Y-%m-%d %H:%M UTC")
