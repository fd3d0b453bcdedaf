"""What a caller may give as an input. This imports nothing slow, since `--help` needs it."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

PathLike = str | os.PathLike[str]


IN_MEMORY = "<memory>"


Weights = str | os.PathLike[str] | Mapping[str, Any]
"""A path, or names mapped to NumPy arrays or torch tensors."""

LogSource = PathLike | Iterable[Mapping[str, object]]

ROWS = "<rows>"


def label_of(source: object) -> str:
    """Returns what reports and errors call an input: its path, or a placeholder for data in memory."""
    if isinstance(source, str | os.PathLike):
        return os.fsdecode(source)
    return IN_MEMORY if isinstance(source, Mapping) else ROWS
