"""The sections that `dynamics` and `run` share: a log's charts, and its table against another run's log."""

from collections.abc import Iterator, Sequence

from tfdebug.analyzers.commands.dynamics.report import CurveKind, MetricChange, StoredCurve
from tfdebug.analyzers.core.report import Finding
from tfdebug.analyzers.core.wording import percent
from tfdebug.cli.views.sections import Cell, Chart, Mark, Table, Trace, prioritized_columns

_CHART_OF_RULE: dict[str, CurveKind] = {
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


def charts(curves: Sequence[StoredCurve], findings: Sequence[Finding], remarks: Sequence[str]) -> Iterator[Chart]:
    """Yields the loss's chart, and a minor one for each other curve that varies, with the findings marked."""
    ends = [step for curve in curves if curve.kind != "other_loss" for step in curve.steps[:1] + curve.steps[-1:]]
    span = (min(ends, default=0), max(ends, default=0))
    if traces := _traces(curves, "loss", "other_loss", "eval_loss"):
        yield Chart("Loss", span, traces, _marks(findings, "loss"), note=" ".join(map(_sentence, remarks)))
    for finding in (each for each in findings if each.rule == "overfitting"):
        # Beside a training loss that falls by decades, its rise would look flat.
        named = finding.evidence.get("metrics")
        first_named = named[:1] if isinstance(named, list) else []
        if worst := [trace for trace in _traces(curves, "eval_loss") if trace.label in first_named]:
            marks = [mark for mark in _marks(findings, "loss") if mark.label == "overfitting"]
            yield Chart(f"Evaluation loss ({worst[0].label})", span, worst, marks, is_minor=True)
    for kind, title in _SIDE_CHARTS.items():
        traces = _traces(curves, kind)
        if traces and len(set(traces[0].ys)) > 1:
            yield Chart(title, span, traces, _marks(findings, kind), is_minor=True, may_be_log=kind == "grad_norm")


def against_table(changes: Sequence[MetricChange]) -> Table:
    """Returns the table of how each metric differs from another run's."""
    columns = prioritized_columns(
        {"Metric": 0, "Better": 3, "This run": 0, "Other": 0, "Change": 0, "Std errors": 1, "Steps": 4}
    )
    return Table("Against", columns, [_cells(each) for each in changes])


def _sentence(remark: str) -> str:
    return f"{remark[:1].upper()}{remark[1:].rstrip('.')}."


def _traces(curves: Sequence[StoredCurve], *kinds: CurveKind) -> list[Trace]:
    return [
        Trace("the other run" if curve.kind == "other_loss" else curve.name, curve.steps, curve.values)
        for curve in curves
        if curve.kind in kinds and any(value is not None for value in curve.values)
    ]


def _marks(findings: Sequence[Finding], kind: CurveKind) -> list[Mark]:
    return [
        Mark(finding.rule, finding.severity, _steps(finding.evidence.get("steps")) or [finding.step])
        for finding in findings
        if finding.step is not None and _CHART_OF_RULE.get(finding.rule, "loss") == kind
    ]


def _steps(listed: object) -> list[int]:
    """Returns the steps listed in a finding's evidence, which has no schema and may have been edited in a file."""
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
