"""Reads, measures and judges what the ranks of a job wrote."""

from tfdebug.analyzers.commands.ranks.measurements import RankMeasurements
from tfdebug.analyzers.commands.ranks.options import RanksOptions
from tfdebug.analyzers.commands.ranks.replicas import compare_replicas
from tfdebug.analyzers.commands.ranks.report import RanksReport, RanksSummary, RankStats
from tfdebug.analyzers.commands.ranks.rules import RULES
from tfdebug.analyzers.commands.ranks.timing import compare_step_times, read_log
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.gate import Gate, count_findings
from tfdebug.analyzers.core.inputs import Inputs
from tfdebug.analyzers.core.wording import counted, valid_text
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.formats.distributed.ranks import without_repeated_notes
from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.tensors.nested import apply_key
from tfdebug.loaders.training.per_rank import load_job


def analyze(options: RanksOptions, gate: Gate, pool: Pool) -> RanksReport:
    """Compares the checkpoints and the logs of a job's ranks, and runs the rules."""
    inputs = Inputs(options.labels, gate)
    paths = options.paths
    job = load_job(paths, options.world_size)
    parts = [part for checkpoint in job.saves for part in checkpoint]
    if options.key is not None and not sum(apply_key(part.content, options.key) for part in parts):
        raise TfdebugError(f"{paths[0]}: there is no tensor under the key {options.key!r}")
    defects = without_repeated_notes([*job.absences, *(defect for part in parts for defect in part.content.defects)])
    inputs.add(Checkpoint(defects=defects, files=[file for part in parts for file in part.content.files]))
    measured = RankMeasurements(job, pool, inputs)
    report = RanksReport(inputs=inputs.labels, summary=RanksSummary(saves=len(job.saves)))
    tensors_read = _compare_checkpoints(measured, options, report.summary)
    if not tensors_read and options.is_filtered:
        inputs.reject_empty_selection("none of its tensors")
    _read_logs(measured, options.time)

    report.ranks = _rank_stats(measured)
    report.tensors = list(measured.drifts.values())
    report.summary.layout = measured.replicas.layout
    report.summary.compared = len(measured.replicas.compared)
    report.summary.time_column = measured.time_column
    inputs.finish(report, RULES, measured)
    report.summary.headline = _headline(report, is_by_file=job.is_by_file)
    return report


def _headline(report: RanksReport, *, is_by_file: bool) -> str:
    rows = len(report.ranks)
    files = counted(rows, "per-rank file") if is_by_file else f"the files of {counted(rows, 'rank')}"
    if report.summary.compared:
        outcome = f"{len(report.tensors):,} of {counted(report.summary.compared, 'replicated tensor')} drifted"
    else:
        outcome = "no replicas were compared"
    return f"{count_findings(report).capitalize()} in {files}; {outcome}."


def _compare_checkpoints(measured: RankMeasurements, options: RanksOptions, summary: RanksSummary) -> int:
    """Scans every rank's part of each checkpoint and compares the replicas. Returns how many tensors were read."""
    tensors_read = 0
    for parts in measured.job.saves:
        by_rank = [measured.scan(part, options.include, options.exclude) for part in parts]
        names = {name for each in by_rank for name in each.tensors}
        tensors_read += len(names)
        replicas = compare_replicas(by_rank, options.layout, measured.pool)
        if replicas.compared or not measured.replicas.layout:
            measured.replicas = replicas
            summary.left_alone = len(names - replicas.compared)
        measured.drifts = replicas.drifts | measured.drifts
        if replicas.compared and not measured.drifts:
            measured.last_equal_step = parts[0].step
    return tensors_read


def _read_logs(measured: RankMeasurements, time_column: str | None) -> None:
    """Reads each rank's log, and compares their times."""
    for source in measured.job.logs:
        try:
            if source.path is not None:
                measured.logs[source.label] = read_log(source.path, time_column)
                measured.inputs.add_log(measured.logs[source.label])
        except TfdebugError as error:
            measured.inputs.mark_unread(str(error))
        measured.note_logged_fault(source)
    if len(measured.logs) > 1:
        measured.time_column, timings = compare_step_times(list(measured.logs.values()), time_column)
        measured.timings = dict(zip(measured.logs, timings, strict=False))
    if time_column is not None and measured.time_column is None:
        raise TfdebugError(f"--time {time_column}: the ranks' logs do not all have this column for at least five steps")


def _rank_stats(measured: RankMeasurements) -> list[RankStats]:
    rows = {source.label: RankStats(source.label) for source in measured.job.logs}
    for part in (part for parts in measured.job.saves for part in parts):
        if part.is_model or part.label not in rows:
            rows[part.label] = RankStats(valid_text(part.label), step=part.step, tensors=len(part.content.tensors))
    for rank in (rank for drift in measured.drifts.values() for rank in drift.ranks):
        rows[rank].drifted += 1
    for fault in measured.faults:
        rows[fault.rank].non_finite = max(rows[fault.rank].non_finite, len(fault.tensors))
    for rank in measured.logs:
        rows[rank].last_logged_step = measured.last_step(rank)
    for rank, timing in measured.timings.items():
        rows[rank].time = timing.time
        rows[rank].time_ratio = timing.ratio
    return list(rows.values())
