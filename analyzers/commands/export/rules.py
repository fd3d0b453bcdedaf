"""The rules of `export`: those that say whether the source can be read whole, and the one on `--dtype`."""

from tfdebug.analyzers.common.export.target import cast_overflow
from tfdebug.analyzers.common.rules.files import FILE_RULES

RULES = (*FILE_RULES, cast_overflow)
