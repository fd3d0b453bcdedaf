"""Judges a training run as a whole."""

import numpy as np

from tfdebug.analyzers.commands.energy.analyze import consumption_text, measure_spending
from tfdebug.analyzers.commands.run import report_rows
from tfdebug.analyzers.commands.run.advice import fit_advice
from tfdebug.analyzers.commands.run.build_timeline import gather
from tfdebug.analyzers.commands.run.causal_chains import order_by_cause
from tfdebug.analyzers.commands.run.headline import headline
from tfdebug.analyzers.commands.run.merge_findings import forwarding_rules
from tfdebug.analyzers.commands.run.options import RunOptions
from tfdebug.analyzers.commands.run.report import RunReport, RunSummary
from tfdebug.analyzers.commands.run.resumability import assess_resumability
from tfdebug.analyzers.commands.run.rules import RULES
from tfdebug.analyzers.commands.run.several.against import add_settings
from tfdebug.analyzers.commands.run.several.table import judge_folder, judge_paths
from tfdebug.analyzers.commands.run.timeline import Timeline
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.gate import Gate
from tfdebug.analyzers.core.inputs import Inputs
from tfdebug.analyzers.core.report import Skipped
from tfdebug.analyzers.core.statistics import median
from tfdebug.analyzers.core.wording import valid_text
from tfdebug.loaders.errors import TfdebugError


def analyze(options: RunOptions, gate: Gate, pool: Pool) -> RunReport:
    """Judges the run in a folder with the energy that it spent, or several runs side by side."""

    def judge(options: RunOptions, *, with_energy: bool) -> tuple[RunReport, Timeline]:
        timeline = gather(options, gate, pool)
        report = judge_run(options.path, timeline, gate, options.run)
        if with_energy:
            _add_spending(report, timeline, options)
        return report, timeline

    return judge_paths(options, judge, gate) if options.more else judge_folder(options, judge)


def analyze_without_energy(options: RunOptions, gate: Gate, pool: Pool) -> RunReport:
    """Judges the run and looks for no power log, for a caller that would not show one."""
    return judge_run(options.path, gather(options, gate, pool), gate)


def judge_run(path: str, timeline: Timeline, gate: Gate, stored_run: str | None = None) -> RunReport:
    """Runs the rules on a timeline, orders their findings by cause, and says where to resume."""
    folder = timeline.folder
    curves = timeline.curves
    resumability = assess_resumability(timeline, gate.policy)
    blocks = report_rows.block_names(timeline)
    checkpoints = report_rows.checkpoint_records(timeline, resumability, blocks)
    inputs = Inputs([path, timeline.against.path] if timeline.against else [path], gate)
    inputs.sources += report_rows.source_files(timeline)
    report = RunReport(
        inputs=inputs.labels,
        skipped=report_rows.what_was_skipped(timeline),
        summary=RunSummary(
            ending=timeline.ending,
            first_fault_step=resumability.fault_step,
            log=curves.label if curves else None,
            recording=folder.recording and valid_text(folder.recording),
            gradient_dumps=timeline.dumps.count,
            blocks=blocks,
            remarks=[valid_text(remark) for remark in folder.remarks],
            other_weights=report_rows.other_weights(timeline),
            dynamics=curves.report.summary if curves else None,
        ),
        last_good_checkpoint=resumability.last_good.name if resumability.last_good else None,
        best_checkpoint=report_rows.best_by_evaluation(checkpoints),
        checkpoints=checkpoints,
        against=timeline.against,
        curves=curves.report.curves if curves else [],
    )
    inputs.finish(report, (*RULES, *forwarding_rules(timeline, RULES)), timeline)
    report.findings = order_by_cause(report.findings, *_length_and_interval(timeline))
    if timeline.other:
        add_settings(report, timeline.folder, timeline.other, stored_run)
    fit_advice(report, timeline, resumability)
    report.summary.headline = headline(report, timeline, resumability)
    return report


def _length_and_interval(timeline: Timeline) -> tuple[int, float]:
    """Returns the run's length in steps, and the usual number of steps from one observation to the next."""
    loss = timeline.curves.log.judged if timeline.curves else None
    steps = (
        loss.steps if loss else np.array([entry.step for entry in timeline.series if entry.step is not None], np.int64)
    )
    return (int(steps[-1]), float(median(np.diff(steps)))) if len(steps) > 1 else (0, 1)


def _add_spending(report: RunReport, timeline: Timeline, options: RunOptions) -> None:
    """Adds the run's energy to its report. A power log that was found unasked is no reason to fail the run."""
    try:
        report.spending, sources = measure_spending(
            timeline.folder,
            options.power_log,
            options,
            clock=timeline.curves.log.clock if timeline.curves else None,
            step_range=_step_range(timeline),
            fault_step=report.summary.first_fault_step,
        )
        report.sources += sources
    except TfdebugError as error:
        if options.asks_for_energy:
            raise
        report.skipped.append(Skipped("energy", valid_text(str(error))))
    if report.spending and report.spending.after_fault:
        spent = consumption_text(report.spending.after_fault)
        step = report.summary.first_fault_step
        report.summary.headline += f" After step {step:,} the run spent {spent}."


def _step_range(timeline: Timeline) -> tuple[int, int]:
    """Returns the step that the run started from, and its last."""
    loss = timeline.curves.log.judged if timeline.curves else None
    logged = loss.steps.tolist() if loss else []
    first = max(2 * logged[0] - logged[1], 0) if len(logged) > 1 else 0
    return first, max([*logged[-1:], *(entry.step or 0 for entry in timeline.entries)], default=0)
