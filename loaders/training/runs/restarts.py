"""Sorts out what Lightning leaves when a job is restarted: names that end in `-v1`, or a further `version_N`."""

import re
from collections.abc import Sequence

from tfdebug.loaders.training.logs.log import Log
from tfdebug.loaders.training.runs.saved_checkpoint import SavedCheckpoint

_REPEAT = re.compile(r"-v([0-9]{1,9})(?=\.ckpt$)")


def split_superseded(checkpoints: Sequence[SavedCheckpoint]) -> tuple[list[SavedCheckpoint], list[SavedCheckpoint]]:
    """Returns the checkpoints of the latest start, and those of an earlier one whose steps it went back over.

    A name that is taken gets a suffix, so a step that was saved twice shows where the job began again.
    """
    repeats = [checkpoint for checkpoint in checkpoints if checkpoint.step is not None and _restart_number(checkpoint)]
    if not repeats:
        return list(checkpoints), []
    restart = min(repeats, key=lambda checkpoint: (-_restart_number(checkpoint), checkpoint.step))
    highest = {
        _REPEAT.sub("", checkpoint.name): _restart_number(checkpoint)
        for checkpoint in sorted(checkpoints, key=_restart_number)
    }

    def is_superseded(checkpoint: SavedCheckpoint) -> bool:
        if _restart_number(checkpoint) < highest[_REPEAT.sub("", checkpoint.name)]:
            return True
        is_gone_over = (checkpoint.step or 0) >= (restart.step or 0) and _restart_number(checkpoint) < _restart_number(
            restart
        )
        return is_gone_over and _modified_ns(checkpoint) < _modified_ns(restart)

    superseded = [checkpoint for checkpoint in checkpoints if is_superseded(checkpoint)]
    return [checkpoint for checkpoint in checkpoints if checkpoint not in superseded], superseded


def resumed_from(earlier: Sequence[SavedCheckpoint], log: Log | None) -> SavedCheckpoint | None:
    """Returns the first of other versions' checkpoints that this log continues from, if any.

    The log of a fresh start begins near step 0.
    """
    if log is None or log.loss is None or len(log.loss.steps) < 2:
        return None
    first, second = map(int, log.loss.steps[:2])
    unlogged = first - (second - first)
    return next(
        (
            checkpoint
            for checkpoint in earlier
            if checkpoint.step is not None and 0 < unlogged <= checkpoint.step <= first
        ),
        None,
    )


def _restart_number(checkpoint: SavedCheckpoint) -> int:
    """Returns the N of a name that ends in `-vN.ckpt`, or else 0."""
    return int(found[1]) if (found := _REPEAT.search(checkpoint.name)) else 0


def _modified_ns(checkpoint: SavedCheckpoint) -> int:
    return max((file.modified_ns for file in checkpoint.identity()), default=0)
