"""The rules of `fix`, which also reports what the rules of `inspect` still find."""

from tfdebug.analyzers.common.export.target import cast_overflow

RULES = (cast_overflow,)
