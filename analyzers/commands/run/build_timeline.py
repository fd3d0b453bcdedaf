"""Collects a run's timeline from its checkpoints, its log, its gradient dumps and its recording."""

import os
import time
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
from msgspec import structs

from tfdebug.analyzers.commands.dynamics.analyze import judge_for_run, log_choice, rate_breaks_before, why_too_short
from tfdebug.analyzers.commands.gradients import analyze as gradients
from tfdebug.analyzers.commands.gradients.options import GradientsOptions
from tfdebug.analyzers.commands.run.cache import SummaryCache
from tfdebug.analyzers.commands.run.checkpoint_scan import CheckpointScan
from tfdebug.analyzers.commands.run.checkpoint_summary import problems_of
from tfdebug.analyzers.commands.run.ending.decide import decide_ending
from tfdebug.analyzers.commands.run.ending.report import CRASHED
from tfdebug.analyzers.commands.run.ending.silence import dates_of
from tfdebug.analyzers.commands.run.ending.sources import EndingSources
from tfdebug.analyzers.commands.run.ending.traces import Save, Traces
from tfdebug.analyzers.commands.run.options import RunOptions
from tfdebug.analyzers.commands.run.report import Against, Gap
from tfdebug.analyzers.commands.run.rule_traits import NO_GRADIENT, first_failure_onset
from tfdebug.analyzers.commands.run.steps import set_steps
from tfdebug.analyzers.commands.run.timeline import JudgedDumps, JudgedLog, Timeline, TimelineEntry
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.gate import Gate
from tfdebug.analyzers.core.options import Selection
from tfdebug.analyzers.core.report import UNREAD, Finding, Policy, Skipped
from tfdebug.analyzers.core.wording import valid_text
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io import fs
from tfdebug.loaders.training.logs.log import Log
from tfdebug.loaders.training.recording import RankRecording, open_recording
from tfdebug.loaders.training.runs.find import RunFolder, find_run
from tfdebug.loaders.training.runs.logs import FoundLog, faults_of_other_logs, plan_logs, read_furthest
from tfdebug.loaders.training.runs.restarts import resumed_from
from tfdebug.loaders.training.runs.saved_checkpoint import SavedCheckpoint, identify

_SAME_LOSS = 1e-4
"""The relative tolerance within which two losses are equal. One log may be in float32 or rounded to four places."""


