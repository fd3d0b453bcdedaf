"""`dynamics` as a function."""

import os
from collections.abc import Mapping
from typing import Unpack

from tfdebug._functions.arguments import Gating, gate_for, takes_urls
from tfdebug.analyzers.commands.dynamics.analyze import judge_log
from tfdebug.analyzers.commands.dynamics.report import DynamicsReport
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.training.logs.load import load_log, log_from_rows
from tfdebug.loaders.training.logs.log import Log
from tfdebug.loaders.types import LogSource, label_of_log


@takes_urls
def dynamics(
    source: LogSource,
    *,
    loss: str | None = None,
    against: LogSource | None = None,
    **gating: Unpack[Gating],
) -> DynamicsReport:
    """Did the loss converge, plateau, spike, diverge or overfit?

    `source` and `against` are each a log file, a folder that holds one, or rows such as the Trainer's
    `state.log_history`.
    """
    sources = [source] if against is None else [source, against]
    gate = gate_for(gating, *sources)
    labels = [label_of_log(each) for each in sources]
    return judge_log(read_log(source, loss), labels, gate, None if against is None else read_log(against, loss))


def read_log(source: LogSource, loss: str | None) -> Log:
    if isinstance(source, str | os.PathLike):
        return load_log(source, loss)
    if isinstance(source, Mapping):
        raise TfdebugError("a log in memory is a list of rows, each a mapping of names to numbers")
    log = log_from_rows(source, loss)
    if not log.metrics:
        raise TfdebugError("the rows hold no metric")
    return log
