"""Finds what is wrong in ML checkpoints, where, and what to do about it.

`__all__` is the public API. Its names load on first use, so that `tfdebug --help` does not wait for NumPy.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from tfdebug.analyzers.version import VERSION as __version__

if TYPE_CHECKING:
    from tfdebug._dynamics import TrainingDynamicsAnalyzer, TrainingDynamicsConfig, TrainingMetrics, dynamics
    from tfdebug._functions import compare, gradients, inspect, load_report, optimizer
    from tfdebug._gradient_flow import GradientFlowVisualizer, VisualizationSettings
    from tfdebug._optimizer_analyzer import AnalyzerConfig, OptimizerAnalyzer
    from tfdebug._recorder.entry import lightning_callback, record, trainer_callback
    from tfdebug._recorder.settings import Trigger
    from tfdebug._run import run
    from tfdebug._session.config import DebugConfig
    from tfdebug._session.session import DebugSession
    from tfdebug._weight_analyzer import WeightAnalyzer
    from tfdebug.analyzers.comparison.records import CompareReport
    from tfdebug.analyzers.dynamics.records import DynamicsReport
    from tfdebug.analyzers.gradients.records import GradientsReport
    from tfdebug.analyzers.optimizer.records import OptimizerReport
    from tfdebug.analyzers.report import Finding, Report
    from tfdebug.analyzers.run.records import RunReport
    from tfdebug.analyzers.session import SessionReport
    from tfdebug.analyzers.weights.records import InspectReport
    from tfdebug.loaders.errors import TfdebugError

__all__ = [
    "AnalyzerConfig",
    "CompareReport",
    "DebugConfig",
    "DebugSession",
    "DynamicsReport",
    "Finding",
    "GradientFlowVisualizer",
    "GradientsReport",
    "InspectReport",
    "OptimizerAnalyzer",
    "OptimizerReport",
    "Report",
    "RunReport",
    "SessionReport",
    "TfdebugError",
    "TrainingDynamicsAnalyzer",
    "TrainingDynamicsConfig",
    "TrainingMetrics",
    "Trigger",
    "VisualizationSettings",
    "WeightAnalyzer",
    "__version__",
    "compare",
    "dynamics",
    "gradients",
    "inspect",
    "lightning_callback",
    "load_report",
    "optimizer",
    "record",
    "run",
    "trainer_callback",
]

_HOMES = {
    "_dynamics": ("TrainingDynamicsAnalyzer", "TrainingDynamicsConfig", "TrainingMetrics", "dynamics"),
    "_functions": ("compare", "gradients", "inspect", "load_report", "optimizer"),
    "_gradient_flow": ("GradientFlowVisualizer", "VisualizationSettings"),
    "_optimizer_analyzer": ("AnalyzerConfig", "OptimizerAnalyzer"),
    "_run": ("run",),
    "_session.config": ("DebugConfig",),
    "_session.session": ("DebugSession",),
    "_recorder.entry": ("lightning_callback", "record", "trainer_callback"),
    "_recorder.settings": ("Trigger",),
    "_weight_analyzer": ("WeightAnalyzer",),
    "analyzers.comparison.records": ("CompareReport",),
    "analyzers.dynamics.records": ("DynamicsReport",),
    "analyzers.gradients.records": ("GradientsReport",),
    "analyzers.optimizer.records": ("OptimizerReport",),
    "analyzers.report": ("Finding", "Report"),
    "analyzers.run.records": ("RunReport",),
    "analyzers.session": ("SessionReport",),
    "analyzers.weights.records": ("InspectReport",),
    "loaders.errors": ("TfdebugError",),
}

if not TYPE_CHECKING:

    def __getattr__(name):
        for module, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
