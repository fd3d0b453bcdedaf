"""The subject of the weight rules: a checkpoint with its anatomy and each tensor's statistics."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfdebug.analyzers.common.slices import Slices
from tfdebug.analyzers.common.training_state import TrainingState, training_state_of
from tfdebug.analyzers.compute.measure.scan import Measurements
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.inputs import HEADERS_ONLY
from tfdebug.analyzers.core.rule import Hit
from tfdebug.analyzers.core.statistics import MIN_PEERS, median_low
from tfdebug.analyzers.core.wording import position
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.analyzers.model.roles import LEARNED, Role
from tfdebug.loaders.checkpoints.tokenizer import Tokenizer, tokenizer_or_reason
from tfdebug.loaders.io.file_names import ranks_in
from tfdebug.loaders.tensors.checkpoint import Checkpoint, Component
from tfdebug.loaders.tensors.dtypes import Array, Record
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Tensor


@dataclass(frozen=True)
class MeasuredModel:
    """A checkpoint whose tensors have been classified and measured. An index is a place in `tensors`."""

    checkpoint: Checkpoint
    anatomy: Anatomy
    measurements: Measurements
    pool: Pool
    """The pool with which a rule reads values again, to confirm or locate what the statistics suggest."""
    other_weights: Sequence[tuple[Tensor, Record]] = ()
    """Weights stored beside the model, such as an EMA copy, each with its statistics."""
    side_files: Checkpoint = field(default_factory=Checkpoint)
    """The files beside the model's. Damage in them says nothing of the model itself."""
    headers_only: bool = False
    cast: str | None = None
    """The dtype against whose range the values were tested."""
    slices: Mapping[int, Slices] = field(default_factory=dict)
    """The layers or experts within each tensor that stacks them."""
    _training_states: dict[str, TrainingState] = field(default_factory=dict)
    _tokenizers: dict[str, Tokenizer | str] = field(default_factory=dict)
    _usual_peaks: dict[int, float] = field(default_factory=dict)

    @property
    def reader(self) -> Reader:
        return self.pool.workspace.reader

    @property
    def checkpoints(self) -> list[Checkpoint]:
        return [self.checkpoint, self.side_files]

    @property
    def tensors(self) -> list[Tensor]:
        return self.anatomy.tensors

    @property
    def stats(self) -> Array:
        return self.measurements.stats

    @property
    def is_saved_to_resume(self) -> bool:
        """Whether a trainer wrote it for itself, and not for a library to load as its config says."""
        files = self.checkpoint.files
        by_rank = (each.format == "torch distributed" or ranks_in(os.path.basename(each.file.path)) for each in files)
        return self.checkpoint.optimizer is not None or any(by_rank)

    @cached_property
    def peak(self) -> NDArray[np.float64]:
        """Each tensor's largest magnitude."""
        return self.measurements.peak

    @cached_property
    def would_be_cast(self) -> NDArray[np.bool_]:
        """Which tensors a cast of the model would convert. It leaves integers and packed codes alone."""
        floating = np.array([tensor.dtype.kind == "float" for tensor in self.tensors], np.bool_)
        return floating & ~self.anatomy.having(Role.QUANTIZED)

    def where(self, mask: NDArray[np.bool_], *roles: Role) -> list[int]:
        """Returns the indices of the measured tensors that `mask` picks and that have one of `roles`, if given."""
        mask = mask & self.measurements.measured
        if roles:
            mask &= self.anatomy.having(*roles)
        indices: list[int] = np.flatnonzero(mask).tolist()
        return indices

    def position(self, index: int, flat_index: int) -> list[int]:
        """Converts a flat index within a tensor to an index along each axis."""
        return position(flat_index, self.tensors[index].shape)

    def peak_position(self, index: int) -> list[int]:
        """Returns the position of a tensor's value of largest magnitude."""
        stats = self.stats[index]
        return self.position(index, stats["min_at" if -stats["min"] > stats["max"] else "max_at"])

    def usual_peak(self, index: int) -> float:
        """Returns the largest magnitude that is ordinary for a tensor's peers and its model; 0 if it stands alone."""
        number = int(self.anatomy.group_index[index])
        if number not in self._usual_peaks:
            peers = self.peak[self.anatomy.groups[number].members]
            self._usual_peaks[number] = max(_median_of_enough(peers), self._model_peak)
        return self._usual_peaks[number]

    @cached_property
    def _model_peak(self) -> float:
        return _median_of_enough(self.peak[self.anatomy.having(*LEARNED)])

    def condition(self, component: Component) -> TrainingState:
        """Returns what a component's weights show of its training, such as that it is fresh or pruned."""
        if component.prefix not in self._training_states:
            self._training_states[component.prefix] = training_state_of(self.anatomy, self.measurements, component)
        return self._training_states[component.prefix]

    def tokenizer(self, component: Component) -> Tokenizer | str:
        """Returns the tokenizer stored beside a component's weights, or the reason why there is none."""
        if component.prefix not in self._tokenizers:
            self._tokenizers[component.prefix] = tokenizer_or_reason(component)
        return self._tokenizers[component.prefix]

    def hit(self, about: int | Sequence[int | Tensor], message: str, advice: str, **more: Any) -> Hit:
        """Builds a hit on one tensor or several, given by index or as slices. `more` are the other fields of `Hit`."""
        indices = [about] if isinstance(about, int) else about
        tensors = [each if isinstance(each, Tensor) else self.tensors[each] for each in indices]
        files = list(dict.fromkeys(tensor.path for tensor in tensors)) if self.checkpoint.files else []
        return Hit(message=message, advice=advice, tensors=[tensor.name for tensor in tensors], files=files, **more)


def _median_of_enough(peaks: NDArray[np.float64]) -> float:
    """Returns the median of the non-zero peaks, or 0 if there are too few to say what is usual."""
    return median_low(peaks[peaks > 0]) if np.count_nonzero(peaks > 0) >= MIN_PEERS else 0.0


def needs_values(model: MeasuredModel) -> str | None:
    """Returns why to skip a rule that reads values, or None. For a rule's `needs`."""
    return HEADERS_ONLY if model.headers_only else None


def needs_whole_model(model: MeasuredModel) -> str | None:
    """Returns why to skip a rule that needs every tensor of the model, or None. For a rule's `needs`."""
    if model.checkpoint.part_of is not None:
        return f"this is one shard; give the folder {model.checkpoint.part_of} to check the whole model"
    if model.checkpoint.is_damaged:
        return "the files are damaged or incomplete"
    return None


def needs_unpartitioned(model: MeasuredModel) -> str | None:
    """Returns why to skip a rule that cannot judge one rank's part of a model, or None. For a rule's `needs`."""
    return "this is one rank's part of a model" if model.checkpoint.is_partition else None
