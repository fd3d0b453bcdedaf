"""The sections that `dynamics` and `run` share: a log's charts, and its table against another run's log."""

from collections.abc import Iterator, Sequence
from typing import get_args

from tfdebug.analyzers.commands.dynamics.report import (
    CurveKind,
    DynamicsSummary,
    MetricChange,
    SignalKind,
    StoredCurve,
    marked_steps,
)
from tfdebug.analyzers.core.report import Finding
from tfdebug.analyzers.core.wording import counted, listed, percent
from tfdebug.cli.views.sections import Cell, Chart, Mark, Table, Trace, prioritized_columns
from tfdebug.loaders.training.logs.roles import Role

REWARD = "Reward"
"""The title of the main chart of a run that has a reward."""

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
    "margin": "Margin",
    "log_probability": "Log-probability",
    "reward": "Reward",
    "loss_term": "Loss terms",
    "accuracy": "Accuracy",
    "score": "Score",
    "entropy": "Entropy",
    "kl": "KL",
    "equal_groups": "Groups with no variance",
    "reward_spread": "Spread of rewards",
    "length": "Length",
    "truncation": "Truncated",
    "clipping": "Clipped",
    "mismatch": "Gap between rollout and trainer",
    "learning_rate": "Learning rate",
    "grad_norm": "Gradient norm",
    "batch_size": "Batch size",
}
_OF_THE_OTHER = ("other_loss", "other_reward")
_NAMED_KINDS = (*get_args(Role), *get_args(SignalKind))
"""The charts whose title also gives the name of a lone curve."""
_OF_POLICIES = ("policy-collapse", "not-learning")
"""The rules that are marked on the main chart alone, be it the loss's or the reward's."""
_MAX_KINDS_OF_LINE = 2


def charts(
    curves: Sequence[StoredCurve],
    findings: Sequence[Finding],
    summary: DynamicsSummary | None,
    remarks: Sequence[str] = (),
) -> Iterator[Chart]:
    """Yields the chart of the judged curve, and a minor one for each other that varies, with the findings marked."""
    ends = [step for curve in curves if curve.kind not in _OF_THE_OTHER for step in curve.steps[:1] + curve.steps[-1:]]
    span = (min(ends, default=0), max(ends, default=0))
    note = " ".join(map(_sentence, [*remarks, *(_how_it_was_read(summary) if summary else ())]))
    titles = _SIDE_CHARTS
    reward = summary and (summary.reward_metric or (None if summary.loss_metric else summary.judged_metric))
    rewards = _traces([curve for curve in curves if curve.name == reward], "reward")
    rewards += _traces(curves, "other_reward") if rewards else []
    losses = _traces(curves, "loss", "other_loss", "eval_loss")
    leads = bool(rewards)  # a policy's loss says little
    if leads:
        marks = _marks(findings, rewards, "reward", "loss")
        yield Chart(REWARD, span, rewards, marks, note=note, may_be_log=False)
    if losses:
        marks = _marks([f for f in findings if not (leads and f.rule in _OF_POLICIES)], losses, "loss")
        yield Chart("Loss", span, losses, marks, note="" if leads else note, is_minor=leads)
    if rewards:
        curves = [curve for curve in curves if curve.kind != "reward" or curve.values != rewards[0].ys]
        titles = titles | {"reward": "Other rewards"}
    for finding in (each for each in findings if each.rule == "overfitting"):
        # Beside a training loss that falls by decades, its rise would look flat.
        named = finding.evidence.get("metrics")
        first_named = named[:1] if isinstance(named, list) else []
        if worst := [trace for trace in _traces(curves, "eval_loss") if trace.label in first_named]:
            marks = _marks([finding], worst, "loss")
            yield Chart(f"Evaluation loss ({worst[0].label})", span, worst, marks, is_minor=True)
    for kind, title in titles.items():
        traces = _traces(curves, kind)
        if any(len(set(trace.ys)) > 1 for trace in traces):
            title = f"{title} ({traces[0].label})" if kind in _NAMED_KINDS and _has_own_name(traces, kind) else title
            marks = _marks(findings, traces) if rewards and kind == "reward" else _marks(findings, traces, kind)
            yield Chart(title, span, traces, marks, is_minor=True, may_be_log=kind == "grad_norm")
    for trace in _traces(curves, "metric"):
        yield Chart(trace.label, span, [trace], _marks(findings, [trace]), is_minor=True)


def _has_own_name(traces: Sequence[Trace], kind: str) -> bool:
    """Whether a lone curve, which gets no legend, is named other than its kind."""
    return len(traces) == 1 and traces[0].label.casefold() != kind


def _how_it_was_read(summary: DynamicsSummary) -> list[str]:
    kinds = [f"{counted(each.count, 'line')} like '{each.example}'" for each in summary.lines[:_MAX_KINDS_OF_LINE]]
    if len(summary.lines) > len(kinds):
        kinds.append(counted(len(summary.lines) - len(kinds), "other kind of line", "other kinds of line"))
    used = [f"Read from {listed(kinds)}."] if kinds else []
    return [*used, *summary.remarks]


def against_table(changes: Sequence[MetricChange]) -> Table:
    """Returns the table of how each metric differs from another run's."""
    columns = prioritized_columns(
        {"Metric": 0, "Better": 3, "This run": 0, "Other": 0, "Change": 0, "Std errors": 1, "Steps": 4}
    )
    return Table("Compared with the other run", columns, [_cells(each) for each in changes])


def _sentence(remark: str) -> str:
    return f"{remark[:1].upper()}{remark[1:].rstrip('.')}."


def _traces(curves: Sequence[StoredCurve], *kinds: CurveKind) -> list[Trace]:
    return [
        Trace("the other run" if curve.kind in _OF_THE_OTHER else curve.name, curve.steps, curve.values)
        for curve in curves
        if curve.kind in kinds and any(value is not None for value in curve.values)
    ]


def _marks(findings: Sequence[Finding], traces: Sequence[Trace], *kinds: CurveKind) -> list[Mark]:
    """Returns the marks of the findings that belong on a kind of chart, or whose evidence names one of its curves."""
    labels = {trace.label for trace in traces}
    marks = []
    for finding in findings:
        if finding.step is not None and _CHART_OF_RULE.get(finding.rule, "loss") in kinds:
            steps = _steps(finding.evidence.get("steps")) or [finding.step]
        else:
            steps = sorted(step for metric, step in marked_steps(finding).items() if metric in labels)[:1]
        if steps:
            marks.append(Mark(finding.rule, finding.severity, steps))
    return marks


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
