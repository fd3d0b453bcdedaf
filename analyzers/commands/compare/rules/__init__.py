"""The rules of `compare`."""

from tfdebug.analyzers.commands.compare.rules import changes, expectations, merges, notes
from tfdebug.analyzers.common.rules.files import FILE_RULES

RULES = (
    *FILE_RULES,
    changes.non_finite,
    merges.merge_mismatch,
    expectations.expectation_failed,
    expectations.not_equal,
    changes.unrelated_models,
    changes.missing_tensor,
    changes.shape_mismatch,
    changes.layout_changed,
    changes.reinitialized,
    changes.unchanged_tensors,
    notes.isolated_changes,
    notes.scaled_tensors,
    notes.cast_losses,
    notes.renamed_tensors,
)
"""The rules in the order in which they run: causes come before what they would explain."""
