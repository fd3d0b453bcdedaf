"""Judges each of several runs in turn, and gathers their rows. Only one run's timeline is held at a time."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Protocol

from msgspec import Struct, structs

from tfdebug.analyzers.commands.run.options import RunOptions
from tfdebug.analyzers.commands.run.report import RunReport, RunRow
from tfdebug.analyzers.commands.run.several import headlines
from tfdebug.analyzers.commands.run.several.differences import Settings, find_differences
from tfdebug.analyzers.commands.run.several.rows import row_of, unjudged_row
from tfdebug.analyzers.commands.run.timeline import Timeline
from tfdebug.analyzers.core.gate import Gate, policy_ignored, set_verdict
from tfdebug.analyzers.core.report import SEVERITY_RANK, UNREAD, Finding, Skipped
from tfdebug.analyzers.core.wording import valid_text
from tfdebug.loaders.errors import RemoteError, TfdebugError
from tfdebug.loaders.io import fs
from tfdebug.loaders.training.runs.find import find_run
from tfdebug.loaders.training.runs.settings import read_settings
from tfdebug.loaders.training.runs.several import RunPlace
from tfdebug.loaders.training.runs.tracked import tracked_runs

_MAX_RUNS_WITH_CURVES = 50
"""How many rows keep their curves, which take up to 600 kB a run. That is more than a chart can show."""


class Judge(Protocol):
    """Judges the run that options name: of a folder of runs, the newest."""

    def __call__(self, options: RunOptions, *, with_energy: bool) -> tuple[RunReport, Timeline]: ...


class _Entry(Struct):
    """A run's row, and all its settings."""

    row: RunRow
    settings: Settings


def judge_folder(options: RunOptions, judge: Judge) -> RunReport:
    """Returns the report of the run in a folder. Of several it is the newest's, with a row for each."""
    table = _Table(options, judge)
    report, _ = table.add(options.path, "")
    if table.is_of_several:
        table.fill(report)
        report.summary.headline += headlines.on_other_runs(report.runs)
    return report


def judge_paths(options: RunOptions, judge: Judge, gate: Gate) -> RunReport:
    """Returns one report for several paths, with a row for each run and the errors and warnings of each path."""
    table = _Table(options, judge)
    joined = RunReport(inputs=[valid_text(path) for path in options.paths], policy=gate.policy)
    chains: list[list[Finding]] = []
    on_policy: list[Finding] = []
    for path, name in zip(options.paths, _short_names(options.paths), strict=True):
        try:
            report, name = table.add(path, name)
        except (TfdebugError, RemoteError) as error:
            table.entries.append(_unjudged_entry(name, path, error))
            table.entries[-1].row.gates = True
            joined.skipped.append(Skipped(UNREAD, valid_text(str(error))))
            continue
        chains.append(_problems(report, name))
        on_policy = [finding for finding in report.findings if finding.rule == policy_ignored.name]
        joined.sources += report.sources
        joined.skipped += [
            Skipped(UNREAD, f"in {name}, {each.reason}") if each.check == UNREAD else each for each in report.skipped
        ]
    joined.skipped = list(dict.fromkeys(joined.skipped))
    chains.sort(key=lambda chain: -max((SEVERITY_RANK[f.severity] for f in chain if not f.suppressed), default=0))
    joined.findings = [finding for chain in chains for finding in chain] + on_policy
    set_verdict(joined)
    table.fill(joined)
    joined.summary.headline = headlines.on_all_runs(joined)
    return joined


def _problems(report: RunReport, name: str) -> list[Finding]:
    """Returns a run's findings without its notes, each marked with the run."""
    leading = {finding.follows for finding in report.findings}
    return [
        finding.of_run(name)
        for finding in report.findings
        if finding.severity != "info" or finding.follows or finding.rule in leading
    ]


def _short_names(paths: Sequence[str]) -> list[str]:
    """Returns the paths without the folders that all begin with."""
    split = [fs.normal(path).split("/") for path in paths]
    columns = zip(*(parts[:-1] for parts in split), strict=False)
    shared = sum(1 for _ in takewhile(lambda names: len(set(names)) == 1, columns))
    return ["/".join(parts[shared:]) for parts in split]


