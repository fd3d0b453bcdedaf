"""Measures and judges a training log."""

import os
from collections.abc import Sequence

from msgspec import structs

from tfdebug.analyzers.commands.dynamics.curves import stored_curves
from tfdebug.analyzers.commands.dynamics.history import History, enough_losses
from tfdebug.analyzers.commands.dynamics.options import DynamicsOptions
from tfdebug.analyzers.commands.dynamics.report import DynamicsReport
from tfdebug.analyzers.commands.dynamics.rules import RULES
from tfdebug.analyzers.commands.dynamics.rules.learning_rate import lr_discontinuity
from tfdebug.analyzers.commands.dynamics.summary import conclude, summarise
from tfdebug.analyzers.compute.curve import MIN_POINTS
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.gate import Gate
from tfdebug.analyzers.core.inputs import Inputs
from tfdebug.analyzers.core.options import LogOptions
from tfdebug.analyzers.core.report import Finding, Report
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.training.logs.load import load_log
from tfdebug.loaders.training.logs.log import Log, LogChoice
from tfdebug.loaders.types import LogSource


def analyze(options: DynamicsOptions, gate: Gate, pool: Pool) -> DynamicsReport:
    log = read_log(options.source, choice := log_choice(options))
    other = None if options.against is None else read_log(options.against, structs.replace(choice, run=None))
    return judge_log(log, options.labels, gate, other, ["*"] if options.all else options.metric)


def judge_log(
    log: Log, labels: Sequence[str], gate: Gate, other: Log | None = None, charted: Sequence[str] = ()
) -> DynamicsReport:
    """Judges a log that is already loaded. `labels` name the log and, if there is one, the other run's."""
    history = History(log, other)
    if history.changes == [] and (history.breakdown is None or history.breakdown.severity != "error"):
        raise TfdebugError(f"{' and '.join(labels)}: no loss or score is logged over the same steps in both")
    return judge_history(history, labels, gate, charted)


def judge_history(history: History, labels: Sequence[str], gate: Gate, charted: Sequence[str] = ()) -> DynamicsReport:
    """Runs the rules on a measured log, and builds the report. `charted` are globs of further metrics to chart."""
    inputs = Inputs(labels, gate)
    for log in filter(None, (history.log, history.other)):
        inputs.add_log(log)
    report = DynamicsReport(
        inputs=inputs.labels,
        summary=summarise(history),
        against=history.changes or [],
    )
    if reason := why_too_short(history):
        inputs.mark_unread(reason)
    inputs.finish(report, RULES, history)
    report.curves = stored_curves(history, charted, report.active_findings)
    conclude(report, history)
    return report


def why_too_short(history: History) -> str | None:
    """Returns the reason for which a log with too few losses counts as unread, or None if it has enough."""
    shortage = enough_losses(history)
    return shortage and f"{shortage}, and a curve needs {MIN_POINTS}"


def judge_for_run(
    log: Log, other: Log | None, label: str, gate: Gate, charted: Sequence[str]
) -> tuple[DynamicsReport, History]:
    """Judges a log for `run`, which names the causes of a failure itself."""
    history = History(log, other)
    history.names_causes = False
    return judge_history(history, [label], gate, charted), history


def rate_breaks_before(step: int, history: History, gate: Gate) -> list[Finding]:
    """Finds the breaks in the learning rate that led up to a failure, which the report folds into that failure."""
    history.attend_only_to(step)
    report = Report(inputs=[])
    Inputs([], gate).finish(report, [lr_discontinuity], history)
    return [finding for finding in report.findings if finding.rule == lr_discontinuity.name]


def log_choice(options: LogOptions) -> LogChoice:
    return LogChoice(options.loss, options.run, tuple(options.pattern))


def read_log(source: LogSource, choice: LogChoice) -> Log:
    """Loads a log from a path, or from memory."""
    if isinstance(source, str | os.PathLike):
        return load_log(source, choice)
    from tfdebug.loaders.training.logs.in_memory import log_in_memory

    return log_in_memory(source, choice)
