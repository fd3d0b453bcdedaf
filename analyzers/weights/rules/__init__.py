"""The rules of `inspect`."""

from tfdebug.analyzers.defects import FILE_RULES
from tfdebug.analyzers.weights.rules import values

RULES = (
    *FILE_RULES,
    values.non_finite,
)
"""Causes come before what they would explain."""
