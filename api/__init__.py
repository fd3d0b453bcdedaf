"""Finds what is wrong in ML checkpoints, where, and what to do about it.

`__all__` is the public API. Its names load on first use, so that `tfdebug --help` does not wait for NumPy.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from tfdebug.analyzers.version import VERSION as __version__

if TYPE_CHECKING:
    from tfdebug._functions import compare, inspect, load_report
    from tfdebug._weight_analyzer import WeightAnalyzer
    from tfdebug.analyzers.comparison.records import CompareReport
    from tfdebug.analyzers.report import Finding, Report
    from tfdebug.analyzers.weights.records import InspectReport
    from tfdebug.loaders.errors import TfdebugError

__all__ = [
    "CompareReport",
    "Finding",
    "InspectReport",
    "Report",
    "TfdebugError",
    "WeightAnalyzer",
    "__version__",
    "compare",
    "inspect",
    "load_report",
]

_HOMES = {
    "_dynamics": ("TrainingDynamicsAnalyzer", "TrainingDynamicsConfig", "TrainingMetrics", "dynamics"),
    "analyzers.dynamics.records": ("DynamicsReport",),
    "_functions": ("compare", "inspect", "load_report"),
    "_weight_analyzer": ("WeightAnalyzer",),
    "analyzers.comparison.records": ("CompareReport",),
    "analyzers.report": ("Finding", "Report"),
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