class Gatherer:
    """Builds a run's timeline, and remembers what it read, so that a watch reads only what is new."""

    def __init__(self, options: RunOptions, gate: Gate) -> None:
        self._options = options
        # Thresholds and waivers shape what each analysis finds. The rest of the policy acts on the joined findings.
        self._gate = Gate(Policy(rules=gate.policy.rules, waivers=gate.policy.waivers))
        self._cache = SummaryCache((options.selection, self._gate.policy), enabled=options.cache)
        self._scan: CheckpointScan | None = None
        self._last_log: tuple[object, FoundLog, JudgedLog | None] | None = None
        self._last_dumps: tuple[object, JudgedDumps] | None = None
        self._other: Timeline | None = None
        self._ending = EndingSources(options.log)

    def find(self) -> RunFolder:
        """Lists the run's folder. Call it before `update`."""
        selection = self._options.selection
        folder, chose_series = find_run(self._options.path, selection.variant)
        if self._scan is None:
            self._scan = CheckpointScan(
                replace(selection, variant=None) if chose_series else selection, self._gate, self._cache
            )
        return folder

    def update(self, folder: RunFolder, pool: Pool, busy: Collection[str] = ()) -> Timeline:
        """Returns the folder's timeline as it is now. The `busy` checkpoints are not read."""
        assert self._scan is not None
        timeline = Timeline(folder)
        options = self._options
        rank = _open_recording(timeline)
        if options.against is not None and self._other is None:
            self._other = gather(
                replace(options, path=options.against, against=None, log=None, run=None, metric=()), self._gate, pool
            )
        self._ending.update(folder, self._log_files)
        self._add_log(timeline, rank.metrics if rank else None)
        self._ending.update_outputs(folder, self._log_files)
        checkpoints = folder.checkpoints or [  # the recorder takes weights before their step's update
            SavedCheckpoint(
                name=os.path.relpath(dump.path, folder.path), path=dump.path, ordinal=dump.step, step=dump.step - 1
            )
            for dump in (rank.dumps("weights") if rank else ())
        ]
        log = timeline.curves.log if timeline.curves else None
        timeline.series, timeline.copies = self._scan.update(
            [*_resumed_checkpoint(folder, log), *checkpoints], pool, busy
        )
        timeline.strays = self._scan.update_strays(folder.strays, pool, busy)
        timeline.skipped += [Skipped(UNREAD, valid_text(reason)) for reason in folder.unread]
        set_steps(timeline.entries, log)
        self._add_dumps(timeline, rank, pool)
        self._add_ending(timeline)
        if self._other is not None:
            timeline.other = self._other.folder
            timeline.against = self._compare_runs(timeline, self._other, pool)
        _note_absences(timeline)
        self._cache.trim()
        return timeline

    @property
    def _log_files(self) -> list[str]:
        log = self._last_log[1].log if self._last_log else None
        return [each.file.path for each in log.files] if log else []

    def _add_log(self, timeline: Timeline, recorded: str | None) -> None:
        plans = [plan_logs(timeline.folder, recorded, self._options.log)]
        if self._ending.given_log_is_output:  # it may hold only errors, and leave the curves to the folder
            plans.append(plan_logs(timeline.folder, recorded, None))
        paths = [path for plan in plans for path in plan.paths]
        files = (paths, identify(*paths))
        if self._last_log is None or self._last_log[0] != files:
            for plan in plans:
                if not (found := read_furthest(plan, log_choice(self._options))).is_no_log:
                    break
            found.failures.extend(faults_of_other_logs(plan, found))
            other = self._other.curves.log if self._other and self._other.curves else None
            curves = (
                _judge_log(found.label or "", found.log, other, self._gate, self._options.metric) if found.log else None
            )
            self._last_log = files, found, curves
        _, found, timeline.curves = self._last_log
        timeline.skipped += [Skipped(UNREAD, valid_text(reason)) for reason in found.failures]
        if found.log is None and not found.failures:
            timeline.skipped.append(
                Skipped("dynamics", valid_text(found.rejection or "no log was found; pass one with --log"))
            )

    def _add_ending(self, timeline: Timeline) -> None:
        traces = Traces(
            plan=self._ending.plan,
            outputs=self._ending.outputs,
            log=timeline.curves.log if timeline.curves else None,
            saves=_saves(timeline.series),
            copies=_saves(timeline.copies),
            recorded=timeline.recorded_endings,
        )
        dates = dates_of(traces)
        timeline.ending = decide_ending(traces, dates, time.time())
        timeline.last_write = dates.last

    def _add_dumps(self, timeline: Timeline, rank: RankRecording | None, pool: Pool) -> None:
        paths = timeline.folder.gradient_dumps or ([rank.folder] if rank and _has_gradients(rank) else [])
        weights = _weights_beside_dumps(timeline)
        files = ([(path, fs.absolute(path)) for path in paths], identify(*paths), weights)
        if paths and (self._last_dumps is None or self._last_dumps[0] != files):
            dumps = self._cache.fetch(
                JudgedDumps, files, lambda: self._judge_dumps(paths, weights, pool), lambda made: made.failure is None
            )
            self._last_dumps = files, dumps
        if paths and self._last_dumps:
            timeline.dumps = self._last_dumps[1]
            if timeline.dumps.failure:
                timeline.skipped.append(Skipped(UNREAD, timeline.dumps.failure))

    def _judge_dumps(self, paths: Sequence[str], weights: str | None, pool: Pool) -> JudgedDumps:
        options = GradientsOptions(
            dumps=paths, weights=weights, include=self._options.include, exclude=self._options.exclude
        )
        try:
            report = gradients.analyze(options, self._gate, pool)
        except TfdebugError as error:
            if weights is not None:  # the dumps may be of another model
                return self._judge_dumps(paths, None, pool)
            return JudgedDumps(failure=valid_text(str(error)))
        dumps = report.summary.dumps
        findings = problems_of(report)
        if dumps and dumps[-1].step == 1 and dumps[-1].global_norm:
            findings = [_excuse_at_first_step(finding) for finding in findings]
        return JudgedDumps(
            count=len(dumps),
            findings=findings,
            skipped=report.skipped,
            sources=report.sources,
        )

    def _compare_runs(self, timeline: Timeline, other: Timeline, pool: Pool) -> Against:
        """Sets the run's metrics and weights against those of the run given with `--against`."""
        assert self._scan is not None
        against = Against(path=valid_text(other.folder.path))
        if timeline.curves and other.curves:
            against.metrics = timeline.curves.report.against
            against.losses_differ_from = _first_difference(timeline.curves.log, other.curves.log)
        if not against.metrics:
            timeline.skipped.append(Skipped(UNREAD, "no loss or score is logged over the same steps in both runs"))
        theirs = {entry.position: entry for entry in other.series if entry.position is not None}
        for entry in timeline.series:
            counterpart = None if entry.is_removed or entry.position is None else theirs.get(entry.position)
            if counterpart and (change := self._scan.compare(counterpart, entry, pool)):
                against.gaps.append(Gap(entry.position or 0, change.relative_l2, change.farthest))
                if change.is_unrelated:  # they began apart, and each further pair would only say so again
                    break
        return against


