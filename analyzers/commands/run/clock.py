"""Puts checkpoints on the log's clock, though their names may count epochs."""

from collections.abc import Collection, Sequence

import numpy as np

from tfdebug.analyzers.commands.run.timeline import TimelineEntry
from tfdebug.loaders.training.logs.column_names import is_epoch
from tfdebug.loaders.training.logs.log import Log, Series


def set_steps(moments: Sequence[TimelineEntry], log: Log | None) -> None:
    """A step stays None where the files do not tie the checkpoint to the log."""
    epochs = next((each for each in (log.metrics if log else ()) if is_epoch(each.name.rpartition("/")[2])), None)
    counts_epochs = epochs is not None and np.array_equal(epochs.steps, epochs.values)
    placed = [moment for moment in moments if not moment.save.is_export]
    ordinals = [moment.save.ordinal for moment in placed if moment.save.ordinal is not None]
    names_are_epochs = epochs is not None and bool(max(ordinals, default=0) <= np.nanmax(epochs.values, initial=0) + 1)
    numbers = {m: number for m in placed if (number := _epoch_of(m, names_are_epochs)) is not None}
    for moment in moments:
        moment.step = None if counts_epochs or moment.save.is_export else _stated_step(moment)
        if moment.step is None and epochs is not None and moment in numbers:
            moment.step = _end_of_epoch(epochs, numbers[moment] + _offset(epochs, numbers.values(), moment))
    if not counts_epochs and all(moment.step is None for moment in placed):
        _fall_back(placed, log)


def _stated_step(moment: TimelineEntry) -> int | None:
    return moment.digest.step if moment.save.step is None else moment.save.step


def _epoch_of(moment: TimelineEntry, names_are_epochs: bool) -> int | None:
    if moment.save.epoch is not None:
        return moment.save.epoch
    return moment.save.ordinal if names_are_epochs and moment.save.ordinal is not None else moment.digest.epoch


def _offset(epochs: Series, numbers: Collection[int], moment: TimelineEntry) -> int:
    """What to add to a name's epoch. Keras logs them from 0 and names its files from 1."""
    first, last = epochs.values[0], epochs.values[-1]
    is_keras = moment.save.path.endswith((".keras", ".h5", ".hdf5"))
    if first == 0 and min(numbers) > 0 and (is_keras or max(numbers) == last + 1):
        return -1
    return int(first > 0 and min(numbers) == 0 and max(numbers) < last)


def _end_of_epoch(epochs: Series, number: int) -> int:
    """An epoch that the log did not reach lies after all that it holds."""
    within = np.flatnonzero(epochs.values <= number)
    if not len(within):
        return max(int(epochs.steps[0]) - 1, 0)
    beyond = int(max(np.ceil(number - epochs.values[-1]), 0)) if within[-1] == len(epochs.values) - 1 else 0
    return int(epochs.steps[within[-1]]) + beyond


def _fall_back(moments: Sequence[TimelineEntry], log: Log | None) -> None:
    """On the optimizer's count, unless it was reset; or on the names, where they reach about as far as the log."""
    numbered = [moment for moment in moments if moment.save.ordinal is not None]
    counts = [m.digest.optimizer.step for m in numbered if m.digest.optimizer and m.digest.optimizer.step is not None]
    last = int(log.loss.steps[-1]) if log and log.loss and len(log.loss.steps) else None
    reach = max((moment.save.ordinal or 0 for moment in numbered), default=0)
    is_bare = all(moment.save.epoch is None for moment in numbered)
    if last is not None and last <= 2 * reach + 1 and (is_bare or reach <= last + 1):
        for moment in numbered:
            moment.step = moment.save.ordinal
    elif counts and counts == sorted(set(counts)):
        for moment in moments:
            moment.step = moment.digest.optimizer.step if moment.digest.optimizer else None
