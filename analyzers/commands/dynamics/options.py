"""The options of `dynamics`."""

from dataclasses import dataclass

from tfdebug.analyzers.core.options import Options, argument, flag
from tfdebug.loaders.types import LogSource


@dataclass(frozen=True, kw_only=True)
class DynamicsOptions(Options):
    """`source` and `against` are each a log file, a folder that holds one, or rows such as `state.log_history`."""

    source: LogSource = argument(
        "trainer_state.json, TensorBoard events or their folder, CSV, JSON lines or a console log.", "LOG"
    )
    loss: str | None = flag(None, "The metric that is the training loss.", "NAME")
    against: LogSource | None = flag(None, "Fail on a regression from this run's log.", "OTHER", is_judged=True)
