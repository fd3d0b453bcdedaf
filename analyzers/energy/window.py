"""The energy between moments of a training log, whose clock is UTC where a power log's is local."""

import time

import numpy as np

from tfdebug.analyzers.energy.integral import Floats
from tfdebug.analyzers.energy.meter import JOULES_PER_KWH, Meter
from tfdebug.loaders.power.load import PowerLog

_COVERED = 0.95
"""Of the time asked for, by each GPU that was read in it. Less, and the sum is no measurement of that time."""
_ZONE_SECONDS, _WRITE_SECONDS = 1800, 5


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
