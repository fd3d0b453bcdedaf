"""The components that follow the loss."""

import math
from collections.abc import Callable

from tfdebug._analyzer_classes.dynamics_results import TrainingDynamicsReport
from tfdebug._analyzer_classes.training_dynamics import TrainingDynamicsAnalyzer, TrainingMetrics
from tfdebug._calls import takes_urls
from tfdebug._session_reports import SessionReports
from tfdebug.analyzers.commands.dynamics.analyze import judge_log, read_log
from tfdebug.analyzers.commands.dynamics.report import DynamicsReport
from tfdebug.analyzers.core.gate import Gate
from tfdebug.analyzers.core.report import Finding
from tfdebug.loaders.training.logs.log import Log, LogChoice
from tfdebug.loaders.types import LogSource, label_of

_GROWTH_BETWEEN_ANALYSES = 1.05
"""The factor by which the log grows before it is judged again, while findings are streamed.

Judging the whole log at every step would take quadratic time.
"""
_MIN_RECORDS_BETWEEN_ANALYSES = 10


class SessionDynamics(TrainingDynamicsAnalyzer):
    """The session's `TrainingDynamicsAnalyzer`, whose reports also reach the session's."""

    def __init__(self, gate: Gate, reports: SessionReports) -> None:
        super().__init__()
        self._gate = gate
        self._reports = reports
        self._count = 0
        self._count_at_analysis = 0
        self._was_finite = True

    @property
    def is_empty(self) -> bool:
        return not self._records

    def record_metrics(self, metrics: TrainingMetrics) -> None:
        super().record_metrics(metrics)
        self._count += 1
        is_finite = math.isfinite(metrics.train_loss)
        became_non_finite = self._was_finite and not is_finite
        self._was_finite = is_finite
        last = self._count_at_analysis
        is_due = self._count >= max(_GROWTH_BETWEEN_ANALYSES * last, last + _MIN_RECORDS_BETWEEN_ANALYSES)
        if self._reports.is_streaming and (became_non_finite or is_due):
            self._count_at_analysis = self._count
            self.analyze()

    def analyze(self) -> TrainingDynamicsReport:
        result = super().analyze()
        self._reports.add(result.report, replacing=self)
        return result

    def judge_against(self, other: Log, label: str) -> DynamicsReport:
        """Judges the metrics against another run's log.

        The report holds all that `analyze` would find, and so takes the place of that one.
        """
        return self._reports.add(judge_log(self._log(), ["metrics", label], self._gate, other), replacing=self)


class AnomalyDetector:
    """Takes a bare loss, and lists the session's errors and warnings in the order of their steps."""

    def __init__(self, dynamics: SessionDynamics, reports: SessionReports, refresh: Callable[[], None]) -> None:
        self._dynamics = dynamics
        self._reports = reports
        self._refresh = refresh

    def check_loss(self, step: int, loss: float) -> None:
        """Records one step's loss."""
        self._dynamics.record_metrics(TrainingMetrics(step=step, train_loss=float(loss)))

    def get_anomalies(self) -> list[Finding]:
        """Returns the session's errors and warnings, in the order of their steps."""
        self._refresh()
        findings = (f for report in self._reports.reports for f in report.active_findings if f.severity != "info")
        return sorted(findings, key=lambda finding: -1 if finding.step is None else finding.step)


class RegressionDetector:
    """Compares the session's metrics with another run's log, as `dynamics --against` does."""

    @takes_urls
    def __init__(self, baseline: LogSource, dynamics: SessionDynamics) -> None:
        self._baseline = read_log(baseline, LogChoice())
        self._label = label_of(baseline)
        self._dynamics = dynamics

    def check(self) -> DynamicsReport:
        """Compares the metrics so far with the baseline. Raises `TfdebugError` while the two share no step."""
        return self._dynamics.judge_against(self._baseline, self._label)
