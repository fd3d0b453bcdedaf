"""The sections that set runs side by side: how each went, the settings that differ, and their curves overlaid."""

from collections.abc import Iterator, Sequence

from tfdebug.analyzers.commands.dynamics.report import CurveKind, StoredCurve
from tfdebug.analyzers.commands.run.report import Against, RunReport, RunRow, best_run, setting_text
from tfdebug.analyzers.core.wording import counted, listed, number
from tfdebug.cli.views.sections import Cell, Chart, Column, Precise, Section, Table, Trace, prioritized_columns

_CHARTS: dict[CurveKind, str] = {
    "loss": "Loss",
    "eval_loss": "Evaluation loss",
    "reward": "Reward",
    "accuracy": "Accuracy",
    "score": "Score",
    "learning_rate": "Learning rate",
    "grad_norm": "Gradient norm",
}
_MINOR_CHARTS = ("learning_rate", "grad_norm")
_HEADROOM: dict[CurveKind, float] = {"loss": 2, "eval_loss": 2, "grad_norm": 100}
"""How many times the highest first value a chart reaches up to. A gradient norm may spike far more than a loss."""
_MAX_OVERLAID = 21
"""How many curves a chart's colours and dashes can tell apart."""
_MAX_SETTINGS = 8
_MAX_VALUE_WIDTH = 24


def sections(report: RunReport, *, is_roomy: bool, with_curves: bool) -> Iterator[Section]:
    """Yields the table of runs, that of their settings, and where there is room their curves."""
    yield _runs_table(report)
    if report.differing_settings:
        yield _settings_table(report, is_roomy)
    if with_curves:
        yield from _overlays(report.runs)


def _runs_table(report: RunReport) -> Table:
    rows = report.runs
    best = best_run(rows)
    metrics = list(dict.fromkeys(row.best_evaluation.metric for row in rows if row.best_evaluation))
    titles = {"Run": 0, "Ended": 0, "Step": 0, "Verdict": 0}
    titles |= {
        "Loss": 4 if metrics else 0,
        "Reward": 3 if metrics else 0,
        "Best eval": 0,
        "At step": 5,
        "Checkpoint": 0,
    }
    notes = []
    if metrics:
        notes.append(f"Best eval shows {listed(metrics)}." + (f" The best run is {best.name}." if best else ""))
    if any(row.best_checkpoint or row.last_good_checkpoint for row in rows):
        notes.append("The checkpoint shown has the lowest evaluation loss, or else is the last good one.")
    if not report.takes_many:
        notes += [f"The verdict and exit code are those of the newest, {row.name}." for row in rows if row.gates]
    if report.runs_left_out:
        notes.append(f"Not judged: {counted(report.runs_left_out, 'older run')}; --max-runs raises the limit.")
    notes += [row.headline for row in rows if row.error and not row.gates]
    if not report.differing_settings and len(rows) > 1:
        notes.append(_on_missing_settings(rows) or "No setting differs.")
    return Table("Runs", prioritized_columns(titles), list(map(_cells, rows)), " ".join(notes), wraps=True)


def _cells(row: RunRow) -> list[Cell]:
    ending, best = row.ending, row.best_evaluation
    reached = "" if ending.step is None else f"{ending.step:,}"
    verdict = "not judged" if row.error else row.verdict
    return [
        row.name,
        ending.status,
        f"{reached}/{ending.planned_steps:,}" if reached and ending.planned_steps else reached,
        f"{verdict}: {row.problems[0]}" if row.problems and row.problems[0] != ending.status else verdict,
        row.final_loss,
        row.final_reward,
        _evaluation(best.value) if best else None,
        best.step if best else None,
        row.best_checkpoint or row.last_good_checkpoint,
    ]


def _evaluation(value: float) -> Cell:
    """Gives a value more digits, since the runs of a sweep often differ only in the fourth."""
    return Precise(value) if 0.01 <= abs(value) < 100 else value


