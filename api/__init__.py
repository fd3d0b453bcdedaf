"""Finds what is wrong in ML checkpoints, where, and what to do about it.

`__all__` is the public API. Its names load on first use, so that `tfdebug --help` does not wait for NumPy.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from tfdebug.analyzers.core.version import VERSION as __version__

if TYPE_CHECKING:
    from tfdebug._analyzer_classes.gradient_flow import GradientFlowVisualizer, VisualizationSettings
    from tfdebug._analyzer_classes.optimizer_analyzer import AnalyzerConfig, OptimizerAnalyzer
    from tfdebug._analyzer_classes.training_dynamics import (
        TrainingDynamicsAnalyzer,
        TrainingDynamicsConfig,
        TrainingMetrics,
    )
    from tfdebug._analyzer_classes.weight_analyzer import WeightAnalyzer
    from tfdebug._functions.compare import compare
    from tfdebug._functions.dynamics import dynamics
    from tfdebug._functions.gradients import gradients
    from tfdebug._functions.inspect import inspect
    from tfdebug._functions.optimizer import optimizer
    from tfdebug._functions.report import load_report
    from tfdebug._functions.run import run
    from tfdebug._recorder.entry import lightning_callback, record, trainer_callback
    from tfdebug._recorder.settings import Trigger
    from tfdebug._session.config import DebugConfig
    from tfdebug._session.session import DebugSession
    from tfdebug.analyzers.commands.compare.report import CompareReport
    from tfdebug.analyzers.commands.dynamics.report import DynamicsReport
    from tfdebug.analyzers.commands.gradients.report import GradientsReport
    from tfdebug.analyzers.commands.inspect.report import InspectReport
    from tfdebug.analyzers.commands.optimizer.report import OptimizerReport
    from tfdebug.analyzers.commands.run.report import RunReport
    from tfdebug.analyzers.core.report import Finding, Report
    from tfdebug.analyzers.core.session_report import SessionReport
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
    "_analyzer_classes.gradient_flow": ("GradientFlowVisualizer", "VisualizationSettings"),
    "_analyzer_classes.optimizer_analyzer": ("AnalyzerConfig", "OptimizerAnalyzer"),
    "_analyzer_classes.training_dynamics": ("TrainingDynamicsAnalyzer", "TrainingDynamicsConfig", "TrainingMetrics"),
    "_analyzer_classes.weight_analyzer": ("WeightAnalyzer",),
    "_session.config": ("DebugConfig",),
    "_session.session": ("DebugSession",),
    "_recorder.entry": ("lightning_callback", "record", "trainer_callback"),
    "_recorder.settings": ("Trigger",),
    "analyzers.commands.compare.report": ("CompareReport",),
    "analyzers.commands.dynamics.report": ("DynamicsReport",),
    "analyzers.commands.gradients.report": ("GradientsReport",),
    "analyzers.commands.optimizer.report": ("OptimizerReport",),
    "analyzers.core.report": ("Finding", "Report"),
    "analyzers.commands.run.report": ("RunReport",),
    "analyzers.core.session_report": ("SessionReport",),
    "analyzers.commands.inspect.report": ("InspectReport",),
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
