"""What the weight rules look at."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfdebug.analyzers.common.training_state import TrainingState, training_state_of
from tfdebug.analyzers.compute.measure.scan import Measurements
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.inputs import HEADERS_ONLY
from tfdebug.analyzers.core.rule import Hit
from tfdebug.analyzers.core.statistics import FEWEST_PEERS, median
from tfdebug.analyzers.core.wording import position
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.analyzers.model.roles import LEARNED, Role
from tfdebug.loaders.checkpoints.tokenizer import Tokenizer, tokenizer_or_reason
from tfdebug.loaders.tensors.checkpoint import Checkpoint, Component
from tfdebug.loaders.tensors.dtypes import Array, Record
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Tensor


@dataclass(frozen=True)
class MeasuredModel:
    checkpoint: Checkpoint
    anatomy: Anatomy
    measurements: Measurements
    pool: Pool
    """For going back to the bytes, to confirm or place a suspicion."""
    other_weights: Sequence[tuple[Tensor, Record]] = ()
    """Weights beside the model, such as an EMA copy, with their figures."""
    headers_only: bool = False
    cast: str | None = None
    """The dtype against whose range the values were tested."""
    _conditions: dict[str, TrainingState] = field(default_factory=dict)
    _tokenizers: dict[str, Tokenizer | str] = field(default_factory=dict)
    _usual_peaks: dict[int, float] = field(default_factory=dict)

    @property
    def reader(self) -> Reader:
        return self.pool.workspace.reader

    @property
    def checkpoints(self) -> list[Checkpoint]:
        return [self.checkpoint]

    @property
    def tensors(self) -> list[Tensor]:
        return self.anatomy.tensors

    @property
    def stats(self) -> Array:
        return self.measurements.stats

    @cached_property
    def peak(self) -> NDArray[np.float64]:
        return self.measurements.peak

    @cached_property
    def would_be_cast(self) -> NDArray[np.bool_]:
        """Casting a model leaves its integers and packed codes alone."""
        floating = np.array([tensor.dtype.kind == "float" for tensor in self.tensors], np.bool_)
        return floating & ~self.anatomy.having(Role.QUANTIZED)

    def where(self, condition: NDArray[np.bool_], *roles: Role) -> list[int]:
        """The measured tensors that meet a condition and, if any are given, have one of the roles."""
        condition = condition & self.measurements.measured
        indices: list[int] = np.flatnonzero(condition & self.anatomy.having(*roles) if roles else condition).tolist()
        return indices

    def position(self, index: int, flat_index: int) -> list[int]:
        return position(flat_index, self.tensors[index].shape)

    def peak_position(self, index: int) -> list[int]:
        stats = self.stats[index]
        return self.position(index, stats["min_at" if -stats["min"] > stats["max"] else "max_at"])

    def usual_peak(self, index: int) -> float:
        """The largest magnitude that is ordinary for a tensor's peers and for its model; 0 if it stands alone."""
        number = int(self.anatomy.group_index[index])
        if number not in self._usual_peaks:
            peers = self.peak[self.anatomy.groups[number].members]
            self._usual_peaks[number] = max(_median_of_enough(peers), self._model_peak)
        return self._usual_peaks[number]

    @cached_property
    def _model_peak(self) -> float:
        return _median_of_enough(self.peak[self.anatomy.having(*LEARNED)])

    def condition(self, component: Component) -> TrainingState:
        if component.prefix not in self._conditions:
            self._conditions[component.prefix] = training_state_of(self.anatomy, self.measurements, component)
        return self._conditions[component.prefix]

    def tokenizer(self, component: Component) -> Tokenizer | str:
        """The one beside the weights, or why there is none."""
        if component.prefix not in self._tokenizers:
            self._tokenizers[component.prefix] = tokenizer_or_reason(component)
        return self._tokenizers[component.prefix]

    def hit(self, about: int | Sequence[int], message: str, advice: str, **more: Any) -> Hit:
        """A hit on one tensor or several; `more` are the other fields of `Hit`."""
        tensors = [self.tensors[index] for index in ([about] if isinstance(about, int) else about)]
        files = list(dict.fromkeys(tensor.path for tensor in tensors)) if self.checkpoint.files else []
        return Hit(message=message, advice=advice, tensors=[tensor.name for tensor in tensors], files=files, **more)


def _median_of_enough(peaks: NDArray[np.float64]) -> float:
    return median(peaks[peaks > 0]) if np.count_nonzero(peaks > 0) >= FEWEST_PEERS else 0.0


def needs_values(model: MeasuredModel) -> str | None:
    """For a rule's `needs`."""
    return HEADERS_ONLY if model.headers_only else None


def needs_whole_model(model: MeasuredModel) -> str | None:
    """For a rule's `needs`."""
    if model.checkpoint.part_of is not None:
        return f"this is one shard; give the folder {model.checkpoint.part_of} to check the whole model"
    if model.checkpoint.is_damaged:
        return "the files are damaged or incomplete"
    return None


def needs_unpartitioned(model: MeasuredModel) -> str | None:
    """For a rule's `needs`."""
    return "this is one rank's part of a model" if model.checkpoint.is_partition else None
