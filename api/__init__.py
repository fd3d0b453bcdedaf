"""Finds what is wrong in ML checkpoints, where, and what to do about it.

`__all__` is the public API. Its names load on first use, so that `tfdebug --help` does not wait for NumPy.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from tfdebug.analyzers.version import VERSION as __version__

if TYPE_CHECKING:
    from tfdebug._functions.compare import compare
    from tfdebug._functions.dynamics import dynamics
    from tfdebug._functions.gradients import gradients
    from tfdebug._functions.inspect import inspect
    from tfdebug._functions.optimizer import optimizer
    from tfdebug._functions.report import load_report
    from tfdebug._functions.run import run
    from tfdebug._originals.gradient_flow import GradientFlowVisualizer, VisualizationSettings
    from tfdebug._originals.optimizer_analyzer import AnalyzerConfig, OptimizerAnalyzer
    from tfdebug._originals.training_dynamics import TrainingDynamicsAnalyzer, TrainingDynamicsConfig, TrainingMetrics
    from tfdebug._originals.weight_analyzer import WeightAnalyzer
    from tfdebug._recorder.entry import lightning_callback, record, trainer_callback
    from tfdebug._recorder.settings import Trigger
    from tfdebug._session.config import DebugConfig
    from tfdebug._session.session import DebugSession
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
    **{f"_functions.{name}": (name,) for name in ("compare", "dynamics", "gradients", "inspect", "optimizer", "run")},
    "_functions.report": ("load_report",),
    "_originals.gradient_flow": ("GradientFlowVisualizer", "VisualizationSettings"),
    "_originals.optimizer_analyzer": ("AnalyzerConfig", "OptimizerAnalyzer"),
    "_originals.training_dynamics": ("TrainingDynamicsAnalyzer", "TrainingDynamicsConfig", "TrainingMetrics"),
    "_originals.weight_analyzer": ("WeightAnalyzer",),
    "_session.config": ("DebugConfig",),
    "_session.session": ("DebugSession",),
    "_recorder.entry": ("lightning_callback", "record", "trainer_callback"),
    "_recorder.settings": ("Trigger",),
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