def _on_missing_settings(rows: Sequence[RunRow]) -> str:
    lacking = [row.name for row in rows if not row.settings_found]
    if len(lacking) == len(rows):
        return "No settings were found."
    return f"No settings were found for {listed(lacking)}." if lacking else ""


def _settings_table(report: RunReport, is_roomy: bool) -> Table:
    """Returns a row for each run and a column for each setting."""
    names = report.differing_settings[: None if is_roomy else _MAX_SETTINGS]
    columns = [Column("Run"), *map(Column, names)]
    rows = [
        [
            row.name,
            *(_value(setting_text(row.settings[name]), is_roomy) if name in row.settings else "" for name in names),
        ]
        for row in report.runs
        if row.settings_found
    ]
    notes = ["These are the settings that differ.", _on_missing_settings(report.runs)]
    if hidden := report.differing_settings[len(names) :]:
        notes[0] = f"These settings differ, and --all adds {listed(hidden)}."
    return Table("Settings that differ", columns, rows, " ".join(filter(None, notes)), wraps=True)


def _value(text: str, is_roomy: bool) -> str:
    """Shortens a value in its middle, since a path differs at its end and a list at either."""
    half = _MAX_VALUE_WIDTH // 2
    return text if is_roomy or len(text) <= _MAX_VALUE_WIDTH else f"{text[: half - 5]}...{text[-half - 2 :]}"


def against_settings(against: Against, *, is_roomy: bool) -> Table:
    """Returns the table of the settings that differ from the other run's."""
    shown = against.settings[: None if is_roomy else _MAX_SETTINGS]
    rows = [[each.name, *(_value(setting_text(side), is_roomy) for side in (each.value, each.other))] for each in shown]
    hidden = len(against.settings) - len(shown)
    note = f"{hidden:,} more; --all lists them." if hidden else ""
    return Table("Settings that differ", [Column("Setting"), Column("This run"), Column("Other")], rows, note)


def _ceiling(curves: Sequence[StoredCurve], headroom: float | None) -> float | None:
    """Returns where to cut a chart off, if some curve climbs far above where the runs began."""
    values = [[value for value in curve.values if value is not None] for curve in curves]
    if headroom is None or min(map(min, values)) < 0:
        return None
    ceiling = headroom * max(each[0] for each in values)
    return ceiling if 0 < ceiling < max(map(max, values)) else None


def _overlays(rows: Sequence[RunRow]) -> Iterator[Chart]:
    """Yields a chart for each kind of curve that the runs log. A run has one colour in all of them."""
    first = sorted((row for row in rows if row.curves), key=lambda row: not row.gates)[:_MAX_OVERLAID]
    drawn = [row for row in rows if any(row is each for each in first)]
    left_out = f"Not drawn: {counted(len(rows) - len(drawn), 'run')}." if len(drawn) < len(rows) else ""
    for kind, title in _CHARTS.items():
        curves = [
            (colour, row, curve)
            for colour, row in enumerate(drawn)
            for curve in row.curves
            if curve.kind == kind and curve.steps and any(value is not None for value in curve.values)
        ]
        if not curves:
            continue
        names = list(dict.fromkeys(curve.name for _, _, curve in curves))
        ceiling = _ceiling([curve for _, _, curve in curves], _HEADROOM.get(kind))
        cut = f"Values above {number(ceiling)} are drawn at the top." if ceiling else ""
        yield Chart(
            f"{title} of each run",
            (min(curve.steps[0] for _, _, curve in curves), max(curve.steps[-1] for _, _, curve in curves)),
            [Trace(row.name, curve.steps, curve.values, colour=colour) for colour, row, curve in curves],
            note=" ".join(filter(None, (f"Logged as {listed(names)}.", cut, left_out))),
            ceiling=ceiling,
            is_minor=kind in _MINOR_CHARTS,
            may_be_log=kind.endswith("loss") or kind in _MINOR_CHARTS,
        )
