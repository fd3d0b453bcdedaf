"""The signals of reinforcement learning and preference training, under each trainer's names."""

import re

from tfdebug.analyzers.compute.curve import finite_part
from tfdebug.loaders.training.logs.column_names import core_words
from tfdebug.loaders.training.logs.log import Log, Series

_NAMES = {
    "entropy": "(actor |policy )?entropy",
    "equal groups": "frac reward zero std",
    "chosen": "logps chosen",
    "margin": "rewards margins",
}


def find_signals(log: Log) -> dict[str, Series]:
    """Returns the finite points of each signal that the log has."""
    return {
        key: part
        for key, names in _NAMES.items()
        for series in log.metrics
        if re.fullmatch(names, " ".join(core_words(series.name))) and len((part := finite_part(series)).values)
    }
