"""Works out what a training run drew in all, and after its first fault."""

from collections.abc import Sequence

import numpy as np

from tfdebug.analyzers.commands.energy.costs import consumption, energy_text, factors_of
from tfdebug.analyzers.commands.energy.gpu_energy import JOULES_PER_KWH, Meter
from tfdebug.analyzers.commands.energy.log_clock import kwh_within, training_duration, training_intervals
from tfdebug.analyzers.commands.energy.options import PowerOptions
from tfdebug.analyzers.commands.energy.report import Consumption, Spending
from tfdebug.analyzers.core.report import SourceFile
from tfdebug.analyzers.core.wording import counted
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.tensors.dtypes import Floats
from tfdebug.loaders.training.logs.log import Clock
from tfdebug.loaders.training.power.load import find_power_logs
from tfdebug.loaders.training.runs.find import RunFolder


def measure_spending(
    folder: RunFolder,
    power_logs: Sequence[str],
    options: PowerOptions,
    *,
    clock: Clock | None,
    step_range: tuple[int, int],
    fault_step: int | None,
) -> tuple[Spending | None, list[SourceFile]]:
    """Returns a run's energy and the power logs that were read. Without a log or `watts` there is none."""
    meter = None
    if options.stated_watts is not None:
        if power_logs:
            raise TfdebugError("--watts estimates what --power-log measures; give one of them")
        seconds, remarks = training_duration(folder.path, clock, options)
        total = consumption("estimated", seconds, options.stated_watts * seconds / JOULES_PER_KWH, options)
    elif logs := power_logs or find_power_logs(folder.loose_files):
        meter = Meter(logs, options)
        total = consumption("measured", meter.seconds, meter.kwh, options)
        remarks = meter.remarks + _omission_remarks(meter)
    elif options.has_power_options:
        raise TfdebugError(f"{folder.path}: holds no power log; name one with --power-log, or give --watts")
    else:
        return None, []

    spending = Spending(total=total, factors=factors_of(options), remarks=remarks)
    if fault_step is not None:
        first, last = step_range
        if clock and clock.steps[-1] >= fault_step and training_intervals(clock).any():
            spending.after_fault = _consumption_after_fault(spending, clock, fault_step, meter, options)
        elif last > first:
            remarks.append(
                "No log has times for the steps after the fault, so their energy is estimated by step count."
            )
            share = min(max((last - fault_step) / (last - first), 0), 1)
            spending.after_fault = consumption("estimated", share * total.seconds, share * total.kwh, options)
    return spending, meter.sources if meter else []


def _omission_remarks(meter: Meter) -> list[str]:
    """Returns remarks on what a measured total leaves out."""
    remarks = []
    if meter.missing_kwh:
        remarks.append(f"Gaps in the power log, of an estimated {energy_text(meter.missing_kwh)}, are left out.")
    if silent := len(meter.gpus) - len(meter.reporting):
        remarks.append(f"{counted(silent, 'GPU')} gave no readings.")
    return remarks


def _consumption_after_fault(
    spending: Spending, clock: Clock, fault_step: int, meter: Meter | None, options: PowerOptions
) -> Consumption:
    """Returns the energy after a fault: from the readings if they cover that time, or else at the mean power."""
    edges, intervals = _intervals_from_step(clock, fault_step)
    seconds = float(intervals.sum())
    total = spending.total
    if meter and clock.is_dated:
        kwh = kwh_within(meter, edges, (intervals > 0).astype(np.float64), options.utc_offset, spending.remarks)
        if kwh is not None:
            return consumption("measured", seconds, kwh, options)
    if meter:
        spending.remarks.append(
            "No readings could be matched to the steps after the fault, so the mean power was used."
        )
    if options.hours is not None:
        seconds *= total.seconds / float(training_intervals(clock).sum())
    return consumption("estimated", seconds, total.kwh * seconds / total.seconds, options)


def _intervals_from_step(clock: Clock, step: int) -> tuple[Floats, Floats]:
    """Returns the logged times since the run last passed a step, and how long it trained from each to the next."""
    before = np.flatnonzero(clock.steps < step)
    start = int(before[-1]) if len(before) else 0
    edges = clock.seconds[start:].copy()
    intervals = training_intervals(clock)[start:]
    if len(before):
        intervals[0] *= (clock.steps[start + 1] - step) / (clock.steps[start + 1] - clock.steps[start])
        edges[0] = edges[1] - intervals[0]
    return edges, intervals
