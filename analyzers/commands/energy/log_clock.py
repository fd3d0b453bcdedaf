"""Relates a training log's clock to power logs: how long a job trained, and the energy between two moments."""

import time

import numpy as np

from tfdebug.analyzers.commands.energy.integral import Floats
from tfdebug.analyzers.commands.energy.meter import JOULES_PER_KWH, Meter
from tfdebug.analyzers.commands.energy.options import PowerOptions
from tfdebug.analyzers.core.statistics import median
from tfdebug.analyzers.core.wording import valid_text
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.training.logs.log import Clock
from tfdebug.loaders.training.power.load import PowerLog

PAUSE_INTERVALS, PAUSE_SECONDS = 20, 3600
"""Past both, a wait between two logged steps is a job that lay in a queue, and no evaluation or save."""

_COVERED = 0.95
"""Of the time asked for, by each GPU that was read in it. Less, and the sum is no measurement of that time."""
_ZONE_SECONDS, _WRITE_SECONDS = 1800, 5


def training_waits(clock: Clock) -> Floats:
    """The seconds from each logged step to the next; 0 across a resume or a pause."""
    waits, moves = np.diff(clock.seconds), np.diff(clock.steps)
    longest = max(PAUSE_INTERVALS * median(waits), PAUSE_SECONDS) if clock.is_dated else np.inf
    return np.where((moves >= 0) & (waits > 0) & (waits <= longest), waits, 0)


def duration(path: str, clock: Clock | None, options: PowerOptions) -> tuple[float, list[str]]:
    """In seconds, with remarks on where that came from."""
    if options.hours is not None:
        return 3600 * options.hours, []
    if clock is None or not (seconds := float(training_waits(clock).sum())):
        raise TfdebugError(f"{path}: no log says how long the run took; give --hours")
    if clock.is_dated:
        extent = f"from step {clock.steps[0]:,} to {clock.steps[-1]:,}, less any pauses"
    else:
        extent = "which may leave out the time before a resume"
    return seconds, [valid_text(f"The duration is by the log's {clock.name}, {extent}.")]


def kwh_within(
    meter: Meter, edges: Floats, counts: Floats, utc_offset: float | None, remarks: list[str]
) -> float | None:
    """From each edge to the next where `counts` is 1. None unless the logs cover that time."""
    if any(log.zone == "elapsed" for log in meter.logs):
        return None
    offsets = {id(log): _offset(log, utc_offset, remarks) for log in meter.logs}
    joules, covered = 0.0, list[float]()
    for gpu in meter.live:
        energies, seconds = gpu.integral.between(edges + offsets[id(gpu.log)])
        joules += float(energies @ counts)
        covered.append(float(seconds @ counts))
    wanted = float(np.diff(edges) @ counts)
    is_covered = min(filter(None, covered), default=0) >= _COVERED * wanted > 0
    return joules / JOULES_PER_KWH if is_covered else None


def _offset(log: PowerLog, hours: float | None, remarks: list[str]) -> float:
    """Seconds from UTC to the log's clock. A file that kept its date was last written as its last line was."""
    if log.zone == "utc":
        return 0
    if hours is not None:
        return 3600 * hours
    ahead = max(float(gpu.times[-1]) for gpu in log.gpus) - log.modified
    offset = round(ahead / _ZONE_SECONDS) * _ZONE_SECONDS
    source = "the file's date"
    if abs(ahead - offset) > _WRITE_SECONDS or not -12 * 3600 <= offset <= 14 * 3600:
        first = min(max(float(log.gpus[0].times[0]), 0), 2**32)
        offset, source = time.localtime(first).tm_gmtoff, "this machine's zone"
    remark = f"The power log's times were taken as UTC{offset / 3600:+g}, by {source} (see --utc-offset)."
    remarks += [remark] * (remark not in remarks)
    return offset
