"""Measures and judges a training log."""

from collections.abc import Iterator, Sequence

from tfdebug.analyzers.commands.dynamics.downsample import downsample
from tfdebug.analyzers.commands.dynamics.history import History, enough_losses
from tfdebug.analyzers.commands.dynamics.report import CurveKind, DynamicsReport, StoredCurve
from tfdebug.analyzers.commands.dynamics.rules import RULES
from tfdebug.analyzers.commands.dynamics.summary import conclude, summarise
from tfdebug.analyzers.compute.curve import FEWEST_POINTS
from tfdebug.analyzers.core.gate import Gate
from tfdebug.analyzers.core.report import UNREAD, Skipped, SourceFile
from tfdebug.analyzers.core.wording import valid_text
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.training.logs.log import Log, Series

_MOST_EVAL_CURVES = 12


def judge_log(log: Log, labels: Sequence[str], gate: Gate, other: Log | None = None) -> DynamicsReport:
    """`labels` name the log and, if there is one, the other run's."""
    history = History(log, other)
    if history.changes == [] and history.breakdown is None:
        raise TfdebugError(f"{' and '.join(labels)}: no loss or score is logged over the same steps in both")
    return judge_history(history, labels, gate)


def judge_history(history: History, labels: Sequence[str], gate: Gate) -> DynamicsReport:
    files = [*history.log.files, *(history.other.files if history.other else ())]
    report = DynamicsReport(
        inputs=[valid_text(label) for label in labels],
        sources=[SourceFile(valid_text(each.file.path), each.format, each.file.size) for each in files],
        summary=summarise(history),
        against=history.changes or [],
        curves=list(_curves(history)),
    )
    if shortage := enough_losses(history):
        report.skipped.append(Skipped(UNREAD, f"{shortage}, and a curve needs {FEWEST_POINTS}"))
    gate.judge(report, RULES, history, complete=not shortage)
    conclude(report, history)
    return report


def _curves(history: History) -> Iterator[StoredCurve]:
    log, other = history.log, history.other
    drawn: list[tuple[Series | None, CurveKind]] = [(history.logged_loss, "loss")]
    drawn += [(other.loss if other else None, "other_loss")]
    drawn += [(series, "eval_loss") for series in log.eval_losses[:_MOST_EVAL_CURVES]]
    drawn += [(log.learning_rate, "learning_rate"), (log.grad_norm, "grad_norm"), (log.batch_size, "batch_size")]
    return (downsample(series, kind) for series, kind in drawn if series and len(series.values))