def gather(options: RunOptions, gate: Gate, pool: Pool) -> Timeline:
    """Returns a run's timeline, and raises if the folder holds nothing to judge or an option cannot be met."""
    path = options.path
    gatherer = Gatherer(options, gate)
    timeline = gatherer.update(gatherer.find(), pool)
    unread = next((gap.reason for gap in timeline.skipped if gap.check == UNREAD), None)
    has_cause = timeline.ending.cause is not None
    if timeline.curves is None and ((options.log is not None and not has_cause) or options.given_flag):
        reason = unread or next(gap.reason for gap in timeline.skipped if gap.check == "dynamics")
        raise TfdebugError(reason if unread or options.log else f"{path}: {options.given_flag} was given, but {reason}")
    if not (
        timeline.entries
        or timeline.curves
        or timeline.dumps.count
        or timeline.dumps.findings
        or timeline.ending.status == CRASHED
    ):
        raise TfdebugError(unread or f"{path}: holds no checkpoint, log or gradient dump")
    failures = [entry.summary.failure for entry in timeline.entries if entry.summary.failure]
    if options.selection != Selection() and failures and len(failures) == len(timeline.entries):
        raise TfdebugError(failures[0])  # the option is at fault, and not every checkpoint
    return timeline


def _saves(entries: Sequence[TimelineEntry]) -> list[Save]:
    return [
        Save(entry.checkpoint, entry.step, max(file.modified_ns for file in entry.identity) / 1e9)
        for entry in entries
        if entry.identity
    ]


def _judge_log(label: str, log: Log, other: Log | None, gate: Gate, charted: Sequence[str]) -> JudgedLog:
    """Judges a run's log, and finds the breaks in the learning rate that led up to its failure."""
    report, history = judge_for_run(log, other, label, gate, charted)
    precursors = []
    onset = first_failure_onset(report.findings)
    if onset is not None and history.loss is not None:
        # `dynamics` folds a break in the rate into the failure after it. A chain needs it as its first finding.
        reported = {(finding.rule, finding.step) for finding in report.findings}
        breaks = rate_breaks_before(onset, history, gate)
        precursors = [finding for finding in breaks if (finding.rule, finding.step) not in reported]
    return JudgedLog(valid_text(label), log, history.logged_loss, report, precursors, shortage=why_too_short(history))


