"""Tells which kinds of printed line are a run's training lines."""

import numpy as np

from tfdebug.loaders.training.logs import column_names
from tfdebug.loaders.training.logs.objective import judged_names
from tfdebug.loaders.training.logs.printed.fields import BATCH, EPOCH, STEP
from tfdebug.loaders.training.logs.printed.search import Lines, Search

MIN_REPEATS = 3
"""How often a line without a counter must come, with other numbers, to be no printed setting or final score."""

_SAMPLE = 100_000


def find_training_lines(search: Search, wanted: str | None = None) -> tuple[Lines, str] | None:
    """Returns the kind of line that is the run's curve, with the name of its loss. That kind comes most often."""
    candidates = []
    for lines in filter(repeats, search.lines.values()):
        names = lines.kind.metrics
        named = [name for name in names if column_names.words(name) == column_names.words(wanted or "")]
        for rank, own in enumerate([named, *judged_names(names)]):
            if own:
                weight = len(lines) * (2 if lines.kind.counters else 1)
                candidates.append(((len(lines) >= MIN_REPEATS, -rank, weight), lines, own[0]))
                break
    return max(candidates, key=lambda each: each[0])[1:] if candidates else None


def repeats(lines: Lines, times: int = MIN_REPEATS) -> bool:
    """Whether the lines come with other numbers, as those of a log do and those of a config or a script do not."""
    if lines.kind.is_open or not lines.kind.metrics:
        return False
    if lines.kind.counters:
        return len(lines) > 1 or lines.kind.counters != (BATCH,)
    samples = (lines.column(name)[:_SAMPLE] for name in lines.kind.names)
    return max(len(np.unique(sample, equal_nan=False)) for sample in samples) >= times


def is_variant(lines: Lines, main: Lines, loss: str) -> bool:
    """Whether these are training lines too, with a metric more or less."""
    own, usual = set(lines.kind.names), set(main.kind.names)
    is_alike = own >= usual or 2 * len(own & usual) >= len(own | usual)
    return loss in own and lines.kind.counters == main.kind.counters and is_alike and not is_cut(lines, main, loss)


def is_cut(lines: Lines, main: Lines, loss: str) -> bool:
    """Whether these are training lines that are dicts, and have lost their end."""
    return lines.kind.is_open and loss in lines.names and "{" in main.example


def lacks_only_the_loss(lines: Lines, main: Lines, loss: str) -> bool:
    """Whether these are training lines in which the loss is left out, or is no number."""
    has_same_counters = lines.kind.counters == main.kind.counters and (STEP in lines.names or EPOCH in lines.names)
    own, usual = set(lines.kind.metrics), set(main.kind.metrics) - {loss}
    is_evaluation = any(map(column_names.is_held_out, own - usual))
    return has_same_counters and loss not in own and 2 * len(own & usual) >= len(usual) and not is_evaluation
