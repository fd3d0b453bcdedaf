"""The view of `dynamics`: the curves with the findings marked on them, and the run's statistics."""

from collections.abc import Iterator

from tfdebug.analyzers.commands.dynamics.report import DynamicsReport, DynamicsSummary
from tfdebug.analyzers.core.wording import counted, number
from tfdebug.cli.views import Presentation, curves
from tfdebug.cli.views.sections import Cell, Facts, Page, Section, optional_share


def page(report: DynamicsReport, presentation: Presentation) -> Page:
    summary = report.summary
    subtitle = [f"run {summary.run}"] if summary.run else []
    if summary.first_step is not None and summary.last_step is not None:
        subtitle += [counted(summary.points, "point"), f"steps {summary.first_step:,} to {summary.last_step:,}"]
    if summary.lr_schedule not in ("unknown", "other"):
        subtitle.append(f"{summary.lr_schedule} schedule")
    return Page(subtitle, list(_sections(report)))


def _sections(report: DynamicsReport) -> Iterator[Section]:
    yield from curves.charts(report.curves, report.active_findings, report.summary)
    if report.against:
        yield curves.against_table(report.against)
    yield Facts("Statistics", [(name, value) for name, value in _facts(report.summary) if value is not None])


def _facts(summary: DynamicsSummary) -> list[tuple[str, Cell]]:
    def at(value: float | None, step: int | None) -> str | None:
        return None if value is None or step is None else f"{number(value)} at step {step:,}"

    of_the_curve: list[tuple[str, Cell]] = [
        ("trend", summary.trend),
        ("at the end", summary.convergence),
        ("best loss", at(summary.best_loss, summary.best_step)),
    ]
    is_policy_loss = summary.reward_metric and summary.loss_metric
    return [
        *([] if is_policy_loss else of_the_curve),
        ("best evaluation loss", at(summary.best_eval_loss, summary.best_eval_step)),
        ("noise", optional_share(summary.noise)),
        ("peak learning rate", None if summary.peak_lr is None else number(summary.peak_lr)),
        ("warm-up ends at step", summary.warmup_end),
        ("median gradient norm", None if summary.median_grad_norm is None else number(summary.median_grad_norm)),
        ("NaN or Inf gradient norms", summary.overflows or None),
        ("resumes", len(summary.resumed_at) or None),
    ]
