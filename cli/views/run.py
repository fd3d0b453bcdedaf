"""The view of `run`: the loss with checkpoints and findings on it, the timeline, and where the weights changed."""

import os
from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import structs

from tfdebug.analyzers.commands.run.report import CheckpointStats, RunReport
from tfdebug.analyzers.core.command import command_named
from tfdebug.analyzers.core.report import Finding
from tfdebug.analyzers.core.rule import Stage
from tfdebug.analyzers.core.wording import counted
from tfdebug.cli.views import Presentation, curves, energy, several_runs
from tfdebug.cli.views.sections import Cell, Chart, Column, HeatMap, Page, Section, Share, Table, Trace
from tfdebug.loaders.io import fs

_MAX_ROWS = 12


def page(report: RunReport, presentation: Presentation) -> Page:
    """Returns what was found in the folder, and the report's sections."""
    summary = report.summary
    is_roomy = presentation.spacious or presentation.listing.all
    side_by_side = []
    if report.runs:
        side_by_side = list(several_runs.sections(report, is_roomy=is_roomy, with_curves=presentation.spacious))
    found = [counted(len(report.runs) + report.runs_left_out, "run")] if report.runs else []
    if report.takes_many:
        return Page(found, side_by_side)
    if newest := next((row.name for row in report.runs if row.gates), None):
        found.append(f"newest {newest}")
    if report.checkpoints:
        found.append(counted(len(report.checkpoints), "checkpoint"))
    if summary.log:
        found.append(f"log {_relative_path(report, summary.log)}")
    if summary.recording:
        found.append(f"recording {_relative_path(report, summary.recording)}")
    if summary.gradient_dumps:
        found.append(counted(summary.gradient_dumps, "gradient dump"))
    own = list(_sections(report, is_roomy))
    if newest:
        own = [structs.replace(section, title=f"{newest}: {section.title}") for section in own]
    # A page is read from its top, and a terminal leaves its end on the screen.
    return Page(found, side_by_side + own if presentation.spacious else own + side_by_side)


def _relative_path(report: RunReport, path: str) -> str:
    return path.removeprefix(fs.normal(report.inputs[0]) + os.sep) if report.inputs else path


def _sections(report: RunReport, is_roomy: bool) -> Iterator[Section]:
    summary = report.summary
    remarks = [*summary.remarks, *(summary.dynamics.remarks if summary.dynamics else ())]
    asked_for = [curve.name for curve in report.curves if curve.kind == "metric"]
    for chart in curves.charts(report.curves, _marked_on_curves(report), summary.dynamics, summary.remarks):
        if not chart.is_minor:
            yield _with_checkpoints(chart, report.checkpoints)
        elif chart.marks or is_roomy or chart.title in asked_for:
            yield chart
    if report.checkpoints:
        yield _timeline_table(report, is_roomy, "" if report.curves else " ".join(remarks))
    if spending := report.spending:
        parts = {"Total": spending.total} | ({"After the fault": spending.after_fault} if spending.after_fault else {})
        yield energy.totals(parts, spending.factors, spending.remarks)
    yield from _change_heat_map(report)
    if report.against and report.against.settings:
        yield several_runs.against_settings(report.against, is_roomy=is_roomy)
    if report.against and report.against.metrics:
        yield curves.against_table(report.against.metrics)
    if report.against and report.against.gaps:
        columns = [Column("Weights at step"), Column("Difference"), Column("Most different tensor")]
        gaps = report.against.gaps[: None if is_roomy else _MAX_ROWS]
        yield Table(
            "Weights compared with the other run",
            columns,
            [[f"{g.step:,}", _share(g.relative_l2), g.farthest] for g in gaps],
        )


def _marked_on_curves(report: RunReport) -> list[Finding]:
    """Returns the first finding of each chain, and the later ones that are sudden events in the log."""
    stages = (Stage.CAUSE, Stage.INSTABILITY, Stage.FAILURE)
    events = {rule.name for rule in command_named("dynamics").rules if rule.in_run.stage in stages}
    return [finding for finding in report.active_findings if not finding.follows or finding.rule in events]


