"""The rules of `energy`. They judge the log, and not the job: no draw is healthy or unhealthy in itself."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Annotated

from tfdebug.analyzers.commands.energy.costs import energy_text, time_text
from tfdebug.analyzers.commands.energy.meter import Meter, Metered
from tfdebug.analyzers.core.rule import Hit, rule
from tfdebug.analyzers.core.wording import counted, listed, percent


@rule("warning", "info")
def power_gap(
    meter: Meter, *, share: Annotated[float, "Of the GPUs' time. Less is within a power sensor's own error."] = 0.05
) -> Iterator[Hit]:
    """A power log has no readings for a while.

    A gap is a wait of over five seconds and over five of the log's intervals, whether lines are absent or say `[N/A]`.
    The log cannot tell whether the job ran meanwhile, so a gap is left out of the total and estimated beside it. A
    clock that was set forward looks the same. Below `share` it is a note.

    Remedy: if the job ran in the gaps, add the estimate, and start the logger with the job.
    """
    gapped = [gpu for gpu in meter.live if gpu.stats.missing_seconds]
    if not gapped:
        return
    missing = sum(gpu.stats.missing_seconds for gpu in gapped)
    part = missing / (missing + sum(gpu.stats.seconds for gpu in meter.live))
    worst = max(gapped, key=lambda gpu: gpu.stats.missing_seconds)
    which = f" of GPU {listed([gpu.stats.name for gpu in gapped])}" * (len(gapped) < len(meter.live))
    yield Hit(
        message=f"Readings{which} are missing for {time_text(worst.stats.missing_seconds)}, first at "
        f"{_moment(worst, _first_gap(worst))}. That is {percent(part)} of the GPUs' time, and is not in the total; at "
        f"their mean power it would add an estimated {energy_text(meter.missing_kwh)}.",
        advice="If the job ran meanwhile, add the estimate. Start and stop the logger with the job.",
        files=[gpu.stats.file for gpu in gapped],
        severity="warning" if part >= share else "info",
        evidence={"share": part, "missing_kwh": meter.missing_kwh, "gpus": [gpu.stats.name for gpu in gapped]},
    )


@rule("warning")
def clock_step(meter: Meter) -> Iterator[Hit]:
    """The time in a power log goes back.

    nvidia-smi writes local time, which goes back when summer time ends or the clock is set. The next reading is taken
    to come one interval later, so the total is right for that. It counts twice what a file holds twice.

    Remedy: run the logger with `TZ=UTC`, and give logs as files of their own.
    """
    for gpu in {gpu.stats.file: gpu for gpu in meter.live if gpu.integral.steps}.values():
        first, count = gpu.integral.steps[0], len(gpu.integral.steps)
        again = f", and {counted(count - 1, 'more time')} later" * (count > 1)
        yield Hit(
            message=f"The time goes back by {time_text(first.back_by)} at {_moment(gpu, first.at)}{again}. "
            "What follows was counted as new readings.",
            advice="If the clock was set, the total is right; log with TZ=UTC. Remove any lines pasted twice.",
            files=[gpu.stats.file],
            evidence={"count": count, "seconds": first.back_by},
        )


def _first_gap(gpu: Metered) -> float:
    integral = gpu.integral
    start = min(float(each.times.min()) for each in gpu.log.gpus)
    if integral.times[0] - start > integral.longest_wait:
        return start
    return float(integral.times[integral.gaps[0] if len(integral.gaps) else -1])


def _moment(gpu: Metered, seconds: float) -> str:
    if gpu.log.zone == "elapsed":
        return time_text(seconds)
    latest = (datetime.max - datetime(1970, 1, 2)).total_seconds()
    moment = datetime(1970, 1, 1) + timedelta(seconds=min(seconds, latest))
    return f"{moment:%Y-%m-%d %H:%M:%S}" + " UTC" * (gpu.log.zone == "utc")


RULES = (power_gap, clock_step)
