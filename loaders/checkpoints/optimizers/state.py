"""The records that describe a save's optimizers and models."""

import sys
from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct, field

from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.tensors.tensor import Tensor

Tag = frozenset[str]
"""The words that tell a save's models or optimizers apart: `1` in `optimizer_1.bin`, `d` in `netD`. Often none."""


class ParameterState(Struct):
    """What an optimizer keeps for one parameter."""

    id: int | str
    name: str | None
    group: int
    settings: Mapping[str, Any]
    """The settings of its parameter group: lr, betas and so on."""
    step: int | None = None
    slots: dict[str, Tensor] = field(default_factory=dict)
    """Its state tensors, under torch's names, such as `exp_avg`."""
    other_keys: frozenset[str] = frozenset()
    """The keys of its state that hold neither a tensor nor the step, such as LAMB's `trust_ratio`."""
    step_is_tensor: bool = False
    library: Literal["bitsandbytes", "keras"] | None = None
    """The library that saved it, if the slots had other names there."""
    is_flattened: bool = False
    """Whether its slots are stored in another shape than its weight."""

    def setting(self, key: str) -> float | None:
        """Returns a hyperparameter if it is a finite number, or else None."""
        value = self.settings.get(key)
        return float(value) if isinstance(value, int | float) and abs(value) <= sys.float_info.max else None

    @property
    def betas(self) -> tuple[float, float] | None:
        match self.settings.get("betas"):
            case [float(first) | int(first), float(second) | int(second)] if 0 <= first < 1 and 0 <= second < 1:
                return first, second
        return None


class StoredOptimizer(Struct):
    """One optimizer of a save."""

    tag: Tag
    parameters: list[ParameterState] = field(default_factory=list)
    scheduler_step: int | None = None
    is_partition: bool = False
    """Whether it is one rank's part, whose shapes say nothing of the model's."""
    may_lack_model: bool = False
    """Whether it is a further file of state with no model of its name, so that its model may not have been saved."""

    @property
    def step(self) -> int | None:
        return max((each.step for each in self.parameters if each.step is not None), default=None)


class StoredModel(Struct, eq=False):
    """A model that one of the optimizers may train."""

    tag: Tag
    checkpoint: Checkpoint
    prefix: str = ""
    """What a report puts before its tensors' names, to tell them from the first model's."""
    is_part: bool = False
    """Whether it is one module of the first model, such as `generator`."""


class OptimizerState(Struct):
    """The state of all optimizers in a save, with the weights and step counters that were saved with it."""

    optimizers: list[StoredOptimizer] = field(default_factory=list)
    models: list[StoredModel] = field(default_factory=list)
    """The save's own model, and then any others."""
    orphans: list[str] = field(default_factory=list)
    """Ids that have state and belong to no group."""
    loose_tensors: list[Tensor] = field(default_factory=list)
    """The state that is no parameter's slot: master weights, preconditioners in lists, or another optimizer's."""
    checkpoints: list[Checkpoint] = field(default_factory=list)
    """All that was loaded, starting with the files or folders that hold the state."""
    trainer_step: int | None = None
    has_scaler: bool = False

    @property
    def parameters(self) -> list[ParameterState]:
        return [each for optimizer in self.optimizers for each in optimizer.parameters]

    @property
    def scheduler_step(self) -> int | None:
        """The step of the first optimizer's scheduler."""
        return self.optimizers[0].scheduler_step if self.optimizers else None
