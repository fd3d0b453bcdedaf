"""What a run drew in all, and after its first fault."""

from collections.abc import Sequence

import numpy as np

from tfdebug.analyzers.commands.energy.costs import consumption, consumption_text, energy_text, factors_of
from tfdebug.analyzers.commands.energy.integral import Floats
from tfdebug.analyzers.commands.energy.log_clock import duration, kwh_within, training_waits
from tfdebug.analyzers.commands.energy.meter import JOULES_PER_KWH, Meter
from tfdebug.analyzers.commands.energy.options import EnergyOptions
from tfdebug.analyzers.commands.energy.report import Consumption, Spending
from tfdebug.analyzers.commands.run.report import RunReport
from tfdebug.analyzers.commands.run.timeline import Timeline
from tfdebug.analyzers.core.report import Skipped
from tfdebug.analyzers.core.wording import counted, valid_text
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.training.logs.log import Clock
from tfdebug.loaders.training.power.load import find_power_logs


def add_spending(report: RunReport, timeline: Timeline, power_logs: Sequence[str], options: EnergyOptions) -> None:
    """A power log that was only come upon is no reason to fail the run."""
    try:
        report.spending = _spending(report, timeline, power_logs, options)
    except TfdebugError as error:
        if power_logs or options != EnergyOptions():
            raise
        report.skipped.append(Skipped("energy", valid_text(str(error))))
    if report.spending and report.spending.after_fault:
        spent, step = consumption_text(report.spending.after_fault), report.summary.first_fault_step
        report.summary.headline += f" After step {step:,} the run spent {spent}."


def _spending(report: RunReport, timeline: Timeline, logs: Sequence[str], options: EnergyOptions) -> Spending | None:
    clock, meter = timeline.curves.log.clock if timeline.curves else None, None
    if options.stated_watts is not None:
        if logs:
            raise TfdebugError("--watts estimates what --power-log measures; give one of them")
        seconds, remarks = duration(timeline.folder.path, clock, options)
        total = consumption("estimated", seconds, options.stated_watts * seconds / JOULES_PER_KWH, options)
    elif logs := logs or find_power_logs(timeline.folder.loose_files):
        meter = Meter(logs, options)
        report.sources += meter.sources
        total, remarks = consumption("measured", meter.seconds, meter.kwh, options), meter.remarks + _omissions(meter)
    elif options != EnergyOptions():
        raise TfdebugError(f"{timeline.folder.path}: holds no power log; name one with --power-log, or give --watts")
    else:
        return None
    spending = Spending(total=total, factors=factors_of(options), remarks=remarks)
    if (fault := report.summary.first_fault_step) is not None:
        first, last = _extent(timeline)
        if clock and clock.steps[-1] >= fault and training_waits(clock).any():
            spending.after_fault = _by_the_clock(spending, clock, fault, meter, options)
        elif last > first:
            remarks.append("No log has times for the steps after the fault, so their part is their share of all steps.")
            share = min(max((last - fault) / (last - first), 0), 1)
            spending.after_fault = consumption("estimated", share * total.seconds, share * total.kwh, options)
    return spending


def _omissions(meter: Meter) -> list[str]:
    gaps = f"Gaps in the power log, of an estimated {energy_text(meter.missing_kwh)}, are left out."
    silent = len(meter.gpus) - len(meter.live)
    return [gaps] * bool(meter.missing_kwh) + [f"{counted(silent, 'GPU')} gave no readings."] * bool(silent)


def _extent(timeline: Timeline) -> tuple[int, int]:
    """The step that the run started from, and its last."""
    loss = timeline.curves.log.loss if timeline.curves else None
    logged = loss.steps.tolist() if loss else []
    first = max(2 * logged[0] - logged[1], 0) if len(logged) > 1 else 0
    return first, max([*logged[-1:], *(moment.step or 0 for moment in timeline.moments)], default=0)


def _by_the_clock(
    spending: Spending, clock: Clock, fault: int, meter: Meter | None, options: EnergyOptions
) -> Consumption:
    edges, waits = _from_step(clock, fault)
    seconds, total = float(waits.sum()), spending.total
    if meter and clock.is_dated:
        kwh = kwh_within(meter, edges, (waits > 0).astype(np.float64), options.utc_offset, spending.remarks)
        if kwh is not None:
            return consumption("measured", seconds, kwh, options)
    if meter:
        spending.remarks.append("No readings could be tied to the steps after the fault, so the mean power stands in.")
    if options.hours is not None:
        seconds *= total.seconds / float(training_waits(clock).sum())
    return consumption("estimated", seconds, total.kwh * seconds / total.seconds, options)


def _from_step(clock: Clock, step: int) -> tuple[Floats, Floats]:
    """The moments from when the run last passed a step, and the time that it trained from each to the next."""
    before = np.flatnonzero(clock.steps < step)
    start = int(before[-1]) if len(before) else 0
    edges, waits = clock.seconds[start:].copy(), training_waits(clock)[start:]
    if len(before):
        waits[0] *= (clock.steps[start + 1] - step) / (clock.steps[start + 1] - clock.steps[start])
        edges[0] = edges[1] - waits[0]
    return edges, waits