def _with_checkpoints(chart: Chart, checkpoints: Sequence[CheckpointStats]) -> Chart:
    """Adds the checkpoints to the main chart. One whose value is NaN, or was not logged, sits on its floor."""
    floor = min((y for trace in chart.traces for y in trace.ys if y is not None), default=0.0)
    heights = [_height(chart, each) for each in checkpoints]
    placed = [
        (each.step, floor if height is None else height, each.state)
        for each, height in zip(checkpoints, heights, strict=True)
        if each.step is not None
    ]
    kinds: dict[Literal["pass", "fail"], str] = {"pass": "good checkpoint", "fail": "bad checkpoint"}
    points = [
        Trace(label, [step for step, _ in own], [loss for _, loss in own], verdict)
        for verdict, label in kinds.items()
        if (own := [(step, loss) for step, loss, state in placed if (state == "good") == (verdict == "pass")])
    ]
    steps = [*chart.span, *(step for step, _, _ in placed)]
    chart.span = (min(steps), max(steps))
    chart.traces = [*chart.traces, *points]
    return chart


def _height(chart: Chart, checkpoint: CheckpointStats) -> float | None:
    """Returns a checkpoint's loss or, on the chart of a reward, the last value up to its step."""
    if chart.title != curves.REWARD:
        return checkpoint.loss
    points = zip(chart.traces[0].xs, chart.traces[0].ys, strict=True)
    return next(reversed([y for x, y in points if x <= (checkpoint.step or 0)]), None)


def _share(value: float | None) -> Cell:
    return None if value is None else Share(value)


def _timeline_table(report: RunReport, is_roomy: bool, note: str) -> Table:
    """Returns a row for each checkpoint. Without room for all, it keeps the noteworthy and an even spread."""
    titles = {"Checkpoint": 0, "Step": 0, "State": 0, "Loss": 1, "Eval loss": 3, "Change": 2}
    titles |= {"Weight RMS": 5, "Update ratio": 6, "New findings": 4}
    rows: list[list[Cell]] = []
    noteworthy = []
    before = None
    for place, each in enumerate(report.checkpoints):
        tags = [
            tag
            for tag, name in (("last good", report.last_good_checkpoint), ("best", report.best_checkpoint))
            if name == each.name
        ]
        events = _rules_since(report, before, each)
        state = ", ".join(tags if each.state == "good" and "last good" in tags else [each.state, *tags])
        stats = [each.loss, each.eval_loss, _share(each.change), each.weight_rms, each.update_ratio]
        rows.append([each.name, each.step, state, *stats, events])
        if tags or events or before is None or each.state != before.state:
            noteworthy.append(place)
        before = each
    if not is_roomy and len(rows) > _MAX_ROWS:
        spread = range(len(rows) - 1, -1, -max(len(rows) // _MAX_ROWS, 1))
        kept = sorted(list(dict.fromkeys([len(rows) - 1, *noteworthy, *spread]))[:_MAX_ROWS])
        note = f"{note} {len(rows) - len(kept):,} more checkpoints; --all lists them.".lstrip()
        rows = [rows[place] for place in kept]
    return Table("Timeline", [Column(*each) for each in titles.items()], rows, note)


def _rules_since(report: RunReport, before: CheckpointStats | None, own: CheckpointStats) -> str:
    """Names the rules with an error or a warning between two checkpoints."""
    start = -1 if before is None or before.step is None else before.step
    within = (
        f for f in report.active_findings if f.step is not None and own.step is not None and start < f.step <= own.step
    )
    rules = list(dict.fromkeys(finding.rule for finding in within if finding.severity != "info"))
    return ", ".join(rules[:2]) + (f" +{len(rules) - 2}" if len(rules) > 2 else "")


def _change_heat_map(report: RunReport) -> Iterator[HeatMap]:
    """Yields the map of each block's change at each checkpoint. Its shorter side runs down the page."""
    blocks = report.summary.blocks
    moved = [each for each in report.checkpoints if each.block_changes]
    if not blocks or not moved:
        return
    steps = [each.name if each.step is None else f"{each.step:,}" for each in moved]
    stack = blocks[0].rstrip("0123456789")
    is_one_stack = all(block.removeprefix(stack).isdecimal() for block in blocks)
    title = "Weight change since the previous checkpoint, by " + (
        f"block of {stack}*" if is_one_stack and stack else "block"
    )
    values = [each.block_changes for each in moved]
    if is_one_stack and len(moved) < len(blocks):
        yield HeatMap(title, steps, [block.removeprefix(stack) for block in blocks], values, as_percent=True)
    else:
        yield HeatMap(title, blocks, steps, [list(row) for row in zip(*values, strict=False)], as_percent=True)
