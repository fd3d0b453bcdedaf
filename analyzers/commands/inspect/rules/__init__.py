"""The rules of `inspect`."""

from tfdebug.analyzers.commands.inspect.rules import (
    adapter_fit,
    averages,
    calibration,
    loading,
    notes,
    peers,
    values,
    zeros,
)
from tfdebug.analyzers.common.rules import adapters, vocabulary
from tfdebug.analyzers.common.rules.files import FILE_RULES
from tfdebug.analyzers.common.rules.structure import STRUCTURE_RULES

RULES = (
    *FILE_RULES,
    values.non_finite,
    *STRUCTURE_RULES,
    adapters.dead_adapter,
    adapter_fit.adapter_mismatch,
    loading.will_not_load,
    averages.stale_ema,
    zeros.zero_tensor,
    values.outlier_values,
    zeros.zero_run,
    peers.scale_outlier,
    values.negative_variance,
    values.cast_overflow,
    peers.duplicate_tensor,
    peers.tied_mismatch,
    peers.untrained_norms,
    vocabulary.untrained_tokens,
    values.broken_position_ids,
    calibration.uncalibrated_scale,
    notes.partial_model,
    adapters.adapter_scale,
    values.cast_underflow,
    notes.dead_units,
    notes.outlier_channels,
    notes.heavy_tails,
    notes.sparsity,
    notes.wasted_precision,
)
"""The rules in the order in which they run: causes come before what they would explain."""
