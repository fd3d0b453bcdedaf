"""Follows a run that is still training, and gives each new finding once."""

import time
from collections.abc import Callable

import numpy as np
from msgspec import Struct

from tfdebug.analyzers.commands.run.analyze import judge_run
from tfdebug.analyzers.commands.run.build_timeline import Gatherer
from tfdebug.analyzers.commands.run.ending.report import CRASHED, UNFINISHED
from tfdebug.analyzers.commands.run.ending.silence import Pace, date_text
from tfdebug.analyzers.commands.run.options import RunOptions
from tfdebug.analyzers.commands.run.report import CheckpointStats, RunReport
from tfdebug.analyzers.commands.run.resumability import is_damaged
from tfdebug.analyzers.commands.run.rule_traits import traits_of
from tfdebug.analyzers.commands.run.timeline import Timeline, TimelineEntry
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.gate import Gate
from tfdebug.analyzers.core.report import UNREAD, Finding
from tfdebug.analyzers.core.report_once import ReportOnce, places_in_run
from tfdebug.loaders.errors import RemoteChangeError
from tfdebug.loaders.io import fs
from tfdebug.loaders.training.runs.find import RunFolder
from tfdebug.loaders.training.runs.saved_checkpoint import FileIdentity

PATIENCE_SECONDS = 120
"""How long a damaged checkpoint must lie untouched before its save, or its deletion, counts as having failed."""

CONFIRMING_POINTS = 32
"""How many logged points must follow a provisional finding before it is reported.

A spike looks like a divergence until it ends, and a loss scaler may overflow this often as it starts.
"""


class WatchUpdate(Struct):
    """The whole report of one poll, and the findings, checkpoints and unread files that are new in it."""

    report: RunReport
    findings: list[Finding]
    checkpoints: list[CheckpointStats]
    unread: list[str]


class Watch:
    """Judges a run's folder again at each poll."""

    def __init__(self, options: RunOptions, gate: Gate, clock: Callable[[], float] = time.monotonic) -> None:
        self._path, self._gate, self._clock = options.path, gate, clock
        self._gatherer = Gatherer(options, gate)
        self._unchanged_since: dict[str, tuple[list[FileIdentity], float]] = {}
        self._suspected_since: dict[str, float] = {}
        self._once = ReportOnce()
        self._pace = Pace()

    def poll(self, pool: Pool) -> WatchUpdate | None:
        """Returns what is new. None if the job has yet to make its folder, or a remote object changed meanwhile."""
        fs.forget(self._path)
        try:
            return self._update(pool) if fs.exists(self._path) else None
        except RemoteChangeError:  # the job is writing or rotating a checkpoint
            return None

    def _update(self, pool: Pool) -> WatchUpdate:
        folder = self._gatherer.find()
        busy = self._busy(folder)
        timeline = self._gatherer.update(folder, pool, busy)
        present = [entry for entry in timeline.series if not entry.is_removed]
        changing = [entry for entry in (*present, *timeline.copies, *timeline.strays) if self._may_be_changing(entry)]
        timeline.series = [entry for entry in timeline.series if entry not in changing]
        timeline.copies = [entry for entry in timeline.copies if entry not in changing]
        timeline.strays = [entry for entry in timeline.strays if entry not in changing]
        self._follow_pace(timeline)
        report = judge_run(self._path, timeline, self._gate)

        held = self._held_rules(report, timeline)
        if busy:  # an ending is told with the checkpoint to resume from, which may be yet to be read
            held |= {CRASHED, UNFINISHED}
        findings = [
            finding
            for finding in report.active_findings
            if finding.rule not in held
            and self._once.is_new_finding(report.command, finding, places_in_run(finding, traits_of(finding.rule)))
        ]
        checkpoints = [
            row
            for row, entry in zip(report.checkpoints, timeline.entries, strict=True)
            if self._once.is_new((entry.checkpoint.path, tuple(entry.identity)))
        ]
        # A log that is being written is often short or cut, and that passes.
        transient = [*timeline.skipped, *(timeline.curves.report.skipped if timeline.curves else ())]
        reasons = [each.reason for each in report.skipped if each.check == UNREAD and each not in transient]
        unread = [reason for reason in reasons if self._once.is_new(reason)]
        return WatchUpdate(report=report, findings=findings, checkpoints=checkpoints, unread=unread)

    def _follow_pace(self, timeline: Timeline) -> None:
        """Marks the job as unfinished once it has gone quiet for the pace that this watch has seen."""
        self._pace.note(timeline.last_write, timeline.ending.step, self._clock())
        ending = timeline.ending
        if ending.status in ("running", "unknown") and self._pace.has_gone_quiet(self._clock()):
            ending.status, ending.silent_since = UNFINISHED, date_text(timeline.last_write)

    def _held_rules(self, report: RunReport, timeline: Timeline) -> set[str]:
        """Returns the rules whose findings wait, since a few more logged points could take them back."""
        suspicions = {f.rule for f in report.active_findings if _may_yet_pass(f, timeline)}
        self._suspected_since = {rule: self._suspected_since.get(rule, self._clock()) for rule in suspicions}
        return {rule for rule, since in self._suspected_since.items() if self._clock() - since < PATIENCE_SECONDS}

    def _busy(self, folder: RunFolder) -> set[str]:
        """Returns the paths of the checkpoints that have changed since the last poll."""
        earlier, now = self._unchanged_since, self._clock()
        identities = {checkpoint.path: checkpoint.identity() for checkpoint in folder.checkpoints + folder.strays}
        busy = {path for path, identity in identities.items() if path not in earlier or earlier[path][0] != identity}
        self._unchanged_since = {
            path: (identity, now) if path in busy else earlier[path] for path, identity in identities.items()
        }
        return busy

    def _may_be_changing(self, entry: TimelineEntry) -> bool:
        """Returns whether a broken checkpoint may only be half saved or half deleted."""
        _, since = self._unchanged_since.get(entry.checkpoint.path, ([], -np.inf))
        is_broken = is_damaged(entry) or entry.summary.failure is not None
        return is_broken and self._clock() - since < PATIENCE_SECONDS


def _may_yet_pass(finding: Finding, timeline: Timeline) -> bool:
    """Returns whether a provisional finding rests only on the last few points of the log, or lines of output."""
    if finding.rule == CRASHED and timeline.ending.cause:
        return not timeline.ending.cause.is_certain
    loss = timeline.curves.log.judged if timeline.curves else None
    if loss is None or finding.step is None or not traits_of(finding.rule).is_provisional:
        return False
    facts = finding.facts
    is_proven = bool(facts.checkpoints) or facts.first_name is not None or not np.isfinite(loss.values[-1])
    return not is_proven and int(np.count_nonzero(loss.steps >= finding.step)) <= CONFIRMING_POINTS
