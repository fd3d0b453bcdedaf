"""Tells GPUs apart in a log that does not name them. nvidia-smi writes a line for each in turn, and then sleeps."""

import numpy as np
from numpy.typing import NDArray

from tfdebug.loaders.training.power.layout import LayoutError

Floats = NDArray[np.float64]

_MOST_GPUS = 16
_SAMPLE = 4096
_REGULAR = 0.8
"""The share of rounds that must have the same number of lines. A restart or a lost line spoils a few."""
_ALIKE = 3
"""How much nearer a GPU's reading is to its own last one than to its neighbour's, if the lines are several GPUs'."""


def take_turns(times: Floats | None, watts: Floats, count: int | None) -> NDArray[np.intp]:
    """The GPU of each line. Unless the `count` is given, it comes from the pauses; if those cannot tell, it fails."""
    lines = np.arange(len(watts))
    if times is not None and count != 1:
        waits = np.abs(moves := np.diff(times))
        if min((moves < 0).sum(), (moves > 0).sum()) > max((1 - _REGULAR) * len(moves), 1):
            raise LayoutError("no column names the GPU, and the lines are out of order; give --columns, or --gpus 1")
        for size in [count] if count else range(2, _MOST_GPUS + 1):
            if (pause := _pause_after(size, waits[:_SAMPLE])) is not None:
                if count is None and not (times[:_SAMPLE] % 1).any():
                    raise _ambiguous(size)  # or one GPU, read several times a second
                starts = np.append(0, np.where(waits > pause, lines[1:], 0))
                return (lines - np.maximum.accumulate(starts)) % size
    if count is None and (period := _period(watts[:_SAMPLE])):
        raise _ambiguous(period)
    return lines % (count or 1)


def _pause_after(size: int, waits: Floats) -> float | None:
    """A wait that parts the rounds, if nearly all then have `size` lines."""
    if len(waits) < 2 * size - 1:
        return None
    pauses = np.sort(waits)[-(len(waits) // size) :]
    pause = float(pauses[(len(pauses) - 1) // 2]) / 2
    sizes = np.diff(np.flatnonzero(waits > pause), prepend=-1)
    return pause if len(sizes) and np.mean(sizes == size) >= _REGULAR else None


def _period(watts: Floats) -> int | None:
    known = np.nan_to_num(watts)
    for size in range(2, min(_MOST_GPUS, len(known) // 4) + 1):
        if _ALIKE * np.abs(known[size:] - known[:-size]).mean() < np.abs(np.diff(known)).mean():
            return size
    return None


def _ambiguous(size: int) -> LayoutError:
    return LayoutError(f"no column names the GPU, and the lines could be those of 1 or of {size}; give --gpus")