def _weights_beside_dumps(timeline: Timeline) -> str | None:
    """Returns weights that show which tensors the dumps lack. The oldest will do, and is the same at the next poll."""
    sound = (entry for entry in timeline.series if entry.summary.complete and not (entry.is_removed or entry.errors()))
    return next((entry.summary.weights for entry in sound), None)


def _excuse_at_first_step(finding: Finding) -> Finding:
    """Makes a lack of gradient a note. A recording of under 100 steps has only the first step's gradients."""
    if finding.rule != NO_GRADIENT:
        return finding
    advice = f"At the first step this is normal for the layers before one that is initialised to zero. {finding.advice}"
    return structs.replace(finding, severity="info", advice=advice)


def _resumed_checkpoint(folder: RunFolder, log: Log | None) -> list[SavedCheckpoint]:
    """Returns the checkpoint in another of Lightning's versions that this one resumed from, if any."""
    if (checkpoint := resumed_from(folder.other_versions, log)) is None:
        return []
    folder.passed_over = [path for path in folder.passed_over if path != checkpoint.path]
    return [structs.replace(checkpoint, name=checkpoint.path[checkpoint.path.rindex("version_") :])]


def _open_recording(timeline: Timeline) -> RankRecording | None:
    """Opens the run's recording, and returns the rank that met the first fault, or else the most relevant."""
    if timeline.folder.recording is None:
        return None
    try:
        recording = open_recording(timeline.folder.recording)
    except TfdebugError as error:
        timeline.skipped.append(Skipped(UNREAD, valid_text(str(error))))
        return None
    timeline.skipped += [Skipped("recording", valid_text(gap)) for rank in recording.ranks for gap in rank.gaps]
    timeline.recorded_endings = recording.endings
    relevant = recording.most_relevant_rank if recording.ranks else None
    if relevant and relevant.first_fault:
        rank_number = relevant.rank if len(recording.ranks) > 1 else None
        timeline.recorded_fault = rank_number, relevant.first_fault
    return relevant


def _has_gradients(rank: RankRecording) -> bool:
    try:
        return bool(rank.dumps("gradients")) or next(rank.summaries("gradients"), None) is not None
    except TfdebugError:
        return True  # so that `gradients` meets the damage, and says what it is


def _first_difference(ours: Log, theirs: Log) -> int | None:
    """Returns the first step at which two logs have different losses."""
    if ours.loss is None or theirs.loss is None:
        return None
    steps, here, there = np.intersect1d(ours.loss.steps, theirs.loss.steps, return_indices=True)
    same = np.isclose(ours.loss.values[here], theirs.loss.values[there], rtol=_SAME_LOSS, atol=0, equal_nan=True)
    return None if same.all() else int(steps[same.argmin()])


def _note_absences(timeline: Timeline) -> None:
    """Lists as skipped the kinds of file that the run lacks."""
    note = timeline.skipped.append
    if not timeline.entries:
        note(Skipped("checkpoints", "none was found"))
    elif not any(entry.summary.optimizer for entry in timeline.entries):
        is_scanned = any(entry.summary.has_other_state for entry in timeline.entries_and_strays)
        reason = "its state was only checked for NaN and Inf" if is_scanned else "no state was saved"
        note(Skipped("optimizer", reason))
    if not (timeline.dumps.count or timeline.dumps.failure):
        note(Skipped("gradients", "no dump was found"))
    if timeline.curves and timeline.series and all(entry.step is None for entry in timeline.series):
        note(
            Skipped(
                "order",
                "the checkpoints cannot be matched to steps in the log; log the epoch, or save the step in each "
                "checkpoint",
            )
        )
