"""Tells whether what a job printed last of its loss is that it is NaN or Inf, in whatever words."""

import re

from tfdebug.loaders.training.logs import column_names

_LOSS = r"(?<![a-z])(?:loss(?:es)?|cost)\b(?![ _]?scal)"
_BAD = r"\b(?:nan|inf|infinite|infinity|non-?finite|not finite|invalid)\b(?! time)"
_SAYS_NOT_FINITE = re.compile(rf"{_LOSS}[^|,\d\n]{{0,30}}{_BAD}|{_BAD}[ a-z]{{1,12}}{_LOSS}", re.IGNORECASE)
_SOURCE_OR_SETTING = re.compile(r"^\s*(#|if |elif |assert )|float\(|best|\bif the\b", re.IGNORECASE)
LOSS_BEFORE_VALUE = r"loss[\w/]{0,30}[\s\"']{0,3}[:=|]?[\s\"']{0,9}"
_FINITE_LOSS = re.compile(rf"{LOSS_BEFORE_VALUE}-?\d*\.\d", re.IGNORECASE)
_MAX_LINE = 4096


def says_not_finite(line: str) -> bool:
    """Whether a line says so of the training loss, as `Loss is nan, stopping training` does."""
    line = line[:_MAX_LINE].partition("  # ")[0]  # a script may print its own source, with comments
    if not (found := _SAYS_NOT_FINITE.search(line)) or _SOURCE_OR_SETTING.search(line):
        return False
    return not column_names.is_held_out(line[max(found.start() - len("validation "), 0) : found.end()])


def ends_not_finite(text: str) -> bool:
    """Whether a text says so, and prints no finite loss in any later line."""
    for line in reversed(text.splitlines()):
        if says_not_finite(line):
            return True
        if _FINITE_LOSS.search(line):
            return False
    return False
