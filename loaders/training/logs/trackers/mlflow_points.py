"""Builds a log from the points of an MLflow run, whichever store they came from."""

from array import array

import numpy as np

from tfdebug.loaders.training.logs.assemble import Track, log_of_tracks
from tfdebug.loaders.training.logs.log import Log
from tfdebug.loaders.training.logs.steps import MAX_STEP
from tfdebug.loaders.training.logs.trackers.stored_run import blaming_what_was_lost

SYSTEM_PREFIX = "system/"
"""The start of the names of MLflow's own measurements of the machine, whose steps count its samples."""


class Points:
    """One metric's points in the order of writing."""

    def __init__(self) -> None:
        self._steps, self._values, self._milliseconds = array("q"), array("d"), array("d")

    def add(self, milliseconds: float, value: float, step: int) -> None:
        """Adds a point. Raises ValueError for a step that no run reaches."""
        if not -MAX_STEP <= step <= MAX_STEP:
            raise ValueError("a step is out of range")
        self._steps.append(step)
        self._values.append(value)
        self._milliseconds.append(milliseconds)

    def __len__(self) -> int:
        return len(self._steps)

    def track(self) -> Track:
        """Returns the points in the order of their times, since asynchronous logging writes them in any order."""
        steps, milliseconds = np.frombuffer(self._steps, np.int64), np.frombuffer(self._milliseconds)
        track = Track(steps, np.frombuffer(self._values), milliseconds / 1000)
        return track.select(np.lexsort((steps, milliseconds)))


def log_of_points(
    metrics: dict[str, Points], loss: str | None, origin: str, remarks: list[str], unread: list[str]
) -> Log:
    """Builds the log, and empties `metrics`. `unread` is what was lost, each as a phrase that names the file."""
    tracks = {name: metrics.pop(name).track() for name in sorted(metrics) if len(metrics[name])}
    # `log_metric` without a step stores 0, and only the last point of such a curve would count.
    stepless = [name for name, track in tracks.items() if len(track.steps) > 1 and not track.steps.any()]
    for name in stepless:
        tracks[name].steps = np.arange(1, len(tracks[name].steps) + 1)
    if stepless:
        more = f" and {len(stepless) - 1:,} more" if len(stepless) > 1 else ""
        remarks.append(f"No step was logged with {stepless[0]!r}{more}, so the values are numbered from 1.")
    with blaming_what_was_lost(unread, origin):
        log = log_of_tracks(tracks, loss, origin, remarks)
    log.unread += unread
    return log
