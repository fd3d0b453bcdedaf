"""Reads, measures and judges what the ranks of a job wrote."""

from tfdebug.analyzers.commands.ranks.measurements import RankMeasurements
from tfdebug.analyzers.commands.ranks.options import RanksOptions
from tfdebug.analyzers.commands.ranks.replicas import compare_replicas
from tfdebug.analyzers.commands.ranks.report import RanksReport, RanksSummary, RankStats
from tfdebug.analyzers.commands.ranks.rules import RULES
from tfdebug.analyzers.commands.ranks.timing import paces, read_log
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.gate import Gate, count_findings
from tfdebug.analyzers.core.inputs import Inputs
from tfdebug.analyzers.core.report import UNREAD, Skipped
from tfdebug.analyzers.core.wording import counted, valid_text
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.formats.distributed.ranks import without_repeated_notes
from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.tensors.nested import apply_key
from tfdebug.loaders.training.per_rank import load_job


def analyze(options: RanksOptions, gate: Gate, pool: Pool) -> RanksReport:
    inputs, paths = Inputs(options.labels, gate), options.paths
    job = load_job(paths, options.world_size)
    parts = [part for save in job.saves for part in save]
    if options.key is not None and not sum(apply_key(part.content, options.key) for part in parts):
        raise TfdebugError(f"{paths[0]}: no tensor lies under the key {options.key!r}")
    defects = without_repeated_notes([*job.absences, *(defect for part in parts for defect in part.content.defects)])
    inputs.add(Checkpoint(defects=defects, files=[file for part in parts for file in part.content.files]))
    evidence = RankMeasurements(job, pool, inputs)
    report = RanksReport(inputs=inputs.labels, summary=RanksSummary(saves=len(job.saves)))
    if not _read_saves(evidence, options, report.summary) and options.is_filtered:
        inputs.reject_empty_selection("none of its tensors")
    report.skipped = _read_logs(evidence, options.time)
    if report.skipped and not parts:  # beside checkpoints, the logs only add timings
        inputs.mark_incomplete()
    inputs.list_files(file for log in evidence.logs.values() for file in log.files)

    report.ranks, report.tensors = _rank_stats(evidence), list(evidence.drifts.values())
    summary, replicas = report.summary, evidence.replicas
    summary.layout, summary.compared = replicas.layout, len(replicas.compared)
    summary.time_column = evidence.time_column
    inputs.finish(report, RULES, evidence)
    compared = f"{len(evidence.drifts):,} of {counted(summary.compared, 'replicated tensor')} drifted"
    rows = len(report.ranks)
    written = f"{counted(rows, 'file')} that the ranks" if job.is_by_file else f"what {counted(rows, 'rank')}"
    summary.headline = (
        f"{count_findings(report).capitalize()} in {written} wrote; "
        f"{compared if summary.compared else 'no replicas were compared'}."
    )
    return report


def _read_saves(evidence: RankMeasurements, options: RanksOptions, summary: RanksSummary) -> int:
    """Returns how many tensors were read."""
    held = 0
    for save in evidence.job.saves:
        holdings = [evidence.scan(part, options.include, options.exclude) for part in save]
        names = {name for each in holdings for name in each.tensors}
        held += len(names)
        replicas = compare_replicas(holdings, options.layout, evidence.pool)
        if replicas.compared or not evidence.replicas.layout:
            evidence.replicas, summary.left_alone = replicas, len(names - replicas.compared)
        evidence.drifts = replicas.drifts | evidence.drifts
        if replicas.compared and not evidence.drifts:
            evidence.last_equal_step = save[0].step
    return held


def _read_logs(evidence: RankMeasurements, time_column: str | None) -> list[Skipped]:
    """Returns why some were not read."""
    unread = []
    for source in evidence.job.logs:
        try:
            if source.path is not None:
                evidence.logs[source.label] = read_log(source.path, time_column)
        except TfdebugError as error:
            unread.append(Skipped(UNREAD, str(error)))
        evidence.note_logged_fault(source)
    if len(evidence.logs) > 1:
        evidence.time_column, found = paces(list(evidence.logs.values()), time_column)
        evidence.paces = dict(zip(evidence.logs, found, strict=False))
    if time_column is not None and evidence.time_column is None:
        raise TfdebugError(f"--time {time_column}: the ranks' logs do not share five steps of such a column")
    return unread


def _rank_stats(evidence: RankMeasurements) -> list[RankStats]:
    rows = {source.label: RankStats(source.label) for source in evidence.job.logs}
    for part in (part for save in evidence.job.saves for part in save):
        if part.is_model or part.label not in rows:
            rows[part.label] = RankStats(valid_text(part.label), part.step, len(part.content.tensors))
    for rank in (rank for drift in evidence.drifts.values() for rank in drift.ranks):
        rows[rank].drifted += 1
    for fault in evidence.faults:
        rows[fault.rank].non_finite = max(rows[fault.rank].non_finite, len(fault.tensors))
    for rank in evidence.logs:
        rows[rank].last_logged_step = evidence.last_step(rank)
    for rank, pace in evidence.paces.items():
        rows[rank].time, rows[rank].time_ratio = pace.time, pace.ratio
    return list(rows.values())
