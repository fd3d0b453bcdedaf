"""Relates a training log's clock to power logs: how long a job trained, and the energy between two times."""

import time

import numpy as np

from tfdebug.analyzers.commands.energy.gpu_energy import JOULES_PER_KWH, Meter
from tfdebug.analyzers.commands.energy.options import PowerOptions
from tfdebug.analyzers.core.statistics import median_low
from tfdebug.analyzers.core.wording import valid_text
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.tensors.dtypes import Floats
from tfdebug.loaders.training.logs.log import Clock
from tfdebug.loaders.training.power.load import PowerLog

PAUSE_INTERVALS = 20
PAUSE_SECONDS = 3600
"""An interval between logged steps is a pause if it is longer than this, and than `PAUSE_INTERVALS` usual intervals.

The job then waited in a queue, since no evaluation or checkpoint takes so long.
"""

_MIN_COVERAGE = 0.95
"""The share of a period that each GPU with readings in it must cover, for their sum to count as a measurement."""
_ZONE_SECONDS = 1800
"""A time zone's offset is taken to be a multiple of this."""
_MAX_WRITE_DELAY = 5
"""The seconds by which a file's modification time may differ from the time in its last line."""


def training_intervals(clock: Clock) -> Floats:
    """Returns the seconds from each logged step to the next, with 0 across a resume or a pause."""
    intervals = np.diff(clock.seconds)
    step_changes = np.diff(clock.steps)
    longest = max(PAUSE_INTERVALS * median_low(intervals), PAUSE_SECONDS) if clock.is_dated else np.inf
    return np.where((step_changes >= 0) & (intervals > 0) & (intervals <= longest), intervals, 0)


def training_duration(path: str, clock: Clock | None, options: PowerOptions) -> tuple[float, list[str]]:
    """Returns how many seconds a job trained, by `hours` or by its log, with remarks on where that came from."""
    if options.hours is not None:
        return 3600 * options.hours, []
    seconds = 0.0 if clock is None else float(training_intervals(clock).sum())
    if clock is None or not seconds:
        raise TfdebugError(f"{path}: no log says how long the run took; give --hours")
    if clock.is_dated:
        extent = f"from step {clock.steps[0]:,} to {clock.steps[-1]:,}, less any pauses"
    else:
        extent = "which may leave out the time before a resume"
    return seconds, [valid_text(f"The duration comes from the log's {clock.name}, {extent}.")]


def kwh_within(
    meter: Meter, edges: Floats, included: Floats, utc_offset: float | None, remarks: list[str]
) -> float | None:
    """Returns the energy from each time in `edges` to the next, summed over the periods where `included` is 1.

    The result is None unless the power logs cover that time.
    """
    if any(log.zone == "elapsed" for log in meter.logs):
        return None
    offsets = {id(log): _utc_offset_seconds(log, utc_offset, remarks) for log in meter.logs}
    joules = 0.0
    covered: list[float] = []
    for gpu in meter.reporting:
        energies, seconds = gpu.integral.between(edges + offsets[id(gpu.log)])
        joules += float(energies @ included)
        covered.append(float(seconds @ included))
    wanted = float(np.diff(edges) @ included)
    least_covered = min(filter(None, covered), default=0)
    is_covered = wanted > 0 and least_covered >= _MIN_COVERAGE * wanted
    return joules / JOULES_PER_KWH if is_covered else None


def _utc_offset_seconds(log: PowerLog, hours: float | None, remarks: list[str]) -> float:
    """Returns the seconds by which a power log's clock is ahead of UTC, and adds a remark if that is a guess.

    A file that kept its modification time was last written at the time of its last line, which gives the offset.
    """
    if log.zone == "utc":
        return 0
    if hours is not None:
        return 3600 * hours
    ahead = max(float(gpu.times[-1]) for gpu in log.gpus) - log.modified
    offset = round(ahead / _ZONE_SECONDS) * _ZONE_SECONDS
    source = "the file's date"
    if abs(ahead - offset) > _MAX_WRITE_DELAY or not -12 * 3600 <= offset <= 14 * 3600:
        first = min(max(float(log.gpus[0].times[0]), 0), 2**32)
        offset = time.localtime(first).tm_gmtoff
        source = "this machine's zone"
    remark = f"The power log's times were taken as UTC{offset / 3600:+g}, from {source} (see --utc-offset)."
    if remark not in remarks:
        remarks.append(remark)
    return offset
