"""Measures a job's energy from its power logs, or estimates it from stated watts."""

from collections.abc import Sequence

from tfdebug.analyzers.commands.energy.costs import consumption, consumption_text, factors_of
from tfdebug.analyzers.commands.energy.gpu_energy import JOULES_PER_KWH, Meter
from tfdebug.analyzers.commands.energy.log_clock import training_duration
from tfdebug.analyzers.commands.energy.options import EnergyOptions
from tfdebug.analyzers.commands.energy.report import EnergyReport, EnergySummary
from tfdebug.analyzers.commands.energy.rules import RULES
from tfdebug.analyzers.commands.energy.run_energy import measure_spending
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.gate import Gate
from tfdebug.analyzers.core.inputs import Inputs
from tfdebug.analyzers.core.wording import counted, listed, number
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io import fs
from tfdebug.loaders.limits import MAX_FOLDER_DEPTH
from tfdebug.loaders.training.logs.load import load_log
from tfdebug.loaders.training.logs.log import Log, LogChoice
from tfdebug.loaders.training.power.layout import QUERY
from tfdebug.loaders.training.power.load import find_power_logs, is_power_log
from tfdebug.loaders.training.recording import open_recording
from tfdebug.loaders.training.runs.find import find_run
from tfdebug.loaders.training.runs.logs import plan_logs, read_furthest

__all__ = ["analyze", "consumption_text", "measure_spending"]


def analyze(options: EnergyOptions, gate: Gate, pool: Pool) -> EnergyReport:
    """Reports the energy that a job drew, with its emissions and cost where their factors are given."""
    inputs = Inputs(options.labels, gate)
    report = EnergyReport(inputs=inputs.labels, summary=EnergySummary(factors=factors_of(options)))
    if options.stated_watts is None:
        _measure(inputs, report, Meter(_power_logs(options.paths), options), options)
    else:
        _estimate(inputs, report, options.stated_watts, options)
    return report


def _power_logs(paths: Sequence[str]) -> list[str]:
    """Returns the power logs that these paths name or hold, each once."""
    if not paths:
        raise TfdebugError("give a power log or a run's folder, or --watts and --hours")
    logs = []
    for path in paths:
        found = find_power_logs(fs.files_below(path, MAX_FOLDER_DEPTH)) if fs.is_folder(path) else [path]
        if not found:
            raise TfdebugError(f"{path}: holds no power log; write one with `{QUERY}`, or estimate with --watts")
        logs += found
    return list({fs.real(path): path for path in logs}.values())


def _measure(inputs: Inputs, report: EnergyReport, meter: Meter, options: EnergyOptions) -> None:
    """Fills in the report from power logs."""
    summary = report.summary
    inputs.sources += meter.sources
    report.gpus = [gpu.stats for gpu in meter.gpus]
    summary.total = total = consumption("measured", meter.seconds, meter.kwh, options)
    summary.missing_kwh = meter.missing_kwh
    summary.remarks = meter.remarks
    if silent := [gpu.name for gpu in report.gpus if gpu.kwh is None]:
        inputs.mark_unread(f"GPU {listed(silent)} gave no readings that cover any time")
    inputs.finish(report, RULES, meter)
    count = counted(len(meter.gpus), "GPU")
    if silent:
        count = f"{len(meter.reporting):,} of {count}"
    summary.headline = f"{count} used {consumption_text(total)}."


def _estimate(inputs: Inputs, report: EnergyReport, watts: float, options: EnergyOptions) -> None:
    """Fills in the report from stated watts and a duration."""
    paths = options.paths
    paths_needed = 1 if options.hours is None else 0
    if len(paths) != paths_needed:
        raise TfdebugError("--watts needs a duration: either --hours, or one run's folder or training log")
    log = _training_log(paths[0]) if paths else Log()
    seconds, report.summary.remarks = training_duration(paths[0] if paths else "", log.clock, options)
    inputs.list_files(log.files)
    report.summary.total = total = consumption("estimated", seconds, watts * seconds / JOULES_PER_KWH, options)
    inputs.finish(report, (), None)
    report.summary.headline = f"At {number(watts)} W, the job used {consumption_text(total)}."


def _training_log(path: str) -> Log:
    """Loads the training log at a path, or the one that gets furthest in a run's folder."""
    if is_power_log(path):
        raise TfdebugError(f"{path}: is a power log, so leave out --watts; or leave out the log, and give --hours")
    if not fs.is_folder(path):
        return load_log(path)
    folder, _ = find_run(path)
    ranks = open_recording(folder.recording).ranks if folder.recording else []
    return read_furthest(plan_logs(folder, ranks[0].metrics if ranks else None, None), LogChoice()).log or Log()