class _Table:
    """The runs that were judged so far."""

    def __init__(self, options: RunOptions, judge: Judge) -> None:
        self.entries: list[_Entry] = []
        self._options, self._judge = options, judge
        self._room = max(options.max_runs - len(options.paths), 0)
        self._judged = self._left_out = 0

    def add(self, path: str, name: str) -> tuple[RunReport, str]:
        """Adds the runs in a folder, and returns the report and the name of the newest that can be judged."""
        options = _with_log_of_chosen_run(replace(self._options, path=path, more=()))
        report, timeline, places, newest = self._judge_newest(options)
        if not places and not self._options.more:
            return report, name
        names = _names_of(places, name) or {newest: name}
        own = self._entry(names[newest], newest, report, timeline)
        own.row.gates = True
        del timeline
        others = _newest_first([place for place in places if place != newest])
        judged = others[: self._room]
        self._room -= len(judged)
        self._left_out += len(others) - len(judged)
        entries = {place: self._other_entry(names[place], place, options) for place in judged}
        entries[newest] = own
        self.entries += filter(None, map(entries.get, names))
        return report, own.row.name

    def _judge_newest(self, options: RunOptions) -> tuple[RunReport, Timeline, list[RunPlace], RunPlace]:
        """Judges a folder's newest run, and lists all. One that has only just begun gives way to the one before."""
        with_energy = not self._options.more
        try:
            report, timeline = self._judge(options, with_energy=with_energy)
        except TfdebugError:
            folder, _ = find_run(options.path, options.variant)
            if options.log is None and not (options.given_flag or options.asks_for_energy or folder.checkpoints):
                for place in _newest_first(folder.runs)[: options.max_runs]:
                    with suppress(TfdebugError):
                        report, timeline = self._judge(_options_for(place, options), with_energy=with_energy)
                        report.inputs[0] = valid_text(options.path)
                        return report, timeline, folder.runs, place
            raise
        return report, timeline, *_runs_beside(timeline, options)

    def _other_entry(self, name: str, place: RunPlace, options: RunOptions) -> _Entry | None:
        try:
            return self._entry(name, place, *self._judge(_options_for(place, options), with_energy=False))
        except TfdebugError as error:
            return _unjudged_entry(name, place.path, error) if place.is_certain else None

    def _entry(self, name: str, place: RunPlace, report: RunReport, timeline: Timeline) -> _Entry:
        row = row_of(name, place.path, report, timeline)
        self._judged += 1
        if self._judged > _MAX_RUNS_WITH_CURVES:
            row.curves = []
        return _Entry(row, read_settings(timeline.folder, place.stored_run or self._options.run))

    def fill(self, report: RunReport) -> None:
        """Puts the rows in a report, each with the settings that differ."""
        differences = find_differences([entry.settings for entry in self.entries])
        report.runs = [
            structs.replace(entry.row, settings=differing, settings_found=len(entry.settings))
            for entry, differing in zip(self.entries, differences.by_run, strict=True)
        ]
        report.differing_settings, report.runs_left_out = differences.names, self._left_out

    @property
    def is_of_several(self) -> bool:
        return len(self.entries) + self._left_out > 1


def _with_log_of_chosen_run(options: RunOptions) -> RunOptions:
    """Lets `--run` choose among all the logs of a folder of runs, as among TensorBoard's, and not only the newest's."""
    if options.run is None or options.log is not None:
        return options
    folder, _ = find_run(options.path, options.variant)
    return replace(options, log=options.path) if folder.runs and not folder.checkpoints else options


def _options_for(place: RunPlace, options: RunOptions) -> RunOptions:
    return replace(options, path=place.path, log=place.log_folder, run=place.stored_run)


def _unjudged_entry(name: str, path: str, error: Exception) -> _Entry:
    """Returns the entry of a run that cannot be judged. Its settings may show why it died at its start."""
    settings: Settings = {}
    if not isinstance(error, RemoteError):
        with suppress(TfdebugError):
            settings = read_settings(find_run(path)[0])
    return _Entry(unjudged_row(name, path, error), settings)


def _runs_beside(timeline: Timeline, options: RunOptions) -> tuple[list[RunPlace], RunPlace]:
    """Returns all the runs in the folder of one, and that one. `--log` and `--run` ask for one run only."""
    folder = timeline.folder
    alone = list[RunPlace](), RunPlace(options.path)
    if options.log is not None or options.run is not None:
        return alone
    if folder.newest:
        return folder.runs, folder.newest
    if timeline.curves and not timeline.entries:
        return tracked_runs(folder, timeline.curves.label, timeline.curves.log) or alone
    return alone


def _newest_first(places: Sequence[RunPlace]) -> list[RunPlace]:
    def changed(place: RunPlace) -> int:
        try:
            return fs.status(place.path).modified_ns // 10**9
        except OSError:
            return 0

    return sorted(places, key=changed)[::-1]


def _names_of(places: Sequence[RunPlace], root_name: str) -> dict[RunPlace, str]:
    """Returns a name for each run of a folder. `root_name` sets the folder apart from others that were named."""
    paths = _short_names([place.path for place in places])
    return {
        place: "/".join(filter(None, (root_name, place.name or path)))
        for place, path in zip(places, paths, strict=True)
    }
