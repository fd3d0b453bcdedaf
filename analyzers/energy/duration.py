"""How long a job trained, by its log's clock."""

import numpy as np

from tfdebug.analyzers.energy.integral import Floats
from tfdebug.analyzers.energy.options import EnergyOptions
from tfdebug.analyzers.gate import valid_text
from tfdebug.analyzers.robust import median
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.logs.log import Clock

PAUSE_INTERVALS, PAUSE_SECONDS = 20, 3600
"""Past both, a wait between two logged steps is a job that lay in a queue, and no evaluation or save."""


def training_waits(clock: Clock) -> Floats:
    """The seconds from each logged step to the next; 0 across a resume or a pause."""
    waits, moves = np.diff(clock.seconds), np.diff(clock.steps)
    longest = max(PAUSE_INTERVALS * median(waits), PAUSE_SECONDS) if clock.is_dated else np.inf
    return np.where((moves >= 0) & (waits > 0) & (waits <= longest), waits, 0)


def duration(path: str, clock: Clock | None, options: EnergyOptions) -> tuple[float, list[str]]:
    """In seconds, with remarks on where that came from."""
    if options.hours is not None:
        return 3600 * options.hours, []
    if clock is None or not (seconds := float(training_waits(clock).sum())):
        raise TfdebugError(f"{path}: no log says how long the run took; give --hours")
    if clock.is_dated:
        extent = f"from step {clock.steps[0]:,} to {clock.steps[-1]:,}, less any pauses"
    else:
        extent = "which may leave out the time before a resume"
    return seconds, [valid_text(f"The duration is by the log's {clock.name}, {extent}.")]
