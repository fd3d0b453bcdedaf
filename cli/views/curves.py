"""The sections that `dynamics` and `run` share: a log's charts, and its table against another run's log."""

from collections.abc import Iterator, Sequence
from typing import get_args

from tfdebug.analyzers.commands.dynamics.report import CurveKind, DynamicsSummary, MetricChange, StoredCurve
from tfdebug.analyzers.core.report import Finding
from tfdebug.analyzers.core.wording import counted, listed, percent
from tfdebug.cli.views.sections import Cell, Chart, Mark, Table, Trace, prioritized_columns
from tfdebug.loaders.training.logs.roles import Role

_CHART_OF_RULE: dict[str, CurveKind] = {
    "reward-collapse": "reward",
    "lr-zero": "learning_rate",
    "lr-discontinuity": "learning_rate",
    "gradient-spike": "grad_norm",
    "no-gradient": "grad_norm",
    "batch-size-change": "batch_size",
}
"""The chart on which a rule's findings are marked, if not on the loss's."""
_SIDE_CHARTS: dict[CurveKind, str] = {
    "reward": "Reward",
    "loss_term": "Loss terms",
    "accuracy": "Accuracy",
    "score": "Score",
    "entropy": "Entropy",
    "kl": "KL",
    "learning_rate": "Learning rate",
    "grad_norm": "Gradient norm",
    "batch_size": "Batch size",
}
_MAX_KINDS_OF_LINE = 2


def charts(
    curves: Sequence[StoredCurve],
    findings: Sequence[Finding],
    summary: DynamicsSummary | None,
    remarks: Sequence[str] = (),
) -> Iterator[Chart]:
    """Yields the chart of the judged curve, and a minor one for each other that varies, with the findings marked."""
    ends = [step for curve in curves if curve.kind != "other_loss" for step in curve.steps[:1] + curve.steps[-1:]]
    span = (min(ends, default=0), max(ends, default=0))
    note = " ".join(map(_sentence, [*remarks, *(_how_it_was_read(summary) if summary else ())]))
    titles = _SIDE_CHARTS
    judged = [curve for curve in curves if summary and not summary.loss_metric and curve.name == summary.judged_metric]
    if traces := _traces(judged, "reward"):
        marks = [*_marks(findings, "reward"), *_marks(findings, "loss")]
        yield Chart("Reward", span, traces, marks, note=note, may_be_log=False)
        curves = [curve for curve in curves if curve not in judged]
        titles = titles | {"reward": "Other rewards"}
    if traces := _traces(curves, "loss", "other_loss", "eval_loss"):
        yield Chart("Loss", span, traces, _marks(findings, "loss"), note="" if judged else note, is_minor=bool(judged))
    for finding in (each for each in findings if each.rule == "overfitting"):
        # Beside a training loss that falls by decades, its rise would look flat.
        named = finding.evidence.get("metrics")
        first_named = named[:1] if isinstance(named, list) else []
        if worst := [trace for trace in _traces(curves, "eval_loss") if trace.label in first_named]:
            marks = [mark for mark in _marks(findings, "loss") if mark.label == "overfitting"]
            yield Chart(f"Evaluation loss ({worst[0].label})", span, worst, marks, is_minor=True)
    for kind, title in titles.items():
        traces = _traces(curves, kind)
        if any(len(set(trace.ys)) > 1 for trace in traces):
            title = f"{title} ({traces[0].label})" if kind in get_args(Role) and _has_own_name(traces, kind) else title
            yield Chart(title, span, traces, _marks(findings, kind), is_minor=True, may_be_log=kind == "grad_norm")
    for trace in _traces(curves, "metric"):
        yield Chart(trace.label, span, [trace], is_minor=True)


def _has_own_name(traces: Sequence[Trace], kind: str) -> bool:
    """Whether a lone curve, which gets no legend, is named other than its kind."""
    return len(traces) == 1 and traces[0].label.casefold() != kind


def _how_it_was_read(summary: DynamicsSummary) -> list[str]:
    kinds = [f"{counted(each.count, 'line')} like '{each.example}'" for each in summary.lines[:_MAX_KINDS_OF_LINE]]
    if len(summary.lines) > len(kinds):
        kinds.append(counted(len(summary.lines) - len(kinds), "more kind"))
    used = [f"Read from {listed(kinds)}."] if kinds else []
    return [*used, *summary.remarks]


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


def _steps(steps: object) -> list[int]:
    """Returns the steps listed in a finding's evidence, which has no schema and may have been edited in a file."""
    return [step for step in steps if isinstance(step, int)] if isinstance(steps, list) else []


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
