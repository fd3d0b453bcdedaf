"""What the ranks' logs say: how far each got, and how long each worked."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce

import numpy as np
from msgspec import Struct

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.training.logs.load import load_log
from tfdebug.loaders.training.logs.log import Log

_FEWEST_STEPS = 5
_JITTER = 0.1
"""A whole step's time is chosen over a part's only if it lags by this share more."""
_WHOLE_STEP = re.compile(r"(.*[/_ ])?(step|iter|iteration|batch)[_ ](time|duration|seconds)(_m?s)?", re.IGNORECASE)
_OWN_WORK = re.compile(r"(.*[/_ ])?(forward|fwd|compute|data)(_load(ing)?)?[_ ](time|seconds)(_m?s)?", re.IGNORECASE)


class Pace(Struct):
    time: float
    ratio: float
    excess: float
    """Its time beyond the others', as a share of a whole step."""
    knows_step: bool
    """If not, `excess` is a share of its own time."""


def is_whole_step(column: str) -> bool:
    return bool(_WHOLE_STEP.fullmatch(column))


def read_log(path: str, time_column: str | None) -> Log:
    """A log of times alone has no loss, so a time stands in for it."""
    try:
        return load_log(path)
    except TfdebugError:
        with suppress(TfdebugError):
            log = load_log(path, time_column or "step_time")
            log.loss = None
            return log
        raise


def paces(logs: Sequence[Log], wanted: str | None) -> tuple[str | None, list[Pace]]:
    """The column in which a rank lags most. Ranks wait for each other, so a whole step's time seldom shows who."""
    shared = [each.name for each in logs[0].metrics if all(each.name in (s.name for s in log.metrics) for log in logs)]
    whole = [name for name in shared if is_whole_step(name)]
    names = [name for name in shared if (name == wanted if wanted else _OWN_WORK.fullmatch(name) or name in whole)]
    step_time = max((each.time for name in whole[:1] for each in _paces(logs, name, 0)), default=0)
    found = {name: own for name in names if (own := _paces(logs, name, step_time))}
    lags = {name: max(each.excess for each in own) for name, own in found.items()}
    column = max(lags, key=lambda name: lags[name] - _JITTER * (name in whole), default=None)
    return column, found[column] if column else []


def _paces(logs: Sequence[Log], name: str, step_time: float) -> list[Pace]:
    series = [next(each for each in log.metrics if each.name == name) for log in logs]
    steps = reduce(np.intersect1d, (each.steps for each in series))
    times = np.array([each.values[np.searchsorted(each.steps, steps)] for each in series])
    times = times[:, ((times > 0) & np.isfinite(times)).all(axis=0)]
    if times.shape[1] < _FEWEST_STEPS:
        return []
    # The lower median of the other ranks is one of two neighbours in the sorted times.
    middle, ordered = (len(logs) - 2) // 2, np.sort(times, axis=0)
    others = np.where(times <= ordered[middle], ordered[middle + 1], ordered[middle])
    own, ratios, excess = (np.median(each, axis=1).tolist() for each in (times, times / others, times - others))
    return [
        Pace(time, ratio, more / max(step_time, time), knows_step=step_time > 0)
        for time, ratio, more in zip(own, ratios, excess, strict=True)
    ]
