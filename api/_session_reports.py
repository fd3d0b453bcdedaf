"""Collects the reports of a session's components, and streams their findings."""

from collections.abc import Callable, Hashable
from typing import Generic, ParamSpec, TypeVar

from tfdebug.analyzers.core.report import Finding, Report
from tfdebug.analyzers.core.report_once import ReportOnce, places_in_session
from tfdebug.analyzers.core.tables import let_pandas_read

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result", bound=Report)

Listener = Callable[[Finding], None]


class SessionReports:
    """The reports of one session, up to a limit, and the listeners that hear of each new finding."""

    def __init__(self, max_reports: int) -> None:
        self._max_reports = max_reports
        self._reports: dict[Hashable, Report] = {}
        self._listeners: list[tuple[Listener, ReportOnce]] = []
        self.dropped = 0

    @property
    def reports(self) -> list[Report]:
        return list(self._reports.values())

    @property
    def is_streaming(self) -> bool:
        return bool(self._listeners)

    def add(self, report: Result, replacing: Hashable = None) -> Result:
        """Keeps a report, sends its new findings to the listeners, and returns it.

        A component that judges a growing history gives a key, so that its new report takes the old one's place.
        """
        let_pandas_read(type(report))
        self._reports[object() if replacing is None else replacing] = report
        if len(self._reports) > self._max_reports:
            passed = (key for key, each in self._reports.items() if each.verdict == "pass")
            del self._reports[next(passed, next(reversed(self._reports)))]  # the first faults matter most
            self.dropped += 1
        for listener, once in self._listeners:
            _send_new_findings(listener, once, report)
        return report

    def listen(self, listener: Listener) -> None:
        """Sends a listener each finding once, beginning with those made so far."""
        once = ReportOnce()
        self._listeners.append((listener, once))
        for report in self.reports:
            _send_new_findings(listener, once, report)


def _send_new_findings(listener: Listener, once: ReportOnce, report: Report) -> None:
    for finding in report.active_findings:
        if once.is_new_finding(report.command, finding, places_in_session(finding)):
            listener(finding)


class Component(Generic[Arguments, Result]):
    """A component that is one of the package's functions. Its reports also reach the session's."""

    def __init__(self, function: Callable[Arguments, Result], reports: SessionReports) -> None:
        self._function, self._reports = function, reports

    def analyze(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return self._reports.add(self._function(*args, **kwargs))
