"""What training a checkpoint's model would take, from its headers."""

import math
from collections.abc import Callable

from tfdebug.analyzers.commands.memory.options import MemoryOptions, OptimizerKind
from tfdebug.analyzers.commands.memory.report import TrainingEstimate
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.analyzers.model.parameters import ParameterCounts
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


def estimate_training(checkpoint: Checkpoint, options: MemoryOptions) -> TrainingEstimate:
    """Tied weights count once. Buffers and quantized weights stay as they are stored, and are not trained."""
    anatomy = Anatomy(checkpoint.tensors, checkpoint.components)
    counts = ParameterCounts(anatomy, checkpoint)
    tied = {tie.name for tie in counts.ties}
    parameters = trained = frozen = state = 0
    for tensor, count, stored in zip(anatomy.tensors, counts.parameters, counts.bytes, strict=True):
        if count and tensor.quantization is None and tensor.dtype.kind in ("float", "complex"):
            width = (DTYPES[options.dtype] if options.dtype else tensor.dtype).itemsize
            has_master = options.master_weights and width < _MASTER_BYTES
            values = _STATE_VALUES[options.optimizer](tensor.shape)
            parameters += count
            trained += count * width
            state += (count + values) * _MASTER_BYTES if has_master else values * width
        elif tensor.name not in tied:
            frozen += stored
    state, gradients, weights = (
        -(-size // options.shards) if options.zero_stage >= stage else size
        for stage, size in enumerate((state, trained, trained + frozen), 1)
    )
    return TrainingEstimate(
        dtype=options.dtype,
        optimizer=options.optimizer,
        master_weights=options.master_weights,
        shards=options.shards,
        zero_stage=options.zero_stage,
        trained_parameters=parameters,
        weight_bytes=weights,
        gradient_bytes=gradients,
        optimizer_bytes=state,
        total_bytes=weights + gradients + state,
    )
