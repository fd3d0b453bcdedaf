"""The options of `dynamics`."""

from dataclasses import dataclass

from tfdebug.analyzers.core.options import LogOptions, argument, flag
from tfdebug.loaders.types import LogSource


@dataclass(frozen=True, kw_only=True)
class DynamicsOptions(LogOptions):
    """`source` and `against` are each a log file, a folder that holds one, or rows such as `state.log_history`."""

    source: LogSource = argument(
        "What a job printed, a table, JSON, TensorBoard events, a tracker's store, their folder, or - for a pipe.",
        "LOG",
    )
    against: LogSource | None = flag(None, "Fail on a regression from this run's log.", "OTHER", is_judged=True)
    all: bool = flag(False, "Chart every metric, and list every finding.")
