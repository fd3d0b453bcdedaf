"""`DebugSession`, which holds the components and joins their reports."""

import uuid
from collections.abc import Callable
from typing import Any, Self, TextIO

import msgspec

from tfdebug._analyzer_classes.training_dynamics import TrainingDynamicsAnalyzer
from tfdebug._calls import with_plain_rows
from tfdebug._functions import CommandComponents
from tfdebug._session.config import DebugConfig
from tfdebug._session.hooks import HookManager
from tfdebug._session.interactive import InteractiveDebugger
from tfdebug._session.metrics import AnomalyDetector, RegressionDetector, SessionDynamics
from tfdebug._session.tensors import GradientDebugger, TensorInspector
from tfdebug._session_reports import SessionReports
from tfdebug.analyzers.common.tensor_stats import TensorStats
from tfdebug.analyzers.core.options import GateOptions
from tfdebug.analyzers.core.policy import build_gate
from tfdebug.analyzers.core.report import UNREAD, Finding, Skipped
from tfdebug.analyzers.core.session_report import SessionReport, join_reports
from tfdebug.analyzers.core.wording import counted
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.types import LogSource, PathLike, type_phrase


class DebugSession(CommandComponents):
    """Collects what its components find during a piece of work, and gives one report.

    Most components stand for a command, as docs/rust-originals.md lists. They have one method, `analyze`, which takes
    the arguments of that command's function.
    """

    def __init__(self, config: DebugConfig | None = None) -> None:
        if not isinstance(config, DebugConfig | None):
            raise TfdebugError(f"config must be a DebugConfig; got {type_phrase(config)}")
        self.config = config = config or DebugConfig()
        self.id = uuid.uuid4()
        self.report: SessionReport | None = None
        """What `stop` returned, for after a `with` block."""
        self._gate = gate = build_gate(GateOptions(fail_on=config.fail_on), [])
        self._reports = reports = SessionReports(config.max_tracked_tensors)
        super().__init__(reports)
        self._dynamics = SessionDynamics(gate, reports)
        self._regression: RegressionDetector | None = None
        self._gaps: list[Skipped] = []
        self._is_stopped = False

        self.tensor_inspector = TensorInspector(config, gate, reports)
        self.gradient_debugger = GradientDebugger(config, gate, reports)
        self.training_dynamics_analyzer: TrainingDynamicsAnalyzer = self._dynamics
        self.anomaly_detector = AnomalyDetector(self._dynamics, reports, self._refresh)
        self.hooks = HookManager(config, gate, reports)
        self.interactive_debugger = InteractiveDebugger(gate, reports)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        """Resumes after `stop`. A new session is started already."""
        self._is_stopped = False

    def stop(self) -> SessionReport:
        """Detaches the hooks, and returns the report.

        Until `start`, `debug_tensor` and `debug_gradients` do nothing.
        """
        self.hooks.detach()
        self._is_stopped = True
        self.report = self.generate_snapshot()
        return self.report

    def debug_tensor(self, tensor: Any, name: str) -> TensorStats | None:
        """Measures a tensor, and returns its statistics; None if inspection is off, or sampling passed it over."""
        is_on = self.config.enable_tensor_inspection and not self._is_stopped
        return self.tensor_inspector.sample(tensor, name) if is_on else None

    def debug_gradients(self, layer_name: str, gradients: Any) -> None:
        """Records one parameter's gradient. A new step begins whenever a name comes again."""
        if self.config.enable_gradient_debugging and not self._is_stopped:
            self.gradient_debugger.record_gradients({layer_name: gradients})

    def enable_regression_detection(self, baseline: LogSource) -> RegressionDetector:
        """Has each later report compare the recorded metrics with this log, or this run's folder."""
        self._regression = RegressionDetector(baseline, self._dynamics)
        return self._regression

    def enable_streaming(self, target: TextIO | Callable[[Finding], object]) -> None:
        """Gives each finding once, as it arises: to a function, or to a stream as a line of JSON."""

        def send(finding: Finding) -> None:
            if callable(target):
                target(finding)
            else:
                print(msgspec.json.encode(finding).decode(), file=target, flush=True)

        self._reports.listen(send)

    def generate_snapshot(self) -> SessionReport:
        """Returns the report on everything so far. The session goes on."""
        self._refresh()
        gaps = list(self._gaps)
        if self._reports.dropped:
            dropped = counted(self._reports.dropped, "analysis", "analyses")
            gaps.append(Skipped("history", f"max_tracked_tensors left out {dropped}"))
        return with_plain_rows(join_reports(str(self.id), self._reports.reports, self._gate.policy, gaps))

    def export(self, path: PathLike) -> None:
        """Saves a snapshot, which `tfdebug report` and `load_report` open."""
        self.generate_snapshot().save(path, "json")

    def _refresh(self) -> None:
        """Has the components that keep a history judge it. One that cannot is a gap, and does not stop the others."""
        analyses: list[Callable[[], object]] = []
        if not self.gradient_debugger.is_empty:
            analyses.append(self.gradient_debugger.analyze)
        if not self._dynamics.is_empty:
            analyses.append(self._dynamics.analyze)
        if self._regression:
            analyses.append(self._regression.check)
        if self.hooks.has_recorded:
            analyses.append(self.hooks.analyze)
        self._gaps = []
        for analyze in analyses:
            try:
                analyze()
            except TfdebugError as error:
                self._gaps.append(Skipped(UNREAD, str(error)))
