"""The options of `dynamics`."""

from dataclasses import dataclass

from tfdebug.analyzers.core.options import LogOptions, argument, flag
from tfdebug.loaders.types import LogSource


@dataclass(frozen=True, kw_only=True)
class DynamicsOptions(LogOptions):
    """`source` and `against` are each a path, a data frame, a mapping of lists, or a list of losses or of dicts."""

    source: LogSource = argument(
        "A log file or folder: printed output, CSV, JSON, TensorBoard, W&B, MLflow or trackio. Use - for stdin.",
        "LOG",
    )
    against: LogSource | None = flag(
        None, "Fail if the metrics are worse than in the log OTHER.", "OTHER", is_judged=True
    )
    all: bool = flag(False, "Chart every metric, and list every finding.")
