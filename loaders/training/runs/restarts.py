"""Sorts out what Lightning leaves when a job is restarted: names that end in `-v1`, or a further `version_N`."""

import re
from collections.abc import Sequence

from tfdebug.loaders.training.logs.log import Log
from tfdebug.loaders.training.runs.saved_checkpoint import SavedCheckpoint

_REPEAT = re.compile(r"-v([0-9]{1,9})(?=\.ckpt$)")


def split_superseded(saves: Sequence[SavedCheckpoint]) -> tuple[list[SavedCheckpoint], list[SavedCheckpoint]]:
    """Returns the checkpoints of the latest start, and those of an earlier one whose steps it went back over.

    A name that is taken gets a suffix, so a step that was saved twice shows where the job began again.
    """
    repeats = [save for save in saves if save.step is not None and _repeat(save)]
    if not repeats:
        return list(saves), []
    restart = min(repeats, key=lambda save: (-_repeat(save), save.step))
    highest = {_REPEAT.sub("", save.name): _repeat(save) for save in sorted(saves, key=_repeat)}

    def is_superseded(save: SavedCheckpoint) -> bool:
        if _repeat(save) < highest[_REPEAT.sub("", save.name)]:
            return True
        is_gone_over = (save.step or 0) >= (restart.step or 0) and _repeat(save) < _repeat(restart)
        return is_gone_over and _written(save) < _written(restart)

    superseded = [save for save in saves if is_superseded(save)]
    return [save for save in saves if save not in superseded], superseded


def resumed_from(earlier: Sequence[SavedCheckpoint], log: Log | None) -> SavedCheckpoint | None:
    """Returns the first of other versions' checkpoints that this log continues from, if any.

    The log of a fresh start begins near step 0.
    """
    if log is None or log.loss is None or len(log.loss.steps) < 2:
        return None
    first, second = map(int, log.loss.steps[:2])
    unlogged = first - (second - first)
    return next((save for save in earlier if save.step is not None and 0 < unlogged <= save.step <= first), None)


def _repeat(save: SavedCheckpoint) -> int:
    """Returns the N of a name that ends in `-vN.ckpt`, or else 0."""
    return int(found[1]) if (found := _REPEAT.search(save.name)) else 0


def _written(save: SavedCheckpoint) -> int:
    return max((file.modified_ns for file in save.identity()), default=0)
