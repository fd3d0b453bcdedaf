"""The rules of `compare`."""

from tfdebug.analyzers.commands.compare.rules import changes, conversions, expectations, merges, notes, settings
from tfdebug.analyzers.common.rules.files import FILE_RULES

RULES = (
    *FILE_RULES,
    changes.non_finite,
    merges.merge_mismatch,
    conversions.conversion_error,
    expectations.expectation_failed,
    expectations.not_equal,
    conversions.quantization_error,
    changes.unrelated_models,
    changes.missing_tensor,
    changes.shape_mismatch,
    changes.layout_changed,
    changes.reinitialized,
    changes.unchanged_tensors,
    settings.config_changed,
    settings.tokenizer_changed,
    notes.isolated_changes,
    notes.scaled_tensors,
    notes.cast_losses,
    notes.renamed_tensors,
)
"""The rules in the order in which they run: causes come before what they would explain."""
