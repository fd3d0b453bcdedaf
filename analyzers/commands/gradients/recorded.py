"""Reads a recording as a series of gradients: its dumps, and its summaries for the steps that have no dump."""

import math
import os
from collections.abc import Mapping, Sequence

import numpy as np

from tfdebug.analyzers.commands.gradients.series import Column, Snapshot, measure_series
from tfdebug.analyzers.compute.measure.scan import Measurements, measure
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.inputs import Inputs
from tfdebug.analyzers.core.report import Skipped
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.loaders.checkpoints.dumps import Dump
from tfdebug.loaders.checkpoints.load import load_checkpoint
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io import fs
from tfdebug.loaders.tensors.checkpoint import Checkpoint, StoredFile
from tfdebug.loaders.tensors.dtypes import DTYPES
from tfdebug.loaders.tensors.tensor import Tensor, checked_shape
from tfdebug.loaders.training.recording import RankRecording, is_recording, open_recording
from tfdebug.loaders.training.recording_format import SUMMARIES, TensorSummary
from tfdebug.loaders.types import Weights

_NonFinite = dict[str, tuple[int, int]]
"""For each tensor with NaN or Inf, by name: how many, and the flat index of the first."""


class RecordedGradients:
    """The gradients in one rank's recording. `load` and `measure` replace `load_dumps` and `measure_series`."""

    def __init__(self, rank: RankRecording) -> None:
        self._rank = rank
        self._summarised: dict[int | None, tuple[Column, _NonFinite]] = {}
        self._latest: list[TensorSummary] = []
        self._placeholders: dict[tuple[object, ...], Tensor] = {}

    @property
    def skipped(self) -> list[Skipped]:
        """What the recorder noted that it could not record."""
        return [Skipped("recording", gap) for gap in self._rank.gaps]

    def load(self) -> tuple[list[Dump], list[Checkpoint]]:
        """Returns a dump for each recorded step, in order, and the checkpoints behind them."""
        saved = {each: load_checkpoint(each.path) for each in self._rank.dumps("gradients")}
        dumps = {each.step: Dump(each.path, each.step, checkpoint.tensors) for each, checkpoint in saved.items()}
        for row in self._rank.summaries("gradients"):
            if row.step not in dumps:
                dumps[row.step] = Dump(self._rank.folder, row.step, list(map(self._placeholder, row.tensors)))
                faults = {t.name: (t.nan + t.inf, t.first_non_finite or 0) for t in row.tensors if t.nan or t.inf}
                norms = np.array([None if t.name in faults else t.l2 for t in row.tensors], np.float64)
                self._summarised[row.step] = (norms, faults)
                self._latest = row.tensors
        if not dumps:
            raise TfdebugError(f"{self._rank.folder}: the recording holds no gradients, as dumps or as summaries")
        paths = [os.path.join(attempt.folder, SUMMARIES) for attempt in self._rank.attempts]
        files = [StoredFile(fs.file(path), "recording") for path in paths if fs.is_file(path)]
        return [dumps[step] for step in sorted(dumps)], [_AppendOnlyFiles(files=files), *saved.values()]

    def measure(
        self, dumps: Sequence[Dump], anatomy: Anatomy, selected: list[int], inputs: Inputs, pool: Pool
    ) -> tuple[list[Snapshot], Measurements]:
        """Returns a snapshot of each dump, and the statistics of the last."""
        snapshots = [self._snapshot(dump, anatomy, selected) for dump in dumps if dump.step in self._summarised]
        if full := [dump for dump in dumps if dump.step not in self._summarised]:
            measured, latest = measure_series(full, anatomy, selected, inputs, pool)
            snapshots += measured
        if dumps[-1].step in self._summarised:
            latest = self._latest_stats(anatomy, pool)
        return sorted(snapshots, key=lambda snapshot: snapshot.step or 0), latest

    def _placeholder(self, summary: TensorSummary) -> Tensor:
        """Returns a tensor with the summary's name, dtype and shape but no bytes, which all steps share."""
        key = (summary.name, summary.dtype, summary.shape)
        if key not in self._placeholders:
            folder = self._rank.folder
            try:
                shape = checked_shape(summary.shape, folder)
                self._placeholders[key] = Tensor(summary.name, DTYPES[summary.dtype], shape, (), folder)
            except (KeyError, ValueError) as error:
                raise TfdebugError(f"{folder}: the summary of {summary.name} has a bad dtype or shape") from error
        return self._placeholders[key]

    def _snapshot(self, dump: Dump, anatomy: Anatomy, selected: list[int]) -> Snapshot:
        recorded_norms, faults = self._summarised[dump.step]
        chosen = set(selected)
        norms = np.full(len(anatomy.tensors), np.nan)
        norms[[anatomy.index_of[tensor.name] for tensor in dump.tensors]] = recorded_norms
        norms[[index for index in range(len(norms)) if index not in chosen]] = np.nan
        non_finite = {index: fault for name, fault in faults.items() if (index := anatomy.index_of[name]) in chosen}
        return Snapshot(
            label=dump.label,
            step=dump.step,
            norms=norms,
            cosines=np.full(len(norms), np.nan),
            non_finite=non_finite,
            unread=[],
        )

    def _latest_stats(self, anatomy: Anatomy, pool: Pool) -> Measurements:
        """Returns the statistics that the latest summaries hold; the rest stay undefined."""
        measurements = measure(anatomy.tensors, pool, [])
        for summary in self._latest:
            index = anatomy.index_of[summary.name]
            finite = math.prod(summary.shape) - summary.nan - summary.inf
            stats = measurements.stats[index]
            stats["nan"], stats["inf"], stats["zeros"] = summary.nan, summary.inf, summary.zeros
            if finite > 0 and summary.l2 is not None:
                stats["l2"] = summary.l2
                stats["rms"] = summary.l2 / math.sqrt(finite)
                stats["mean"] = summary.mean
            measurements.measured[index] = True
        return measurements


class _AppendOnlyFiles(Checkpoint):
    """The summary files, which may change: a live job only appends, so what was read of them stays true."""

    def check_unchanged(self) -> None:
        pass


def recorded_gradients(sources: Sequence[Weights], loss_scale: float | None) -> RecordedGradients | None:
    """Opens the recording among the sources, or returns None if there is none. A recording must be given alone."""
    folders = [os.fspath(each) for each in sources if not isinstance(each, Mapping) and is_recording(os.fspath(each))]
    if not folders:
        return None
    if len(sources) > 1:
        raise TfdebugError(f"{folders[0]}: a recording cannot be combined with other dumps; pass it alone")
    if loss_scale is not None:
        raise TfdebugError(f"{folders[0]}: the recorder has already divided by the loss scale; drop --loss-scale")
    return RecordedGradients(open_recording(folders[0]).most_relevant_rank)
