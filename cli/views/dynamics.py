"""The view of `dynamics`: the curves with the findings marked on them, and the run's figures."""

from collections.abc import Iterator

from tfdebug.analyzers.dynamics.records import CurveKind, DynamicsReport, DynamicsSummary, MetricChange
from tfdebug.analyzers.wording import counted, number, percent
from tfdebug.cli.views import Presentation
from tfdebug.cli.views.sections import Cell, Chart, Column, Facts, Mark, Page, Section, Share, Table, Trace

_HOMES: dict[str, CurveKind] = {
    "lr-zero": "learning_rate",
    "lr-discontinuity": "learning_rate",
    "gradient-spike": "grad_norm",
    "no-gradient": "grad_norm",
    "batch-size-change": "batch_size",
}
"""The chart on which a rule's findings are marked, if not on the loss's."""
_SIDE_CHARTS: dict[CurveKind, str] = {
    "learning_rate": "Learning rate",
    "grad_norm": "Gradient norm",
    "batch_size": "Batch size",
}


def page(report: DynamicsReport, presentation: Presentation) -> Page:
    summary, subtitle = report.summary, []
    if summary.first_step is not None and summary.last_step is not None:
        subtitle += [counted(summary.points, "point"), f"steps {summary.first_step:,} to {summary.last_step:,}"]
    if summary.lr_schedule not in ("unknown", "other"):
        subtitle.append(f"{summary.lr_schedule} schedule")
    return Page(subtitle, list(_sections(report)))


def _sections(report: DynamicsReport) -> Iterator[Section]:
    ends = [
        step for curve in report.curves if curve.kind != "other_loss" for step in curve.steps[:1] + curve.steps[-1:]
    ]
    span = (min(ends, default=0), max(ends, default=0))
    if traces := _traces(report, "loss", "other_loss", "eval_loss"):
        yield Chart("Loss", span, traces, _marks(report, "loss"), note=" ".join(map(_sentence, report.summary.remarks)))
    for finding in (each for each in report.active_findings if each.rule == "overfitting"):
        # Beside a training loss that falls by decades, its rise would look flat.
        named = finding.evidence.get("metrics")
        if worst := [t for t in _traces(report, "eval_loss") if isinstance(named, list) and t.label in named[:1]]:
            marks = [mark for mark in _marks(report, "loss") if mark.label == "overfitting"]
            yield Chart(f"Evaluation loss ({worst[0].label})", span, worst, marks, is_minor=True)
    for kind, title in _SIDE_CHARTS.items():
        traces = _traces(report, kind)
        if traces and len(set(traces[0].ys)) > 1:
            yield Chart(title, span, traces, _marks(report, kind), is_minor=True, may_be_log=kind == "grad_norm")
    if report.against:
        titles = {"Metric": 0, "Better": 3, "This run": 0, "Other": 0, "Change": 0, "Std errors": 1, "Steps": 4}
        yield Table("Against", [Column(*each) for each in titles.items()], [_cells(each) for each in report.against])
    yield Facts("Figures", [(name, value) for name, value in _figures(report.summary) if value is not None])


def _sentence(remark: str) -> str:
    return f"{remark[:1].upper()}{remark[1:].rstrip('.')}."


def _traces(report: DynamicsReport, *kinds: CurveKind) -> list[Trace]:
    return [
        Trace("the other run" if curve.kind == "other_loss" else curve.name, curve.steps, curve.values)
        for curve in report.curves
        if curve.kind in kinds and any(value is not None for value in curve.values)
    ]


def _marks(report: DynamicsReport, kind: CurveKind) -> list[Mark]:
    return [
        Mark(finding.rule, finding.severity, _steps(finding.evidence.get("steps")) or [finding.step])
        for finding in report.active_findings
        if finding.step is not None and _HOMES.get(finding.rule, "loss") == kind
    ]


def _steps(listed: object) -> list[int]:
    """Evidence has no schema, and a saved report may have been edited."""
    return [step for step in listed if isinstance(step, int)] if isinstance(listed, list) else []


def _cells(change: MetricChange) -> list[Cell]:
    size = percent(abs(change.relative_change))
    return [
        change.metric,
        change.better,
        change.value,
        change.other,
        f"{size} {'worse' if change.is_worse else 'better'}" if change.relative_change else "none",
        change.sigmas,
        f"{change.first_step:,} to {change.last_step:,}",
    ]


def _figures(summary: DynamicsSummary) -> list[tuple[str, Cell]]:
    def at(value: float | None, step: int | None) -> str | None:
        return None if value is None or step is None else f"{number(value)} at step {step:,}"

    return [
        ("trend", summary.trend),
        ("at the end", summary.convergence),
        ("best loss", at(summary.best_loss, summary.best_step)),
        ("best evaluation", at(summary.best_eval_loss, summary.best_eval_step)),
        ("noise", None if summary.noise is None else Share(summary.noise)),
        ("peak rate", None if summary.peak_lr is None else number(summary.peak_lr)),
        ("warm-up to step", summary.warmup_end),
        ("median gradient norm", None if summary.median_grad_norm is None else number(summary.median_grad_norm)),
        ("non-finite norms", summary.overflows or None),
        ("resumes", len(summary.resumed_at) or None),
    ]
