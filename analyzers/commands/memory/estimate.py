"""What training a checkpoint's model would take, from its headers."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import get_args

from tfdebug.analyzers.commands.memory.report import OptimizerKind, TrainingDtype, TrainingEstimate
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.analyzers.model.parameters import ParameterCounts
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.tensors.dtypes import DTYPES
from tfdebug.loaders.tensors.tensor import Shape


def _factored(shape: Shape) -> int:
    return math.prod(shape[:-2]) * (shape[-2] + shape[-1]) if len(shape) > 1 else math.prod(shape)


_STATE_VALUES: dict[OptimizerKind, Callable[[Shape], int]] = {
    "adam": lambda shape: 2 * math.prod(shape),
    "adamw": lambda shape: 2 * math.prod(shape),
    "amsgrad": lambda shape: 3 * math.prod(shape),
    "sgd": lambda _: 0,
    "momentum": math.prod,
    "rmsprop": math.prod,
    "adafactor": _factored,
}
"""As torch's optimizers keep them, without the step counts, which stay on the CPU."""
_MASTER_BYTES = DTYPES["float32"].itemsize


@dataclass(frozen=True)
class Recipe:
    dtype: TrainingDtype | None = None
    optimizer: OptimizerKind = "adamw"
    master_weights: bool = False
    shards: int = 1
    zero_stage: int = 3

    def __post_init__(self) -> None:
        for name, value, choices in (
            ("dtype", self.dtype or "float32", get_args(TrainingDtype)),
            ("optimizer", self.optimizer, get_args(OptimizerKind)),
            ("zero_stage", self.zero_stage, (1, 2, 3)),
        ):
            if value not in choices:
                raise TfdebugError(f"{name} is {value!r}, and must be one of {', '.join(map(str, choices))}")
        if not 1 <= self.shards < 2**31:
            raise TfdebugError(f"shards is {self.shards}, and must be a number of devices")


def estimate_training(checkpoint: Checkpoint, recipe: Recipe) -> TrainingEstimate:
    """Tied weights count once. Buffers and quantized weights stay as they are stored, and are not trained."""
    anatomy = Anatomy(checkpoint.tensors, checkpoint.components)
    counts = ParameterCounts(anatomy, checkpoint)
    tied = {tie.name for tie in counts.ties}
    parameters = trained = frozen = state = 0
    for tensor, count, stored in zip(anatomy.tensors, counts.parameters, counts.bytes, strict=True):
        if count and tensor.quantization is None and tensor.dtype.kind in ("float", "complex"):
            width = (DTYPES[recipe.dtype] if recipe.dtype else tensor.dtype).itemsize
            has_master = recipe.master_weights and width < _MASTER_BYTES
            values = _STATE_VALUES[recipe.optimizer](tensor.shape)
            parameters += count
            trained += count * width
            state += (count + values) * _MASTER_BYTES if has_master else values * width
        elif tensor.name not in tied:
            frozen += stored
    state, gradients, weights = (
        -(-size // recipe.shards) if recipe.zero_stage >= stage else size
        for stage, size in enumerate((state, trained, trained + frozen), 1)
    )
    return TrainingEstimate(
        **vars(recipe),
        trained_parameters=parameters,
        weight_bytes=weights,
        gradient_bytes=gradients,
        optimizer_bytes=state,
        total_bytes=weights + gradients + state,
    )
