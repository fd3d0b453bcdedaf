"""Gives each checkpoint its step in the log, though its name may count epochs."""

from collections.abc import Collection, Sequence

import numpy as np

from tfdebug.analyzers.commands.run.timeline import TimelineEntry
from tfdebug.loaders.training.logs.column_names import is_epoch
from tfdebug.loaders.training.logs.log import Log, Series


def set_steps(entries: Sequence[TimelineEntry], log: Log | None) -> None:
    """Sets each entry's step. It stays None where the files do not tie the checkpoint to the log."""
    epochs = next((each for each in (log.metrics if log else ()) if is_epoch(each.name.rpartition("/")[2])), None)
    counts_epochs = epochs is not None and np.array_equal(epochs.steps, epochs.values)
    placed = [entry for entry in entries if not entry.checkpoint.is_export]
    ordinals = [entry.checkpoint.ordinal for entry in placed if entry.checkpoint.ordinal is not None]
    names_are_epochs = epochs is not None and bool(max(ordinals, default=0) <= np.nanmax(epochs.values, initial=0) + 1)
    numbers = {entry: number for entry in placed if (number := _epoch_of(entry, names_are_epochs)) is not None}
    for entry in entries:
        entry.step = None if counts_epochs or entry.checkpoint.is_export else _stated_step(entry)
        if entry.step is None and epochs is not None and entry in numbers:
            entry.step = _end_of_epoch(epochs, numbers[entry] + _epoch_offset(epochs, numbers.values(), entry))
    if not counts_epochs and all(entry.step is None for entry in placed):
        _set_fallback_steps(placed, log)


def _stated_step(entry: TimelineEntry) -> int | None:
    step = entry.summary.step if entry.checkpoint.step is None else entry.checkpoint.step
    if step and (batches := entry.summary.batches) and step > batches + 1:
        # A GAN steps two optimizers for each batch. A save within an epoch comes before its batch is counted.
        return batches if step % batches == 0 else batches + 1
    return step


def _epoch_of(entry: TimelineEntry, names_are_epochs: bool) -> int | None:
    if entry.checkpoint.epoch is not None:
        return entry.checkpoint.epoch
    return (
        entry.checkpoint.ordinal if names_are_epochs and entry.checkpoint.ordinal is not None else entry.summary.epoch
    )


def _epoch_offset(epochs: Series, numbers: Collection[int], entry: TimelineEntry) -> int:
    """Returns what to add to a name's epoch to get the log's. Keras logs from 0 and names its files from 1."""
    first, last = epochs.values[0], epochs.values[-1]
    is_keras = entry.checkpoint.path.endswith((".keras", ".h5", ".hdf5"))
    if first == 0 and min(numbers) > 0 and (is_keras or max(numbers) == last + 1):
        return -1
    if first > 0 and min(numbers) == 0 and max(numbers) < last:
        return 1
    return 0


def _end_of_epoch(epochs: Series, number: int) -> int:
    """Returns the last step of an epoch. One that the log did not reach lies after all that the log holds."""
    within = np.flatnonzero(epochs.values <= number)
    if not len(within):
        return max(int(epochs.steps[0]) - 1, 0)
    beyond = int(max(np.ceil(number - epochs.values[-1]), 0)) if within[-1] == len(epochs.values) - 1 else 0
    return int(epochs.steps[within[-1]]) + beyond


def _set_fallback_steps(entries: Sequence[TimelineEntry], log: Log | None) -> None:
    """Sets the steps of checkpoints that state none, and that no epoch places.

    They come from the names, if those reach about as far as the log; or else from the optimizer's count, unless it was
    reset.
    """
    numbered = [entry for entry in entries if entry.checkpoint.ordinal is not None]
    counts = [
        entry.summary.optimizer.step
        for entry in numbered
        if entry.summary.optimizer and entry.summary.optimizer.step is not None
    ]
    last = int(log.judged.steps[-1]) if log and log.judged and len(log.judged.steps) else None
    highest = max((entry.checkpoint.ordinal or 0 for entry in numbered), default=0)
    names_no_epoch = all(entry.checkpoint.epoch is None for entry in numbered)
    if last is not None and last <= 2 * highest + 1 and (names_no_epoch or highest <= last + 1):
        for entry in numbered:
            entry.step = entry.checkpoint.ordinal
    elif counts and counts == sorted(set(counts)):
        for entry in entries:
            entry.step = entry.summary.optimizer.step if entry.summary.optimizer else None
