"""Reduces a run's report to its row in the table of runs, so that the rest of it can be freed."""

import numpy as np

from tfdebug.analyzers.commands.run.report import BestValue, RunReport, RunRow
from tfdebug.analyzers.commands.run.timeline import Timeline
from tfdebug.analyzers.core.statistics import median
from tfdebug.analyzers.core.wording import valid_text
from tfdebug.loaders.training.logs.column_names import is_held_out
from tfdebug.loaders.training.logs.log import Log, Series
from tfdebug.loaders.training.logs.roles import direction_of, role_of

_OVERLAID = ("loss", "eval_loss", "reward", "accuracy", "score", "learning_rate", "grad_norm")
"""The kinds of curve that a row keeps, one of each."""


def row_of(name: str, path: str, report: RunReport, timeline: Timeline) -> RunRow:
    """Returns the row of a run that was judged."""
    dynamics = report.summary.dynamics
    problems = [finding.rule for finding in report.active_findings if finding.severity != "info"]
    best = _best_evaluation(timeline.curves.log) if timeline.curves else None
    named = (best.metric if best else None, dynamics.judged_metric if dynamics else None)
    curves = sorted(report.curves, key=lambda curve: curve.name not in named)
    firsts = (next((curve for curve in curves if curve.kind == kind), None) for kind in _OVERLAID)
    return RunRow(
        name=valid_text(name),
        path=valid_text(path),
        ending=report.summary.ending,
        verdict=report.verdict,
        headline=report.summary.headline,
        problems=list(dict.fromkeys(problems)),
        final_loss=dynamics.final_loss if dynamics else None,
        final_reward=_final_level(timeline.curves.log.reward) if timeline.curves else None,
        best_evaluation=best,
        best_checkpoint=report.best_checkpoint,
        last_good_checkpoint=report.last_good_checkpoint,
        curves=list(filter(None, firsts)),
    )


def unjudged_row(name: str, path: str, error: Exception) -> RunRow:
    """Returns the row of a run that could not be judged."""
    message = valid_text(str(error))
    return RunRow(name=valid_text(name), path=valid_text(path), error=message, headline=f"Not judged: {message}.")


def _final_level(series: Series | None) -> float | None:
    finite = series.values[np.isfinite(series.values)] if series else np.empty(0)
    return median(finite[-max(len(finite) // 20, 1) :]) if len(finite) else None


def _best_evaluation(log: Log) -> BestValue | None:
    """Returns the lowest evaluation loss, or else the best held-out accuracy, score or reward."""
    scores = (each for each in log.metrics if is_held_out(each.name) and role_of(each.name) and direction_of(each.name))
    if log.eval_losses:
        return _best_of(log.eval_losses[0], is_lower_better=True)
    score = next(scores, None)
    return _best_of(score, is_lower_better=direction_of(score.name) == "lower") if score else None


def _best_of(series: Series, *, is_lower_better: bool) -> BestValue | None:
    finite = np.flatnonzero(np.isfinite(series.values))
    if not len(finite):
        return None
    place = finite[(np.argmin if is_lower_better else np.argmax)(series.values[finite])]
    return BestValue(
        metric=valid_text(series.name),
        better="lower" if is_lower_better else "higher",
        value=float(series.values[place]),
        step=int(series.steps[place]),
    )
