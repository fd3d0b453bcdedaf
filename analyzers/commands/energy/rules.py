"""The rules of `energy`. They judge the log, and not the job: no draw is healthy or unhealthy in itself."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Annotated

from tfdebug.analyzers.commands.energy.costs import energy_text, time_text
from tfdebug.analyzers.commands.energy.gpu_energy import Meter, MeteredGpu
from tfdebug.analyzers.core.rule import Hit, rule
from tfdebug.analyzers.core.wording import counted, listed, percent


@rule("warning", "info")
def power_gap(
    meter: Meter,
    *,
    share: Annotated[float, "The share of the GPUs' time. Less is within a power sensor's own error."] = 0.05,
) -> Iterator[Hit]:
    """A power log has no readings for a while.

    A gap is a wait of over five seconds and over five of the log's intervals, whether lines are absent or say `[N/A]`.
    The log cannot tell whether the job ran meanwhile, so a gap is left out of the total and estimated beside it. A
    clock that was set forward looks the same. Below `share` it is a note.

    Remedy: if the job ran in the gaps, add the estimate, and start the logger with the job.
    """
    gapped = [gpu for gpu in meter.reporting if gpu.stats.missing_seconds]
    if not gapped:
        return
    missing = sum(gpu.stats.missing_seconds for gpu in gapped)
    missing_share = missing / (missing + sum(gpu.stats.seconds for gpu in meter.reporting))
    worst = max(gapped, key=lambda gpu: gpu.stats.missing_seconds)
    which = f" of GPU {listed([gpu.stats.name for gpu in gapped])}" if len(gapped) < len(meter.reporting) else ""
    yield Hit(
        message=f"Readings{which} are missing for {time_text(worst.stats.missing_seconds)}, first at "
        f"{_timestamp_text(worst, _first_gap(worst))}. That is {percent(missing_share)} of the GPUs' time, and is "
        f"not in the total; at their mean power it would add an estimated {energy_text(meter.missing_kwh)}.",
        advice="If the job ran meanwhile, add the estimate. Start and stop the logger with the job.",
        files=[gpu.stats.file for gpu in gapped],
        severity="warning" if missing_share >= share else "info",
        evidence={"share": missing_share, "missing_kwh": meter.missing_kwh, "gpus": [gpu.stats.name for gpu in gapped]},
    )


@rule("warning")
def clock_step(meter: Meter) -> Iterator[Hit]:
    """The time in a power log goes back.

    nvidia-smi writes local time, which goes back when summer time ends or the clock is set. The next reading is taken
    to come one interval later, so the total is right for that. It counts twice what a file holds twice.

    Remedy: run the logger with `TZ=UTC`, and give logs as files of their own.
    """
    one_gpu_by_file = {gpu.stats.file: gpu for gpu in meter.reporting if gpu.integral.clock_steps}
    for gpu in one_gpu_by_file.values():
        first = gpu.integral.clock_steps[0]
        count = len(gpu.integral.clock_steps)
        again = f", and {counted(count - 1, 'more time')} later" if count > 1 else ""
        yield Hit(
            message=f"The time goes back by {time_text(first.back_by)} at {_timestamp_text(gpu, first.at)}{again}. "
            "What follows was counted as new readings.",
            advice="If the clock was set, the total is right; log with TZ=UTC. Remove any lines pasted twice.",
            files=[gpu.stats.file],
            evidence={"count": count, "seconds": first.back_by},
        )


def _first_gap(gpu: MeteredGpu) -> float:
    """Returns the time at which a GPU's readings first go missing."""
    integral = gpu.integral
    start = min(float(each.times.min()) for each in gpu.log.gpus)
    if integral.times[0] - start > integral.max_interval:
        return start
    return float(integral.times[integral.gaps[0] if len(integral.gaps) else -1])


def _timestamp_text(gpu: MeteredGpu, seconds: float) -> str:
    """Formats a time of a GPU's log as a date, or as elapsed time if the log has no dates."""
    if gpu.log.zone == "elapsed":
        return time_text(seconds)
    latest = (datetime.max - datetime(1970, 1, 2)).total_seconds()
    timestamp = datetime(1970, 1, 1) + timedelta(seconds=min(seconds, latest))
    zone = " UTC" if gpu.log.zone == "utc" else ""
    return f"{timestamp:%Y-%m-%d %H:%M:%S}{zone}"


RULES = (power_gap, clock_step)
