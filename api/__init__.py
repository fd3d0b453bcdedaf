"""Finds what is wrong in ML checkpoints, where, and what to do about it.

`__all__` is the public API. Its names load on first use, so that `tfdebug --help` does not wait for NumPy.
"""

from importlib import import_module

from tfdebug.analyzers.core.command_names import COMMAND_NAMES as _COMMAND_NAMES
from tfdebug.analyzers.core.version import VERSION

__version__ = VERSION

TYPE_CHECKING = False  # importing `typing` would take longer than all else here

_HOMES = {
    "_functions": (*_COMMAND_NAMES, *(f"{name.capitalize()}Report" for name in _COMMAND_NAMES)),
    "_load_report": ("load_report",),
    "_analyzer_classes.gradient_flow": ("GradientFlowVisualizer", "VisualizationSettings"),
    "_analyzer_classes.optimizer_analyzer": ("AnalyzerConfig", "OptimizerAnalyzer"),
    "_analyzer_classes.training_dynamics": ("TrainingDynamicsAnalyzer", "TrainingDynamicsConfig", "TrainingMetrics"),
    "_analyzer_classes.weight_analyzer": ("WeightAnalyzer",),
    "_session.config": ("DebugConfig",),
    "_session.session": ("DebugSession",),
    "_recorder.entry": ("lightning_callback", "record", "trainer_callback"),
    "_recorder.settings": ("Trigger",),
    "analyzers.core.report": ("Finding", "Report"),
    "analyzers.core.session_report": ("SessionReport",),
    "loaders.errors": ("TfdebugError",),
}

if TYPE_CHECKING:
    from tfdebug._analyzer_classes.gradient_flow import GradientFlowVisualizer as GradientFlowVisualizer
    from tfdebug._analyzer_classes.gradient_flow import VisualizationSettings as VisualizationSettings
    from tfdebug._analyzer_classes.optimizer_analyzer import AnalyzerConfig as AnalyzerConfig
    from tfdebug._analyzer_classes.optimizer_analyzer import OptimizerAnalyzer as OptimizerAnalyzer
    from tfdebug._analyzer_classes.training_dynamics import TrainingDynamicsAnalyzer as TrainingDynamicsAnalyzer
    from tfdebug._analyzer_classes.training_dynamics import TrainingDynamicsConfig as TrainingDynamicsConfig
    from tfdebug._analyzer_classes.training_dynamics import TrainingMetrics as TrainingMetrics
    from tfdebug._analyzer_classes.weight_analyzer import WeightAnalyzer as WeightAnalyzer
    from tfdebug._functions import *  # noqa: F403 - a function and a report type for each command
    from tfdebug._load_report import load_report as load_report
    from tfdebug._recorder.entry import lightning_callback as lightning_callback
    from tfdebug._recorder.entry import record as record
    from tfdebug._recorder.entry import trainer_callback as trainer_callback
    from tfdebug._recorder.settings import Trigger as Trigger
    from tfdebug._session.config import DebugConfig as DebugConfig
    from tfdebug._session.session import DebugSession as DebugSession
    from tfdebug.analyzers.core.report import Finding as Finding
    from tfdebug.analyzers.core.report import Report as Report
    from tfdebug.analyzers.core.session_report import SessionReport as SessionReport
    from tfdebug.loaders.errors import TfdebugError as TfdebugError
else:
    __all__ = sorted(["__version__", *(name for names in _HOMES.values() for name in names)])

    def __getattr__(name):
        for module, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return __all__
