"""Estimates the memory that training a checkpoint's model would take, from its headers."""

import math
from collections.abc import Callable

from tfdebug.analyzers.commands.memory.options import MemoryOptions, OptimizerKind
from tfdebug.analyzers.commands.memory.report import TrainingEstimate
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.analyzers.model.parameters import ParameterCounts
from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.tensors.dtypes import DTYPES
from tfdebug.loaders.tensors.tensor import Shape


def _adafactor_state_values(shape: Shape) -> int:
    return math.prod(shape[:-2]) * (shape[-2] + shape[-1]) if len(shape) > 1 else math.prod(shape)


_STATE_VALUES: dict[OptimizerKind, Callable[[Shape], int]] = {
    "adam": lambda shape: 2 * math.prod(shape),
    "adamw": lambda shape: 2 * math.prod(shape),
    "amsgrad": lambda shape: 3 * math.prod(shape),
    "sgd": lambda _: 0,
    "momentum": math.prod,
    "rmsprop": math.prod,
    "adafactor": _adafactor_state_values,
}
"""How many values of state each of torch's optimizers keeps for a weight of some shape.

The step counts are left out, since they stay on the CPU.
"""
_MASTER_BYTES = DTYPES["float32"].itemsize


def estimate_training(checkpoint: Checkpoint, options: MemoryOptions) -> TrainingEstimate:
    """Estimates the bytes of weights, gradients and optimizer state on one device.

    Tied weights count once. Buffers and quantized weights stay as they are stored, and are not trained.
    """
    anatomy = Anatomy(checkpoint.tensors, checkpoint.components)
    counts = ParameterCounts(anatomy)
    tied = {tie.name for tie in counts.ties}
    parameters = trained_bytes = frozen_bytes = state_bytes = 0
    for tensor, count, stored in zip(anatomy.tensors, counts.parameters, counts.bytes, strict=True):
        if count and tensor.quantization is None and tensor.dtype.kind in ("float", "complex"):
            itemsize = (DTYPES[options.dtype] if options.dtype else tensor.dtype).itemsize
            has_master = options.master_weights and itemsize < _MASTER_BYTES
            state_values = _STATE_VALUES[options.optimizer](tensor.shape)
            parameters += count
            trained_bytes += count * itemsize
            state_bytes += (count + state_values) * _MASTER_BYTES if has_master else state_values * itemsize
        elif tensor.name not in tied:
            frozen_bytes += stored
    optimizer_bytes = _bytes_per_device(state_bytes, options, sharded_from_stage=1)
    gradient_bytes = _bytes_per_device(trained_bytes, options, sharded_from_stage=2)
    weight_bytes = _bytes_per_device(trained_bytes + frozen_bytes, options, sharded_from_stage=3)
    return TrainingEstimate(
        dtype=options.dtype,
        optimizer=options.optimizer,
        master_weights=options.master_weights,
        shards=options.shards,
        zero_stage=options.zero_stage,
        trained_parameters=parameters,
        weight_bytes=weight_bytes,
        gradient_bytes=gradient_bytes,
        optimizer_bytes=optimizer_bytes,
        total_bytes=weight_bytes + gradient_bytes + optimizer_bytes,
    )


def _bytes_per_device(size: int, options: MemoryOptions, *, sharded_from_stage: int) -> int:
    """Returns one device's share, rounded up, if the ZeRO stage shards this kind of state, and otherwise all of it."""
    if options.zero_stage < sharded_from_stage:
        return size
    return (size + options.shards - 1) // options.shards
