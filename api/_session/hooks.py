"""The component that records a PyTorch training loop."""

import os
from typing import TYPE_CHECKING, Any, Unpack

from tfdebug._recorder.entry import record
from tfdebug._recorder.settings import Options
from tfdebug._session.config import DebugConfig
from tfdebug._session_reports import SessionReports
from tfdebug.analyzers.commands.run.analyze import analyze_without_energy
from tfdebug.analyzers.commands.run.options import RunOptions
from tfdebug.analyzers.commands.run.report import RunReport
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.gate import Gate

if TYPE_CHECKING:
    from tfdebug._recorder.recorder import Recorder


class HookManager:
    """Records a training loop to the config's `output_dir` with `record`, and judges the recording with `run`."""

    def __init__(self, config: DebugConfig, gate: Gate, reports: SessionReports) -> None:
        self._folder = os.fspath(config.output_dir)
        self._gate = gate
        self._reports = reports
        self._recorder: Recorder | None = None
        self.has_recorded = False

    def attach(self, model: Any, optimizer: Any = None, **options: Unpack[Options]) -> "Recorder":
        """Records this model, in place of any before it, until `detach` or the session's `stop`."""
        self.detach()
        self._recorder = record(model, self._folder, optimizer=optimizer, **options).attach()
        self.has_recorded = True
        return self._recorder

    def detach(self) -> None:
        """Stops recording."""
        if self._recorder is not None:
            self._recorder.detach()
            self._recorder = None

    def analyze(self) -> RunReport:
        """Judges what has been recorded so far."""
        with Pool() as pool:
            report = analyze_without_energy(RunOptions(path=self._folder), self._gate, pool)
            return self._reports.add(report, replacing=self)
